"""Fused layers in 3D, transposed with a stride, and with the pools and channel reductions that they take in."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.rules.fusion import fused_layers
from kernelopt.rules.matching.epilogue import epilogue_of
from tests.rules.fusion.test_convolutions import proposed
from tests.rules.fusion.test_fused_layers import GATHERING, HAS_TMA, HOPPER, check, edited, left_after, normal
from tests.rules.measured import on_gpu
from tests.rules.ranges import traced

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
BOTH = pytest.mark.parametrize("hardware", [HOPPER, GATHERING], ids=["shifted", "gathered"])


def convolution(rank, transposed=False):
    return getattr(F, f"conv{'_transpose' * transposed}{rank}d")


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def layer_of(sites):
    (site,) = sites
    (layer,) = site.constants["layers"]
    return layer


@pytest.mark.parametrize("seed", range(18))
def test_any_geometry_is_one_call(seed, device):
    draw, rank, transposed = random.Random(seed), (3, 2, 3, 1, 2, 3)[seed % 6], seed % 6 > 0

    def each(*values):
        return [draw.choice(values) for _ in range(rank)]

    taps, stride, dilation = each(1, 2, 3), each(1, 2, 2, 3) if transposed or seed % 4 else each(1), each(1, 1, 2)
    geometry = {"stride": stride, "dilation": dilation, "padding": [draw.randrange(count) for count in taps]}
    if transposed:
        geometry["output_padding"] = [draw.randrange(step) for step in stride]
    sizes = [(count - 1) * hop + draw.randint(1, 3) for count, hop in zip(taps, dilation, strict=True)]
    dtype, tolerance = draw.choice([(torch.float32, 2e-5), (torch.float32, 2e-5), (torch.float16, 5e-3)])
    x, weight, bias = normal(device, (2, 16, *sizes), (*((16, 3) if transposed else (3, 16)), *taps), (3,), dtype=dtype)
    x = draw.choice([x, last(x)])
    (other,) = normal(device, convolution(rank, transposed)(x, weight, **geometry).shape, dtype=dtype)

    def function(x, weight, bias, other):
        return (convolution(rank, transposed)(x, weight, bias, **geometry).relu() + other) * 0.5

    hardware = (HOPPER, HOPPER, GATHERING)[seed // 6]
    sites, left = check(function, [x, weight, bias, other], tolerance, hardware=hardware, ms=1e3)
    assert (len(sites), left) == (1, [])


TAILS = {
    "max pool": (2, lambda y, c: F.mish(F.max_pool2d(F.hardswish(y - 1), 2))),
    "uneven mean pool": (2, lambda y, c: F.avg_pool2d(y.tanh(), (4, 2)) * c[:, None, None]),
    "3D pool": (3, lambda y, c: F.max_pool3d(y, (2, 1, 2))),
    "3D pool and logsumexp": (3, lambda y, c: F.avg_pool3d(y, 2).logsumexp(1, keepdim=True)),
    "softmax": (3, lambda y, c: torch.sigmoid(y.softmax(1) + c[:, None, None, None])),
    "log softmax": (2, lambda y, c: F.log_softmax(y * 3, dim=-3)),
    "min": (2, lambda y, c: (y * 2).min(dim=1, keepdim=True).values),
    "amax": (1, lambda y, c: y.amax(-2)),
    "sum": (2, lambda y, c: y.relu().sum([1])),
    "mean": (3, lambda y, c: y.abs().mean(1)),
}


def tail_case(name, device, transposed=False):
    rank, tail = TAILS[name]
    filters = (*((16, 5) if transposed else (5, 16)), *[1, 1, 2][-rank:])

    def function(x, weight, c):
        return tail(convolution(rank, transposed)(x, weight, c, stride=1 + transposed), c)

    return function, normal(device, (2, 16, *[3, 5, 6][-rank:]), filters, (5,))


@BOTH
@pytest.mark.parametrize("name", TAILS)
def test_pools_and_reductions_across_the_channels_are_taken_in(name, hardware, device):
    sites, left = check(*tail_case(name, device), hardware=hardware)
    assert set(left) <= {"unsqueeze", "slice"}
    assert layer_of(sites)["kind"] == ("shifted" if hardware is HOPPER and HAS_TMA else "gathered")


@pytest.mark.parametrize("name", ["log softmax", "min", "amax"])
def test_so_are_those_of_a_transposed_convolution(name, device):
    assert check(*tail_case(name, device, transposed=True))[1] == []


@pytest.mark.parametrize("name", [name for name in TAILS if name != "uneven mean pool"])
def test_infinities_and_nan_reach_what_they_reach_in_the_model(name, device):
    function, (x, weight, c) = tail_case(name, device)
    pixels = x.flatten(2)
    pixels[0, 0, 0], pixels[0, 1, -2], pixels[1, 2, 1] = math.inf, -math.inf, math.nan
    weight[:, 0] = weight[:, 0].abs()  # so all channels are infinite at once
    edited(module := trace(function, [x, weight, c]))
    expected = function(*(each.cpu() for each in (x, weight, c)))
    assert expected.isfinite().any()
    assert not expected.isfinite().all()
    assert_close(module(x, weight, c).cpu(), expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@BOTH
def test_a_faint_image_keeps_its_accuracy_in_every_phase(hardware, device):
    def function(x, weight):
        return F.conv_transpose3d(x, weight, stride=(2, 1, 2), padding=(0, 0, 1))

    x, weight = normal(device, (2, 16, 2, 4, 8), (16, 2, 2, 1, 3))
    x[1] *= 1e-20
    edited(module := trace(function, [x, weight]), hardware)
    exact, size = function(x.double(), weight.double()), function(x.double().abs(), weight.double().abs())
    assert ((module(x, weight) - exact).abs() <= 1e-6 * size).all()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.group_norm(F.conv3d(x, w) + 100, 2), [(2, 16, 4, 9, 8), (4, 16, 1, 2, 1)]),
        (lambda x, w: F.group_norm(F.max_pool2d(F.conv2d(x, w), (1, 2)), 1), [(1, 16, 17, 34), (2, 16, 1, 2)]),
        (lambda x, w: F.avg_pool2d(F.conv2d(x, w), (2, 1)).relu().mean((2, 3)), [(1, 16, 35, 17), (2, 16, 1, 2)]),
        # The last line is a box of its own, in which the odd phase has no output.
        (lambda x, w: F.instance_norm(F.conv_transpose2d(x, w, stride=2)), [(1, 16, 2, 128), (16, 2, 1, 2)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=3).abs().mean(2), [(2, 16, 90), (16, 2, 2)]),
    ],
    ids=["3D", "after a pool", "mean after a pool", "phases", "mean of phases"],
)
def test_a_statistic_counts_each_result_once(function, shapes, device):
    sites, left = check(function, normal(device, *shapes), tolerance=1e-4)
    assert "statistic" in layer_of(sites)
    assert left == []


POOLED_NORMS = {
    "max": (lambda y, c: F.max_pool2d(F.group_norm(y, 2, c, c) * c[:, None, None], 4).clamp(0, 1), (18, 19)),
    "mean": (lambda y, c: F.avg_pool2d(F.instance_norm(y).relu(), (3, 2)), (17, 20)),
    "3D": (lambda y, c: F.max_pool3d(F.group_norm(y, 17), (2, 1, 3)), (5, 8, 7)),
    "between two pools": (lambda y, c: F.avg_pool2d(F.group_norm(F.max_pool2d(y, (1, 2)), 1), 2), (17, 35)),
}


@pytest.mark.parametrize("layout", [last, torch.Tensor.contiguous], ids=["last", "first"])
@pytest.mark.parametrize("name", POOLED_NORMS)
def test_a_pool_of_a_norm_is_taken_in(name, layout, device):
    tail, sizes = POOLED_NORMS[name]

    def function(x, w, c):
        return tail(convolution(len(sizes))(x, w), c)

    x, w, c = normal(device, (2, 16, *sizes), (34, 16, *[1] * len(sizes)), (34,))
    sites, left = check(function, [layout(x), w, c], hardware=GATHERING)
    assert "pooling" in layer_of(sites)["norm"]
    assert set(left) <= {"unsqueeze"}
    edited(module := trace(function, [x, w, c]), GATHERING)
    x[1].view(-1)[5] = torch.nan
    assert torch.equal(module(x, w, c).isnan(), function(x, w, c).isnan())


LINES = {
    "plain": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 16, 5, 16), (5, 16, 3, 3)]),
    "one long line": (F.conv1d, [(3, 16, 64), (5, 16, 1)]),
    "a few channels": (lambda x, w: F.conv2d(x, w, stride=2), [(2, 3, 7, 17), (5, 3, 3, 3)]),
    "phases": (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1).relu(), [(1, 16, 2, 3, 8), (16, 5, 3, 2, 4)]),
}


@BOTH
@pytest.mark.parametrize("name", LINES)
def test_a_layer_norm_of_each_line_is_taken_in(name, hardware, device):
    layer, shapes = LINES[name]
    x, weight = normal(device, *shapes)
    width = layer(x, weight).shape[-1]

    def function(x, weight, gain, shift):
        affine = (None, None) if name == "plain" else (gain, shift)
        return F.gelu(F.layer_norm(layer(x, weight) + 3, [width], *affine)) * 2

    sites, left = check(function, [x, weight, *normal(device, (width,), (width,))], hardware=hardware, ms=1e3)
    assert (layer_of(sites)["line_eps"], left) == (1e-5, [])


@pytest.mark.parametrize(
    ("tail", "width"),
    [
        (lambda y: F.layer_norm(y, y.shape[-1:]), 24),
        (lambda y: F.layer_norm(y, y.shape[-1:]), 128),
        (lambda y: F.layer_norm(y, y.shape[-2:]), 16),
        (lambda y: F.layer_norm(F.max_pool2d(y, 2), [16]), 32),
    ],
)
def test_other_layer_norms_stay(tail, width):
    assert "native_layer_norm" in left_after(lambda x, w: tail(F.conv2d(x, w)), [(2, 16, 4, width), (16, 16, 1, 1)])


def test_a_decoder_hands_its_layers_over_in_3d(device):
    def function(x, down, up, head):
        skip = F.conv3d(x, down).relu()
        low = F.avg_pool3d(F.conv3d(skip, head), (1, 2, 2))
        both = torch.cat([F.conv_transpose3d(low, up, stride=(1, 2, 2)), F.conv3d(skip, head)], 1)
        return F.conv3d(both, head.repeat(1, 2, 1, 1, 1)).argmax(1).float(), both

    inputs = normal(device, (1, 2, 2, 2, 4), (16, 2, 1, 1, 1), (16, 16, 1, 2, 2), (16, 16, 1, 1, 1))
    sites, left = edited(module := trace(function, inputs))
    assert left == ["repeat", "argmax", "_to_copy"]
    assert [site.constants["layout"] for site in sites].count("channels_last") == 2
    assert_close(module(*inputs)[1], function(*(each.double() for each in inputs))[1].float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (lambda y: F.avg_pool2d(y, 3), "avg_pool2d"),
        (lambda y: F.avg_pool2d(y, 2, 1), "avg_pool2d"),
        (lambda y: F.avg_pool2d(y, 2, padding=1), "avg_pool2d"),
        (lambda y: F.avg_pool2d(y, 2, ceil_mode=True), "avg_pool2d"),
        (lambda y: F.avg_pool2d(y, 2, divisor_override=3), "avg_pool2d"),
        (lambda y: F.avg_pool2d(y, 8), "avg_pool2d"),
        (lambda y: F.avg_pool3d(y, 2), "avg_pool3d"),
        (lambda y: F.max_pool2d(y, 2, return_indices=True), "max_pool2d_with_indices"),
        (lambda y: (F.avg_pool2d(y, 2), y), "avg_pool2d"),
        (lambda y: y.softmax(2), "_softmax"),
        (lambda y: y.softmax(1, dtype=torch.float64), "_softmax"),
        (lambda y: y.max(1), "max"),
        (lambda y: y.max(), "max"),
        (lambda y: y.sum((1, 2)), "sum"),
        (lambda y: y.sum(1, dtype=torch.float64), "sum"),
        (lambda y: y - y.mean(1, keepdim=True), "mean"),
    ],
)
def test_other_pools_and_reductions_stay(tail, left):
    assert left in left_after(lambda x, weight: tail(F.conv2d(x, weight)), [(2, 16, 17, 17), (16, 16, 1, 1)])


def test_so_does_what_one_tile_cannot_hold():
    assert "amin" in left_after(lambda x, w: F.conv2d(x, w).amin(1), [(2, 16, 8, 8), (129, 16, 1, 1)])
    assert "avg_pool2d" in left_after(
        lambda x, w: F.avg_pool2d(F.conv_transpose2d(x, w, stride=2), 2), [(2, 16, 8, 8), (16, 16, 2, 2)]
    )


def test_a_reduction_is_no_part_of_a_concatenation():
    def function(x, weight):
        return torch.cat([F.conv2d(x, weight).amax(1, keepdim=True), F.conv2d(x, weight)], 1)

    assert left_after(function, [(2, 16, 4, 4), (16, 16, 1, 1)]) == ["cat"]


def test_a_large_transposed_layer_is_proposed_only_where_it_pays():
    def function(x, weight):
        return F.conv_transpose3d(x, weight, stride=2, padding=1)

    module = trace(function, [torch.empty(shape, device="meta") for shape in ((8, 64, 32, 32, 32), (64, 64, 3, 3, 3))])
    (proposal,) = proposed(fused_layers, module, ms=2, tf32=["convolution"])
    assert proposal.edit.patterns[0].constants["layers"][0]["kind"] == "shifted"
    assert not proposed(fused_layers, module, ms=0.01, tf32=["convolution"])


DEEP = {
    "padded": (lambda x, w: F.conv2d(x, w, padding=1).relu(), [(2, 200, 3, 4), (33, 200, 3, 3)]),
    "pooled": (lambda x, w: F.max_pool2d(F.conv2d(x, w), 2).softmax(1), [(1, 256, 6, 4), (3, 256, 3, 3)]),
}


@pytest.mark.parametrize("hardware", [replace(HOPPER, multiprocessors=7), GATHERING], ids=["shifted", "gathered"])
@pytest.mark.parametrize("name", DEEP)
def test_few_deep_tiles_are_shared_among_programs(name, hardware, device):
    function, shapes = DEEP[name]
    x, weight = normal(device, *shapes)
    sites, left = check(function, [x, weight * 0.05], hardware=hardware)
    assert (layer_of(sites)["parts"] > 2, left) == (True, [])


def test_a_shared_tile_that_fp16_cannot_hold_is_computed_again_whole(device):
    x, weight = normal(device, (2, 256, 3, 3), (2, 256, 3, 3))
    x[1] *= 1e-20
    sites, _ = edited(module := trace(F.conv2d, [x, weight]), replace(HOPPER, multiprocessors=7))
    exact, size = F.conv2d(x.double(), weight.double()), F.conv2d(x.double().abs(), weight.double().abs())
    assert layer_of(sites)["parts"] > 1
    assert ((module(x, weight) - exact).abs() <= 1e-6 * size).all()


@pytest.mark.parametrize(
    "module",
    [
        lambda: trace(F.conv2d, [torch.empty(64, 512, 9, 9), torch.empty(512, 512, 3, 3)]),
        lambda: trace(F.conv2d, [torch.empty(1, 32, 9, 9), torch.empty(32, 32, 3, 3)]),
        lambda: traced(F.conv2d, [("batch", 512, 9, 9), (512, 512, 3, 3)], batch=2),
    ],
    ids=["many tiles", "shallow", "a batch that varies"],
)
def test_other_tiles_are_not(module):
    (proposal,) = proposed(fused_layers, module(), tf32=["convolution"])
    assert proposal.edit.patterns[0].constants["layers"][0]["parts"] == 1


@pytest.mark.parametrize(("shape", "taken"), [((), ["minimum", "detach", "mul"]), ((4, 1, 1), [])])
def test_an_epilogue_reads_a_scalar_on_the_host_and_nothing_larger(shape, taken):
    def function(limit, x, weight):
        return torch.minimum(F.conv2d(x, weight), limit).detach() * 2

    graph = describe(trace(function, normal("cpu", shape, (1, 2, 3, 3), (4, 2, 1, 1))))
    graph = replace(graph, ops=(graph.ops[0], *on_gpu(graph).ops[1:]))
    found = epilogue_of(graph, *graph.of_kind("convolution"), 1).ops[1:]
    assert [op.kind.replace("alias", "detach") for op in found] == taken  # torch 2.16 traces it so


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("tf32", [[], ["convolution"]], ids=["exact", "tf32"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.conv3d(x, w).tanh(), [(5, 32, 17, 30, 33), (64, 32, 3, 3, 3)]),
        (lambda x, w: F.max_pool3d(F.conv3d(x, w), 2).logsumexp(1), [(5, 32, 17, 30, 33), (64, 32, 3, 3, 3)]),
        (lambda x, w: F.max_pool2d(F.conv2d(x, w), 2).relu(), [(24, 64, 97, 100), (128, 64, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(2, 512, 7, 7), (500, 512, 3, 3)]),
        (lambda x, w: F.conv2d(x, w).amin(1), [(24, 64, 97, 100), (100, 64, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1).softmax(1), [(24, 64, 65, 64), (64, 128, 4, 4)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), dilation=2), [(9, 48, 65, 64), (48, 24, 3, 3)]),
        (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1), [(5, 64, 20, 24, 25), (64, 128, 3, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, 2).tanh(), [(9, 64, 64, 64), (64, 128, 4, 4)]),
        (lambda x, w: F.group_norm(F.conv2d(x, w, padding=1), 4), [(9, 8, 131, 130), (40, 8, 3, 3)]),
        (lambda x, w: F.max_pool3d(F.conv3d(x, w), 2).softmax(1), [(5, 3, 17, 30, 33), (16, 3, 3, 3, 3)]),
        (lambda x, w: F.group_norm(F.conv_transpose3d(x, w, None, 2), 8), [(5, 32, 9, 24, 25), (32, 64, 3, 3, 3)]),
    ],
)
def test_layers_of_real_sizes(function, shapes, tf32, hardware):
    x, weight = normal("cuda", *shapes)
    hardware = replace(hardware, multiprocessors=torch.cuda.get_device_properties().multi_processor_count)
    assert check(function, [x, weight * 0.05], 5e-3 if tf32 else 2e-5, hardware=hardware, ms=1e5, tf32=tf32)[1] == []
