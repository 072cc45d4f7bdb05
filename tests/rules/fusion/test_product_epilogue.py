import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import two_term_matmul
from kernelopt.verify.static import objection
from tests.rules.contexts import GPU, context
from tests.rules.measured import on_gpu
from tests.rules.rewrites import signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

# Slow memory and slower fp32 units make the split, and fusion, pay on tiny tensors.
SLOW = replace(GPU, capability=(8, 0), bytes_per_ms=1e4, flops_per_ms={"float32": 1.0, "half": 6e11})


def proposed(module, hardware=SLOW, ms=1.0):
    return list(two_term_matmul.propose(context([on_gpu(describe(module))], hardware=hardware, ms=ms)))


def left_by_fusion(function, inputs):
    """Apply the fused edit, compare with float64, and give the kinds of the ATen ops that still compute."""
    module = trace(function, inputs)
    edit = proposed(module)[-1].edit
    assert objection(edit, "replace") is None
    apply_edit(module, edit, edit.sites_in(on_gpu(describe(module))))
    exact = function(*(value.double().cpu() for value in inputs))
    assert_close(module(*inputs), exact, check_dtype=False, check_device=False, equal_nan=True, rtol=2e-5, atol=2e-5)
    moves = ("t", "view", "expand", "_unsafe_view", "permute", "clone")
    return [op.kind for op in describe(module).ops if op.target.startswith("aten.") and op.kind not in moves]


@pytest.mark.parametrize("seed", range(4))
def test_a_feed_forward_block_on_random_shapes_becomes_two_calls(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leading = [draw.randint(2, 9) for _ in range(draw.randint(1, 3))]
    narrow, wide = draw.randint(2, 20), draw.randint(21, 140)
    activation = draw.choice([F.gelu, F.silu, F.relu, torch.tanh])

    def function(x, up, bias, gain, down):
        return F.linear(activation(F.linear(x, up, bias) * gain), down / wide)

    inputs = signed((*leading, narrow), (wide, narrow), (wide,), (wide,), (narrow, wide), device=device)
    assert left_by_fusion(function, inputs) == ["div"]


def test_repaired_tiles_get_the_epilogue_too(device):
    a, b, gain = signed((2, 5, 7), (2, 7, 3), (3,), device=device)
    a[1, 0, 0] = torch.inf
    assert left_by_fusion(lambda a, b, gain: (a @ b * gain).sigmoid(), [a, b, gain]) == []


def batch_norm(y, c):
    return F.batch_norm(y, c, c * c + 1, c, c)


@pytest.mark.parametrize(
    ("shape", "tail", "left"),
    [
        pytest.param((6, 4), batch_norm, ["mul", "add"], id="norm of columns"),
        pytest.param((2, 6, 4), batch_norm, None, id="norm of rows"),
        pytest.param((6, 4), lambda y, c: y * c[:, None], None, id="a value for each row"),
        pytest.param((6, 4), lambda y, c: y.view(4, 9).relu(), None, id="other columns"),
        pytest.param((6, 4), lambda y, c: (y.relu(), y), None, id="second reader"),
        pytest.param((6, 4), lambda y, c: y.relu().sum(0), None, id="free in the reader's kernel"),
        pytest.param((6, 4), lambda y, c: y.relu().T, [], id="transposed after"),
        pytest.param((6, 4), lambda y, c: y.triu().relu(), None, id="triangle"),
    ],
)
def test_only_exact_epilogues_that_spare_a_pass_are_fused(device, shape, tail, left):
    def function(x, weight, c):
        return tail(F.linear(x, weight), c)

    inputs = signed(shape, (6, 4), (6,), device=device)
    if left is None:
        assert [each.edit.name for each in proposed(trace(function, inputs))] == ["two-term matmul"]
    else:
        assert left_by_fusion(function, inputs) == left


def large(a, b):
    return trace(lambda a, b: (a @ b).relu(), [torch.empty(shape, device="meta") for shape in (a, b)])


def test_on_hopper_fusion_adds_to_tma_and_is_measured_beside_the_plain_products():
    _, with_tma, fused = proposed(large((4096, 4096), (4096, 4096)), GPU)
    assert fused.edit.patterns[0].constants["tma"]
    assert fused.saving_ms - with_tma.saving_ms == pytest.approx(0.047, abs=0.001)


def test_no_fusion_for_a_split_k_or_a_negligible_pass():
    assert len(proposed(large((512, 65536), (65536, 512)), GPU, ms=0.1)) == 2
    assert len(proposed(large((4096, 4096), (4096, 4096)), GPU, ms=100)) == 2
