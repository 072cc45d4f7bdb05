"""A run's directory, and the lock that lets only one process write it."""

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelopt.errors import InputError, RunBusy
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.result import Result
from kernelopt.settings import Settings
from kernelopt.store.artifact import IN_A_RUN
from kernelopt.store.files import check_replaceable, read_json, write_json
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.spec import Workload

CAMPAIGN, PROBLEMS = "campaign.json", "problems"  # in a campaign's directory
_LOCK = ".lock"
_LOCK_WAITS = 20  # the children of a killed run take a moment to notice


class RunRequest(Record, frozen=True):
    """What the run was asked to do."""

    workload: Workload
    settings: Settings
    format_version: int = FORMAT_VERSION


class Failure(Record, frozen=True):
    """Why a campaign's problem has no result."""

    error: str
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def request(self) -> Path:
        return self.path / "run.json"

    @property
    def snapshot(self) -> Path:
        return self.path / "snapshot.json"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def search(self) -> Path:
        return self.path / "search.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def artifact(self) -> Path:
        return self.path / IN_A_RUN

    @property
    def failure(self) -> Path:
        return self.path / "error.json"

    def check_outputs(self) -> None:
        """Raise InputError if a file of the user's lies where the run will write."""
        for path in (self.result, self.search):
            check_replaceable(path, _is_record)
        check_replaceable(self.report, is_report)

    def read_request(self) -> RunRequest:
        return read_json(self.request, RunRequest, "run")

    def write_request(self, request: RunRequest) -> None:
        write_json(self.request, msgspec.structs.replace(request, settings=request.settings.storable()))

    def read_result(self) -> Result:
        return read_json(self.result, Result, "result")

    def has_result(self) -> bool:
        """One that can be read."""
        try:
            self.read_result()
        except InputError:
            return False
        return True

    def read_failure(self) -> Failure | None:
        return read_json(self.failure, Failure, "error record") if self.failure.exists() else None

    def write_failure(self, failure: Failure) -> None:
        check_replaceable(self.failure, _is_record)
        write_json(self.failure, failure)

    def clear_failure(self) -> None:
        check_replaceable(self.failure, _is_record)
        self.failure.unlink(missing_ok=True)

    def discard(self) -> None:
        """For a run that never began. The folder stays if the user keeps hidden files in it, or works there."""
        with contextlib.suppress(OSError):
            for path in (self.request, self.snapshot, self.events):
                path.unlink(missing_ok=True)
            if (lock := self.path / _LOCK).exists() and not lock.stat().st_size:  # ours is always empty
                lock.unlink()
            if not self.path.samefile("."):
                self.path.rmdir()

    def has_begun(self) -> bool:
        """Whether the model has ever run. A damaged snapshot may hide that it has."""
        try:
            return Snapshot(self.snapshot).holds("prepare")
        except InputError:
            return True


def is_report(content: bytes) -> bool:
    """Whether this is a page that KernelOpt wrote."""
    return "\N{MIDDLE DOT} KernelOpt</title>".encode() in content and b'<p class="eyebrow">KernelOpt ' in content


def _is_record(content: bytes) -> bool:
    return b'"format_version"' in content


def unused_directory(name: str) -> Path:
    """runs/NAME, or else runs/NAME-2, and so on. Making it is what claims it."""
    path = runs = Path("runs").absolute()
    try:
        runs.mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = runs / (name if number == 1 else f"{name}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return path
    except OSError as error:
        raise InputError(f"Cannot make {path}: {error.strerror}. Choose another place with --out.") from None
    raise AssertionError


@contextlib.contextmanager
def locked(folder: Path, patient: bool = True) -> Iterator[int]:
    """The kernel drops this lock when its last holder ends, so a dead run never blocks.

    A campaign and its problems exclude each other: each takes its own lock, and then sees that the others' are free.
    """
    with _held(folder, fcntl.LOCK_EX, patient) as descriptor:
        for other in _overlapping(folder.resolve()):
            with _held(other, fcntl.LOCK_SH, patient):
                pass
        yield descriptor


def _overlapping(folder: Path) -> Iterator[Path]:
    if (folder / CAMPAIGN).exists():
        yield from (lock.parent for lock in folder.glob(f"{PROBLEMS}/*/{_LOCK}"))
    elif folder.parent.name == PROBLEMS and (folder.parents[1] / CAMPAIGN).exists():
        yield folder.parents[1]


@contextlib.contextmanager
def _held(folder: Path, how: int, patient: bool) -> Iterator[int]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o644)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place with --out.") from None
    try:
        for waits_left in reversed(range(_LOCK_WAITS if patient else 1)):
            try:
                fcntl.flock(descriptor, how | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not waits_left:
                    raise RunBusy(f"Another process is writing {folder}. Wait for it, or stop it.") from None
                time.sleep(0.25)
        yield descriptor
    finally:
        os.close(descriptor)
