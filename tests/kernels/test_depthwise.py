import pytest
import torch
from torch.testing import assert_close

from kernelopt.kernels.depthwise import convolution

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

# Input, filters, stride, padding, dilation.
LAYERS = {
    "1d": ((2, 3, 131), (3, 1, 5), [2], [3], [3]),
    "overlapping last strip": ((2, 3, 13, 12), (3, 1, 3, 3), [1, 1], [0, 0], [1, 1]),
    "strided and dilated": ((1, 2, 17, 11), (4, 1, 2, 3), [2, 3], [2, 1], [3, 2]),
    "3d": ((1, 2, 4, 3, 7), (2, 1, 2, 2, 3), [2, 1, 1], [1, 0, 1], [1, 1, 2]),
    "too many taps to unroll": ((1, 2, 6, 13), (2, 1, 6, 11), [1, 1], [1, 2], [1, 1]),
}


def operands(name, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, filters = LAYERS[name][:2]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in (x, filters, filters[:1])]


def check(name, x, weight, bias, tolerance=1e-5, **more):
    stride, padding, dilation = LAYERS[name][2:]
    out = convolution(x, weight, bias, stride=stride, padding=padding, dilation=dilation, **more)
    wide = [None if value is None else value.double().cpu() for value in (x, weight, bias)]
    exact = torch.convolution(*wide, stride, padding, dilation, False, [0] * len(stride), x.shape[1])
    assert out.dtype == x.dtype
    assert_close(out.double().cpu(), exact, rtol=tolerance, atol=1e-5, equal_nan=True)
    return out


@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_float64(name, device):
    assert check(name, *operands(name, device)).is_contiguous()


def test_half_precision_channels_last_data_is_rounded_once(device):
    x, weight, _ = operands("strided and dilated", device, torch.float16)
    x = x.contiguous(memory_format=torch.channels_last)
    out = check("strided and dilated", x, weight, None, tolerance=2.0**-11, channels_last=True)
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_non_finite_inputs_reach_only_their_own_windows(device):
    x, weight, bias = operands("overlapping last strip", device)
    x[0, 1, 6, 0], x[1, 2, -1, -1] = torch.nan, torch.inf
    check("overlapping last strip", x, weight, bias)
