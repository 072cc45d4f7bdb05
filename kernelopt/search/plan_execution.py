"""Executing one plan: the executor's first answer, the gates, and the corrections and improvements that follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from kernelopt.agents.executor import Execution
from kernelopt.agents.feedback import speed_feedback
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import dearest_of
from kernelopt.agents.region_time import region_time
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Edit, Recipe
from kernelopt.llm.exchange import Correction
from kernelopt.rules.settings import cuda_graph
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.time_budget import OutOfBudget
from kernelopt.verify.gates import GATE_NAMES, Verdict
from kernelopt.verify.static import vendor_objection
from kernelopt.workers.client import Setup

log = structlog.get_logger()


def does_not_apply(on_trial: Sequence[Edit], verdict: Verdict) -> bool:
    """Whether rules' edits could not be compiled, or never ran. They gave no value, and so no wrong one.

    A remembered edit was written for another model, so any failure means only that it does not fit this one.
    """
    if verdict.failed_gate and any(edit.origin == "memory" for edit in on_trial):
        return not verdict.our_fault
    return verdict.failed_gate == 1 and not verdict.our_fault and all(edit.origin == "rule" for edit in on_trial)


def excuse(on_trial: Sequence[Edit], verdict: Verdict) -> str:
    """What is said of such edits in place of the gate that they failed. Of any others, nothing."""
    if not does_not_apply(on_trial, verdict):
        return ""
    return "missed a deadline" if verdict.overdue else "does not apply"


@dataclass(frozen=True)
class Try:
    """One answer of the executor's, with its verdict."""

    execution: Execution
    verdict: Verdict | None = None  # where there was an edit to examine
    recipe: Recipe | None = None  # that the verdict is on

    @property
    def speedup(self) -> float:
        """Over the baseline, or 0 if it is not known to be correct."""
        return self.verdict.speed.speedup if self.verdict and self.verdict.speed and not self.problem else 0.0

    @property
    def problem(self) -> str:
        if self.verdict and (edit := self.execution.edit) and (finding := excuse([edit], self.verdict)):
            return f"It {finding}. {self.verdict.reason}"
        if self.verdict and (gate := self.verdict.failed_gate):
            return f"It failed gate {gate} ({GATE_NAMES[gate]}). {self.verdict.reason}"
        return self.execution.problem


async def execute_plan(steps: StoredSteps, context: PlanningContext, plan: Plan, bar: float, tries: list[Try]) -> None:
    """What went wrong, or how fast it ran, goes back into the same conversation.

    `tries` keeps its entries if a budget ends this.
    """
    corrections: tuple[Correction, ...] = ()
    retries, improvements = steps.settings.search.retries, steps.settings.search.improvements
    while True:
        execution = await steps.within_budget(steps.team.execute(context, plan, corrections))
        best = max((each.speedup for each in tries), default=0.0)
        if best and (execution.is_empty or any(_repeats(execution, each) for each in tries)):
            return
        if execution.edit:
            latest = await _examined(steps, context, execution, max(bar, best), wants_times=bool(improvements))
        else:
            log.info("no_edit", plan=plan.name, why=execution.problem)
            latest = Try(execution)
        tries.append(latest)
        if execution.reply is None or (latest.verdict and latest.verdict.our_fault):
            return
        feedback = None
        if latest.problem and retries:
            retries -= 1
            feedback = _correction(latest, is_optional=bool(best))
        elif not latest.problem and improvements:
            improvements -= 1
            feedback = await _how_it_ran(steps, context, latest, best)
        if feedback is None:
            return
        corrections += (Correction(execution.reply, feedback),)


async def _examined(
    steps: StoredSteps, context: PlanningContext, execution: Execution, bar: float, wants_times: bool
) -> Try:
    """An LLM's code has no launch tape, so the host can hide all its gain. It is then timed as a CUDA graph too."""
    edit, by_llm = execution.edit, execution.reply is not None
    assert edit is not None
    recipe, graphed = context.recipe.extended(edit), context.recipe.extended(cuda_graph.EDIT).extended(edit)
    may_wait = edit.origin != "rule" and may_take_cuda_graph(steps.setup, recipe) and not recipe.wants_cuda_graph
    diagnosed = edit if may_wait or (by_llm and wants_times) else None

    async def tried(own: Recipe) -> Try:
        # A model must hear of gate 3 while it can still answer. A rule's edit can wait to see if it leads.
        verdict = await steps.examine(own, "search", bar if by_llm else None, diagnosed)
        announce("candidate", own, verdict, edit)
        return Try(execution, verdict, own)

    alone = await tried(recipe)
    if not (may_wait and alone.speedup and alone.verdict and (speed := alone.verdict.speed)):
        return alone
    try:
        busy = cuda_graph.busy_ms(await steps.calls_of(recipe))
        if not 0 < busy < min(cuda_graph.MOSTLY_BUSY * speed.ms, speed.baseline_ms / bar):
            return alone
        replayed = await tried(graphed)
    except OutOfBudget:
        return alone
    is_wrong = replayed.verdict is not None and replayed.verdict.failed_gate == 3 and not alone.verdict.model_checked
    return replayed if is_wrong or replayed.speedup > alone.speedup else alone


def may_take_cuda_graph(setup: Setup, recipe: Recipe) -> bool:
    allowed = setup.settings.rules and not vendor_objection(cuda_graph.EDIT, setup.settings.vendor)
    suits = setup.facts.interface.suits_cuda_graphs and setup.workload.language == "torch"
    return allowed and suits and cuda_graph.could_help(recipe, setup.hardware)


def kept(tries: Sequence[Try]) -> Try:
    """The fastest correct version, or with none the last answer."""
    return max(reversed(tries), key=lambda each: each.speedup)


def _repeats(execution: Execution, earlier: Try) -> bool:
    return bool(earlier.speedup) and execution.edit == earlier.execution.edit


def _correction(failed: Try, is_optional: bool) -> str:
    way_out = " Or keep your fastest correct version, by answering with an empty `source`." * is_optional
    return f"{failed.problem}\n\nAnswer again, with the whole corrected module.{way_out}"


async def _how_it_ran(steps: StoredSteps, context: PlanningContext, latest: Try, best: float) -> str | None:
    """None where the region is too near its floor for another version to pay. A figure that is missing is left out."""
    edit, verdict = latest.execution.edit, latest.verdict
    assert edit is not None
    assert verdict is not None
    recipe = context.recipe.extended(edit)
    dispatch = await steps.calls_of(recipe)
    if (region := region_time(context, edit, dispatch)) and not region.has_room:
        return None
    counters = await steps.counters_of(recipe, dearest_of(dispatch, region.after)) if region else ()
    before = context.speedup
    return speed_feedback(context, latest.speedup / before, best / before or None, region, verdict.kernels, counters)


def announce(event: str, recipe: Recipe, verdict: Verdict, newest: Edit | None = None) -> None:
    """`newest` is the edit on trial, by default the last."""
    speedup = verdict.speed.speedup if verdict.speed else None
    log.info(
        event,
        recipe=recipe.label,
        id=recipe.id,
        speedup=speedup,
        failed_gate=verdict.failed_gate,
        excuse=excuse([newest] if newest else recipe.edits[-1:], verdict),
        reason=verdict.reason,
    )
