"""The planner: it proposes what to try next on one recipe."""

import textwrap
from collections.abc import Sequence
from typing import Annotated

import msgspec
import structlog
from msgspec import Meta

from kernelopt.agents.outline import outline
from kernelopt.agents.own_kernels import offers_for
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.prompt_text import about, render
from kernelopt.agents.targets import SETTINGS, BadTarget, resolve
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.plan import Kind, OfferedDirection, Plan
from kernelopt.ir.recipe import DispatchEdit, Edit, GraphEdit
from kernelopt.llm.exchange import Ask, Correction, Failure, Malformed, Prompt, parse, schema_of
from kernelopt.record import Record

log = structlog.get_logger()
_LEAST_GAIN = 1.02
_CORRECTIONS = 2
_NAME_LENGTH = 60
_MOST_OFFERS = 6


def plan_from_rules(context: PlanningContext) -> tuple[Plan, ...]:
    plans = []
    for proposal in context.proposals():
        edit = proposal.edit
        remaining = max(context.ms - proposal.saving_ms, min(context.analysis.floor_ms, context.ms / 2))
        gain = context.ms / max(remaining, context.ms / 1000)
        is_wanted = not context.recipe.edits if proposal.direction == "unfolding" else gain >= _LEAST_GAIN
        if is_wanted and proposal.direction not in context.barred:
            target, recipe = _target(edit, context.profile.dispatch.graphs), context.recipe.extended(edit).id
            plans.append(
                Plan(edit.name, "rule", proposal.direction, target, proposal.evidence, gain, recipe, edit=edit)
            )
    return tuple(plans)


def _target(edit: Edit, graphs: Sequence[Graph]) -> tuple[str, ...]:
    if isinstance(edit, GraphEdit):
        return tuple(name for site in edit.sites_in(*graphs) for name in site.ops)
    return (edit.setting,) if isinstance(edit, DispatchEdit) else edit.kernels


class _Idea(Record, frozen=True):
    name: Annotated[str, Meta(description=f"A few words, in at most {_NAME_LENGTH} characters.")]
    kind: Kind
    target: list[str | int]
    direction: OfferedDirection
    approach: Annotated[str, Meta(description="What the executor is to do, exactly.")]
    evidence: str
    predicted_gain: float
    graph: int = 0


class _Ideas(Record, frozen=True):
    plans: list[_Idea]


class Advice(Record, frozen=True):
    """An LLM's plans, or the failure that kept it from giving any."""

    plans: tuple[Plan, ...]
    failure: Failure | None = None


async def plan_with_llm(ask: Ask, context: PlanningContext, count: int) -> Advice:
    """Plans that are barred, or that name no real target, are dropped. If all are, the planner is told why."""
    known = about(context)
    name = f"{context.iteration}-plan-{context.recipe.id[:8]}"
    prompt = Prompt(
        name,
        "planner",
        render("planner_system", **known, own_kernels=offers_for(_all_ops(context), context.setup)),
        render("planner_request", **known, count=count, outline=outline(context), offers=_offers(context)),
        schema_of(_Ideas),
    )
    while True:
        reply = await ask(prompt)
        if reply.failure not in (None, "cut_off"):
            return Advice((), reply.failure)
        try:
            plans, objections = _sift(parse(reply, _Ideas).plans, context)
        except Malformed as error:
            plans, objections = [], [str(error)]
        if objections:
            log.info("plans_refused", why=objections)
        if (
            plans
            or not objections
            or len(prompt.corrections) == min(context.setup.settings.search.retries, _CORRECTIONS)
        ):
            return Advice(tuple(plans[:count]))
        prompt = msgspec.structs.replace(
            prompt, corrections=(*prompt.corrections, Correction(reply, "\n".join(objections)))
        )


def _all_ops(context: PlanningContext) -> list[Op]:
    """With those that the recipe's edits replaced, which a revision may do otherwise."""
    patterns = (each for edit in context.recipe.edits if isinstance(edit, GraphEdit) for each in edit.patterns)
    replaced = [op for pattern in patterns for op in pattern.ops]
    return [op for graph in context.profile.dispatch.graphs for op in graph.ops] + replaced


def _offers(context: PlanningContext) -> list[Plan]:
    """The rules' plans that promise most. They are tried in the same iteration, so no history has them yet."""
    new = (plan for plan in plan_from_rules(context) if plan.recipe != context.recipe.id)
    return sorted(new, key=lambda plan: -plan.predicted_gain)[:_MOST_OFFERS]


def _sift(ideas: list[_Idea], context: PlanningContext) -> tuple[list[Plan], list[str]]:
    plans, objections = [], []
    for idea in ideas:
        printable = "".join(filter(str.isprintable, idea.name))
        name = textwrap.shorten(printable, _NAME_LENGTH, placeholder="") or idea.direction
        # The setting of a dispatch plan settles its direction, whatever the planner calls it.
        direction = (
            SETTINGS.get(str(idea.target[0]), idea.direction)
            if idea.kind == "dispatch" and idea.target
            else idea.direction
        )
        plan = Plan(
            name,
            "llm",
            direction,
            tuple(map(str, idea.target)),
            idea.evidence,
            idea.predicted_gain,
            None,
            idea.kind,
            idea.graph,
            idea.approach,
        )
        try:
            if direction in context.barred:
                raise BadTarget(f"The direction {direction} is barred in this iteration.")
            resolve(context, plan)
        except BadTarget as error:
            objections.append(f"'{name}': {error}")
        else:
            plans.append(plan)
    return plans, objections
