"""A `Team` with no device, which takes a relayed run as far as its stored measurements allow."""

from pathlib import Path
from typing import NoReturn

from kernelopt.agents import analyst, executor, planner, summarizer
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.errors import Paused
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Plan
from kernelopt.llm.exchange import Correction, Prompt, Reply
from kernelopt.llm.gateway import Gateway
from kernelopt.measure.roofline import Hardware
from kernelopt.workers.client import Setup


class NeedsDevice(Paused):
    pass


class OfflineTeam:
    def __init__(self, run: Path, gateway: Gateway, hardware: Hardware | None) -> None:
        self._run, self._gateway, self._hardware = run, gateway, hardware
        self.asked: set[str] = set()  # the prompts' ids

    async def _ask(self, prompt: Prompt) -> Reply:
        self.asked.add(prompt.id)
        return await self._gateway.ask(self._run, prompt)

    async def _measure(self, *_: object) -> NoReturn:
        raise NeedsDevice("The next step needs the device.")

    verify = profile = abandon = _measure

    async def hardware(self) -> Hardware:
        return self._hardware or await self._measure()

    async def analyze(self, setup: Setup, profile: Profile, ms: float) -> analyst.Analysis:
        return analyst.analyze(setup, profile, ms)

    async def plan(self, context: PlanningContext) -> tuple[Plan, ...]:
        return planner.plan_from_rules(context)

    async def advise(self, context: PlanningContext, count: int) -> planner.Advice:
        return await planner.plan_with_llm(self._ask, context, count)

    async def execute(
        self, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]
    ) -> executor.Execution:
        return await executor.execute(self._ask, context, plan, corrections)

    async def summarize(self, attempt: summarizer.Attempt) -> Lesson:
        return await summarizer.summarize(self._ask, attempt)
