"""The kernels of the fused-layers edit, on awkward sizes and on wide or non-finite data."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.kernels.fused_layers import fused_layers

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
KINDS = ["gathered", "shifted"][: 1 + (not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9)]


def run(kind, x, weight, stride=1, padding=0, layout="channels_last", typical=None, taps=None, **settings):
    """One layer. With no weight, a max pool over so many taps."""
    taps, channels = taps or weight.shape[2:], x.shape[1] if weight is None else weight.shape[0]
    windows = [
        [size, (size + 2 * padding - count) // stride + 1, count, stride, -padding, 1]
        for size, count in zip(x.shape[2:], taps, strict=True)
    ]
    layer = {"kind": kind, "channels": channels, "windows": windows, "x": 0, "transposed": False, "exact": True}
    layer |= settings | ({} if weight is None else {"weight": 1})
    shape = [channels] if settings.get("statistic") == "mean" else [channels, windows[0][1], windows[1][1]]
    return fused_layers(x, weight, layers=[layer], shape=shape, layout=layout, multiprocessors=1, typical=typical)


def every_kernel(new, batch, length):
    """A case for `tests.compiler.traced_cases`, which takes it through Triton's front end."""
    norm = {"statistic": "variance", "norm": {"groups": 2, "eps": 1e-5, "own_gains": False}}
    x = run("folded", new(batch, 3, 10, 10), new(8, 3, 2, 2), typical=4)
    x = run("shifted", x, new(64, 8, 2, 2), typical=4, **norm)
    x = run("windows", x, new(64, 1, 4, 4), typical=4)
    fixed = {"layout": "channels_last", "multiprocessors": 1, "typical": 4}
    layer = {"kind": "shifted", "channels": 8, "x": 0, "weight": 1, "transposed": True, "exact": False}
    phased = {"windows": [[1, 2, 2, 1, 0, -1, 2], *[[5, 10, 3, 1, 1, -1, 2]] * 2], "across": "softmax"}
    x = fused_layers(x[:, :, None], new(64, 8, 2, 3, 3), layers=[layer | phased], shape=[8, 2, 10, 10], **fixed)
    pooled = {"windows": [[size, size, 1, 1, 0, 1, 1, 2] for size in (2, 10, 10)], "pooling": "max", "parts": 2}
    x = fused_layers(x, new(8, 8, 1, 1, 1), layers=[layer | pooled], shape=[8, 1, 5, 5], **fixed)
    return run("gathered", x[:, :, 0], new(8, 8, 1, 1), typical=4, statistic="mean"), None


def normal(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def assert_accurate(result, x, weight, roundoff, **settings):
    """Each finite result is within `roundoff` of the sum of its own terms' sizes, and the others are the same."""
    x, weight, result = x.double(), weight.double(), result.double()
    if not x.isfinite().all():  # cuDNN may spread them further
        x, weight, result = x.cpu(), weight.cpu(), result.cpu()
    exact, size = F.conv2d(x, weight, **settings), F.conv2d(x.abs(), weight.abs(), **settings)
    finite = exact.isfinite()
    assert_close(result[~finite], exact[~finite], equal_nan=True)
    assert ((result - exact).abs() <= roundoff * size)[finite].all()


def _first_channel_apart(x, weight):
    x[:, 0] *= 1e-15
    weight[:, 0] *= 1e15


def _not_finite(x, weight):
    x[0, 1, 0, 0], x[0, 2, 0, 1], x[1, 0, 2, 2] = math.inf, -math.inf, math.nan


DATA = {
    "normal": lambda x, weight: None,
    "tiny": lambda x, weight: (x.mul_(1e-30), weight.mul_(1e25)),
    "huge": lambda x, weight: (x.mul_(1e30), weight.mul_(1e-35)),
    "scales whose product underflows": lambda x, weight: (x.mul_(1e-20), weight.mul_(1e-15)),
    "a faint image": lambda x, weight: x[1].mul_(1e-20),
    "an outlier": lambda x, weight: x[0, 0, 0, 0].fill_(1e12),
    "a faint filter": lambda x, weight: weight[1].mul_(1e-20),
    "channels of other scales": _first_channel_apart,
    "not finite": _not_finite,
}
ROUNDOFFS = {True: 1e-6, False: 1e-3}


@pytest.mark.parametrize("exact", ROUNDOFFS)
@pytest.mark.parametrize(("kind", "data"), [("gathered", "not finite"), *(("shifted", data) for data in DATA)])
def test_fp32_keeps_its_accuracy_on_any_data(kind, data, exact, device):
    if kind not in KINDS:
        pytest.skip("needs TMA")
    x, weight = normal(device, (2, 5, 3, 5), (2, 5, 1, 2))
    DATA[data](x, weight)
    assert_accurate(run(kind, x, weight, padding=1, exact=exact), x, weight, ROUNDOFFS[exact], padding=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0, 1])
