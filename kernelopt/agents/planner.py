"""The planner: what to try next on one recipe."""

from kernelopt.agents.situation import Situation
from kernelopt.recipe import DispatchEdit, Edit, GraphEdit
from kernelopt.search.plan import Plan

_LEAST_GAIN = 1.02


def plan_from_rules(situation: Situation) -> tuple[Plan, ...]:
    plans = []
    for proposal in situation.proposals():
        edit = proposal.edit
        remaining = max(situation.ms - proposal.saving_ms, min(situation.analysis.floor_ms, situation.ms / 2))
        gain = situation.ms / max(remaining, situation.ms / 1000)
        if gain >= _LEAST_GAIN and proposal.direction not in situation.barred:
            recipe = situation.recipe.extended(edit)
            plans.append(Plan(edit.name, "rule", proposal.direction, _target(edit), proposal.evidence, gain, recipe.id))
    return tuple(plans)


def _target(edit: Edit) -> tuple[str, ...]:
    if isinstance(edit, GraphEdit):
        return tuple(name for site in edit.sites for name in site.ops)
    return (edit.setting,) if isinstance(edit, DispatchEdit) else edit.kernels
