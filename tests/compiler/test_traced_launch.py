import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from kernelopt.compiler.graph_edit import EditError
from tests.compiler.traced_cases import fused_linear, sigmoid_attention, strided_product, traced
from tests.kernels.test_varying_sizes import (
    attention,
    convolution,
    normed_sum,
    rotation,
    scanned_rows,
    two_term_attention,
)

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


@pytest.mark.parametrize(
    "case", [fused_linear, attention, convolution, scanned_rows, two_term_attention, normed_sum, rotation]
)
def test_one_trace_of_the_launches_serves_other_sizes(case, device):
    graph, broken = traced(case, device)
    assert broken is None
    torch.manual_seed(0)
    expected = case(lambda *shape: torch.randn(shape, device=device), 2, 9)[1]()
    torch.manual_seed(0)
    assert_close(graph(2, 9), expected, equal_nan=True, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("make_case", [sigmoid_attention, strided_product])
def test_a_launch_that_a_rule_composes_is_traced(make_case, device):
    case = make_case()
    graph, _ = traced(case, device)
    torch.manual_seed(0)
    expected = case(lambda *shape: torch.randn(shape, device=device), 2, 9)[1]()
    torch.manual_seed(0)
    assert_close(tree_leaves(graph(2, 9))[0].reshape(expected.shape), expected, rtol=1e-4, atol=2e-4)


def test_tritons_compiler_takes_the_flat_kernels_and_torch_sees_only_their_true_writes(run_uninterpreted):
    printed = run_uninterpreted("tests.compiler.traced_cases")
    matmul = ["split_kernel 2 of 3", "split_kernel 2 of 3", "product_kernel 2 of 8", "repair_kernel 1 of 6"]
    rows = ["bias_kernel 3 of 5", "key_norm_kernel 1 of 2", "repair_kernel 1 of 8"]
    folded = ["filters_kernel 2 of 4", "folded_rows_kernel 1 of 3", "tiled_kernel 1 of 11"]
    norm = ["filters_kernel 2 of 4", "rows_kernel 1 of 3", "tiled_kernel 3 of 12", "moments_kernel 2 of 4"]
    norm += ["normalize_kernel 1 of 4", "taps_kernel 1 of 2", "windows_kernel 1 of 4"]
    operands = ["filters_kernel 2 of 4", "rows_kernel 1 of 3"]
    volumes = [*operands, "tiled_kernel 1 of 10", *operands, *["tiled_kernel 1 of 11"] * 2]
    mean = ["filters_kernel 1 of 3", "tiled_kernel 1 of 8", "moments_kernel 1 of 2"]
    passes = ["residual_norm_kernel 1 of 4", "rotary_kernel 1 of 4"]
    pointwise = ["block_kernel 3 of 5", "pointwise_kernel 1 of 6", "pointwise_repair_kernel 1 of 5"]
    strided = ["strided_product_kernel 1 of 4"]
    assert printed.splitlines() == [*matmul, *rows, *folded, *norm, *volumes, *mean, *passes, *pointwise, *strided]


@triton.jit
def _fill(out, COUNT: tl.constexpr):
    tl.store(out, COUNT)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, count: _fill[(1,)](x, count), "compiled for a value that varies"),
        (lambda x, count: _fill[(1,)](x, 1, num_ctas=2), "does not launch kernels with num_ctas"),
    ],
)
def test_a_launch_that_a_graph_cannot_hold_is_refused(launch, message, device):
    with pytest.raises(EditError, match=message):
        traced(lambda new, batch, length: launch(new(1), batch), device)
