"""The kernels that `sum_through_linear` uses on a GPU, for a mean over all of a layer's outputs."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from triton.runtime.autotuner import Autotuner

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import replacement
from kernelopt.rules.algebra import sum_through_linear
from tests.kernels.product_cases import on_gpu
from tests.rules.contexts import context
from tests.rules.rewrites import SLOW

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def edit_for(function, inputs):
    graph = on_gpu(describe(trace(function, inputs)))
    (proposal,) = sum_through_linear.propose(context([graph], hardware=SLOW))
    return proposal.edit, graph


def replaced(function, x, weight, *others):
    edit, graph = edit_for(function, [x, weight, *others])
    (site,) = edit.sites_in(graph)
    assert edit.entry == "mean_of_outputs"
    return replacement(edit, site)(x.flatten(0, -2), weight.T, *others[: len(site.inputs) - 2])[0]


@pytest.fixture(autouse=True)
def any_configuration(monkeypatch, request):
    draw = random.Random(request.node.name)
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [draw.random()])


SPELLINGS = [
    lambda x, w, b, c: F.linear(x, w).sum(-1, keepdim=True) * 0.75,
    lambda x, w, b, c: (F.linear(x, w, b) / 0.07).mean(-1),
    lambda x, w, b, c: (2 - (F.linear(x, w, b) * -3 - c)).sum(-1) + 1,
]


@pytest.mark.parametrize("seed", range(9))
def test_random_cases_match_float64(seed, device):
    draw, function = random.Random(seed), SPELLINGS[seed % 3]
    dtype = torch.float16 if seed > 5 else torch.float32
    rows, depth, outputs = draw.choice([(3,), (2, 5), (17,)]), draw.choice([7, 33, 70]), draw.choice([5, 130, 1100])
    shapes = (*rows, depth), (outputs, depth), (outputs,), draw.choice([(), (outputs,)])
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    truth, ours = function(*(each.double() for each in inputs)), replaced(function, *inputs)
    assert ours.dtype == dtype
    assert (ours.view_as(truth) - truth).abs().max() <= 8 * torch.finfo(dtype).eps * truth.abs().max()


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e37])
@pytest.mark.parametrize("place", [0, 1])
def test_infinities_and_huge_values_come_out_as_the_models(place, value, is_positive, device):
    def function(x, weight):
        return F.linear(x, weight).mean(-1)

    inputs = [torch.randn(shape, device=device) * 1e-3 for shape in ((4, 9), (50, 9))]
    inputs = [each.abs() for each in inputs] if is_positive else inputs
    inputs[place][slice(None) if place and value == 1e37 else 1, 2] = value
    assert_close(replaced(function, *inputs), function(*inputs), equal_nan=True, rtol=1e-4, atol=1e-9)


def test_a_subnormal_mean_keeps_its_digits(device):
    def function(x, weight):
        return F.linear(x, weight).sum(-1)

    x, weight = torch.randn(4, 9, device=device) * 1e37, torch.randn(500, 9, device=device) * 1e-43
    assert_close(replaced(function, x, weight), function(x.double(), weight.double()).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: (F.linear(x, w) * b).sum(1),
        lambda x, w, b: F.linear(x, w, b).sum(0),
        lambda x, w, b: F.linear(x, w, b).view(6, 2, 4).sum(1),
        lambda x, w, b: (x @ w).sum(1),
        lambda x, w, b: F.linear(x[::2], w).sum(1),
        lambda x, w, b: F.linear(x, w).view(2, 3, 8).sum(2).t().contiguous() * 2,
    ],
)
def test_other_sums_stay_in_plain_torch(function):
    assert edit_for(function, [torch.randn(6, 8), torch.randn(8, 8), torch.randn(8)])[0].entry == "summed_product"
