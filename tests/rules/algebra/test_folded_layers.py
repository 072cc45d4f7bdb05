import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernelopt.rules.algebra import pool_through_layer, scale_into_weights, sum_through_convolution
from tests.compiler.replay import graphs_of, loaded
from tests.rules.contexts import GPU, context
from tests.rules.rewrites import SLOW, assert_as_accurate, kinds, proposed, rewritten, signed


def per_channel(vector, like):
    return vector.view(-1, *[1] * (like.ndim - 2))


SCALES = (
    lambda y, c: y * -1.5,
    lambda y, c: per_channel(c, y) * y,
    lambda y, c: y / per_channel(c * c + 1, y),
    lambda y, c: y * c[0],
    lambda y, c: per_channel(c, y) - y,
    lambda y, c: 2 - y,
    lambda y, c: F.batch_norm(y, c, c * c + 0.5, -c, c),
)
STEPS = (*SCALES, lambda y, c: y + per_channel(c, y), lambda y, c: y - 3, lambda y, c: y.flatten(1).view(y.shape))


def random_convolution(draw, pointwise=False):
    """The layer, the shapes of its input, weight and two vectors, and its strides."""
    rank, transposed, groups = draw.randint(1, 3), draw.random() < 0.5, draw.choice((1, 1, 2))
    kernel, stride, dilation = ([1 if pointwise else draw.randint(1, 3) for _ in range(rank)] for _ in range(3))
    padding = [0 if pointwise else draw.randint(0, 2) for _ in range(rank)]
    extra = [draw.randrange(step) if transposed else 0 for step in stride]
    sizes = [(size - 1) * gap + draw.randint(9, 11) for size, gap in zip(kernel, dilation, strict=True)]
    inputs, outputs, biased = draw.randint(1, 2), draw.randint(6, 7), draw.random() < 0.7

    def layer(x, weight, bias):
        return torch.convolution(
            x, weight, bias if biased else None, stride, padding, dilation, transposed, extra, groups
        )

    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = [(2, groups * inputs, *sizes), (*weight, *kernel), (groups * outputs,), (groups * outputs,)]
    return layer, shapes, stride if transposed else [1] * rank


def check(rule, layer, steps, last, shapes):
    def function(x, weight, bias, vector):
        y = layer(x, weight, bias)
        for step in steps:
            y = step(y, vector)
        return last(y)

    module = rewritten([rule], function, signed(*shapes))
    assert_as_accurate(module, function, shapes)
    return kinds(module)


@pytest.fixture
def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.mark.parametrize("seed", range(14))
def test_random_sums_match_float64(draw):
    layer, shapes, _ = random_convolution(draw)
    spatial = list(range(2, len(shapes[0])))
    dims = spatial if draw.random() < 0.5 else draw.sample([1, *spatial], draw.randint(1, len(spatial)))
    dims = dims + [0] * (draw.random() < 0.2)
    reduce, keepdim = draw.choice((torch.sum, torch.mean)), draw.random() < 0.5
    left = check(sum_through_convolution, layer, draw.choices(STEPS, k=2), lambda y: reduce(y, dims, keepdim), shapes)
    assert not set(spatial) <= set(dims) or {"convolution", "mm", "bmm"}.isdisjoint(left)


@pytest.mark.parametrize("seed", range(12))
def test_random_pools_after_a_convolution_match_float64(draw):
    for _ in range(20):  # the rule declines gaps in a smeared filter, and what would not pay
        layer, shapes, unit = random_convolution(draw, pointwise=draw.random() < 0.1)
        size, stride = [draw.randint(1, 3) for _ in unit], [step * draw.randint(2, 3) for step in unit]
        pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(unit) - 1]
        last = functools.partial(pool, kernel_size=size, stride=stride)
        if proposed(pool_through_layer, lambda *values, f=layer, g=last: g(f(*values)), signed(*shapes[:3])):
            break
    left = check(pool_through_layer, layer, draw.choices(STEPS, k=2), last, shapes)
    assert not any("pool" in kind for kind in left)


@pytest.mark.parametrize("seed", range(5))
def test_random_pools_after_a_linear_layer_match_float64(draw):
    depth, columns, size, stride = draw.randint(1, 5), draw.randint(20, 30), draw.randint(1, 5), draw.randint(2, 5)
    shapes = [(9, depth), (columns, depth), (columns,), (columns,)]
    steps = draw.choices(STEPS, k=2)
    check(pool_through_layer, F.linear, steps, lambda y: F.avg_pool1d(y[:, None], size, stride), shapes)


@pytest.mark.parametrize("seed", range(6))
def test_random_scales_match_float64(draw, seed):
    layer, shapes, _ = random_convolution(draw) if seed % 2 else (F.linear, [(40, 3), (5, 3), (5,), (5,)], None)
    shapes[0] = (max(shapes[0][0], 8), *shapes[0][1:])
    check(scale_into_weights, layer, [draw.choice(SCALES), draw.choice(STEPS)], lambda y: y, shapes)


IMAGES = [(2, 2, 10, 10), (8, 2, 3, 3), (8,)]


