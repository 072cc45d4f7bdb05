"""Where the time of a run or a campaign went, in words."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelopt.cost import UNRECORDED, summed
from kernelopt.result import Result

_STAGES = {
    "startup": "starting up",
    "prepare": "preparing the check",
    "baselines": "baselines",
    "profile": "profiling",
    "search": "search",
    "final": "final verdict",
}
_WAITS = {"lease": "for a lease", "memory": "for memory or cores"}


@dataclass(frozen=True)
class TimeSpent:
    """Seconds by label, in the order in which they are shown. A table is empty if no result has its figures."""

    stages: dict[str, float]
    leases: dict[str, float]
    waits: dict[str, float]

    @property
    def line(self) -> str:
        return ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in self.stages.items() if seconds > 0.5)


def time_spent(results: Iterable[Result]) -> TimeSpent:
    results = list(results)
    stages = summed(result.stage_seconds or {UNRECORDED: result.wall_seconds} for result in results)
    leases = summed(result.lease_seconds or {UNRECORDED: result.gpu_seconds or 0.0} for result in results)
    return TimeSpent(
        _labelled(stages, _STAGES),
        _labelled(dict(sorted(leases.items(), key=lambda item: -item[1])), {}),
        _labelled(summed(result.waiting_seconds for result in results), _WAITS),
    )


def _labelled(seconds: Mapping[str, float], labels: Mapping[str, str]) -> dict[str, float]:
    names = [name for name in {**labels, **seconds} if seconds.get(name, 0.0) > 0]
    return {} if names == [UNRECORDED] else {labels.get(name, name): seconds[name] for name in names}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
