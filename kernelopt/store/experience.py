"""Lessons that outlive a run, filed by device and by the ops of the model that taught them."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog

from kernelopt.errors import InputError
from kernelopt.ir.lesson import Lesson
from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.store.memory_files import read_all, write_new

log = structlog.get_logger()
_ALIKE = 0.5  # the share of op kinds that two models must have in common


class Experience(Record, frozen=True):
    device: str
    pattern: tuple[str, ...]
    lessons: tuple[Lesson, ...]
    format_version: int = FORMAT_VERSION


def are_alike(ops: Iterable[str], others: Iterable[str]) -> bool:
    """Whether two models, given by their kinds of op, can learn from each other."""
    first, second = set(ops), set(others)
    return len(first & second) >= _ALIKE * len(first | second)


def recall(folder: Path, device: str, pattern: Iterable[str]) -> tuple[Lesson, ...]:
    ops, pasts = set(pattern), read_all(folder / digest(device), Experience, None, warn_of_memory)
    return tuple(lesson for past in pasts.values() if are_alike(ops, past.pattern) for lesson in past.lessons)


def read(folder: Path, passed_over: Callable[[str], None]) -> dict[Path, Experience]:
    """Those of every device."""
    devices = sorted(path for path in folder.glob("*") if re.fullmatch("[0-9a-f]{16}", path.name))
    return {path: past for each in devices for path, past in read_all(each, Experience, None, passed_over).items()}


def remember(folder: Path, device: str, pattern: Iterable[str], lessons: Iterable[Lesson]) -> None:
    """Each run adds a file, named by its content, so that runs side by side need no lock."""
    experience = Experience(device, tuple(sorted(pattern)), tuple(lessons))
    try:
        if experience.lessons:
            write_new(folder / digest(device), experience, digest)
    except InputError as error:
        warn_of_memory(str(error))


def warn_of_memory(why: str) -> None:
    """A search goes on without what its memory cannot give or take."""
    log.warning("memory_unusable", why=why)
