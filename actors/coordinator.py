"""The Coordinator actor, which runs one problem's search on the node that holds the run's directory."""

import contextlib
from pathlib import Path
from typing import Any, TypeVar

from actors import messages as m
from actors import recorder
from actors.device import client_for
from actors.mailbox import Actor, ask
from kernelopt.agents.analyst import Analysis
from kernelopt.agents.executor import Execution
from kernelopt.agents.planner import Advice
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.agents.summarizer import Attempt
from kernelopt.errors import InputError
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Correction
from kernelopt.measure.roofline import Hardware
from kernelopt.search import loop
from kernelopt.search.diagnosis import diagnose
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.artifact import write_artifact
from kernelopt.store.files import write_json
from kernelopt.store.run import RunDirectory
from kernelopt.store.snapshot import Snapshot
from kernelopt.workers.client import Setup
from kernelopt.workers.scheduler import Release
from kernelopt.workload.spec import FileWorkload

T = TypeVar("T")


class Coordinator(Actor):
    accepts = m.Solve

    async def serve(self, request: m.Solve) -> None:
        run = RunDirectory(Path(request.directory))
        run_request = run.read_request()
        snapshot = Snapshot(run.snapshot, request.began)
        steps = StoredSteps(RemoteTeam(request, snapshot), snapshot, run_request.workload, run_request.settings)
        try:
            if request.only_profile:
                write_json(run.result, await diagnose(steps))
                return
            search = loop.Coordinator(steps)
            result, recipe = await search.optimize()
            run.check_outputs()
            write_json(run.search, search.search_log)
            file = run_request.workload if isinstance(run_request.workload, FileWorkload) else None
            kernels = file.source if file and file.language != "torch" else None
            facts = steps.setup.facts
            write_artifact(run.artifact, result, recipe, kernels, bool(facts.changed_inputs), facts.interface)
            write_json(run.result, result)
        finally:
            with contextlib.suppress(InputError):  # the error that led here says more
                steps.snapshot.save()  # for its count of wall time
            await recorder.flush()


class RemoteTeam:
    """The `Team` protocol, as messages to actors. It adds what they cost on the device to the snapshot."""

    def __init__(self, request: m.Solve, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._about: dict[str, Any] = {"run": request.run, "device": request.device, "directory": request.directory}
        self._device = client_for(request)

    async def _on_device(self, actor: str, request: m.Request, answer: type[T]) -> T:
        metered: m.Metered[T] = await ask(actor, request, m.Metered[answer])  # type: ignore[valid-type]
        self._snapshot.device_time += metered.device_time
        return metered.value

    async def hardware(self) -> Hardware:
        return await self._device.hardware()

    async def verify(self, operation: Any) -> Any:
        return await self._on_device("Verifier", m.Verify(operation, **self._about), operation.answer)

    async def profile(self, setup: Setup, recipe: Recipe, counters: bool) -> Profile:
        return await self._on_device("ProfilerAgent", m.ProfileRecipe(setup, recipe, counters, **self._about), Profile)

    async def analyze(self, setup: Setup, profile: Profile, ms: float) -> Analysis:
        return await ask("StrategyAnalyst", m.Analyze(setup, profile, ms, **self._about), Analysis)

    async def plan(self, context: PlanningContext) -> tuple[Plan, ...]:
        return await ask("Planner", m.MakePlans(context, **self._about), tuple[Plan, ...])

    async def advise(self, context: PlanningContext, count: int) -> Advice:
        return await ask("Planner", m.Advise(context, count, **self._about), Advice)

    async def execute(self, context: PlanningContext, plan: Plan, corrections: tuple[Correction, ...]) -> Execution:
        return await ask("Executor", m.Execute(context, plan, corrections, **self._about), Execution)

    async def summarize(self, attempt: Attempt) -> Lesson:
        return await ask("Summarizer", m.Summarize(attempt, **self._about), Lesson)

    async def abandon(self) -> None:
        await self._device.perform(Release(owner=self._device.owner))
