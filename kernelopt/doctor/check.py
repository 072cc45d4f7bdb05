"""One thing that was checked."""

from typing import Literal

from kernelopt.record import Record

Status = Literal["ok", "note", "problem"]


class Check(Record, frozen=True):
    """A note is something optional that is absent. A problem is something broken."""

    name: str
    status: Status
    found: str
    fix: str | None = None
    blocks_runs: bool = False  # all of them, on any device
