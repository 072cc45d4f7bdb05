"""The geometry of the report's charts. Places are in per cent of the width, so that text never scales."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kernelopt.agents.analyst import Analysis, Finding
from kernelopt.agents.profiler import Profile
from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.recipe import Mode
from kernelopt.measure.ncu import Counters
from kernelopt.report.html_subjects import Problem
from kernelopt.report.module_label import module_label

_MARGIN = 4  # per cent at each end, for a tick's label
_LEAST, _MOST = 1e-2, 1e4  # of a speedup on an axis
_TICK_GAP = 14  # per cent; closer labels would touch on a phone
_TICKS = (1, 10, 100, 1000, 0.1, 2, 0.5, 5, 0.2, 20, 50, 200, 3, 1.5, 0.75, 1.25, 1.1, 0.9)  # the roundest first


@dataclass(frozen=True)
class Axis:
    """A log scale of speedups. It always holds 1, and a gain and the same loss are equally long."""

    low: float
    high: float

    def at(self, speedup: float) -> float:
        share = math.log(min(max(speedup, self.low), self.high) / self.low) / math.log(self.high / self.low)
        return round(_MARGIN + share * (100 - 2 * _MARGIN), 1)

    @property
    def ticks(self) -> list[float]:
        ticks: list[float] = []
        for tick in _TICKS:
            if self.low <= tick <= self.high and all(abs(self.at(tick) - self.at(old)) > _TICK_GAP for old in ticks):
                ticks.append(tick)
        return sorted(ticks)


def axis(speedups: Iterable[float | None]) -> Axis:
    known = [min(max(speedup, _LEAST), _MOST) for speedup in speedups if speedup]
    return Axis(min([1.0, *known]), max([1.25, *known]))


@dataclass(frozen=True)
class Against:
    """The speedup over one stock mode."""

    mode: Mode
    ms: float
    speedup: float
    interval: tuple[float, float] | None


def against_modes(problem: Problem) -> list[Against]:
    """The fastest mode first. Only that one was raced in the final, so its interval is scaled for the others."""
    if (result := problem.result) is None:
        return []
    rows = []
    for mode, speedup in sorted(result.speedup_vs.items(), key=lambda item: item[1]):
        scale, interval = speedup / result.speedup, problem.interval
        scaled = (interval[0] * scale, interval[1] * scale) if interval else None
        rows.append(Against(mode, result.optimized_ms * speedup, speedup, scaled))
    return rows


def axis_over(rows: Iterable[Against | Problem]) -> Axis:
    return axis(speedup for row in rows for speedup in (row.speedup, *(row.interval or ())))


@dataclass(frozen=True)
class TimedCall:
    """A call and its repeats. The finding and the counters are those of the first."""

    number: int
    call: Call
    count: int
    ms: float  # of them all
    finding: Finding | None
    counters: list[Counters]
    modules: str  # of them all


@dataclass(frozen=True)
class Breakdown:
    ms: float
    ms_by_kind: dict[str, float]
    slowest: list[TimedCall]  # in the order in which they run
    others: int
    others_ms: float


def breakdown(profile: Profile, analysis: Analysis | None, most: int) -> Breakdown:
    calls = profile.dispatch.calls
    findings = {finding.call: finding for finding in analysis.findings} if analysis else {}
    rows = [
        TimedCall(
            first,
            calls[first],
            1 + len(others),
            sum(calls[number].ms for number in (first, *others)),
            findings.get(first),
            profile.counters_of(first),
            module_label(name for number in (first, *others) for name in calls[number].modules),
        )
        for first, *others in profile.dispatch.repeats()
    ]
    rows.sort(key=lambda row: -row.ms)
    kinds = sorted({call.kind for call in calls}, reverse=True)  # vendor first, so that two bars line up
    return Breakdown(
        profile.dispatch.ms,
        {kind: sum(call.ms for call in calls if call.kind == kind) for kind in kinds},
        sorted(rows[:most], key=lambda row: row.number),
        sum(row.count for row in rows[most:]),
        sum(row.ms for row in rows[most:]),
    )


def longest_ms(profiles: Iterable[Profile]) -> float:
    return max((row.ms for profile in profiles for row in breakdown(profile, None, 1).slowest), default=0.0)


def width(part: float, whole: float) -> float:
    return round(100 * part / whole, 1) if whole > 0 else 0.0
