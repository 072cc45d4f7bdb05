"""The rule that runs a residual sum with its norm."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.rules.fusion import residual_norm
from tests.kernels.step_cases import rms
from tests.kernels.variants import variants
from tests.rules.fusion.test_product_groups import assert_as_accurate
from tests.rules.fusion.test_rotary_embedding import edited
from tests.rules.ranges import drawn, traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NORMS = [
    lambda x, gain: F.layer_norm(x, gain.shape, gain, gain),
    lambda x, gain: F.layer_norm(x, gain.shape),
    lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    rms,
]


def two_blocks(norm):
    """The first sum is read again, and the second is not."""

    def function(x, y, gain):
        total = x + y
        return norm(total, gain), norm(y + total, gain)

    return function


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


@pytest.mark.parametrize("shape", [(), (40,)])
def test_a_single_number_and_a_gain_that_is_the_sum_stay_with_inductor(shape):
    module = trace(lambda x, y: rms(total := x + y, total), [torch.randn(shape), torch.randn(shape)])
    edited(residual_norm, module)
    assert describe(module).of_kind("mul")


def test_one_set_of_kernels_serves_a_range_and_stores_only_the_sum_that_is_read(device):
    function, shapes = two_blocks(rms), [("batch", "length", 48)] * 2 + [(48,)]
    module = traced(function, shapes, device, batch=3, length=29)
    assert edited(residual_norm, module) == 2
    with variants() as seen:
        for batch, length in ((2, 3), (2, 3), (16, 16), (1, 5), (4, 1), (3, 23)):
            inputs = drawn(shapes, device, {"batch": batch, "length": length})
            assert_close(module(*inputs), function(*inputs))
    assert len(seen) == 2
