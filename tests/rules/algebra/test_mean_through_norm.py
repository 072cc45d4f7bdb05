import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.preconditions import conditions_of
from kernelopt.rules.algebra import mean_through_norm
from tests.rules.rewrites import assert_as_accurate, kinds, proposed, rewritten, signed

SHAPES = [(3, 6, 5, 7), (6,), (6,)]


def pooled(x, gain, shift):
    return F.group_norm(x, 2, gain, shift).mean((2, 3))


@pytest.mark.parametrize(
    "function",
    [
        pooled,
        lambda x, gain, shift: F.adaptive_avg_pool2d(F.group_norm(x, 3, gain, eps=0.5), 1),
        lambda x, gain, shift: F.group_norm(x.flatten(2), 1, bias=shift).mean(-1, keepdim=True),
        lambda x, gain, shift: F.group_norm(x, 2, gain, shift).mean((3, 1, 2)),
        lambda x, gain, shift: F.group_norm(x, 3).mean((0, 2, 3)),
    ],
)
def test_a_mean_of_a_group_norm_matches_float64(function):
    module = rewritten([mean_through_norm], function, signed(*SHAPES))
    assert "native_group_norm" not in kinds(module)
    assert_as_accurate(module, function, SHAPES)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", range(3))
def test_infinities_and_nans_reach_what_they_reach_in_eager(place, value):
    inputs = signed(*SHAPES)
    inputs[place].view(-1)[1] = value
    assert_close(rewritten([mean_through_norm], pooled, inputs)(*inputs), pooled(*inputs), equal_nan=True)


@pytest.mark.parametrize(("value", "holds"), [(3.0, True), (math.inf, False)])
def test_a_call_with_an_infinite_gain_is_left_to_the_model(value, holds):
    module = trace(pooled, inputs := signed(*SHAPES))
    edit = proposed(mean_through_norm, pooled, inputs)[0].edit
    (condition,) = conditions_of(module, edit, edit.sites_in(describe(module)))
    inputs[1][1] = value
    assert bool(condition(*inputs)[0]) == holds


@pytest.mark.parametrize(
    "tail",
    [
        pytest.param(lambda y: y.mean(3), id="part of the image"),
        pytest.param(lambda y: y.relu().mean((2, 3)), id="an activation between"),
        pytest.param(lambda y: y.mean((2, 3), dtype=torch.float64), id="another type"),
        pytest.param(lambda y: y - y.mean((2, 3), keepdim=True), id="a second reader"),
    ],
)
def test_other_readers_of_a_norm_stay(tail):
    assert proposed(mean_through_norm, lambda x: tail(F.group_norm(x, 2)), signed(SHAPES[0])) == []
