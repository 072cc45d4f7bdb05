"""Lessons that outlive a run, filed by device and by the ops of the model that taught them."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import structlog

from kernelopt.errors import InputError
from kernelopt.ir.lesson import Lesson
from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.store.files import read_json, write_json

log = structlog.get_logger()
_ALIKE = 0.5  # the share of op kinds that two models must have in common


class Experience(Record, frozen=True):
    device: str
    pattern: tuple[str, ...]
    lessons: tuple[Lesson, ...]
    format_version: int = FORMAT_VERSION


def recall(folder: Path, device: str, pattern: Iterable[str]) -> tuple[Lesson, ...]:
    """A file that cannot be read is passed over, and left as it is."""
    ops = set(pattern)
    lessons: list[Lesson] = []
    for path in sorted((folder / digest(device)).glob("*.json")):
        with _tolerated():
            past = read_json(path, Experience, "memory file")
            if len(ops.intersection(past.pattern)) >= _ALIKE * len(ops.union(past.pattern)):
                lessons += past.lessons
    return tuple(lessons)


def remember(folder: Path, device: str, pattern: Iterable[str], lessons: Iterable[Lesson]) -> None:
    """Each run adds a file, named by its content, so that runs side by side need no lock."""
    experience = Experience(device, tuple(sorted(pattern)), tuple(lessons))
    path = folder / digest(device) / f"{digest(experience)}.json"
    if experience.lessons and not os.path.lexists(path):
        with _tolerated():
            write_json(path, experience)


@contextlib.contextmanager
def _tolerated() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.warning("memory_unusable", why=str(error))
