"""The snapshot: the result of every finished step, written again after each."""

import time
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelopt.errors import InputError
from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.store.files import read_json, write_bytes

T = TypeVar("T")


class _Stored(Record, frozen=True):
    format_version: int
    wall_seconds: float
    checksum: str
    steps: dict[str, msgspec.Raw]


class Snapshot:
    def __init__(self, path: Path) -> None:
        self.path, self._opened = path, time.monotonic()
        self._steps: dict[str, msgspec.Raw] = {}
        self.saved_seconds = 0.0
        if path.exists():
            stored = read_json(path, _Stored, "snapshot")
            if stored.checksum != digest(stored.steps):
                raise InputError(
                    f"The snapshot {path} is damaged (its checksum is wrong). Restore it, or start a new run."
                )
            self._steps, self.saved_seconds = stored.steps, stored.wall_seconds

    @property
    def wall_seconds(self) -> float:
        """Over every process that has worked on this run."""
        return self.saved_seconds + time.monotonic() - self._opened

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
        stored = _Stored(FORMAT_VERSION, self.wall_seconds, digest(self._steps), self._steps)
        write_bytes(self.path, msgspec.json.encode(stored))
