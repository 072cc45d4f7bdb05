"""The result of one check of the machine."""

from typing import Literal

from kernelopt.record import Record

Status = Literal["ok", "note", "problem"]


class Check(Record, frozen=True):
    """One check's finding, and its fix. A note is something optional that is absent, and a problem is broken."""

    name: str
    status: Status
    found: str
    fix: str | None = None
    blocks_runs: bool = False  # all of them, on any device
