"""The snapshot: the result of every finished step, written again after each, and what the run has cost."""

import time
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelopt.cost import UNRECORDED, DeviceTime, Stage, summed
from kernelopt.errors import InputError
from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.store.files import read_json, write_bytes

T = TypeVar("T")


class _Stored(Record, frozen=True):
    format_version: int
    wall_seconds: float
    checksum: str
    steps: dict[str, msgspec.Raw]
    saved_at: float = 0.0  # by `time.time`
    stage_seconds: dict[str, float] = {}  # noqa: RUF012
    step_seconds: dict[str, list[float]] = {}  # noqa: RUF012
    device_time: DeviceTime = DeviceTime()


class Snapshot:
    def __init__(self, path: Path, began: float | None = None) -> None:
        """`began` is the `time.time` from which the user has waited. What no save has counted of that is start-up."""
        self.path, self._opened = path, time.monotonic()
        self._steps: dict[str, msgspec.Raw] = {}
        self._stage: Stage = "startup"
        self._stages: dict[str, float] = {}  # up to the latest change of stage
        self.step_seconds: dict[str, list[float]] = {}  # what each finished step took, by its kind
        self.device_time = DeviceTime()
        self.saved_seconds = saved_at = 0.0
        if path.exists():
            stored = read_json(path, _Stored, "snapshot")
            if stored.checksum != digest(stored.steps):
                raise InputError(
                    f"The snapshot {path} is damaged (its checksum is wrong). Restore it, or start a new run."
                )
            self._steps, self.saved_seconds = stored.steps, stored.wall_seconds
            self._stages = stored.stage_seconds or {UNRECORDED: stored.wall_seconds}
            self.step_seconds, self.device_time, saved_at = stored.step_seconds, stored.device_time, stored.saved_at
        if began is not None:
            now = time.time()
            # A save that seems to lie ahead was made by another machine's clock.
            self._opened -= max(now - max(began, saved_at if saved_at <= now else began), 0.0)

    @property
    def wall_seconds(self) -> float:
        """Over every process that has worked on this run."""
        return self.saved_seconds + time.monotonic() - self._opened

    @property
    def stage_seconds(self) -> dict[str, float]:
        """They add up to `wall_seconds`."""
        return summed((self._stages, {self._stage: max(self.wall_seconds - sum(self._stages.values()), 0.0)}))

    def enter(self, stage: Stage) -> None:
        """From now on, wall time counts towards this stage."""
        self._stages, self._stage = self.stage_seconds, stage

    @property
    def step_count(self) -> int:
        return len(self._steps)

    def get(self, key: str, kind: type[T]) -> T | None:
        return msgspec.json.decode(self._steps[key], type=kind) if key in self._steps else None

    def holds(self, name: str) -> bool:
        """Whether a step of this name is done, on any device."""
        return any(key.partition("/")[2] == name for key in self._steps)

    def put(self, key: str, value: object) -> None:
        self._steps[key] = msgspec.Raw(msgspec.json.encode(value))
        self.save()

    def save(self) -> None:
        stages = self.stage_seconds
        stored = _Stored(
            FORMAT_VERSION,
            sum(stages.values()),
            digest(self._steps),
            self._steps,
            time.time(),
            stages,
            self.step_seconds,
            self.device_time,
        )
        write_bytes(self.path, msgspec.json.encode(stored))
