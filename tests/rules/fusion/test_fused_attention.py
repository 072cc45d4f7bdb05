import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import fused_attention
from kernelopt.verify.static import objection
from tests.rules.contexts import context
from tests.rules.measured import on_gpu
from tests.rules.rewrites import SLOW, assert_as_accurate, kinds, proposed, rewritten, signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
LOWEST = torch.finfo(torch.float32).min
HEADS = [(2, 3, 12, 4)] * 3


@pytest.mark.parametrize("seed", range(8))
def test_random_cases_match_float64(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]
    rows, columns, depth = draw.randint(2, 9), draw.randint(12, 20), draw.randint(2, 5)
    steps = [lambda s, m: s / math.sqrt(depth), lambda s, m: m + s, lambda s, m: s.masked_fill(m > 1, -math.inf)]
    steps = draw.sample(steps, draw.randint(0, 3))

    def function(v, q, k, mask):
        scores = q @ k.mT
        for step in steps:
            scores = step(scores, mask)
        return F.dropout(scores.softmax(-1), 0.5, training=False) @ v

    mask = draw.choice([(columns,), (rows, columns)])
    shapes = [(*batch, columns, depth), (*batch, rows, depth), (*batch, columns, depth), mask]
    module = rewritten([fused_attention], function, signed(*shapes))
    assert {"bmm", "mm", "_softmax"}.isdisjoint(kinds(module))
    assert_as_accurate(module, function, shapes)


@pytest.fixture(params=["masked_attention", "gpu_attention"])
def fused(request, device):
    """Rewrites a function with one of the two replacements. The result takes and gives tensors on the host."""
    is_gpu = request.param == "gpu_attention"
    place = device if is_gpu else "cpu"

    def rewrite(function, inputs):
        module = trace(function, [value.to(place) for value in inputs])
        graph = on_gpu(describe(module)) if is_gpu else describe(module)
        (proposal,) = fused_attention.propose(context([graph], hardware=SLOW))
        assert objection(proposal.edit, "replace") is None
        apply_edit(module, proposal.edit, proposal.edit.sites_in(graph))
        assert "_softmax" not in kinds(module) and not (is_gpu and "transpose" in kinds(module)[-3:])
        return lambda *values: module(*(value.to(place) for value in values)).cpu()

    return rewrite


def masked(value, added=False):
    def function(q, k, v, hidden):
        scores = q @ k.mT * 0.5
        scores = scores + torch.where(hidden, value, 0.0) if added else scores.masked_fill(hidden, value)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    return function


def causal(length):
    return torch.ones(length, length).triu(1).bool()


@pytest.mark.parametrize(
    ("value", "added"), [(-math.inf, False), (-math.inf, True), (LOWEST, False), (LOWEST, True), (-1e9, False)]
)
def test_the_mask_is_live_and_fully_masked_rows_keep_their_result(value, added, fused):
    function, inputs = masked(value, added), signed(*[(1, 2, 37, 8)] * 3)
    module = fused(function, [*inputs, causal(37)])
    hidden = torch.rand(37, 37) < 0.5
    hidden[3] = True
    assert_close(module(*inputs, hidden), function(*inputs, hidden), equal_nan=True)


@pytest.mark.parametrize(("value", "added"), [(-math.inf, False), (-1e9, False), (LOWEST, False), (-math.inf, True)])
@pytest.mark.parametrize("operand", range(3), ids="qkv")
def test_any_value_reaches_the_outputs_that_it_reaches_in_the_model(operand, value, added, fused):
    """Each head has another odd value, at a place that only some queries see. The last head has none."""
    odd = torch.tensor([math.nan, math.inf, -math.inf, 3e38, 1e12])
    function, inputs = masked(value, added), [*signed(*[(2, 3, 20, 8)] * 3), causal(20)]
    inputs[operand].view(6, 20, 8)[:5, 11, 2] = odd
    assert_close(fused(function, inputs)(*inputs), function(*inputs), equal_nan=True, rtol=1e-4, atol=1e-5)


def test_padding_of_nan_is_ignored_under_masks_of_different_shapes(fused):
    def function(q, k, v, unused, bias):
        return ((q @ k.mT + bias).masked_fill(unused, -1e5) / 3).softmax(-1) @ v

    q, k, v, bias = signed((2, 2, 5, 72), (2, 2, 70, 72), (2, 2, 70, 72), (2, 5, 70))
    unused = torch.arange(70) >= torch.tensor([30, 70]).view(2, 1, 1, 1)
    k[0, :, 30:] = math.nan
    inputs = q, k, v, unused, bias
    assert_close(fused(function, inputs)(*inputs), function(*inputs), rtol=1e-4, atol=1e-5)


def test_a_query_whose_scores_are_all_minus_infinity_gives_nan_with_no_mask(fused):
    def function(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    q, k, v = signed(*[(12, 8)] * 3)
    q[4, 0], k[:, 0] = math.inf, -1
    assert_close(fused(function, [q, k, v])(q, k, v), function(q, k, v), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_causal_attention_on_a_gpu_hides_only_what_the_model_hides(dtype, fused):
    function = masked(-math.inf)
    q, k, v = (part.to(dtype).transpose(1, 2) / 3 for part in signed(*[(2, 1100, 3, 96)] * 3))
    k[0, 1, 700], k[1, 2, 1099, 5] = math.nan, math.inf
    exact = function(q.double(), k.double(), v.double(), causal(1100))
    out = fused(function, [q, k, v, causal(1100)])(q, k, v, causal(1100))
    assert_close(out.double(), exact, equal_nan=True, rtol=0, atol=1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
        lambda q, k, v: (q @ q.mT).softmax(-1) @ q,
        lambda q, k, v: (q @ k[:1].mT).softmax(-1) @ v[:, :1],
    ],
)
def test_other_spellings(function):
    inputs = signed(*HEADS)
    assert_close(rewritten([fused_attention], function, inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda s, v: s.softmax(-2) @ v, id="another dimension"),
        pytest.param(lambda s, v: ((p := s.softmax(-1)) @ v, p), id="second reader"),
        pytest.param(lambda s, v: s.tanh().softmax(-1) @ v, id="nonlinearity"),
        pytest.param(lambda s, v: (s * v[..., :1]).softmax(-1) @ v, id="factor for each row"),
        pytest.param(lambda s, v: s.softmax(-1).mT @ v, id="transposed"),
        pytest.param(lambda s, v: s.masked_fill(v[..., :1] > 0, -5.0).softmax(-1) @ v, id="mild fill"),
        pytest.param(lambda s, v: F.dropout(s.softmax(-1), 0.5) @ v, id="live dropout"),
    ],
)
def test_the_rule_does_not_fire(function):
    assert proposed(fused_attention, lambda q, k, v: function(q @ k.mT, v), signed(*HEADS)) == []
