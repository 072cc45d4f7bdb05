import math

import pytest

from kernelopt.verify.accuracy import Tally
from kernelopt.workers.protocol import Error


def error(largest, rms=None):
    return Error(largest, 100 * (rms or largest / 4) ** 2, 100)


def test_ten_times_the_references_error_is_the_limit():
    within, beyond = (Tally(error(size), eager=error(1e-5), magnitude=1) for size in (9e-5, 11e-5))
    assert (within.violation(), within.ratio) == (None, pytest.approx(9))
    assert "largest error is 0.00011, 11 times the reference's own; the limit is 0.0001" in beyond.violation()


def test_the_worse_of_eager_and_the_baseline_sets_the_limit():
    tally = Tally(error(5e-4), eager=error(1e-6), stock=error(1e-4), magnitude=1)
    assert (tally.violation(), tally.ratio) == (None, pytest.approx(5))


def test_the_ratio_against_eager_ignores_the_other_modes():
    tally = Tally(error(5e-4), eager=error(1e-6), magnitude=1)
    for size in (1e-4, 1e-5):
        tally.add_stock_mode(error(size))
    assert (tally.ratio, tally.eager_ratio) == pytest.approx((5, 500))


def test_tf32_that_no_stock_mode_used_earns_nothing_and_tightens_nothing():
    reference = {"eager": error(1e-6), "tf32": error(1e-3), "magnitude": 1}
    assert "1e+03 times the reference's own" in Tally(error(1e-3), **reference).violation()
    assert Tally(error(5e-6), **reference).violation() is None


def test_an_exact_reference_leaves_a_floor_that_scales_with_the_values():
    tally = Tally(error(1e-3), magnitude=1000)
    assert (tally.violation(), tally.ratio) == (None, pytest.approx(5))
    assert "the limit is 0.0002" in Tally(error(1e-3), magnitude=100).violation()


def test_an_output_of_zeros_allows_no_error():
    assert Tally().violation() is None
    assert "the limit is 0," in Tally(error(1e-12)).violation()


def test_an_error_spread_everywhere_fails_in_rms_though_its_largest_passes():
    assert "RMS error is 0.0001" in Tally(error(1e-4, 1e-4), eager=error(1e-4, 1e-6), magnitude=1).violation()


@pytest.mark.parametrize(
    "reference",
    [
        {"eager": error(1e-3), "narrow": True},
        {"eager": error(1e-3), "tf32": error(2e-3)},
        {"tf32": error(1e-3), "allows_tf32": True},
    ],
)
def test_a_coarse_reference_allows_reordering_but_not_a_coarser_type(reference):
    assert Tally(error(1.3e-3), magnitude=1, **reference).violation() is None
    assert "RMS error" in Tally(error(3.4e-3), magnitude=1, **reference).violation()


@pytest.mark.parametrize("size", [math.nan, math.inf])
def test_an_error_that_is_not_finite_fails_even_after_pooling(size):
    assert Tally(error(1e-6) + error(size), eager=error(1e-5), magnitude=1).violation()


def test_errors_pool_by_their_maximum_and_their_element_counts():
    pooled = Error(3, 9, 1) + Error(2, 7, 3)
    assert (pooled.largest, pooled.rms) == (3, 2)


@pytest.mark.parametrize(("size", "advice"), [(0.5, "a different result"), (1e-3, "lower precision")])
def test_the_message_tells_a_wrong_result_from_lost_precision(size, advice):
    assert advice in Tally(error(size), eager=error(1e-7), magnitude=1).violation()
