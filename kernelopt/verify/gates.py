"""Running one candidate through the four gates, for the search and for `kernelopt verify`."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from kernelopt.errors import InputError
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import Mode, Recipe
from kernelopt.measure.race import as_ours, race, time_alone
from kernelopt.measure.small_calls import least_gaining, with_stock
from kernelopt.measure.speed import Speed
from kernelopt.record import Record
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Handle, Role, Setup, WorkerFailed, is_trusted

GATE_NAMES = {1: "static", 2: "multi-seed", 3: "model level", 4: "performance"}
STRICTNESS = 5  # raised whenever a gate tightens, so that what an earlier release stored is checked again
_OUTSIDE_DOMAINS = (
    "It fails outside the declared input domains. The delivered module accepts any values, so an edit must answer as "
    "the model does wherever the model is defined, and may assume nothing about an input's range or contents."
)


class Examination(Record, frozen=True):
    """A candidate, and which gates to run on it. Gate 3 costs most, so a search runs it only on a would-be new best."""

    spec: p.Edited | p.Foreign
    baseline: Mode
    timing: Literal["none", "search", "final"]
    model_gate_above: float | None = 0.0  # the speedup from which gate 3 runs; None for never
    known: p.KnownErrors = {}  # noqa: RUF012
    stock_modes: tuple[Mode, ...] = ()  # those that are timed: the error of each counts, as the baseline's does
    surveyed_ms: float | None = None  # the baseline's time in the survey
    map_above: float | None = None  # the speedup from which its worker also maps its calls, which spares a profile
    tuned: dict[str, Any] = {}  # noqa: RUF012 (from the verdicts of this recipe and of its parts)
    regions: tuple[str, ...] = ()  # those that passed gate 2 there; a final verdict checks them again
    diagnosed: int | None = None  # the place of an edit whose kernels' registers are wanted
    without_domains: p.Trials | None = None  # the draws that ignore the declared domains, once they are calibrated


class Verdict(Record, frozen=True):
    failed_gate: int | None = None  # 1 to 3; `speed` holds the finding of gate 4
    reason: str = ""
    our_fault: bool = False
    model_checked: bool = False
    error_ratio: float | None = None
    dropped: tuple[str, ...] = ()
    speed: Speed | None = None
    known: p.KnownErrors = {}  # noqa: RUF012
    device_seconds: float = 0.0
    alone: dict[str, float] = {}  # noqa: RUF012 (each kernel edit's speedup on its own, by name)
    edits_by_case: tuple[tuple[int, ...], ...] = ()  # where in the recipe the edits are that each case compiles in
    eager_error_ratio: float | None = None
    configurations: dict[str, Any] | None = None  # what timing chose in the candidate's worker, for a final verdict
    tuned: dict[str, Any] = {}  # noqa: RUF012 (before that, only the choices of its edits' Triton autotuners)
    regions: tuple[str, ...] = ()  # those that it put through gate 2, by hash
    unverifiable: bool = False  # it passed every draw, but so would a wrong answer
    dispatch: DispatchMap | None = None
    least_elements: int = 0  # in a range, `speed` is that of the candidate with smaller calls left to the stock mode
    kernels: tuple[p.KernelUse, ...] = ()  # those of the edit that was diagnosed
    lacks_draws: bool = False  # it stopped at gate 3, and is to be examined again with `without_domains`
    overdue: bool = False  # its worker was killed at a deadline


class _LacksDraws(Exception):
    """Gate 3 needs draws that are not calibrated yet. That takes a worker, which may not fit beside those held."""


def why_unverifiable(setup: Setup) -> str | None:
    """Why no candidate for this problem can be verified, if the self-test failed. The paper's checks have none."""
    if not setup.trials.blind or setup.settings.gates.accuracy == "paper":
        return None
    return (
        f"The check cannot tell a wrong {', '.join(setup.trials.blind[:3])} from a right one: it depends on the input, "
        "but by no more than the error rule must allow for the reference's own rounding. "
        "Give inputs and weights on which it varies more, or run the model in a wider type."
    )