def test_16_bit_slices_are_read_in_place_or_copied(kind, offset, device):
    x, weight = normal(device, (3, 32, 5, 9), (33, 24, 2, 1), dtype=torch.float16)
    x = last(x)[:, offset : offset + 24]
    assert_accurate(run(kind, x, weight, padding=1), x, weight, 1e-3, padding=1)


@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(12, (3, 3), 1), (5, (3, 2), 2), (6, (5, 4), 1), (2, (4, 5), 2)]
)
def test_windows_keep_to_their_own_infinities(channels, taps, stride, device):
    x, weight = normal(device, (2, max(channels, 3), 7, 10), (max(channels, 3), 1, *taps))
    _not_finite(x := last(x), weight)
    geometry = {"stride": stride, "padding": 1}
    assert_accurate(run("windows", x, weight, **geometry), x, weight, 1e-6, groups=len(weight), **geometry)
    assert_close(run("windows", x, None, taps=taps, **geometry), F.max_pool2d(x, taps, **geometry), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("data", ["normal", "a faint image", "not finite"])
@pytest.mark.parametrize(("inputs", "outputs", "layout"), [(64, 128, "channels_first"), (40, 61, "channels_last")])
@pytest.mark.parametrize("exact", ROUNDOFFS)
def test_fp32_layers_of_real_sizes(kind, data, inputs, outputs, layout, exact):
    x, weight = normal("cuda", (5, inputs, 57, 67), (outputs, inputs, 3, 3))
    DATA[data](x, weight)
    x = last(x) if layout == "channels_last" else x
    assert_accurate(run(kind, x, weight, 1, 1, layout, exact=exact), x, weight, ROUNDOFFS[exact], padding=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "roundoff"), [(torch.bfloat16, 5e-3), (torch.float16, 1e-3), (torch.float32, 1e-3)])
@pytest.mark.parametrize(
    ("kind", "size", "inputs", "filters", "stride"),
    [
        (KINDS[-1], 56, 64, (64, 64, 3, 3), 1),
        (KINDS[-1], 14, 256, (256, 256, 3, 3), 1),
        (KINDS[-1], 56, 128, (128, 128, 3, 3), 1),  # large enough to be tuned
        ("gathered", 28, 128, (128, 128, 3, 3), 2),
        ("gathered", 56, 24, (144, 24, 1, 1), 1),
        ("gathered", 7, 960, (160, 960, 1, 1), 1),
        ("windows", 56, 144, (144, 1, 3, 3), 2),
        ("windows", 14, 384, (384, 1, 7, 7), 1),
    ],
)
def test_the_layers_of_common_networks(kind, size, inputs, filters, stride, dtype, roundoff):
    x, weight = normal("cuda", (33, inputs, size, size), filters, dtype=dtype)
    geometry = {"stride": stride, "padding": filters[-1] // 2}
    result = run(kind, last(x), weight, exact=False, **geometry)
    assert_accurate(result, x, weight, roundoff, groups=inputs // filters[1], **geometry)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("groups", [4, 128])
def test_a_norm_of_real_size_survives_an_offset(kind, groups):
    x, weight = normal("cuda", (6, 64, 70, 128), (128, 64, 3, 3))
    norm = {"groups": groups, "eps": 1e-5, "own_gains": False}
    result = run(kind, x + 100, weight, layout="channels_first", statistic="variance", norm=norm)
    exact = F.group_norm(F.conv2d((x + 100).double(), weight.double()), groups)
    assert_close(result.double(), exact, rtol=0, atol=1e-3)
