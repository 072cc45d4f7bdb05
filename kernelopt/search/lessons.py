"""Lessons: what an attempt taught, and which of them are worth keeping."""

import math
from collections.abc import Iterable

from kernelopt.ir.plan import Direction
from kernelopt.record import Record

GAIN, LOSS = 1.05, 1.20
CAPACITY = 8
_FAILURE_WEIGHT = math.log(LOSS)


class Lesson(Record, frozen=True):
    text: str
    direction: Direction
    gain: float | None  # over the parent; None for a failure

    @property
    def weight(self) -> float:
        """A gain teaches more than a loss of the same size."""
        if self.gain is None:
            return _FAILURE_WEIGHT
        return 1 + math.log(self.gain) if self.gain > 1 else min(-math.log(self.gain), 1)


def is_instructive(gain: float | None) -> bool:
    return gain is None or gain >= GAIN or gain <= 1 / LOSS


def retain(lessons: Iterable[Lesson], capacity: int = CAPACITY) -> tuple[Lesson, ...]:
    """The weightiest, and of equals the latest. Oldest first, so that new lessons can be appended."""
    latest: dict[str, Lesson] = {}
    for lesson in lessons:
        latest.pop(lesson.text, None)
        latest[lesson.text] = lesson
    kept = sorted(latest.values(), key=lambda lesson: lesson.weight)[::-1][:capacity]
    return tuple(lesson for lesson in latest.values() if lesson in kept)
