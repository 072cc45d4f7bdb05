"""The summarizer: it turns an attempt into a lesson."""

from kernelopt.agents.bundling import as_written
from kernelopt.agents.prompt_text import render
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Edit
from kernelopt.llm.exchange import Ask, Malformed, Prompt, parse, schema_of
from kernelopt.record import Record, digest
from kernelopt.text import shortened

_MOST_CHARACTERS = 600


class Attempt(Record, frozen=True):
    plan: Plan
    edit: Edit | None
    gain: float | None  # over the parent; None for a failure
    reason: str  # why it failed
    iteration: int = 1
    before: str = ""  # the code that it replaced
    noisy: bool = False  # the interval of the gain holds 1

    @property
    def line(self) -> str:
        if self.gain is None:
            return f"'{self.plan.name}' failed: {shortened(self.reason.partition(chr(10))[0], 200)}"
        pace = f"{self.gain:.2f}x faster" if self.gain > 1 else f"{1 / self.gain:.2f}x slower"
        if self.noisy:
            return f"'{self.plan.name}' measured {pace}, which is within the noise of the timings and proves nothing"
        return f"'{self.plan.name}' made the model {pace}"


async def summarize(ask: Ask, attempt: Attempt) -> Lesson:
    return summarize_plainly(attempt) if attempt.plan.origin != "llm" else await _summarize_with_llm(ask, attempt)


def summarize_plainly(attempt: Attempt) -> Lesson:
    """A rule's evidence is a clause, and an LLM's may be any text."""
    plan = attempt.plan
    evidence = shortened(plan.evidence, 200).rstrip(".")
    text = (
        f"The evidence was: {evidence}. {attempt.line}" if plan.origin == "llm" else f"Where {evidence}, {attempt.line}"
    )
    return Lesson(text, plan.direction, attempt.gain)


class _Lesson(Record, frozen=True):
    lesson: str


async def _summarize_with_llm(ask: Ask, attempt: Attempt) -> Lesson:
    """The measured figure is added by us, and stands alone if the model gives no lesson."""
    request = render("summarizer_request", attempt=attempt, source=as_written(getattr(attempt.edit, "source", "")))
    name = f"{attempt.iteration}-lesson-{digest(attempt.plan, attempt.edit, attempt.gain and attempt.gain > 1)[:8]}"
    reply = await ask(Prompt(name, "summarizer", render("summarizer_system"), request, schema_of(_Lesson)))
    try:
        text = " ".join(parse(reply, _Lesson).lesson.split())[:_MOST_CHARACTERS]
    except Malformed:
        return summarize_plainly(attempt)
    return Lesson(
        f"{text} [{'failed' if attempt.gain is None else f'{attempt.gain:.2f}x'}]", attempt.plan.direction, attempt.gain
    )
