"""The agents, as the Coordinator sees them."""

from typing import Protocol

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.executor import Execution
from kernelopt.agents.planner import Advice
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.agents.summarizer import Attempt
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Correction
from kernelopt.measure.baselines import Baselines
from kernelopt.measure.roofline import Hardware
from kernelopt.search.lessons import Lesson
from kernelopt.settings import Settings
from kernelopt.verify.calibration import Prepared
from kernelopt.verify.gates import Examination, Verdict
from kernelopt.workers.client import Setup
from kernelopt.workload.spec import Workload


class Team(Protocol):
    async def hardware(self) -> Hardware: ...

    async def prepare(self, workload: Workload, settings: Settings) -> Prepared: ...

    async def survey(self, setup: Setup) -> Baselines: ...

    async def examine(self, setup: Setup, examination: Examination) -> Verdict: ...

    async def profile(self, setup: Setup, recipe: Recipe, counters: bool) -> Profile: ...

    async def analyze(self, setup: Setup, profile: Profile, ms: float) -> Analysis: ...

    async def plan(self, context: PlanningContext) -> tuple[Plan, ...]: ...

    async def advise(self, context: PlanningContext, count: int) -> Advice: ...

    async def execute(self, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]) -> Execution: ...

    async def summarize(self, attempt: Attempt) -> Lesson: ...

    async def abandon(self) -> None:
        """End this problem's work on the device."""
