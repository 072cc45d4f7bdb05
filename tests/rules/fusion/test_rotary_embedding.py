"""The rule that runs a rotary embedding from stored tables."""

import random

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import rotary_embedding
from tests.kernels.step_cases import HARDWARE, rotated
from tests.kernels.variants import variants
from tests.rules.contexts import context
from tests.rules.fusion.test_product_groups import assert_as_accurate
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edited(rule, module):
    """Applies the rule's proposal, and gives the number of its sites."""
    graph = on_gpu(describe(module))
    proposals = list(rule.propose(context([graph], hardware=replace(HARDWARE, bytes_per_ms=1.0))))
    sites = proposals[0].edit.sites_in(graph) if proposals else []
    if sites:
        apply_edit(module, proposals[0].edit, sites)
    return len(sites)


def by_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def turned(x, angles):
    """`x` is [batch, length, heads, size], and `angles` has a length and a size, or half of one."""
    form = rotated if angles.shape[-1] == x.shape[-1] else by_halves
    return form(x.transpose(1, 2), angles.cos().to(x.dtype), angles.sin().to(x.dtype))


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
        lambda x, angles: x * x.cos() + (own := torch.cat([-x[..., 4:], x[..., :4]], -1)) * own,
    ],
    ids=["stored tables", "strided heads", "no negation", "a term is read", "a table is a term"],
)
def test_other_rotations_stay_with_inductor(function):
    assert edited(rotary_embedding, trace(function, [torch.randn(2, 8, 8), torch.randn(8, 8)])) == 0


def test_one_kernel_serves_a_range(device):
    shapes = [("batch", "length", 3, 16), ("length", 16)]
    module = traced(turned, shapes, device, batch=3, length=29)
    assert edited(rotary_embedding, module) == 1
    with variants() as seen:
        for batch, length in ((2, 3), (2, 3), (16, 16), (1, 5), (4, 1), (3, 23)):
            inputs = drawn(shapes, device, {"batch": batch, "length": length})
            assert_close(module(*inputs), turned(*inputs))
    assert len(seen) == 1
