import random

import pytest

from kernelopt.measure.small_calls import least_gaining
from kernelopt.measure.speed import CaseSpeed, Speed

SIZES = [20_000, 32_000, 6000, 1200, 200, 8]


def measured(stock, ours, noise=1.0):
    return Speed(1.0, 1.0, (1.0, 1.0), tuple(CaseSpeed(stock(size), ours(size), noise) for size in SIZES))


@pytest.mark.parametrize("seed", range(20))
def test_no_size_from_the_limit_on_loses_and_the_limit_is_near_the_first_that_gains(seed):
    draw = random.Random(seed).uniform
    host, gain, power = draw(3, 12), draw(2, 4), draw(1, 1.5)

    def stock(size):
        return max(2.5, 25 * (size / 6000) ** power)

    def ours(size):
        return max(host, 25 * (size / 6000) ** power / gain)

    limit = least_gaining(measured(stock, ours), SIZES)
    first = next(size for size in range(8, 32_000) if ours(size) <= stock(size))
    assert first <= limit < 1.6 * first


@pytest.mark.parametrize(
    ("ours", "noise", "limit"),
    [
        (lambda size: 9.0, 1.0, 0),
        (lambda size: 11.0, 1.0, 0),
        (lambda size: 10.0 if size < 1200 else 5.0, 1.0, 0),
        (lambda size: 10.0 if size < 1200 else 5.0, 1.2, 1200),
        (lambda size: 11.0 if size == 1200 else 10.0, 1.0, 6000),
        (lambda size: 10.0 if size == 6000 else 5.0, 1.2, 0),
        (lambda size: {8: 20.0, 32_000: 10.0}.get(size, 5.0), 1.2, 200),
    ],
    ids=["all gain", "all lose", "a tie", "a tie within noise", "a loss in the middle", "a tie there", "a tie on top"],
)
def test_only_sizes_that_may_lose_and_those_below_them_are_left_to_stock(ours, noise, limit):
    assert least_gaining(measured(lambda size: 10.0, ours, noise), SIZES) == limit
