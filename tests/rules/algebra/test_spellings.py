"""Each algebraic rule fires, and is as accurate, however its identity is spelt, and leaves near misses alone."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from kernelopt.rules.algebra import (
    batch_products,
    cheaper_mish,
    diagonal_product,
    hoist_recurrence,
    pool_through_layer,
    scale_into_weights,
    sum_through_convolution,
    sum_through_linear,
)
from tests.rules.contexts import GPU, call
from tests.rules.rewrites import assert_as_accurate, kinds, proposed, rewritten, signed

# x @ w.t(), for an x of any rank.
PRODUCTS = (
    F.linear,
    lambda x, w: x @ w.t(),
    lambda x, w: torch.einsum("...i,oi->...o", x, w),
    lambda x, w: torch.einsum("oi,...i->...o", w, x),
    lambda x, w: torch.matmul(w, x.mT).mT,
    lambda x, w: torch.mm(x.flatten(0, -2), w.permute(1, 0)).unflatten(0, x.shape[:-1]),
    lambda x, w: torch.bmm(x.reshape(2, -1, x.shape[-1]), w.t().expand(2, -1, -1)).view(*x.shape[:-1], -1),
)
# `c` has a value for each channel, shaped to broadcast.
SCALES = (
    lambda y, c: y * -1.5,
    lambda y, c: y / 3,
    lambda y, c: -y,
    lambda y, c: c * y,
    lambda y, c: y * c.expand_as(y),
    lambda y, c: y / (c * c + 1),
    lambda y, c: c.flatten()[0] * y,
    lambda y, c: y * torch.tensor(3),
    lambda y, c: 2 - y,
    lambda y, c: c - y,
    lambda y, c: torch.add(c, y, alpha=0.5),
    lambda y, c: torch.rsub(y, c, alpha=2),
    lambda y, c: F.batch_norm(y.movedim(-c.ndim, 1), *(v := c.flatten(), v * v + 1, -v, v)).movedim(1, -c.ndim),
)
OTHER_STEPS = (
    lambda y, c: y + 2,
    lambda y, c: y.sub(2, alpha=3),
    lambda y, c: c + y,
    lambda y, c: y.sub(c, alpha=2),
    lambda y, c: y - c.flatten()[1],
    lambda y, c: F.dropout(y, 0.5, training=False).clone(),
    lambda y, c: y.to(y.dtype, copy=True),
    lambda y, c: (y.flatten(1) + 1).view(y.shape),
    lambda y, c: (y.transpose(0, -1) - 1).transpose(0, -1),
)
# Each breaks every identity here.
MISSES = {
    "nonlinearity": lambda y, c: (y * 2 + c).tanh(),
    "second reader": lambda y, c: y + y.amax(),
    "factor along another dimension": lambda y, c: (y + c) * torch.arange(2.0).view(2, *[1] * (y.ndim - 1)),
    "divisor": lambda y, c: c / y,
    "rounding": lambda y, c: y.half().float(),
    "infinite factor": lambda y, c: y * math.inf,
}


def count(y, dims):
    return math.prod(y.shape[dim] for dim in dims)


def one_by_one(y, dims):
    for dim in dims:
        y = y.sum(dim, keepdim=True) * 0.5 + 1
    return y


SUMS = (
    lambda y, dims: y.sum(dims),
    lambda y, dims: y.mean(dims, keepdim=True),
    lambda y, dims: y.sum(dims) / count(y, dims),
    lambda y, dims: y.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1).mean(0),
    lambda y, dims: y.permute(*range(y.ndim)[::-1]).sum([-1 - dim for dim in dims]),
    one_by_one,
)
# Along the last dimension, whose length is a multiple of 4.
POOLS = (
    lambda y: F.avg_pool1d(y.flatten(0, -2), 4),
    lambda y: F.adaptive_avg_pool1d(y.flatten(0, -2), y.shape[-1] // 4),
    lambda y: y.unflatten(-1, (-1, 4)).mean(-1),
    lambda y: y.unflatten(-1, (-1, 2, 2)).sum(-1).sum(-1) / 4,
    lambda y: F.avg_pool1d(y.unflatten(-1, (-1, 2)).mean(-1).flatten(0, -2) + 1, 3, 2),
    lambda y: F.avg_pool1d(y.flatten(0, -2), 3).t(),
)
IMAGES = [(2, 2, 8, 18), (8, 2, 3, 3), (8, 1, 1)]
LAUNCH_BOUND = {"hardware": GPU, "ms": 0.01}


@pytest.fixture
def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def turn(options, seed):
    """Consecutive seeds go through all the options."""
    return options[seed % len(options)]


def linear_shapes(draw):
    return [(*draw.choice([(32,), (2, 16), (2, 4, 4)]), 3), (16, 3), (16,)]


def chained(layer, steps, last):
    def function(x, weight, vector):
        y = layer(x, weight)
        for step in steps:
            y = step(y, vector)
        return last(y)

    return function


def some_steps(draw, seed):
    return draw.sample([turn(SCALES, seed), turn(OTHER_STEPS, seed), draw.choice(SCALES + OTHER_STEPS)], 3)


def check(rule, function, shapes, **setting):
    module = rewritten([rule], function, signed(*shapes), **setting)
    assert_as_accurate(module, function, shapes)
    return kinds(module)


@pytest.mark.parametrize("seed", range(14))
def test_sums_after_a_product(draw, seed):
    shapes = linear_shapes(draw)
    dims = sorted(draw.sample(range(len(shapes[0])), draw.randint(1, 2)))
    steps = [lambda y, c: y + c, *some_steps(draw, seed)]
    check(sum_through_linear, chained(turn(PRODUCTS, seed), steps, lambda y: turn(SUMS, seed)(y, dims)), shapes)


@pytest.mark.parametrize("dims", [(1,), (2,), (0, 2)])
def test_sums_after_a_batch_of_products_with_a_weight_each(dims):
    function = chained(torch.bmm, [lambda y, c: y * c + 1], lambda y: y.sum(dims))
    check(sum_through_linear, function, [(2, 5, 3), (2, 3, 4), (4,)])


@pytest.mark.parametrize("seed", range(6))
def test_sums_after_a_convolution(draw, seed):
    dims = sorted(draw.sample([1, 2, 3], draw.randint(1, 3)))
    function = chained(F.conv2d, some_steps(draw, seed + 7), lambda y: turn(SUMS, seed)(y, dims))
    check(sum_through_convolution, function, IMAGES)


@pytest.mark.parametrize("seed", range(12))
def test_pools(draw, seed):
    layer, shapes = (turn(PRODUCTS, seed + 1), linear_shapes(draw)) if seed < len(POOLS) else (F.conv2d, IMAGES)
    function = chained(layer, [lambda y, c: y + c, *some_steps(draw, seed)], turn(POOLS, seed))
    assert not any("pool" in kind for kind in check(pool_through_layer, function, shapes))


@pytest.mark.parametrize("seed", range(9))
def test_scales(draw, seed):
    layer, shapes = (PRODUCTS[seed], linear_shapes(draw)) if seed < len(PRODUCTS) else (F.conv2d, IMAGES)
    function = chained(layer, [*some_steps(draw, seed + 5), lambda y, c: y * c], lambda y: y)
    check(scale_into_weights, function, shapes, mode="eager")


@pytest.mark.parametrize("miss", MISSES)
@pytest.mark.parametrize(
    ("rule", "layer", "last", "shapes"),
    [
        (sum_through_linear, PRODUCTS[2], torch.sum, [(2, 16, 3), (16, 3), (16,)]),
        (sum_through_convolution, F.conv2d, torch.sum, IMAGES),
        (pool_through_layer, F.conv2d, POOLS[2], IMAGES),
        (scale_into_weights, F.conv2d, torch.neg, IMAGES),
    ],
)
def test_near_misses_after_a_layer(rule, layer, last, shapes, miss):
    assert proposed(rule, chained(layer, [MISSES[miss]], last), signed(*shapes)) == []


@pytest.mark.parametrize("seed", range(len(PRODUCTS)))
def test_diagonal_products(draw, seed):
    shapes = [(*draw.choice([(6,), (2, 3)]), 5), (5,)]
    left = check(diagonal_product, lambda x, a: PRODUCTS[seed](x, torch.diag(a)), shapes)
    assert {"mm", "bmm", "diag_embed"}.isdisjoint(left)


def test_a_diagonal_product_keeps_its_bias():
    assert "addmm" not in check(diagonal_product, lambda x, a: F.linear(x, a.diag(), a), [(6, 5), (5,)])


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, a: x @ a.diag().view(2, 2, 4).transpose(0, 1).reshape(4, 4), id="shuffled rows"),
        pytest.param(lambda x, a: x[:, :2] @ a.diag().view(2, 8), id="reshaped"),
        pytest.param(lambda x, a: (d := a.diag()) @ d, id="squared"),
        pytest.param(lambda x, a: x @ (d := a.diag()) + d, id="second reader"),
    ],
)
def test_near_misses_of_a_diagonal_product(function):
    assert proposed(diagonal_product, function, signed((4, 4), (4,))) == []


def recurrence(product, between=lambda y, bias: y + bias):
    def function(x, h, weight, bias):
        for step in range(len(x)):
            h = between(product(torch.cat([x[step], h], -1), weight), bias).tanh()
        return h

    return function


@pytest.mark.parametrize("seed", range(4))
def test_recurrences(draw, seed):
    rows = turn([(64,), (8, 8)], seed)  # many, since at an offset of 100 few states escape saturation
    shapes = [(3, *rows, 4), (*rows, 5), (5, 9), (5,)]
    assert "cat" not in check(hoist_recurrence, recurrence(PRODUCTS[seed]), shapes, **LAUNCH_BOUND)


@pytest.mark.parametrize("between", [lambda y, bias: y * bias, lambda y, bias: y - bias, lambda y, bias: y.t()])
def test_a_recurrence_with_another_step_before_its_activation_stays(between):
    inputs = signed((3, 5, 4), (5, 5), (5, 9), (5,))
    assert proposed(hoist_recurrence, recurrence(F.linear, between), inputs, **LAUNCH_BOUND) == []


@pytest.mark.parametrize("seed", range(len(PRODUCTS)))
def test_independent_products_spelt_in_a_mix_of_ways(draw, seed):
    products = [PRODUCTS[seed], *draw.sample(PRODUCTS, 2)]

    def function(x, weight, bias):
        return torch.stack([product(x[step], weight) + bias for step, product in enumerate(products)])

    left = check(batch_products, function, [(3, 4, 5), (5, 5), (5,)], **LAUNCH_BOUND)
    assert [kind for kind in left if kind in ("mm", "addmm", "bmm", "add")] == ["addmm"]


def test_products_with_a_weight_and_with_its_transpose_stay_apart():
    def function(x, w):
        return torch.stack([x[0] @ w, x[1] @ w.t(), torch.einsum("bi,io->bo", x[2], w), F.linear(x[3], w)])

    assert proposed(batch_products, function, signed((4, 2, 5), (5, 5)), **LAUNCH_BOUND) == []


MISH_KERNEL = [replace(call("fused", 1.0, "triton"), source_ops=("aten.softplus",))]


@pytest.mark.parametrize(
    "function", [lambda x: x * F.softplus(x).clone().tanh(), lambda x: F.softplus(x).t().t().tanh().view(6, 6) * x]
)
def test_mish_with_idle_views(function):
    assert "tanh" not in check(cheaper_mish, function, [(6, 6)], calls=MISH_KERNEL)


@pytest.mark.parametrize(
    "function", [lambda x: x * F.softplus(x).t().tanh(), lambda x: x * (y := F.softplus(x)).tanh() + y]
)
def test_mish_with_a_transpose_or_a_second_reader_stays(function):
    assert proposed(cheaper_mish, function, signed((6, 6)), calls=MISH_KERNEL) == []
