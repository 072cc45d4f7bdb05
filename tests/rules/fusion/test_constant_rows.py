"""Every fused layer norm on rows that hold one value, where a tiny epsilon magnifies any rounding in the mean."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import few_rows, residual_norm, two_term_groups
from tests.kernels.product_cases import AMPERE
from tests.rules.contexts import context
from tests.rules.measured import on_gpu

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def projected(x, residual, gain, weight):
    return F.linear(F.layer_norm(x + residual, gain.shape, gain, gain, 1e-12), weight)


@pytest.mark.parametrize(("rule", "rows"), [(residual_norm, 16), (two_term_groups, 64), (few_rows, 16), (few_rows, 1)])
@pytest.mark.parametrize("width", [48, 112])
def test_a_constant_row_is_normed_to_the_shift(rule, rows, width, device):
    torch.manual_seed(0)
    gain, weight = torch.randn(width, device=device), torch.randn(32, width, device=device)
    x = torch.empty(rows, width, device=device)
    module = trace(projected, inputs := [x, torch.zeros_like(x), gain, weight])
    edit = next(rule.propose(context([graph := on_gpu(describe(module))], hardware=AMPERE))).edit
    apply_edit(module, edit, edit.sites_in(graph))
    assert not describe(module).of_kind("native_layer_norm")
    for values in (10 * torch.randn(max(rows, 16), 1, device=device)).split(rows):
        x.copy_(values)
        assert_close(module(*inputs), F.linear(gain, weight).expand(rows, -1), atol=1e-4, rtol=1e-4)
