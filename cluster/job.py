"""What a front door hands to the driver process, and what it gets back."""

from typing import Literal

from kernelopt.record import Record
from kernelopt.settings import Settings


class Job(Record, frozen=True):
    task: Literal["optimize", "profile", "bench"]
    directory: str
    runs: dict[str, str]  # the directory of each problem that is to be solved, by name
    settings: Settings
    ray_address: str | None = None
    total_budget_usd: float | None = None
    spent_usd: float = 0.0  # of that, before this job


class Ending(Record, frozen=True):
    exit_status: int
    message: str = ""
    error: str = ""  # its class's name, where the status does not tell
