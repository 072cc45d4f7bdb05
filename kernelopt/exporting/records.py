"""What an export is asked to do, and what it reports."""

from typing import Literal

from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.settings import DeviceKind
from kernelopt.workload.spec import FileWorkload

Format = Literal["aoti", "kernelbench"]
MARK = "# Exported by KernelOpt"  # how a file for KernelBench begins


class ExportJob(Record, frozen=True):
    workload: FileWorkload
    artifact: str
    device: DeviceKind
    seed: int
    is_degenerate: bool
    check_seconds: float  # the most that one check may take
    out: str


class LeftOut(Record, frozen=True):
    edit: str
    reason: str


class ExportedFile(Record, frozen=True):
    problem: str
    path: str
    edits: tuple[str, ...]  # those that it holds
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[str, ...] = ()
    largest_difference: float | None = None  # from the model's result, in the check of a ModelNew
    speedup: float | None = None  # of a package that lacks an edit, over the stock model's package


class Skipped(Record, frozen=True):
    problem: str
    reason: str


class Export(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    format: Format
    files: tuple[ExportedFile, ...]
    skipped: tuple[Skipped, ...] = ()  # of a campaign's problems
