"""Which lessons are worth keeping."""

import math
from collections.abc import Iterable

from kernelopt.ir.lesson import Lesson

GAIN, LOSS = 1.05, 1.20
CAPACITY = 8
_FAILURE_WEIGHT = math.log(LOSS)


def weight(lesson: Lesson) -> float:
    """How much a lesson is worth keeping. A gain teaches more than a loss of the same size."""
    if lesson.gain is None:
        return _FAILURE_WEIGHT
    return 1 + math.log(lesson.gain) if lesson.gain > 1 else min(-math.log(lesson.gain), 1)


def is_instructive(gain: float | None) -> bool:
    return gain is None or gain >= GAIN or gain <= 1 / LOSS


def retain(lessons: Iterable[Lesson], capacity: int = CAPACITY) -> tuple[Lesson, ...]:
    """The weightiest, and of equals the latest. Oldest first, so that new lessons can be appended."""
    latest: dict[str, Lesson] = {}
    for lesson in lessons:
        latest.pop(lesson.text, None)
        latest[lesson.text] = lesson
    kept = sorted(latest.values(), key=weight)[::-1][:capacity]
    return tuple(lesson for lesson in latest.values() if lesson in kept)
