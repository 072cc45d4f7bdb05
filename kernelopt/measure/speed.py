"""Computing a speedup and its confidence interval from alternating rounds of timings."""

import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from kernelopt.record import Record

MARGIN = 1.03  # a candidate may be this much slower and pass, and must be this much faster to win
Rounds = Sequence[Sequence[float]]  # milliseconds, by round and then by case
# Student's t at 95%, two-sided, by degrees of freedom. The next smaller entry errs on the wide side.
_T95 = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 7: 2.37, 9: 2.27, 14: 2.15, 19: 2.10, 29: 2.05}


class CaseSpeed(Record, frozen=True):
    baseline_ms: float
    ms: float
    noise: float = 1.0  # the factor from its speedup to either end of that speedup's interval
    is_stock: bool = False  # both sides ran the stock mode, so that only a loss beyond the noise is one


class Speed(Record, frozen=True):
    """A candidate's time against its baseline's. Times are geometric means over rounds and cases."""

    baseline_ms: float
    ms: float
    interval: tuple[float, float]
    cases: tuple[CaseSpeed, ...]
    batch_speedup: float | None = None  # by the device owner's clock

    @property
    def speedup(self) -> float:
        return self.baseline_ms / self.ms

    @property
    def is_by_outside_clock(self) -> bool:
        return self.speedup == self.batch_speedup

    @property
    def width(self) -> float:
        """The factor from one end of the interval to the other."""
        return self.interval[1] / self.interval[0]

    @property
    def passes(self) -> bool:
        return all(case.ms <= MARGIN * case.baseline_ms * case.noise**case.is_stock for case in self.cases)

    @property
    def wins(self) -> bool:
        return self.wins_by(MARGIN)

    @property
    def wins_overall(self) -> bool:
        """Whatever it loses on a single case."""
        return self.speedup > MARGIN and self.interval[0] > 1

    def wins_by(self, least_speedup: float) -> bool:
        return self.passes and self.speedup > least_speedup and self.interval[0] > 1


def typical_ms(rounds: Rounds) -> float:
    return statistics.geometric_mean(ms for cases in rounds for ms in cases)


def fastest(rounds: Rounds, count: int) -> Rounds:
    """In their order. A disturbance only ever slows a round."""
    kept = sorted(range(len(rounds)), key=lambda index: typical_ms([rounds[index]]))[:count]
    return [rounds[index] for index in sorted(kept)]


def compare(baseline: Rounds, candidate: Rounds, second_baseline: Rounds | None = None) -> Speed:
    """`second_baseline` is the baseline in a second process. The faster of the two counts, and their gap is noise."""
    noise = abs(math.log(typical_ms(baseline) / typical_ms(second_baseline))) if second_baseline else 0.0
    baseline = min(baseline, second_baseline or baseline, key=typical_ms)
    gains = [math.log(typical_ms([old]) / typical_ms([new])) for old, new in zip(baseline, candidate, strict=True)]
    spread = math.hypot(_spread(gains), noise)
    mean = statistics.fmean(gains)
    by_case = zip(zip(*baseline, strict=True), zip(*candidate, strict=True), strict=True)
    cases = tuple(_case(old, new) for old, new in by_case)
    return Speed(typical_ms(baseline), typical_ms(candidate), (math.exp(mean - spread), math.exp(mean + spread)), cases)


def _case(old: Sequence[float], new: Sequence[float]) -> CaseSpeed:
    gains = [math.log(before / after) for before, after in zip(old, new, strict=True)]
    return CaseSpeed(typical_ms([old]), typical_ms([new]), math.exp(_spread(gains)))


def _spread(gains: Sequence[float]) -> float:
    """Half the width of the 95% interval of their mean."""
    student = _T95[max(freedom for freedom in _T95 if freedom < len(gains))]
    return student * statistics.stdev(gains) / math.sqrt(len(gains))


def confirms(batches: Speed, events: Speed) -> bool:
    """Back-to-back calls have warm caches and pay the host's launch time, so a third of a gain may go."""
    return batches.speedup >= events.speedup - abs(events.speedup - 1) / 3


def settle(events: Speed, batches: Speed) -> Speed:
    """A gain that the outside clock does not confirm gives way to that clock's own figure."""
    return replace(events if confirms(batches, events) else batches, batch_speedup=batches.speedup)
