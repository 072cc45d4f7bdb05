"""The kernels that `sum_through_convolution` uses on a GPU, for a mean over all of a convolution's pixels."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.compiler.preconditions import conditions_of
from kernelopt.rules.algebra import sum_through_convolution
from kernelopt.verify.static import objection
from tests.rules.contexts import context
from tests.rules.measured import on_gpu
from tests.rules.rewrites import SLOW, signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def edit_for(module):
    (proposal,) = sum_through_convolution.propose(context([on_gpu(describe(module))], hardware=SLOW))
    return proposal.edit


def edited(function, inputs):
    edit = edit_for(module := trace(function, inputs))
    sites = edit.sites_in(on_gpu(describe(module)))
    assert (edit.entry, objection(edit, "replace"), conditions_of(module, edit, sites)) == ("mean_of_pixels", None, [])
    apply_edit(module, edit, sites)
    return module


def pixels(y):
    return tuple(range(2, y.ndim))


TAILS = [
    lambda y, c: y.mean(pixels(y)),
    lambda y, c: (y * 0.5 - 3).sum(pixels(y), keepdim=True) / 7,
    lambda y, c: F.batch_norm(y * c[0], c, c.exp(), c, c).mean(pixels(y)) - c,
    lambda y, c: (1 - y / c.exp().view(-1, *[1] * (y.ndim - 2))).flatten(2).mean(-1),
]


@pytest.mark.parametrize("seed", range(16))
def test_random_geometries_match_float64(seed, device):
    draw, rank, transposed = random.Random(seed), 1 + seed % 3, seed // 4 % 2
    dtype, groups = torch.float16 if seed % 5 == 4 else torch.float32, draw.randint(1, 2)
    sizes = [[9000], [33, 35], [4, 15, 19]][rank - 1]
    taps = [[draw.randint(1, 7)], [draw.randint(1, 3), 3], [2, draw.randint(1, 2), 2]][rank - 1]
    geometry = {name: [draw.randint(least, 3) for _ in taps] for name, least in (("stride", 1), ("dilation", 1))}
    geometry["padding"] = [draw.randint(0, 1 if transposed else 3) for _ in taps]
    if transposed:
        geometry["output_padding"] = [draw.randrange(stride) for stride in geometry["stride"]]
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")

    def function(x, weight, c):
        return TAILS[seed % 4](convolve(x, weight, c, groups=groups, **geometry), c)

    filters = (2 * groups, 3, *taps) if transposed else (3 * groups, 2, *taps)
    inputs = [each.to(dtype) for each in signed((2, 2 * groups, *sizes), filters, (3 * groups,), device=device)]
    inputs[0] += 1
    ours, truth = edited(function, inputs)(*inputs), function(*(each.double() for each in inputs))
    assert (ours.shape, ours.dtype) == (truth.shape, dtype)
    assert (ours - truth).abs().max() <= 4 * torch.finfo(dtype).eps * truth.abs().max()


LAYERS = {
    "plain": lambda x, w: F.conv2d(x, w, stride=(1, 2)),
    "padded": lambda x, w: F.conv2d(x, w, padding=(1, 0)),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, stride=(1, 2), padding=(1, 0)),
}


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize(
    ("place", "value"), [(0, math.inf), (0, math.nan), (1, -math.inf), (1, math.nan), (2, math.inf)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_infinities_and_nan_come_out_as_the_models(name, place, value, is_positive, device):
    def function(x, weight, gain):
        return (LAYERS[name](x, weight) * gain).mean((2, 3))

    inputs = signed((1, 2, 32, 32), (2, 2, 2, 2), (2, 1, 1), device=device)
    inputs = [each.abs() for each in inputs] if is_positive else inputs
    inputs[place].view(-1)[[70, 1, 1][place]] = value
    truth = function(*(each.double().cpu() for each in inputs))
    assert_close(edited(function, inputs)(*inputs).cpu(), truth.float(), equal_nan=True)


def test_sums_and_factors_that_fp32_could_not_hold_do_no_harm(device):
    def function(x, weight, gain):
        return (F.conv2d(x, weight) * gain * 1e-30).mean((2, 3))

    x, weight, gain = signed((1, 2, 32, 32), (2, 2, 2, 2), (2, 1, 1), device=device)
    inputs = [x.abs() * 1e37, weight * 1e-30, gain * 1e20]
    assert_close(
        edited(function, inputs)(*inputs), function(*(each.double() for each in inputs)).float(), atol=0, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        pytest.param(lambda x, w: F.conv2d(x, w).mean(3), (32, 32), id="one axis"),
        pytest.param(lambda x, w: F.conv2d(x, w).mean((1, 2, 3)), (32, 32), id="the channels too"),
        pytest.param(lambda x, w: F.conv2d(x, w).mean((2, 3)) * w[:, 0, 0, 0], (32, 32), id="a later factor"),
        pytest.param(lambda x, w: F.conv2d(x.mT, w).mean((2, 3)), (32, 32), id="strided"),
        pytest.param(lambda x, w: F.conv2d(x, w.repeat(1, 1, 2, 2)).mean((2, 3)), (32, 32), id="many ranges"),
        pytest.param(lambda x, w: F.conv2d(x, w).mean((2, 3)), (8, 8), id="small"),
    ],
)
def test_other_sums_are_left_to_inductor(function, sizes):
    assert edit_for(trace(function, signed((2, 2, *sizes), (3, 2, 2, 2)))).entry == "summed_convolution"
