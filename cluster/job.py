"""What a front door hands to the driver process, and what it gets back."""

from typing import Literal

from kernelopt.record import Record
from kernelopt.settings import Settings
from kernelopt.workload.spec import Workload


class Job(Record, frozen=True):
    task: Literal["optimize", "profile"]
    directory: str
    workload: Workload
    settings: Settings


class Ending(Record, frozen=True):
    exit_status: int
    message: str = ""
