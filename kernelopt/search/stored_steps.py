"""The Coordinator's steps on the device. Each is done once and kept in the snapshot, so that a run can resume.

A run resumes by going through the search again: every step that the snapshot holds returns
at once, so the same decisions follow, up to the first step that it does not hold.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import structlog
from msgspec.structs import replace

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.profiler import Profile, mappable
from kernelopt.cost import Stage
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import Edit, Recipe
from kernelopt.measure.baselines import Baselines, corrected
from kernelopt.measure.edit_counters import EditCounters
from kernelopt.measure.ncu import Counters
from kernelopt.measure.small_calls import least_gaining
from kernelopt.record import digest
from kernelopt.search.team import Team
from kernelopt.search.time_budget import OutOfBudget, TimeBudget
from kernelopt.settings import Settings
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.calibration import Prepared
from kernelopt.verify.gates import STRICTNESS, Examination, Verdict
from kernelopt.verify.operations import CountCalls, Examine, Prepare, PrepareWithoutDomains, Survey
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Setup
from kernelopt.workload.spec import Workload

log = structlog.get_logger()
T = TypeVar("T")
LATEST_HARDWARE = "hardware"
_REPLAY_SECONDS = 5.0


class StoredSteps:
    setup: Setup
    baselines: Baselines

    def __init__(self, team: Team, snapshot: Snapshot, workload: Workload, settings: Settings) -> None:
        self.team, self.snapshot, self.workload, self.settings = team, snapshot, workload, settings
        self.budget = TimeBudget(snapshot, settings)
        self.device_seconds = 0.0
        self.passed_over = 0  # runners-up for whose final verdict there was no time
        self._phase: Stage = "startup"
        self._inside: list[Stage] = []
        self._scope = ""
        self._against = ""  # ends the names of verdicts, once the baseline has changed
        self._has_counters = True
        self._known: p.KnownErrors = {}
        self._without_domains: p.Trials | None = None  # until a recipe needs them
        self._least_elements: dict[str, int] = {}  # by recipe, as the search found it
        self._timed: dict[frozenset[str], Verdict] = {}  # the search's, by the ids of the recipe's edits
        self._running: dict[str, asyncio.Task[Any]] = {}

    async def begin(self) -> None:
        hardware = await self.team.hardware()
        self.snapshot.put(LATEST_HARDWARE, hardware)
        # Measurements hold for one model of device and one compiler. Elsewhere they are taken again.
        self._scope = digest(hardware.name, hardware.versions["torch"], hardware.versions["triton"])
        hardware = await self.once("hardware", type(hardware), lambda: asyncio.sleep(0, hardware), budgeted=False)
        log.info("started")
        self._enter("prepare")
        prepared = await self.once(
            "prepare", Prepared, lambda: self.team.verify(Prepare(self.workload, self.settings)), budgeted=False
        )
        self.setup = Setup(self.workload, self.settings, hardware, prepared.facts, prepared.trials)
        log.info(
            "prepared",
            problem=self.workload.name,
            device=hardware.name,
            draws=len(prepared.trials.draws),
            dropped=prepared.trials.dropped,
            degenerate=prepared.trials.degenerate,
        )

    async def survey(self) -> None:
        self.baselines = await self._survey("baselines")
        self._enter("search")

    def admits_runner_up(self, recipe: Recipe) -> bool:
        """Whether its final verdict is stored, or there is time for one."""
        stored = self.snapshot.get(self._key(f"final/{recipe.id}{self._against}", Verdict), Verdict)
        admitted = stored is not None or self.budget.has_time()
        self.passed_over += not admitted
        return admitted

    async def correct_survey(self, verdicts: Iterable[Verdict]) -> bool:
        """Whether another stock mode has become the baseline."""
        first, speeds = self.baselines, [verdict.speed for verdict in verdicts]
        self.baselines = await corrected(first, speeds, lambda: self._survey("baselines again"))
        if self.baselines.best != first.best:
            self._against = f"/{self.baselines.best}"
        return bool(self._against)

    async def _survey(self, name: str) -> Baselines:
        with self._during("baselines"):
            baselines = await self.once(name, Baselines, lambda: self.team.verify(Survey(self.setup)), budgeted=False)
        log.info("baselines", ms=baselines.ms, best=baselines.best, missing=baselines.missing)
        return baselines

    async def study(
        self, recipe: Recipe, ms: float | None, counters: bool, budgeted: bool = True
    ) -> tuple[Profile, Analysis]:
        """With no time for the whole call, the sum of its calls stands in."""
        mapped, counters = mappable(recipe), counters and self.settings.search.ncu and self._has_counters
        if budgeted and not counters and "profile" not in self.snapshot.step_seconds:
            budgeted = not self.budget.has_time()  # the result needs the first, so once begun it is not cut short
        with self._during("profile"):
            profile = await self.once(
                f"profile/{mapped.id}", Profile, lambda: self.team.profile(self.setup, mapped, counters), budgeted
            )
        if profile.no_counters and self._has_counters:  # said once, and not tried again
            self._has_counters = False
            log.warning("no_counters", why=profile.no_counters)
        ms = None if self.setup.facts.interface.dimensions else ms  # a range is profiled at a few of its sizes
        return profile, await self.team.analyze(self.setup, profile, ms or profile.dispatch.ms)

    async def examine(
        self,
        recipe: Recipe,
        timing: Literal["none", "search", "final"],
        model_gate_above: float | None,
        diagnosed: Edit | None = None,
    ) -> Verdict:
        """For an LLM's edit that is `diagnosed`, the worker also takes what `calls_of` gives, and its registers."""
        profile_key = self._key(self._map_step(recipe), Profile)
        edits = frozenset(edit.id for edit in recipe.edits)

        async def work() -> Verdict:
            limited = replace(recipe, least_elements=self._least_elements.get(recipe.id, 0) * (timing == "final"))
            spec = p.Edited(limited, self.settings.vendor, self.baselines.best)
            modes, surveyed = tuple(self.baselines.ms), self.baselines.ms[self.baselines.best]
            examination = Examination(spec, self.baselines.best, timing, model_gate_above, self._known, modes, surveyed)
            examination = replace(examination, without_domains=self._without_domains)
            examination = self._with_earlier_findings(examination, edits)
            if timing == "search" and self._maps_itself(recipe, diagnosed) and profile_key not in self._running:
                examination = replace(examination, map_above=0.0 if diagnosed else 1.0)
            if diagnosed:
                examination = replace(examination, diagnosed=recipe.edits.index(diagnosed))
            verdict = await self.team.verify(Examine(self.setup, examination))
            if verdict.dispatch and profile_key not in self._running:
                self.snapshot.put(profile_key, Profile(verdict.dispatch))
            return replace(verdict, dispatch=None)

        name, budgeted = f"{timing}/{recipe.id}{self._against}", timing != "final"
        with self._during("final" if timing == "final" else "search"):
            verdict = await self.once(name, Verdict, work, budgeted)
            if verdict.lacks_draws:
                await self._prepare_without_domains(budgeted)
                verdict = await self.once(f"{name}/again", Verdict, work, budgeted)
            if timing == "final" and (limit := self._higher_limit(verdict)):
                self._least_elements[recipe.id] = limit
                verdict = await self.once(f"{name}/from {limit}", Verdict, work, budgeted)
        self._known = self._known | verdict.known
        if timing == "search":
            self._least_elements[recipe.id] = verdict.least_elements
            if not verdict.failed_gate:
                self._timed.setdefault(edits, verdict)
        return verdict

    def _higher_limit(self, final: Verdict) -> int:
        """Where only small sizes of a range keep a recipe from passing, the limit that leaves those to stock too."""
        interface, speed = self.setup.facts.interface, final.speed
        if not (interface.dimensions and speed and speed.wins_overall) or speed.passes or final.failed_gate:
            return 0
        limit = least_gaining(speed, interface.timed_elements)
        return limit if limit > final.least_elements else 0

    async def _prepare_without_domains(self, budgeted: bool) -> None:
        prepare = PrepareWithoutDomains(self.setup)
        with self._during("prepare"):
            prepared = await self.once("without domains", Prepared, lambda: self.team.verify(prepare), budgeted)
        self._without_domains = prepared.trials

    def _with_earlier_findings(self, examination: Examination, edits: frozenset[str]) -> Examination:
        """Those of the recipes that are part of this one. Of their configurations, the largest has the last word."""
        parts = [self._timed[part] for part in sorted(self._timed, key=len) if part <= edits]
        tuned = {key: config for part in parts for key, config in part.tuned.items()}
        return replace(examination, tuned=tuned, regions=tuple(key for part in parts for key in part.regions))

    def _maps_itself(self, recipe: Recipe, diagnosed: Edit | None) -> bool:
        """Whether a candidate's worker holds what a profile would compile. An LLM's planner wants counters besides."""
        is_wanted = bool(diagnosed) or not self.settings.llm.is_on
        return self.workload.language == "torch" and recipe.mode != "eager" and is_wanted

    def _map_step(self, recipe: Recipe) -> str:
        """The step that holds a recipe's calls. Only for an LLM does its profile hold more."""
        return f"{'calls' if self.settings.llm.is_on else 'profile'}/{mappable(recipe).id}"

    async def calls_of(self, recipe: Recipe) -> DispatchMap:
        """An examined recipe's dispatch map, which its own worker has mostly left. It is empty if none can be had."""
        untuned = replace(self.settings, search=replace(self.settings.search, tune_seconds=0))
        setup, mapped = replace(self.setup, settings=untuned), mappable(recipe)
        with self._during("profile"):
            profile = await self.once(self._map_step(recipe), Profile, lambda: self.team.profile(setup, mapped, False))
        return profile.dispatch

    async def counters_of(self, recipe: Recipe, calls: tuple[int, ...]) -> tuple[Counters, ...]:
        """For these calls of `calls_of(recipe)`, where they can be had. A failure here may be the candidate's own."""
        if not (self.settings.search.ncu and self._has_counters and self.setup.hardware.kind == "cuda"):
            return ()
        count = CountCalls(self.setup, mappable(recipe), calls)
        with self._during("profile"):
            counted = await self.once(f"counters/{count.recipe.id}", EditCounters, lambda: self.team.verify(count))
        if counted.problem:
            log.info("no_edit_counters", recipe=recipe.label, why=counted.problem)
        return counted.counters

    async def once(self, name: str, kind: type[T], work: Callable[[], Awaitable[T]], budgeted: bool = True) -> T:
        """Equal steps are done once, even when they are asked for together."""
        key = self._key(name, kind)
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._do(key, kind, work, budgeted))
        try:
            result: T = await self._running[key]
        except OutOfBudget:
            self._running.pop(key, None)
            raise
        return result

    async def _do(self, key: str, kind: type[T], work: Callable[[], Awaitable[T]], budgeted: bool) -> T:
        result = self.snapshot.get(key, kind)
        if result is None:
            if budgeted and not self.budget.has_time():
                raise OutOfBudget
            began = self.snapshot.wall_seconds
            result = await (self.budget.limit(work()) if budgeted else work())
            if not getattr(result, "failed_gate", None):  # one that ended early says little about the next
                seconds = self.snapshot.wall_seconds - began
                self.snapshot.step_seconds.setdefault(key.split("/")[1], []).append(seconds)
            if not getattr(result, "our_fault", False):  # a resumed run tries that again
                self.snapshot.put(key, result)
                log.debug("step", key=key)
            self.budget.revise()
        self.device_seconds += getattr(result, "device_seconds", 0.0)
        return result

    def leaders(self) -> tuple[tuple[float, Recipe], ...]:
        """The fastest recipes that any part of this run has measured, with their speedups."""
        return self.snapshot.get(self._key("leaders", Verdict), tuple[tuple[float, Recipe], ...]) or ()

    def store_leaders(self, leaders: tuple[tuple[float, Recipe], ...]) -> None:
        if [recipe.id for _, recipe in leaders] != [recipe.id for _, recipe in self.leaders()]:
            self.snapshot.put(self._key("leaders", Verdict), leaders)

    async def within_budget(self, work: Awaitable[T]) -> T:
        """With no time left there is still a moment for what is stored, which a resumed run must see again."""
        return await self.budget.limit(work, at_least=_REPLAY_SECONDS)

    def _key(self, name: str, kind: type) -> str:
        # What weaker gates found is not taken for a finding of these. Timings and profiles still hold.
        scope = digest(self._scope, STRICTNESS) if kind in (Prepared, Verdict) else self._scope
        return f"{scope}/{name}"

    def _enter(self, phase: Stage) -> None:
        self._phase = phase
        self.snapshot.enter(phase)

    @contextlib.contextmanager
    def _during(self, stage: Stage) -> Iterator[None]:
        """Wall time counts towards the stage of the latest step that is still running, so overlaps count once."""
        self._inside.append(stage)
        self.snapshot.enter(stage)
        try:
            yield
        finally:
            self._inside.remove(stage)
            self.snapshot.enter(self._inside[-1] if self._inside else self._phase)