async def examine(client: Client, setup: Setup, examination: Examination) -> Verdict:
    """Fails closed: whatever goes wrong in a worker is a failure of the gate that was running."""
    run = _Run(client, setup, examination)
    try:
        await client.with_room(run.through_gates)
    except _LacksDraws:
        run.note(lacks_draws=True)
    except WorkerFailed as failure:
        if failure.blame == "input" and isinstance(examination.spec, p.Foreign):
            raise InputError(str(failure)) from None
        ours = failure.blame in ("ours", "input")
        reason = f"KernelOpt failed, not the candidate: {failure}" if ours else str(failure)
        run.note(failed_gate=run.gate, reason=reason, our_fault=ours, model_checked=False)
        run.note(error_ratio=failure.error_ratio, overdue=failure.overdue)
    run.note(device_seconds=client.device_seconds)
    return run.verdict


class _Run:
    def __init__(self, client: Client, setup: Setup, examination: Examination) -> None:
        self.client, self.setup, self.examination = client, setup, examination
        self.gate, self.verdict = 1, Verdict()
        draws = setup.trials.draws
        self.signed = next((draw for draw in draws if draw.inputs == "signed"), draws[0])

    def note(self, **findings: object) -> None:
        self.verdict = msgspec.structs.replace(self.verdict, **findings)

    async def through_gates(self) -> None:
        """The candidate and its baseline never share a process, so neither can slow the other."""
        exam, self.gate = self.examination, 1
        # Far from the baseline, its time in the survey will do for a search. That time is not kept by case.
        surveyed = exam.surveyed_ms if exam.timing == "search" and len(self.setup.facts.signatures) == 1 else None
        count, timing = {"none": 1, "search": 2, "final": 3}[exam.timing], self.setup.settings.timing
        roles = self._roles()
        async with self.client.workers_for(count, self.setup, int(bool(surveyed)), roles) as (candidate, *stock):
            for worker, role in zip((candidate, *stock), roles, strict=False):
                worker.keep_for = role
            if isinstance(exam.spec, p.Edited) and exam.spec.recipe.wants_cuda_graph:
                candidate.keep_for = None  # a recording leaves pools and generator states behind
            building = asyncio.create_task(self._build_baselines([] if surveyed else stock))
            try:
                await candidate.ask(p.Build(exam.spec, exam.stock_modes, exam.tuned), p.Done)
                await self._check_regions(candidate)
                if exam.model_gate_above == 0:
                    await self._check_model(candidate)
                if failure := await building:
                    raise failure
            finally:
                building.cancel()
            if not stock:
                return
            self.gate = 3  # what can fail while timing is the timed output, or the candidate itself
            measured = await time_alone(candidate, exam.baseline, surveyed) if surveyed else None
            if surveyed and not measured and (failure := await self._build_baselines(stock)):
                raise failure
            measured = measured or await race(candidate, stock, exam.baseline, timing, exam.timing == "final")
            measured = self._limited(measured)
            self.note(speed=measured)
            if exam.model_gate_above and measured.speedup > exam.model_gate_above:
                await self._check_model(candidate)
            if isinstance(exam.spec, p.Edited):
                await self._diagnose(candidate, exam.spec.recipe, measured)

    async def _diagnose(self, candidate: Handle, recipe: Recipe, measured: Speed) -> None:
        """The verdict is complete, and no failure here changes it."""
        exam = self.examination
        if exam.map_above is not None and measured.speedup > exam.map_above:
            with contextlib.suppress(WorkerFailed):  # the profiler then tries in a worker of its own
                self.note(dispatch=(await candidate.ask(p.MapDispatch(recipe), p.Mapped)).dispatch)
        if exam.diagnosed is not None and self.setup.hardware.kind == "cuda":
            with contextlib.suppress(WorkerFailed):
                self.note(kernels=(await candidate.ask(p.ListKernels(exam.diagnosed), p.Listed)).kernels)

    def _roles(self) -> list[Role | None]:
        """Of the kept workers that will do for the candidate and its baseline. Only the search's timing takes any."""
        exam = self.examination
        if exam.timing != "search":
            return []
        is_ours = isinstance(exam.spec, p.Edited) and is_trusted(exam.spec.recipe, self.setup.workload)
        is_ours &= not self.setup.settings.freeze_weights  # what an earlier build left can hide writes from the watch
        return ["trials" if is_ours and exam.model_gate_above is None else None, exam.baseline]

    def _limited(self, measured: Speed) -> Speed:
        """The search finds the sizes of a range at which a recipe gains, and the final verdict times it on those."""
        interface, exam = self.setup.facts.interface, self.examination
        if not (interface.dimensions and isinstance(exam.spec, p.Edited)):
            return measured
        elements, is_final = interface.timed_elements, exam.timing == "final"
        self.note(least_elements=exam.spec.recipe.least_elements if is_final else least_gaining(measured, elements))
        return with_stock(measured, [count < self.verdict.least_elements for count in elements], ran=is_final)

    async def _build_baselines(self, workers: Sequence[Handle]) -> BaseException | None:
        command = p.Build(p.Stock(self.examination.baseline))
        outcomes = await asyncio.gather(*(worker.ask(command, p.Done) for worker in workers), return_exceptions=True)
        return next((as_ours(outcome) for outcome in outcomes if isinstance(outcome, BaseException)), None)

    async def _check_regions(self, candidate: Handle) -> None:
        self.gate = 2
        exam = self.examination
        if isinstance(exam.spec, p.Edited):
            earlier = () if exam.timing == "final" else exam.regions
            passed = await candidate.ask(p.CheckRegions(self.signed, earlier), p.Passed)
            self.note(alone=passed.alone, edits_by_case=passed.edits_by_case, regions=passed.regions)
            if exam.timing == "final":
                self.note(configurations=passed.configurations)
            else:  # Inductor keeps its own choices in its cache
                chosen = (passed.configurations or {}).items()
                self.note(tuned={key: config for key, config in chosen if key.startswith("triton/")})
        elif exam.model_gate_above is not None:  # all of a foreign candidate is its edited region
            await candidate.ask(p.CheckModel((self.signed,), exam.baseline, exam.known), p.Passed)

    async def _check_model(self, candidate: Handle) -> None:
        self.gate = 3
        draws, further = self.setup.trials.draws, self._further_trials()
        if isinstance(self.examination.spec, p.Foreign):
            draws = tuple(map(_without_default_ignored_label, draws))
        command = p.CheckModel(draws, self.examination.baseline, self.examination.known, self.setup.settings.steps)
        passed = await candidate.ask(command, p.Passed)
        if further.draws:
            passed = await self._check_without_domains(candidate, further.draws, passed)
        dropped = (*self.setup.trials.dropped, *further.dropped, *passed.dropped)
        if reason := why_unverifiable(self.setup):
            self.note(unverifiable=True)
            raise WorkerFailed(p.Failed("candidate", reason))
        self.note(model_checked=True, dropped=dropped, known=passed.known)
        self.note(error_ratio=passed.error_ratio, eager_error_ratio=passed.eager_error_ratio)

    def _further_trials(self) -> p.Trials:
        """An LLM's code must hold outside the declared domains too. A rule's identity holds for all values."""
        exam, setup = self.examination, self.setup
        is_by_llm = isinstance(exam.spec, p.Edited) and not exam.spec.recipe.is_by_rules
        if not (is_by_llm and setup.facts.without_domains) or setup.settings.gates.accuracy == "paper":
            return p.Trials(())
        if exam.without_domains is None:
            raise _LacksDraws
        return exam.without_domains

    async def _check_without_domains(self, candidate: Handle, draws: tuple[p.Draw, ...], inside: p.Passed) -> p.Passed:
        """Gives the findings on these draws together with those inside the domains."""
        try:
            outside = await candidate.ask(p.CheckModel(draws, self.examination.baseline, inside.known), p.Passed)
        except WorkerFailed as failure:
            if failure.blame in ("ours", "input"):
                raise
            raise WorkerFailed(p.Failed(failure.blame, f"{_OUTSIDE_DOMAINS} {failure}", failure.error_ratio)) from None
        return p.Passed(
            max(inside.error_ratio, outside.error_ratio),
            (*inside.dropped, *outside.dropped),
            outside.known,
            eager_error_ratio=max(inside.eager_error_ratio or 0.0, outside.eager_error_ratio or 0.0),
        )


def _without_default_ignored_label(draw: p.Draw) -> p.Draw:
    """Every loss ignores -100, whether its model means to or not. Only a delivered module must then do so too."""
    return msgspec.structs.replace(draw, edges=tuple(edge for edge in draw.edges if edge[1] != -100))
