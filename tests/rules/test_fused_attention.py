import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.rules import fused_attention
from tests.rules.rewrites import assert_as_accurate, kinds, proposed, rewritten, signed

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


@pytest.mark.parametrize("value", [-math.inf, LOWEST])
@pytest.mark.parametrize("added", [False, True])
def test_the_mask_is_live_and_fully_masked_rows_keep_their_result(value, added):
    def function(q, k, v, hidden):
        scores = q @ k.mT * 0.5
        scores = scores + torch.where(hidden, value, 0.0) if added else scores.masked_fill(hidden, value)
        return scores.softmax(-1) @ v

    inputs = signed(*HEADS)
    module = rewritten([fused_attention], function, [*inputs, torch.ones(12, 12).triu(1).bool()])
    hidden = torch.rand(12, 12) < 0.5
    hidden[3] = True
    assert_close(module(*inputs, hidden), function(*inputs, hidden), equal_nan=True)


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
