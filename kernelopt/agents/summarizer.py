"""The summarizer: it turns an attempt into a lesson."""

from kernelopt.recipe import Edit
from kernelopt.record import Record
from kernelopt.search.memory import Lesson
from kernelopt.search.plan import Plan


class Attempt(Record, frozen=True):
    plan: Plan
    edit: Edit | None
    gain: float | None  # over the parent; None for a failure
    reason: str  # why it failed


def summarize_plainly(attempt: Attempt) -> Lesson:
    plan, gain = attempt.plan, attempt.gain
    if gain is None:
        result = f"failed: {attempt.reason.partition(chr(10))[0][:200]}"
    else:
        result = f"made the model {gain:.2f}x faster" if gain > 1 else f"made the model {1 / gain:.2f}x slower"
    return Lesson(f"Where {plan.evidence}, '{plan.name}' {result}", plan.direction, gain)
