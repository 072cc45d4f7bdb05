"""The job that the command or the Python API gives to the driver process, and how it ended."""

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
    temporary: bool = False  # whether `directory` is to go with a front door that is killed
    began: float | None = None  # the `time.time` at which the command or the call began


class Handover(Record, frozen=True):
    """A job, with the variables and credentials that must not be stored. The driver reads it from an unnamed file."""

    job: Job
    variables: dict[bytes, bytes]  # the user's environment, for workers; it need not be valid Unicode


class Ending(Record, frozen=True):
    exit_status: int
    message: str = ""
    error: str = ""  # its class's name, where the status does not tell