@pytest.mark.parametrize(
    ("rule", "last"),
    [
        (sum_through_convolution, lambda y: F.adaptive_avg_pool2d(y, 1)),
        (sum_through_convolution, lambda y: y.flatten(2).mean(-1)),
        (sum_through_convolution, lambda y: y.mean(3).sum(2)),
        (sum_through_convolution, lambda y: y.sum()),
        (pool_through_layer, lambda y: F.avg_pool2d(F.avg_pool2d(y, 2) * 3, 2)),
        (pool_through_layer, lambda y: F.adaptive_avg_pool2d(y, (2, 4))),
        (pool_through_layer, lambda y: F.avg_pool2d(y, 2, divisor_override=3)),
    ],
)
def test_other_spellings(rule, last):
    check(rule, F.conv2d, [], last, [*IMAGES, (8,)])


@pytest.mark.parametrize(
    ("rule", "last"),
    [
        pytest.param(sum_through_convolution, lambda y: y.relu().mean((2, 3)), id="nonlinearity"),
        pytest.param(sum_through_convolution, lambda y: (y.mean((2, 3)), y), id="second reader"),
        pytest.param(sum_through_convolution, lambda y: (y * y).sum(), id="square"),
        pytest.param(sum_through_convolution, lambda y: (y * torch.arange(8.0)).sum(), id="factor for each column"),
        pytest.param(sum_through_convolution, lambda y: (torch.ones(8, 1, 1) / y).sum(), id="reciprocal"),
        pytest.param(sum_through_convolution, lambda y: y.view(2, 8, 4, 16).sum(3), id="split dimension"),
        pytest.param(sum_through_convolution, lambda y: F.batch_norm(y, None, None, training=True).sum(), id="train"),
        pytest.param(pool_through_layer, lambda y: F.avg_pool2d(y, 2, padding=1), id="padded"),
        pytest.param(pool_through_layer, lambda y: F.avg_pool2d(y, 3, ceil_mode=True), id="partial window"),
        pytest.param(pool_through_layer, lambda y: F.adaptive_avg_pool2d(y, 3), id="uneven windows"),
        pytest.param(pool_through_layer, lambda y: F.avg_pool3d(y, 2), id="across channels"),
        pytest.param(pool_through_layer, lambda y: F.max_pool2d(y, 2), id="maximum"),
        pytest.param(scale_into_weights, lambda y: (y * 2).relu(), id="the pass stays"),
        pytest.param(scale_into_weights, lambda y: y, id="nothing to fold"),
    ],
)
def test_the_rule_does_not_fire(rule, last):
    assert proposed(rule, lambda *inputs: last(F.conv2d(*inputs)), signed(*IMAGES)) == []


def test_what_cannot_gain_is_not_proposed():
    assert proposed(sum_through_convolution, lambda *v: F.conv2d(*v).sum(), signed(*IMAGES), hardware=GPU) == []
    assert proposed(sum_through_convolution, lambda *v: F.conv2d(*v).sum(), signed(*IMAGES), ms=1e9) == []
    assert proposed(scale_into_weights, lambda x, w: x @ w * 2, signed((16, 8), (8, 8))) == []


def test_a_pool_that_is_out_of_step_with_a_transposed_convolution_stays():
    inputs = signed((2, 2, 8, 8), (2, 8, 3, 3))
    assert proposed(pool_through_layer, lambda *v: F.avg_pool2d(F.conv_transpose2d(*v, stride=2), 3), inputs) == []


@torch.no_grad()
def test_the_replayed_edit_follows_new_weights():
    model = nn.Sequential(nn.ConvTranspose2d(2, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1)).eval()
    x = torch.randn(2, 2, 5, 5)
    (proposal,) = sum_through_convolution.propose(context(graphs_of(model, x), hardware=SLOW))
    module = loaded(model, [proposal.edit], x)
    for tensor in (model[0].weight, model[1].weight, model[1].running_mean):
        tensor.normal_()
        assert_close(module(x), model(x))


@pytest.mark.parametrize(
    ("rule", "last", "filters"),
    [
        (sum_through_convolution, lambda y: y.mean((2, 3)), (8, 2, 3, 3)),
        (pool_through_layer, lambda y: F.avg_pool2d(y, 9), (8, 18, 1, 1)),
    ],
)
def test_half_precision_averages_do_not_overflow(rule, last, filters):
    inputs = [torch.full((1, filters[1], 18, 18), 1000.0).half(), torch.ones(filters).half()]
    result = rewritten([rule], lambda x, weight: last(F.conv2d(x, weight)), inputs)(*inputs)
    assert_close(result, torch.full_like(result, 18000))


@pytest.mark.parametrize(
    ("convolve", "taps", "factor", "keeps_weights"),
    [(F.conv_transpose2d, 3, 1, False), (F.conv2d, 1, 0.01, False), (F.conv2d, 3, 0.01, False), (F.conv2d, 3, 1, True)],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nothing_is_folded_into_weights_that_could_underflow(dtype, convolve, taps, factor, keeps_weights):
    channels = (8, 2) if convolve is F.conv2d else (2, 8)
    inputs = [torch.ones(1, 2, 18, 18, dtype=dtype), torch.ones(*channels, taps, taps, dtype=dtype)]
    found = proposed(pool_through_layer, lambda x, weight: F.avg_pool2d(convolve(x, weight) * factor, 8), inputs)
    assert len(found) == (dtype == torch.bfloat16 or keeps_weights)
