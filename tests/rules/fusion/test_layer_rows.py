"""Fused layers whose rows are folded, for a few channels, or are a run that goes on from line to line."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import trace
from kernelopt.rules.fusion import fused_layers
from tests.kernels.variants import variants
from tests.rules.fusion.test_convolutions import H100, proposed
from tests.rules.fusion.test_fused_layers import GATHERING, HAS_TMA, check, edited, normal
from tests.rules.fusion.test_layer_geometries import TAILS, convolution, last, layer_of

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
PRECISIONS = [(torch.float32, [], 2e-5), (torch.float32, ["convolution"], 5e-3), (torch.float16, [], 5e-3)]
SHIFTED = pytest.mark.skipif(not HAS_TMA, reason="shifted rows need TMA")


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_of_a_few_channels_is_folded(seed, device):
    draw, rank = random.Random(seed), seed % 3 + 1
    taps = [*(draw.randint(1, 3) for _ in range(rank - 1)), draw.randint(2, 4)]
    geometry = {
        "stride": [draw.randint(1, 3) for _ in taps],
        "dilation": [*(draw.randint(1, 2) for _ in taps[1:]), 1],
        "padding": [draw.randint(0, count) for count in taps],
    }
    sizes = [(count - 1) * hop + draw.randint(1, 5) for count, hop in zip(taps, geometry["dilation"], strict=True)]
    dtype, tf32, tolerance = PRECISIONS[seed // 4]
    inputs, outputs = draw.randint(1, 8 if tolerance < 1e-3 else 15), draw.choice([3, 20, 70])
    x, weight, bias = normal(device, (2, inputs, *sizes), (outputs, inputs, *taps), (outputs,), dtype=dtype)
    x = draw.choice([x, last(x)])
    (other,) = normal(device, convolution(rank)(x, weight, **geometry).shape, dtype=dtype)

    def function(x, weight, bias, other):
        return convolution(rank)(x, weight, bias, **geometry).relu() + other

    sites, left = check(function, [x, weight, bias, other], tolerance, hardware=GATHERING, ms=1e3, tf32=tf32)
    assert (layer_of(sites)["kind"], left) == ("folded", [])


@pytest.mark.parametrize("name", ["max pool", "3D pool and logsumexp", "softmax", "amax"])
def test_folded_rows_keep_an_infinity_or_nan_to_its_own_windows(name, device):
    rank, tail = TAILS[name]

    def function(x, weight, c):
        return tail(convolution(rank)(x, weight, c), c)

    x, weight, c = normal(device, (2, 3, *[3, 5, 12][-rank:]), (5, 3, *[2, 2, 3][-rank:]), (5,))
    pixels = x.flatten(2)
    pixels[0, 0, 3], pixels[1, 2, -1] = math.inf, math.nan
    sites, _ = edited(module := trace(function, [x, weight, c]), ms=1e3)
    expected = function(*(each.cpu() for each in (x, weight, c)))
    assert layer_of(sites)["kind"] == "folded"
    assert 0 < expected.isfinite().sum() < expected.numel()
    assert_close(module(x, weight, c).cpu(), expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "taps", "stride", "tf32"), [(3, 11, 4, True), (4, 7, 2, True), (1, 3, 2, False), (5, 3, 2, False)]
)
def test_at_an_even_stride_pixels_are_narrower_and_an_infinity_beside_a_window_stays_out(
    inputs, taps, stride, tf32, device
):
    def function(x, weight, other):
        return F.conv2d(x, weight, stride=stride, padding=(0, 1)) + other

    x, weight = normal(device, (2, inputs, 9, 30), (5, inputs, 2, taps))
    x[1, 0, 0, taps - 1] = math.inf
    expected = function(x.double().cpu(), weight.double().cpu(), 0)
    arguments = [x, weight, x.new_zeros(expected.shape)]
    sites, _ = edited(module := trace(function, arguments), ms=1e3, tf32=["convolution"] * tf32)
    with variants() as launched:
        assert_close(module(*arguments).double().cpu(), expected, rtol=0, atol=3e-2 if tf32 else 1e-5)
    assert layer_of(sites)["kind"] == "folded"
    assert expected[1, :, 0, 0].isfinite().all()
    assert any(f"folded={4 if inputs < 5 else 12}, run={taps + 1}," in constants for _, constants, _ in launched)


@pytest.mark.parametrize(("inputs", "taps", "is_folded"), [(4, 15, True), (12, 4, True), (12, 5, False)])
def test_the_pixel_that_fills_a_load_counts_towards_a_block(inputs, taps, is_folded):
    shapes = (8, inputs, 200, 200), (128, inputs, 3, taps)
    module = trace(
        lambda x, w: F.conv2d(x, w, stride=2).mean((2, 3)), [torch.empty(each, device="meta") for each in shapes]
    )
    (proposal,) = proposed(fused_layers, module, ms=1e3, tf32=["convolution"])
    assert (proposal.edit.patterns[0].constants["layers"][0]["kind"] == "folded") == is_folded


@pytest.mark.parametrize(("outputs", "kind"), [(96, "folded"), (64, "narrow")])
def test_a_networks_strided_stem_is_folded_only_if_it_is_wide(outputs, kind):
    inputs = [
        torch.empty(shape, device="meta") for shape in ((48, 3, 400, 400), (outputs, 3, 7, 7), (16, outputs, 1, 1))
    ]
    module = trace(lambda x, first, second: F.conv2d(F.conv2d(x, first, stride=2).relu(), second), inputs)
    (proposal,) = proposed(fused_layers, module, ms=5.0, hardware=H100, tf32=["convolution", "convolution_1"])
    assert kind in [pattern.constants["layers"][0]["kind"] for pattern in proposal.edit.patterns]


@pytest.mark.parametrize(("inputs", "kind"), [(3, "folded"), pytest.param(16, "shifted", marks=SHIFTED)])
@pytest.mark.parametrize("faint", ["image", "pixels"])
def test_what_is_too_faint_for_fp16_keeps_its_accuracy(inputs, kind, faint, device):
    def function(x, weight, other):
        return F.conv2d(x, weight) + other

    x, weight = normal(device, (2, inputs, 12, 13), (5, inputs, 2, 3))
    x[1 if faint == "image" else (0, ..., slice(4, 6), slice(5, 8))] *= 1e-20
    zeros = x.new_zeros(2, 5, 11, 11)
    sites, _ = edited(module := trace(function, [x, weight, zeros]), ms=1e3)
    exact, size = F.conv2d(x.double(), weight.double()), F.conv2d(x.double().abs(), weight.double().abs())
    assert layer_of(sites)["kind"] == kind
    assert ((module(x, weight, zeros) - exact).abs() <= 1e-6 * size).all()


@pytest.mark.parametrize(
    ("shapes", "tf32", "is_folded"),
    [
        ([(128, 8, 256, 256), (64, 8, 3, 3)], ["convolution"], True),
        ([(128, 3, 16, 64, 64), (16, 3, 3, 3, 3)], [], False),
    ],
    ids=["it won on an H200", "the implicit GEMM did"],
)
def test_a_lone_plain_layer_is_folded_only_where_that_may_win(shapes, tf32, is_folded):
    module = trace(convolution(len(shapes[0]) - 2), [torch.empty(shape, device="meta") for shape in shapes])
    assert bool(proposed(fused_layers, module, ms=2.5, hardware=H100, tf32=tf32)) == is_folded


@pytest.mark.parametrize(("side", "is_folded"), [(8192, True), (16384, False)])
def test_an_image_whose_copy_would_outgrow_32_bit_offsets_is_not_folded(side, is_folded):
    inputs = [torch.empty(shape, device="meta") for shape in ((1, 1, side, side), (2, 1, 3, 3))]
    (proposal,) = proposed(fused_layers, trace(lambda x, w: F.conv2d(x, w).mean((2, 3)), inputs), ms=1e3)
    assert (proposal.edit.patterns[0].constants["layers"][0]["kind"] == "folded") == is_folded


@SHIFTED
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, padding=(2, 1)), [(2, 16, 13, 17), (3, 16, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding=3, dilation=(1, 2)).softmax(1), [(1, 16, 12, 15), (3, 16, 2, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(2, 16, 10, 16), (16, 3, 4, 4)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, (3, 2), 2, 1), [(1, 16, 11, 18), (16, 3, 2, 5)]),
        (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1), [(1, 16, 3, 9, 17), (16, 2, 1, 3, 3)]),
        (lambda x, w: F.group_norm(F.conv3d(x, w, padding=(1, 1, 0)), 1), [(2, 16, 2, 9, 18), (2, 16, 2, 2, 2)]),
    ],
)
def test_a_run_of_cells_reads_zeros_past_the_ends_of_its_lines(function, shapes, device):
    module = trace(function, inputs := normal(device, *shapes))
    sites, left = edited(module, ms=1e3)
    exact = function(*(each.double() for each in inputs))
    with variants() as launched:
        assert_close(module(*inputs).double(), exact, rtol=0, atol=2e-5 * exact.abs().max().item())
    assert (layer_of(sites)["kind"], left) == ("shifted", [])
    assert not any("wide=0" in constants for _, constants, _ in launched)
    assert any("wide=" in constants for _, constants, _ in launched)
