"""A lesson: what one attempt taught."""

from kernelopt.ir.plan import Direction
from kernelopt.record import Record


class Lesson(Record, frozen=True):
    text: str
    direction: Direction
    gain: float | None  # over the parent; None for a failure
