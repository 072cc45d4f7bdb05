import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernelopt.rules.algebra import sum_through_linear
from tests.compiler.replay import graphs_of, loaded
from tests.rules.contexts import context
from tests.rules.rewrites import SLOW, proposed, rewritten

STEPS = (
    lambda y, bias: y * -1.5,
    lambda y, bias: y / 4,
    lambda y, bias: -y,
    lambda y, bias: y + bias,
    lambda y, bias: bias + y,
    lambda y, bias: y - bias,
    lambda y, bias: y.clone(),
)


def operands(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in ((6, 4), (4, 4), (4,))]


@pytest.mark.parametrize("seed", range(60))
def test_random_cases_match_float64(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [draw.randint(1, 5) for _ in range(draw.randint(2, 4))]
    dims = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    axes, transposed = draw.sample(range(len(shape)), len(shape)), draw.random() < 0.4
    shape[axes[dims[0]] if transposed else dims[0]] += 1  # a sum of one term is left alone
    dims = [dim - draw.choice((0, len(shape))) for dim in dims]
    depth, columns = draw.randint(1, 9), shape[-1]
    steps, reduce = draw.choices(STEPS, k=draw.randint(0, 3)), draw.choice((torch.sum, torch.mean))
    keepdim, biased = draw.random() < 0.5, draw.random() < 0.7

    def function(x, weight, bias, extra):
        y = F.linear(x, weight, bias if biased else None)
        for step in steps:
            y = step(y, extra)
        return reduce(y.permute(axes) if transposed else y, dims, keepdim)

    shapes = [(*shape[:-1], depth), (columns, depth), (columns,), draw.choice([(), (1,), (columns,), (1, columns)])]
    module = rewritten([sum_through_linear], function, [torch.randn(size) for size in shapes], ms=0)
    inputs = [torch.randn(size) for size in shapes]
    assert_close(module(*inputs).double(), function(*(value.double() for value in inputs)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: (x @ w).sum(),
        lambda x, w, b: (x @ w + b).view(2, 3, 4).mean(1),
        lambda x, w, b: (x @ w).unsqueeze(0).sum(-1),
        lambda x, w, b: (x.t().t() @ w.t()).sum(1),
        lambda x, w, b: (b.expand(6, 4) @ w).sum(0),
        lambda x, w, b: (x @ w).expand(6, 4).sum(1),
        lambda x, w, b: (x @ w + b).t().sum(0),
        lambda x, w, b: (x @ w + b).view(2, 3, 4).transpose(0, 1).sum(0),
        lambda x, w, b: ((x @ w).view(1, 2, 3, 4).permute(3, 1, 0, 2) * 2).mean((1, 2), keepdim=True),
        lambda x, w, b: (w @ w).t().sum(1),
        lambda x, w, b: (w @ w).sum(0),
        lambda x, w, b: (x[:1] @ w + x[1:2] @ w).sum(1),
        lambda x, w, b: ((x @ w).sum(0, keepdim=True) @ w).sum(1),
        lambda x, w, b: ((x @ w) * b).sum(1),
        lambda x, w, b: (w @ w + b[:, None]).sum(1),
        lambda x, w, b: ((w @ w).t() + b).sum(1),
        lambda x, w, b: (w @ w).t().reshape(2, 2, 4).sum(0),
        lambda x, w, b: (x @ w).add(b, alpha=2).sum(1),
        lambda x, w, b: torch.addmm(b, x, w, beta=2).sum(1),
    ],
)
def test_the_rule_looks_through_views_factors_and_offsets(function):
    inputs = operands()
    assert_close(rewritten([sum_through_linear], function, inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w, b: (x @ w).relu().sum(1), id="nonlinearity"),
        pytest.param(lambda x, w, b: ((y := x @ w).sum(1), y), id="second reader"),
        pytest.param(lambda x, w, b: ((y := x @ w) * y).sum(1), id="square"),
        pytest.param(lambda x, w, b: (2 / (x @ w)).sum(1), id="reciprocal"),
        pytest.param(lambda x, w, b: (x @ w).div(2, rounding_mode="floor").sum(1), id="rounded division"),
        pytest.param(lambda x, w, b: (x @ w + x).sum(1), id="residual"),
        pytest.param(lambda x, w, b: ((w @ w + b) * b[:, None]).sum(), id="terms for both rows and columns"),
        pytest.param(lambda x, w, b: ((x @ w) * x).sum(1), id="factor for each element"),
        pytest.param(lambda x, w, b: torch.addmm(b, x, w, beta=0).sum(1), id="ignored bias"),
        pytest.param(lambda x, w, b: (x.view(2, 3, 4) @ w.view(2, 4, 2)).sum(0), id="batch with a weight each"),
        pytest.param(lambda x, w, b: (x @ w).view(4, 6).sum(1), id="rows mixed with columns"),
        pytest.param(lambda x, w, b: (x @ w).expand(2, 6, 4).sum(0), id="repeated"),
        pytest.param(lambda x, w, b: (x @ w).half().sum(1), id="cast"),
        pytest.param(lambda x, w, b: (x @ w).amax(1), id="maximum"),
        pytest.param(lambda x, w, b: (x.long() @ w.long()).sum(1), id="integers"),
        pytest.param(lambda x, w, b: (x[:1] @ w).sum(0), id="one term"),
        pytest.param(lambda x, w, b: (x[:0] @ w).sum(0), id="empty"),
    ],
)
def test_the_rule_does_not_fire(function):
    assert proposed(sum_through_linear, function, operands()) == []


def test_a_half_precision_mean_over_many_rows_does_not_overflow():
    a, b = torch.full((4096, 2), 100.0).half(), torch.ones(2, 3).half()
    result = rewritten([sum_through_linear], lambda x, w: (x @ w).mean(0), [a, b])(a, b)
    assert result.tolist() == [200, 200, 200]


class Summed(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(-1)


@torch.no_grad()
def test_the_replayed_edit_has_no_product_and_follows_new_weights():
    model, x = Summed(4, 3).eval(), torch.randn(2, 5, 4)
    (proposal,) = sum_through_linear.propose(context(graphs_of(model, x), hardware=SLOW))
    module = loaded(model, [proposal.edit], x)
    assert_close(module(x), model(x))
    assert module.forward.backend.programs[0].graph.of_kind("mm", "addmm") == []
    model.weight.neg_()
    assert_close(module(x), model(x))


@pytest.mark.parametrize(("columns", "compiles"), [(40, False), (67, False), (128, True)])
def test_many_terms_keep_their_mean_and_their_infinities(columns, compiles):
    def function(x, weight):
        return F.linear(x, weight).mean(-1)

    x, weight = torch.randn(8, 24), torch.randn(columns, 24)
    weight[:, :2], weight[-1, 1] = 1, -1
    x[0, 0] = x[1, 1] = math.inf
    module = rewritten([sum_through_linear], function, [x, weight], ms=0)
    ours = (torch.compile(module) if compiles else module)(x, weight)
    assert_close(ours, function(x, weight), equal_nan=True)
    assert ours[0].isinf() and ours[1].isnan()
