"""Which calls of a range are too small for a recipe to gain, and are left to the stock mode."""

import bisect
import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from kernelopt.measure.speed import CaseSpeed, Speed

_LOSS = 1.015  # half the margin, so that a size which is kept is likely to pass


def least_gaining(measured: Speed, elements: Sequence[int]) -> int:
    """The number of elements from which on no call loses. It is 0 if no case loses, or if one of the largest does."""
    sized = [pair for pair in zip(elements, measured.cases, strict=True) if not pair[1].is_stock]
    sized.sort(key=lambda pair: (pair[0], pair[1].ms / pair[1].baseline_ms))
    count = max((place + 1 for place, (_, case) in enumerate(sized) if case.ms > _LOSS * case.baseline_ms), default=0)
    while count < len(sized) and sized[count][0] < sized[-1][0] and _may_lose(sized[count][1]):
        count += 1
    if not count or sized[count - 1][0] == sized[-1][0]:
        return 0
    (low, lost), (largest, top) = sized[count - 1], sized[-1]
    high, won = next(pair for pair in sized if pair[0] > low)
    power = math.log(top.baseline_ms / won.baseline_ms) / math.log(largest / high) if largest >= 2 * high else 2

    def is_safe(size: int) -> bool:
        """Between two timed sizes, the most that the recipe can take against the least that stock can.

        A call costs the host's time or the device's, whichever is more, and so lies under the line between the two.
        Stock's time falls no faster than the size does, or than it does between the larger sizes.
        """
        ours = lost.ms + max(won.ms - lost.ms, 0) * (size - low) / (high - low)
        return bool(ours <= won.baseline_ms * (size / high) ** max(power, 1))

    return bisect.bisect_left(range(high), True, lo=low + 1, key=is_safe)


def _may_lose(case: CaseSpeed) -> bool:
    """A quarter of the interval of three rounds is about one standard error."""
    return bool(case.ms * case.noise**0.25 > _LOSS * case.baseline_ms)


def with_stock(measured: Speed, is_stock: Sequence[bool], ran: bool) -> Speed:
    """With the stock mode in these cases. Unless it `ran` there, it is taken to cost what the baseline did."""
    cases = tuple(
        replace(case, ms=case.ms if ran else case.baseline_ms, is_stock=True) if stock else case
        for case, stock in zip(measured.cases, is_stock, strict=True)
    )
    gain = statistics.geometric_mean(old.ms / new.ms for old, new in zip(measured.cases, cases, strict=True))
    low, high = measured.interval
    return (
        measured
        if cases == measured.cases
        else replace(measured, ms=measured.ms / gain, interval=(low * gain, high * gain), cases=cases)
    )
