"""Seconds by name: a run's wall time by stage, and its time on a device by purpose."""

from collections.abc import Iterable, Mapping
from typing import Literal

from kernelopt.record import Record

Stage = Literal["startup", "prepare", "baselines", "profile", "search", "final"]
UNRECORDED = "unrecorded"  # spent by a release that kept only the total


def summed(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        for name, seconds in part.items():
            total[name] = total.get(name, 0.0) + seconds
    return total


class DeviceTime(Record, frozen=True):
    """What work cost on a device. Each worker counts for itself, so a sum can exceed the wall time."""

    leased: dict[str, float] = {}  # noqa: RUF012 (by the lease's purpose)
    waited: dict[str, float] = {}  # noqa: RUF012 (for a "lease", or for "memory" and cores)

    def __add__(self, other: "DeviceTime") -> "DeviceTime":
        return DeviceTime(summed((self.leased, other.leased)), summed((self.waited, other.waited)))
