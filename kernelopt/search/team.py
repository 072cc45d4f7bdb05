"""The interface through which the Coordinator calls the agents."""

from typing import Protocol, TypeVar

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.executor import Execution
from kernelopt.agents.planner import Advice
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.agents.summarizer import Attempt
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Correction
from kernelopt.measure.roofline import Hardware
from kernelopt.verify.operations import Operation
from kernelopt.workers.client import Setup

T = TypeVar("T")


class Team(Protocol):
    async def hardware(self) -> Hardware: ...

    async def verify(self, operation: Operation[T]) -> T: ...

    async def profile(self, setup: Setup, recipe: Recipe, counters: bool) -> Profile: ...

    async def analyze(self, setup: Setup, profile: Profile, ms: float) -> Analysis: ...

    async def plan(self, context: PlanningContext) -> tuple[Plan, ...]: ...

    async def advise(self, context: PlanningContext, count: int) -> Advice: ...

    async def execute(self, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]) -> Execution: ...

    async def summarize(self, attempt: Attempt) -> Lesson: ...

    async def abandon(self) -> None:
        """End this problem's work on the device."""
