import math

import pytest
import torch

from kernelopt.kernels.split_matmul import _plain_product
from kernelopt.kernels.streamed_matmul import streamed_matmul
from tests.kernels.test_split_matmul import ORDINARY, assert_like_float64, normal  # noqa: F401

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
M, K, N = 35, 203, 137  # with tails each way
either = pytest.mark.parametrize("streams", ["a", "b"])


def assert_accurate(a, b, bias=None, roundoffs=32, **settings):
    assert_like_float64(streamed_matmul(a, b, bias, **{"block_m": 32} | settings), a, b, bias, roundoffs)


@pytest.fixture
def repairs(monkeypatch, device):
    """One entry for each tile that took the safe path. Only the interpreter can tell."""
    if device == "cuda":
        pytest.skip("needs the interpreter")
    tiles = []
    monkeypatch.setattr(
        "kernelopt.kernels.streamed_matmul._plain_product", lambda *args: tiles.append(1) or _plain_product(*args)
    )
    return tiles


@either
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_is_accurate(normal, kind, streams):  # noqa: F811
    assert_accurate(ORDINARY[kind](normal(M, K)), normal(N, K).T, normal(N), streams=streams, parts=2)


def test_only_tiles_in_doubt_take_the_safe_path(normal, repairs):  # noqa: F811
    a, b = ORDINARY["gelu"](normal(M, K)), normal(N, K).T
    a[3], b[:, 5], b[64:128, 6], b[0, 7] = 0, 0, 0, 1e-20
    assert_accurate(a, b)
    assert not repairs
    b[9, 40] = math.inf
    assert_accurate(a, b)
    assert len(repairs) == 2


def test_sums_that_only_cancel_and_lines_whose_sample_is_zero_need_no_safe_path(normal, repairs):  # noqa: F811
    a, b = normal(M, 2200), normal(N, 2200).T
    a[:, 1100:], b[1100:, :9] = a[:, :1100], -b[:1100, :9]
    b[:, 20], b[2100, 20] = 0, 1e-9
    assert_accurate(a, b)
    assert not repairs


@pytest.mark.parametrize(("outlier", "tiles"), [(400, 0), (1e5, 2)])
def test_an_element_that_the_sample_missed_has_room_or_takes_the_safe_path(normal, repairs, outlier, tiles):  # noqa: F811
    a, b = normal(M, K), normal(N, K).T
    b[40, 70] = outlier
    assert_accurate(a, b)
    assert len(repairs) == tiles


def test_a_sampled_outlier_does_not_cost_the_rest_of_its_line_their_accuracy(normal):  # noqa: F811
    a, b = normal(M, K), normal(N, K).T
    a[:, 3], b[3] = 0, 10.0 ** torch.linspace(0, 30, N, device=b.device)
    assert_accurate(a, b)


@either
@pytest.mark.parametrize(("m", "k", "n", "parts"), [(1, 1, 1, 1), (3, 1100, 2, 5), (64, 128, 128, 3), (2, 70, 129, 9)])
def test_any_sizes_strides_and_parts(normal, m, k, n, parts, streams):  # noqa: F811
    a, b = normal(k, m + 2)[:, 1:-1].T, normal(k, 2 * n + 1)[:, 1::2]
    assert_accurate(a, b, normal(m, 1), streams=streams, parts=parts)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_non_finite_values_come_out_as_in_fp32(normal, value):  # noqa: F811
    a, b = normal(M, K), normal(N, K).T
    a[2, 5], b[5, 3], b[70, 100], a[34, 70] = value, 0, value, 0
    assert_accurate(a, b, parts=2)


@pytest.mark.parametrize("partner", [0, 1e-12])
@pytest.mark.parametrize("huge", [1e7, 1e11, 1e30])
def test_a_huge_element_that_meets_a_tiny_one(normal, huge, partner):  # noqa: F811
    a, b = normal(M, K), normal(N, K).T
    a[1, 9], b[9, -1] = huge, partner
    a[-1, 20], b[20, 2] = partner, huge
    assert_accurate(a, b, parts=2)


@pytest.mark.parametrize("spread", [4, 8])
def test_log_normal_data(normal, spread):  # noqa: F811
    a, weight = (normal(lines, K) * (spread * normal(lines, K)).exp() for lines in (M, N))
    assert_accurate(a, weight.T)


@pytest.mark.parametrize(
    ("a_scale", "b_scale"),
    [(5e37, 1e-42), (1e-42, 5e37), (1e-21, 1e-21), (1e-40, 1e-40), (5e37, 1e-3), (1e-3, 5e37), (1e30, 1e-33)],
)
def test_the_ends_of_the_fp32_range(normal, a_scale, b_scale):  # noqa: F811
    assert_accurate(normal(M, K).clamp(-4, 4) * a_scale, normal(40, K).T.clamp(-4, 4) * b_scale)


@pytest.mark.gpu
def test_long_positive_sums_do_not_drift(normal):  # noqa: F811
    assert_accurate(normal(128, 32768).abs(), normal(256, 32768).abs().T, roundoffs=64, block_m=128)
