"""The rules that take a pass over rows from Inductor: a residual sum with its norm, and a rotary embedding."""

import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import residual_norm, rotary_embedding
from tests.kernels.step_cases import HARDWARE, rms, rotated
from tests.kernels.variants import variants
from tests.rules.contexts import context
from tests.rules.fusion.test_product_groups import assert_as_accurate
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NORMS = [
    lambda x, gain: F.layer_norm(x, gain.shape, gain, gain),
    lambda x, gain: F.layer_norm(x, gain.shape),
    lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    rms,
]


def edited(rule, module):
    """Applies the rule's proposal, and gives the number of its sites."""
    graph = on_gpu(describe(module))
    proposals = list(rule.propose(context([graph], hardware=replace(HARDWARE, bytes_per_ms=1.0))))
    sites = proposals[0].edit.sites_in(graph) if proposals else []
    if sites:
        apply_edit(module, proposals[0].edit, sites)
    return len(sites)


def two_blocks(norm):
    """The first sum is read again, and the second is not."""

    def function(x, y, gain):
        total = x + y
        return norm(total, gain), norm(y + total, gain)

    return function


def by_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def turned(x, angles):
    """`x` is [batch, length, heads, size], and `angles` has a length and a size, or half of one."""
    form = rotated if angles.shape[-1] == x.shape[-1] else by_halves
    return form(x.transpose(1, 2), angles.cos().to(x.dtype), angles.sin().to(x.dtype))


@pytest.mark.parametrize("seed", range(8))
def test_sums_and_their_norms_of_any_size_are_as_accurate(seed, device):
    choose, function = random.Random(seed), two_blocks(NORMS[seed % 4])
    dtype = torch.float32 if seed < 4 else torch.bfloat16 if device == "cuda" else torch.float16
    shape = [*(choose.randint(1, 9) for _ in range(choose.randint(1, 2))), choose.choice([32, 77, 768, 3000, 8192])]
    inputs = [torch.randn(each, device=device).to(dtype) for each in (shape, shape, shape[-1:])]
    inputs[0] += choose.choice([0, 100])
    module = trace(function, inputs)
    assert edited(residual_norm, module) == 2
    assert {op.kind for op in describe(module).ops}.isdisjoint({"add", "mul", "native_layer_norm", "_fused_rms_norm"})
    assert_as_accurate(module, function, inputs)


def test_a_sum_of_two_types_keeps_its_own_and_the_norm_its_cast(device):
    def function(x, y, gain):
        total = x + y
        return total, F.layer_norm(total, gain.shape, gain).half()

    inputs = [torch.randn(5, 40, device=device), torch.randn(5, 40, device=device).half(), torch.randn(40).to(device)]
    module = trace(function, inputs)
    assert edited(residual_norm, module) == 1
    assert_close(module(*inputs), function(*inputs))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("place", [0, 2])
def test_infinities_and_nans_reach_what_they_reach_in_eagers_norm(norm, place, device):
    inputs = [torch.randn(shape, device=device) for shape in ((5, 40), (5, 40), (40,))]
    inputs[place].view(-1)[[3, -1]] = torch.tensor([torch.inf, torch.nan], device=device)
    edited(residual_norm, module := trace(function := two_blocks(norm), inputs))
    assert_close(module(*inputs), function(*inputs), equal_nan=True)


@pytest.mark.parametrize(
    "total",
    [
        lambda x, y: x + y[0],
        lambda x, y: x + y.T,
        lambda x, y: x - y,
        lambda x, y: torch.add(x, y, alpha=2),
        lambda x, y: x + y.relu(),
        lambda x, y: x + 1,
    ],
    ids=["broadcast", "transposed", "difference", "scaled", "not stored", "number"],
)
def test_other_sums_stay_with_inductor(total):
    inputs = [torch.randn(40, 40), torch.randn(40, 40)]
    assert edited(residual_norm, trace(lambda x, y: F.layer_norm(total(x, y), [40]), inputs)) == 0


@pytest.mark.parametrize("seed", range(8))
def test_a_rotation_of_any_size_is_as_accurate(seed, device):
    choose = random.Random(seed)
    dtype = torch.float32 if seed < 4 else torch.bfloat16 if device == "cuda" else torch.float16
    batch, length, heads, half = *(choose.randint(1, 7) for _ in range(3)), choose.choice([3, 20, 32, 64])
    tables = [*choose.choice([[], [1, 1], [batch, 1]]), length, half * (1 + seed % 2)]
    inputs = [torch.randn(batch, length, heads, 2 * half, device=device).to(dtype), torch.randn(tables, device=device)]
    inputs[0].view(-1)[[0, -2]] = torch.tensor([torch.inf, torch.nan], device=device, dtype=dtype)
    module = trace(turned, inputs)
    assert edited(rotary_embedding, module) == 1
    assert not describe(module).of_kind("cat")
    assert_as_accurate(module, turned, inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, angles: rotated(x, angles, angles.flip(0)),
        lambda x, angles: rotated(x.mT, angles.cos(), angles.sin()),
        lambda x, angles: x * angles.cos() + torch.cat([x[..., 4:], x[..., :4]], -1) * angles.sin(),
        lambda x, angles: ((kept := x * angles.cos()) + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin(), kept),
    ],
    ids=["stored tables", "strided heads", "no negation", "a term is read"],
)
def test_other_rotations_stay_with_inductor(function):
    assert edited(rotary_embedding, trace(function, [torch.randn(2, 8, 8), torch.randn(8, 8)])) == 0


@pytest.mark.parametrize(
    ("rule", "function", "shapes", "kernels"),
    [
        (residual_norm, two_blocks(rms), [("batch", "length", 48)] * 2 + [(48,)], 2),
        (rotary_embedding, turned, [("batch", "length", 3, 16), ("length", 16)], 1),
    ],
    ids=["norm", "rotation"],
)
def test_one_set_of_kernels_serves_a_range(rule, function, shapes, kernels, device):
    module = traced(function, shapes, device, batch=3, length=29)
    assert edited(rule, module) == kernels
    with variants() as seen:
        for batch, length in ((2, 3), (2, 3), (16, 16), (1, 5), (4, 1), (3, 23)):
            inputs = drawn(shapes, device, {"batch": batch, "length": length})
            assert_close(module(*inputs), function(*inputs))
    assert len(seen) == kernels
