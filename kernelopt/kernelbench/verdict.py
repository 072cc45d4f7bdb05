"""What the check of an exported file is asked, and what it finds."""

from kernelopt.record import Record
from kernelopt.settings import DeviceKind
from kernelopt.workload.spec import FileWorkload

TRAINING, EVAL = "training", "eval"  # the first is the model as it is built, which is how the harness calls it


class CheckJob(Record, frozen=True):
    workload: FileWorkload
    file: str
    device: DeviceKind
    modes: tuple[str, ...]  # in which ModelNew must not run the reference
    is_degenerate: bool


class Verdict(Record, frozen=True):
    failure: str = ""
    failed_mode: str = TRAINING
    ran: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (the edits that had run by the end of each mode's trials)
    largest_difference: float = 0.0
    notes: tuple[str, ...] = ()
