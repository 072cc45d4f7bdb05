"""What the planner and the executor know about the recipe that they build on."""

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.profiler import Profile
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Direction
from kernelopt.ir.recipe import Recipe
from kernelopt.record import Record
from kernelopt.rules import catalog
from kernelopt.rules.proposal import Proposal, RuleContext
from kernelopt.rules.settings.idle_settings import has_idle_setting
from kernelopt.verify import static
from kernelopt.workers.client import Setup


class PlanningContext(Record, frozen=True):
    setup: Setup
    recipe: Recipe
    ms: float
    profile: Profile
    analysis: Analysis
    lessons: tuple[Lesson, ...] = ()
    barred: tuple[Direction, ...] = ()
    iteration: int = 1
    history: tuple[str, ...] = ()  # a line for each plan tried so far
    contracts: dict[str, str] = {}  # noqa: RUF012 (what each LLM edit had to meet, by its id)
    speedup: float = 1.0  # the recipe's, over the baseline

    def proposals(self) -> list[Proposal]:
        """What the built-in rules would try here, within the vendor setting."""
        settings, dispatch = self.setup.settings, self.profile.dispatch
        context = RuleContext(
            self.recipe,
            self.ms,
            dispatch,
            self.setup.hardware,
            settings.precision,
            self.setup.facts.interface.suits_cuda_graphs,
            self.setup.facts.clears_cache,
            settings.autocast is not None,
        )
        proposals = catalog.proposals(context) if settings.rules else ()
        return [
            proposal
            for proposal in proposals
            if not static.objection(proposal.edit, settings.vendor, dispatch.file)
            and not has_idle_setting(self.recipe.extended(proposal.edit), dispatch.graphs)
        ]
