"""The executor: it turns one plan into an edit."""

from kernelopt.agents.situation import Situation
from kernelopt.recipe import Edit
from kernelopt.record import Record
from kernelopt.search.plan import Plan


class Execution(Record, frozen=True):
    edit: Edit | None
    problem: str = ""  # why there is none


def execute_rule(situation: Situation, plan: Plan) -> Execution:
    for proposal in situation.proposals():
        if situation.recipe.extended(proposal.edit).id == plan.recipe:
            return Execution(proposal.edit)
    return Execution(None, "No rule gives this edit.")
