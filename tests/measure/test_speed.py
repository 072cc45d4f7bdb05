import math

import pytest

from kernelopt.measure.speed import compare, settle


def rounds(*times):
    return [[ms] for ms in times]


def steady(speedup):
    return compare(rounds(*[speedup] * 3), rounds(1, 1, 1))


def test_the_interval_is_students_t_on_the_log_gains():
    speed = compare(rounds(*map(math.exp, (0.9, 1.0, 1.1))), rounds(1, 1, 1))
    spread = 4.303 * 0.1 / math.sqrt(3)
    assert speed.speedup == pytest.approx(math.e)
    assert speed.interval == pytest.approx((math.exp(1 - spread), math.exp(1 + spread)), rel=1e-3)


def test_drift_that_hits_both_sides_does_not_widen_the_interval():
    assert compare(rounds(2, 4, 8), rounds(1, 2, 4)).interval == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("speedup", "passes", "wins"), [(0.96, False, False), (0.98, True, False), (1.02, True, False), (1.04, True, True)]
)
def test_the_margin_is_three_percent_each_way(speedup, passes, wins):
    assert (steady(speedup).passes, steady(speedup).wins) == (passes, wins)


def test_a_gain_whose_interval_reaches_one_is_no_win():
    speed = compare(rounds(1.0, 1.6, 1.1), rounds(1, 1, 1))
    assert speed.speedup == pytest.approx(1.2074, abs=1e-4)
    assert (speed.passes, speed.wins) == (True, False)


def test_the_faster_baseline_process_counts_and_their_gap_is_noise():
    speed = compare(rounds(1.21, 1.21, 1.21), rounds(1, 1, 1), second_baseline=rounds(1.1, 1.1, 1.1))
    assert speed.speedup == pytest.approx(1.1)
    assert speed.interval == pytest.approx((1.0, 1.21))


def test_one_slower_case_fails_whatever_the_geometric_mean():
    speed = compare([[8, 1]] * 3, [[1, 2]] * 3)
    assert speed.speedup == pytest.approx(2)
    assert (speed.passes, speed.wins) == (False, False)


@pytest.mark.parametrize(("batches", "claimed"), [(5.0, 4.0), (3.1, 4.0), (2.9, 2.9), (1.0, 1.0)])
def test_a_gain_is_claimed_only_as_far_as_the_outside_clock_confirms_it(batches, claimed):
    speed = settle(steady(4.0), steady(batches))
    assert (speed.speedup, speed.batch_speedup) == pytest.approx((claimed, batches))
