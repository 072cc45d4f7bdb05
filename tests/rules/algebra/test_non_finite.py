"""A NaN at any one place of the input spoils the same outputs after a rewrite as before it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.kernels.implicit_gemm import convolution
from kernelopt.rules.algebra import diagonal_product, pool_through_layer, sum_through_convolution, sum_through_linear
from tests.rules.rewrites import proposed, rewritten, signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def assert_spoils_alike(ours, model, x, *others, value=math.nan):
    for place in range(x[0, 0].numel()):
        spoilt = x.clone()
        spoilt[0, 0].view(-1)[place] = value
        assert_close(ours(spoilt, *others), model(spoilt, *others), equal_nan=True, rtol=1e-4, atol=1e-4)


def layer(transposed, stride, padding, dilation):
    return lambda x, weight: torch.convolution(x, weight, None, [stride], [padding], [dilation], transposed, [0], 1)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "geometry",
    [(False, 1, 1, 1), (False, 2, 0, 1), (False, 1, 0, 2), (False, 3, 0, 1), (False, 1, 0, 5), (True, 2, 3, 1)],
)
def test_pools_leave_out_remainders_gaps_and_cropped_borders(geometry, value):
    def model(x, weight):
        return F.avg_pool1d(layer(*geometry)(x, weight), 4)

    inputs = signed((8, 2, 23), (2, 24, 2) if geometry[0] else (24, 2, 2))
    assert_spoils_alike(rewritten([pool_through_layer], model, inputs), model, *inputs, value=value)


@pytest.mark.parametrize("geometry", [(True, 1, 0, 3), (True, 2, 0, 5)])
def test_a_pool_is_not_folded_into_a_filter_with_gaps(geometry):
    def model(x, weight):
        return F.avg_pool1d(layer(*geometry)(x, weight), 2)

    assert proposed(pool_through_layer, model, signed((8, 2, 23), (2, 2, 2))) == []


@pytest.mark.parametrize("geometry", [(False, 3, 0, 1), (False, 4, 1, 2), (True, 2, 4, 1)])
def test_sums_leave_out_skipped_inputs_and_cropped_borders(geometry):
    def model(x, weight):
        return layer(*geometry)(x, weight).sum(2)

    inputs = signed((8, 2, 23), (2, 2, 2))
    assert_spoils_alike(rewritten([sum_through_convolution], model, inputs), model, *inputs)


SUMS = [
    (sum_through_linear, lambda x, w, b: F.linear(x, w, b).mean(1), [(8, 6), (16, 6), (16,)]),
    (sum_through_linear, lambda x, w, b: F.linear(x, w, b).mean(0), [(8, 6), (16, 6), (16,)]),
    (pool_through_layer, lambda x, w, b: F.avg_pool1d(F.linear(x, w, b)[:, None], 4), [(8, 6), (16, 6), (16,)]),
    (pool_through_layer, lambda x, w, b: F.avg_pool1d(F.conv1d(x, w, b), 4), [(8, 2, 23), (4, 2, 3), (4,)]),
    (pool_through_layer, lambda x, w, b: F.avg_pool1d(F.conv1d(x, w, b), 4), [(8, 2, 24), (4, 2, 1), (4,)]),
    (sum_through_convolution, lambda x, w, b: F.conv1d(x, w, b).sum(2), [(8, 2, 23), (4, 2, 3), (4,)]),
    (sum_through_convolution, lambda x, w, b: F.conv1d(x, w, b, groups=2).sum(1), [(8, 2, 23), (8, 1, 3), (8,)]),
    (sum_through_convolution, lambda x, w, b: F.conv_transpose1d(x, w, b).mean(2), [(8, 2, 23), (2, 4, 2), (4,)]),
    (sum_through_convolution, lambda x, w, b: F.conv1d(x, w, b).sum((1, 2)), [(8, 2, 23), (4, 2, 3), (4,)]),
    (pool_through_layer, lambda x, w, b: F.avg_pool1d(F.conv1d(x, w, b, groups=2), 8), [(8, 2, 42), (4, 1, 3), (4,)]),
    (sum_through_linear, lambda x, w, b: F.linear(x, w, b).view(2, 4, 2, 8).sum((1, 2)), [(8, 6), (16, 6), (16,)]),
    (
        sum_through_linear,
        lambda x, w, b: (F.linear(x, w, b) * torch.arange(1, 17) + 2).sum(1),
        [(8, 6), (16, 6), (16,)],
    ),
]


@pytest.mark.parametrize("signs", ["mixed", "positive", "one zero"])
@pytest.mark.parametrize(("rule", "model", "shapes"), SUMS)
def test_summing_first_gives_the_models_own_infinities_and_nans(rule, model, shapes, signs):
    x, weight, bias = signed(*shapes)
    ours = rewritten([rule], model, [x, weight, bias])
    if signs != "mixed":
        x, weight = x.abs(), weight.abs()
        weight.view(-1)[1] *= signs == "positive"
    is_product, generator = weight.ndim == 2, torch.Generator().manual_seed(0)
    for tensor in (x, weight) if is_product else (x,):
        for place in range(tensor[0].numel()):
            spoilt = tensor.clone()
            spoilt.view(-1)[place] = math.inf
            spoilt.view(-1)[torch.randint(tensor.numel(), (), generator=generator)] = (-1) ** place * math.inf
            given = [spoilt if other is tensor else other for other in (x, weight, bias)]
            assert_close(ours(*given), model(*given), equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rule", "model", "shapes"), SUMS)
def test_an_infinite_weight_hides_no_nan(rule, model, shapes):
    x, weight, bias = signed(*shapes)
    ours = rewritten([rule], model, [x, weight, bias])
    weight.view(-1)[1] = math.inf
    assert ours(x, weight, bias)[model(x, weight, bias).isnan()].isnan().all()


MEANS = [
    (sum_through_linear, lambda x, w: F.linear(x, w).mean(1), [(8, 6), (64, 6)]),
    (sum_through_linear, lambda x, w: F.linear(x, w).mean(0), [(64, 6), (16, 6)]),
    (pool_through_layer, lambda x, w: F.avg_pool1d(F.linear(x, w)[:, None], 8), [(8, 6), (16, 6)]),
    (pool_through_layer, lambda x, w: F.avg_pool1d(F.conv1d(x, w), 8), [(8, 2, 24), (4, 2, 1)]),
    (sum_through_convolution, lambda x, w: F.conv1d(x, w).mean(2), [(8, 2, 64), (4, 2, 3)]),
    (sum_through_convolution, lambda x, w: F.conv1d(x, w).mean(1), [(8, 2, 23), (64, 2, 3)]),
]


@pytest.mark.parametrize("sizes", [(1e38, 1e-30), (1e-30, 1e38)])
@pytest.mark.parametrize(("rule", "model", "shapes"), MEANS)
def test_no_sum_overflows_that_the_model_does_not_form(rule, model, shapes, sizes):
    inputs = [size * (torch.rand(shape) + 1) for shape, size in zip(shapes, sizes, strict=True)]
    assert_close(rewritten([rule], model, inputs)(*inputs), model(*inputs), rtol=1e-5, atol=0)


def test_inductor_does_not_simplify_that_nan_away():
    rule, model, shapes = SUMS[2]
    inputs = signed(*shapes)
    inputs[0][0, 0] = math.inf
    inputs[1][:4, 0] = 1
    expected = model(*inputs)
    assert expected.isnan().any() and expected.isinf().any()
    assert_close(torch.compile(rewritten([rule], model, inputs))(*inputs), expected, equal_nan=True)


@pytest.mark.parametrize(("rule", "model", "shapes"), SUMS)
def test_a_bias_of_minus_infinity_still_masks(rule, model, shapes):
    inputs = signed(*shapes)
    inputs[2][0] = -math.inf
    assert_close(rewritten([rule], model, inputs)(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("model", [lambda x, a: torch.diag_embed(a) @ x, lambda x, a: x @ torch.diag_embed(a)])
def test_a_diagonal_product_spreads_nan_as_its_zeros_do(model, value):
    inputs = signed((2, 5, 5), (2, 5))
    assert_spoils_alike(rewritten([diagonal_product], model, inputs), model, *inputs, value=value)


@pytest.mark.parametrize("arithmetic", ["tf32", "three_tf32", "fma"])
def test_the_convolution_kernel_reads_neither_skipped_inputs_nor_a_pools_remainder(arithmetic, device):
    x, weight = (value.round() for value in signed((1, 2, 16), (3, 2, 2)))
    x[..., 2::3] = x[..., 12:] = math.nan
    geometry = {"stride": [3], "padding": [0], "dilation": [1], "window": [2], "reduction": "max"}
    out = convolution(x.to(device), weight.to(device), **geometry, arithmetic=arithmetic)
    assert_close(out.cpu(), F.max_pool1d(F.conv1d(x, weight, stride=3), 2))
