import random

import pytest
import torch
import torch.nn.functional as F

from kernelopt.kernels.pooling import pool

# The interpreter computes with NumPy, which warns of the NaNs that these tests intend.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def assert_matches(x, maximum, kernel_size, stride, padding, dilation=None, tolerance=1e-6, **options):
    dims = len(kernel_size)
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    dilation = dilation or [1] * dims
    if maximum:
        exact = getattr(F, f"max_pool{dims}d")(x.double(), **window, dilation=dilation, **options)
    else:
        exact = getattr(F, f"avg_pool{dims}d")(x.double(), **window, **options)
    out = pool(x, maximum=maximum, **window, dilation=dilation, **options)
    assert out.dtype == x.dtype
    tolerance = 0 if maximum else tolerance
    torch.testing.assert_close(out.double(), exact, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("seed", range(8))
def test_random_windows_match_float64(device, seed):
    draw = random.Random(seed)
    dims, maximum = 2 + seed % 3 // 2, seed % 2 == 0
    kernel_size = [draw.randint(1, 5 - dims) for _ in range(dims - 1)] + [draw.randint(2, 5)]
    stride = [draw.randint(1, 3) for _ in range(dims - 1)] + [draw.choice((1, 1, 2, 3))]
    dilation = [draw.randint(1, 2) if maximum else 1 for _ in range(dims)]
    padding = [draw.randint(0, taps // 2) for taps in kernel_size]
    shape = [draw.randint(5, 6) for _ in range(dims - 1)] + [draw.choice((12, 20, 23))]
    options = {"ceil_mode": draw.random() < 0.5} | ({} if maximum else {"count_include_pad": draw.random() < 0.5})
    assert_matches(normal(device, 4 - dims, *shape) - 1, maximum, kernel_size, stride, padding, dilation, **options)


@pytest.mark.parametrize(
    ("shape", "maximum", "kernel_size", "stride", "padding", "dilation"),
    [
        pytest.param((2, 1, 3072), False, [1, 8], [1, 1], [0, 4], None, id="quads"),
        pytest.param((2, 1, 3072), True, [1, 4], [1, 1], [0, 1], [1, 3], id="dilated quads"),
        pytest.param((1, 18, 384), True, [2, 3], [1, 1], [1, 1], None, id="quads over rows"),
        pytest.param((1, 2, 2, 6143), False, [2, 1, 3], [1, 2, 2], [0, 0, 1], None, id="strided"),
        pytest.param((1, 13, 25), False, [6, 6], [6, 6], [0, 0], None, id="not unrolled"),
    ],
)
def test_interior_and_border_tiles_agree(device, shape, maximum, kernel_size, stride, padding, dilation):
    assert_matches(normal(device, *shape), maximum, kernel_size, stride, padding, dilation)


@pytest.mark.parametrize("maximum", [False, True])
def test_non_finite_values_reach_only_their_windows(device, maximum):
    x = normal(device, 1, 5, 16)
    x[0, 0, 0], x[0, 2, 7], x[0, 4, 11:] = torch.inf, torch.nan, -torch.inf
    assert_matches(x, maximum, [1, 3], [1, 1], [0, 1])


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_ceil_mode_counts_no_overhang_and_starts_no_window_in_padding(device, count_include_pad):
    x = normal(device, 1, 5, 6)
    assert_matches(x, False, [2, 3], [2, 2], [1, 1], ceil_mode=True, count_include_pad=count_include_pad)


def test_a_divisor_and_a_strided_half_input(device):
    x = normal(device, 2, 9, 7).half().mT
    assert_matches(x, False, [2, 2], [2, 2], [1, 0], divisor_override=-3, tolerance=1e-3)
