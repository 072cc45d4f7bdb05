"""Executing one plan: the executor's first answer, the gates, and retries with their feedback."""

from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from kernelopt.agents.executor import Execution
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Edit, Recipe
from kernelopt.llm.exchange import Correction
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.verify.gates import GATE_NAMES, Verdict

log = structlog.get_logger()


def does_not_apply(on_trial: Sequence[Edit], verdict: Verdict) -> bool:
    """Whether rules' edits could not be compiled, or never ran. They gave no value, and so no wrong one.

    A remembered edit was written for another model, so any failure means only that it does not fit this one.
    """
    if verdict.failed_gate and any(edit.origin == "memory" for edit in on_trial):
        return not verdict.our_fault
    return verdict.failed_gate == 1 and not verdict.our_fault and all(edit.origin == "rule" for edit in on_trial)


@dataclass(frozen=True)
class Try:
    """One answer of the executor's, with its verdict."""

    execution: Execution
    verdict: Verdict | None = None  # where there was an edit to examine

    @property
    def problem(self) -> str:
        if self.verdict and (edit := self.execution.edit) and does_not_apply([edit], self.verdict):
            return f"It does not apply to this model. {self.verdict.reason}"
        if self.verdict and (gate := self.verdict.failed_gate):
            return f"It failed gate {gate} ({GATE_NAMES[gate]}). {self.verdict.reason}"
        return self.execution.problem


async def execute_plan(steps: StoredSteps, context: PlanningContext, plan: Plan, bar: float, tries: list[Try]) -> None:
    """What went wrong goes back into the same conversation. `tries` keeps its entries if a budget ends this."""
    corrections: tuple[Correction, ...] = ()
    while True:
        execution = await steps.within_budget(steps.team.execute(context, plan, corrections))
        verdict = None
        if execution.edit:
            recipe = context.recipe.extended(execution.edit)
            # A model must hear of gate 3 while it can still answer. A rule's edit can wait to see if it leads.
            verdict = await steps.examine(recipe, "search", None if execution.reply is None else bar)
            announce("candidate", recipe, verdict, execution.edit)
        else:
            log.info("no_edit", plan=plan.name, why=execution.problem)
        tries.append(latest := Try(execution, verdict))
        cannot_retry = execution.reply is None or (verdict and verdict.our_fault)
        if not latest.problem or cannot_retry or len(corrections) == steps.settings.search.retries:
            return
        assert execution.reply is not None
        corrections += (
            Correction(execution.reply, f"{latest.problem}\n\nAnswer again, with the whole corrected module."),
        )


def announce(event: str, recipe: Recipe, verdict: Verdict, newest: Edit | None = None) -> None:
    """`newest` is the edit on trial, by default the last."""
    speedup = verdict.speed.speedup if verdict.speed else None
    log.info(
        event,
        recipe=recipe.label,
        id=recipe.id,
        speedup=speedup,
        failed_gate=verdict.failed_gate,
        does_not_apply=does_not_apply([newest] if newest else recipe.edits[-1:], verdict),
        reason=verdict.reason,
    )
