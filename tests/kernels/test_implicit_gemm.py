import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.dispatch.precision import round_to_tf32
from kernelopt.kernels.implicit_gemm import convolution

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

# Input, filters, stride, padding, dilation, output padding (None unless transposed), groups.
LAYERS = {
    "few channels": ((2, 3, 6, 7, 9), (5, 3, 3, 2, 3), [1, 1, 1], [0, 0, 0], [1, 1, 1], None, 1),
    "grouped": ((1, 38, 9, 14), (6, 19, 2, 3), [2, 1], [1, 3], [1, 2], None, 2),
    "two blocks of outputs": ((2, 32, 75), (131, 32, 2), [2], [0], [3], None, 1),
    "flipped": ((2, 17, 67), (17, 5, 3), [1], [1], [3], [0], 1),
    "paired phases": ((1, 16, 2, 3, 5), (16, 3, 3, 3, 3), [2, 2, 2], [1, 1, 1], [1, 1, 1], [1, 0, 0], 1),
    "empty phases": ((2, 3, 4, 5), (3, 4, 3, 3), [2, 2], [1, 1], [2, 2], [0, 1], 1),
    "wide strides": ((1, 4, 5, 6), (4, 3, 4, 5), [3, 5], [1, 2], [2, 3], [2, 1], 2),
}


def operands(name, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, filters, *_, extra, groups = LAYERS[name]
    channels = filters[0] if extra is None else filters[1] * groups
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in (x, filters, (channels,))]


def both(name, x, weight, bias, **more):
    """The kernel's result, and the convolution in float64 of operands rounded to the nearest TF32."""
    stride, padding, dilation, extra, groups = LAYERS[name][2:]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    settings |= {"transposed": extra is not None, "output_padding": extra or [0] * len(stride)}
    rounded = [torch.where(value.isnan(), value, round_to_tf32(value)).double().cpu() for value in (x, weight)]
    exact = torch.convolution(*rounded, None if bias is None else bias.double().cpu(), **settings)
    return convolution(x, weight, bias, **settings, **more).cpu(), exact


def assert_exact(out, exact):
    # Truncated operands would be off by about 1e-2.
    assert_close(out.double(), exact, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_float64_on_operands_rounded_to_nearest(name, device):
    out, exact = both(name, *operands(name, device))
    assert out.is_contiguous()
    assert_exact(out, exact)


def test_half_precision_channels_last_data_is_rounded_once(device):
    x, weight = (each.to(memory_format=torch.channels_last) for each in operands("grouped", device, torch.half)[:2])
    out, exact = both("grouped", x, weight, None, channels_last=True)
    assert out.dtype == torch.half and out.is_contiguous(memory_format=torch.channels_last)
    assert_close(out.double(), exact, rtol=2.0**-11, atol=1e-4)


@pytest.mark.parametrize("name", ["few channels", "empty phases"])
def test_non_finite_inputs_reach_only_their_own_windows(name, device):
    x, weight, bias = operands(name, device)
    x.view(-1)[-1] = -torch.inf
    x.view(torch.int32).view(-1)[7] = 0x7FFFFFFF  # a GPU's NaN, which rounding by an integer add makes zero
    assert_exact(*both(name, x, weight, bias))


@pytest.mark.parametrize(
    ("name", "pool", "reference"),
    [
        ("few channels", {"reduction": "min", "window": [4, 1, 1]}, lambda y: y.amin(2, keepdim=True)),
        ("few channels", {"reduction": "max", "over_channels": True}, lambda y: y.amax(1, keepdim=True)),
        ("grouped", {"reduction": "mean", "window": [2, 3]}, lambda y: F.avg_pool2d(y, (2, 3))),
        ("paired phases", {"reduction": "max", "window": [2, 2, 2]}, lambda y: F.max_pool3d(y, 2)),
        ("empty phases", {"reduction": "sum", "window": [9, 1]}, lambda y: y.sum(2, keepdim=True)),
        ("empty phases", {"reduction": "mean", "over_channels": True}, lambda y: y.mean(1, keepdim=True)),
        ("wide strides", {"reduction": "max", "window": [2, 2]}, lambda y: F.max_pool2d(y, 2)),
    ],
)
def test_fused_reductions_match_and_keep_nans(name, pool, reference, device):
    x, weight, bias = operands(name, device)
    x.view(-1)[0] = torch.nan
    out, exact = both(name, x, weight, bias, **pool)
    assert_exact(out, reference(exact))
