"""Deciding a search's outcome, and the measured cause where there is no gain."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.profiler import Profile
from kernelopt.cost import UNRECORDED
from kernelopt.errors import KernelOptError
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import Edit, Recipe
from kernelopt.llm.accounts import usage_of
from kernelopt.measure.speed import MARGIN, Speed
from kernelopt.result import CaseResult, Cause, EditSummary, LlmUsage, Outcome, Result
from kernelopt.search.next_steps import Evidence, next_steps
from kernelopt.search.plan_execution import does_not_apply
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.settings import DeviceKind, Gates, Settings
from kernelopt.verify.gates import Verdict, why_unverifiable
from kernelopt.workers.protocol import Facts

_DOMINANT = 0.5
_ROUNDING_SECONDS = 1e-3
_WORTH_TIMING_AGAIN = 1.1  # a smaller speedup that noise hides is not the main finding


@dataclass(frozen=True)
class Findings:
    searched: list[tuple[Recipe, Verdict]]
    finals: list[tuple[Recipe, Verdict]]
    profile: Profile  # of the stock model
    analysis: Analysis
    out_of_budget: bool
    origins: Mapping[str, Provenance] = field(default_factory=dict)  # of remembered edits, by id

    def origin_of(self, edit: Edit) -> Provenance | None:
        return self.origins[edit.id] if edit.origin == "memory" else None

    @cached_property
    def unfit(self) -> list[Edit]:
        """The remembered edits that are in a recipe that failed, and in none that passed."""
        latest = {recipe.id: (recipe, verdict) for recipe, verdict in (*self.searched, *self.finals)}.values()
        own = [(edit, verdict) for recipe, verdict in latest for edit in recipe.edits if edit.origin == "memory"]
        passed = {edit.id for edit, verdict in own if not verdict.failed_gate}
        return [edit for edit, verdict in own if edit.id not in passed and not verdict.our_fault]


def _sound(verdicts: list[tuple[Recipe, Verdict]]) -> list[tuple[Recipe, Verdict, Speed]]:
    """Those that failed no gate, the best first."""
    timed = [
        (recipe, verdict, verdict.speed) for recipe, verdict in verdicts if verdict.speed and not verdict.failed_gate
    ]
    return sorted(timed, key=lambda entry: (not entry[2].wins, not entry[2].passes, -entry[2].speedup))


def conclude(steps: StoredSteps, findings: Findings) -> tuple[Result, Recipe]:
    """The result, and the recipe to deliver."""
    setup, baselines = steps.setup, steps.baselines
    finals = _sound(findings.finals)
    retimed = {recipe.id for recipe, _ in findings.finals}
    sound = finals or _sound([entry for entry in findings.searched if entry[0].id not in retimed])
    best, verdict, speed = sound[0] if sound else (None, Verdict(), None)
    gates = setup.settings.gates
    outcome: Outcome = "fallback"
    if finals and speed and (speed.passes or not gates.performance):
        outcome = "optimized" if speed.wins_by(gates.least_speedup) else "matched"
    faults = [verdict.reason for _, verdict in (*findings.finals, *findings.searched) if verdict.our_fault]
    remembered = (findings.origin_of(edit) for recipe, _ in findings.searched for edit in recipe.edits)
    if faults and outcome != "optimized" and not _judged(findings):
        raise KernelOptError(faults[0])
    # The paper delivers, and counts, whatever passes its gates.
    as_in_paper = outcome == "matched" and gates != Gates()
    won = speed if outcome == "optimized" or as_in_paper else None
    usage = usage_of(steps.snapshot.path.parent, setup.settings.llm)
    delivered = (
        msgspec.structs.replace(best, configurations=verdict.configurations, least_elements=verdict.least_elements)
        if won and best
        else Recipe(baselines.best)
    )
    speedup = won.speedup if won else 1.0
    baseline_ms = won.baseline_ms if won else baselines.ms[baselines.best]
    cause, reason = (
        (None, f"{delivered.label} passed the gates.") if outcome == "optimized" else _cause(findings, speed)
    )
    if steps.budget.is_spent and not findings.searched and (too_small := _too_small(steps)):
        reason = too_small if cause == "budget" else f"{reason} {too_small}"
    unbuilt = _unbuilt_rules(findings)
    if cause and cause != "correctness":
        reason += _inapplicable(unbuilt, findings.unfit)
    written = (edit for recipe, _ in findings.searched for edit in recipe.edits if edit.origin == "llm")
    if cause and usage.calls and setup.settings.llm.is_on and not any(written):
        reason += " None of the LLM's answers led to a candidate."
    if steps.passed_over:
        reason += " The budget left no time for a runner-up's final verdict."
    if blindness := why_unverifiable(setup):
        cause, reason = "unverifiable", f"No candidate could be verified, so none was tried. {blindness}"
    reason += "".join(f" {caveat}" for caveat in _caveats(gates, usage, faults))
    stages, leases = steps.snapshot.stage_seconds, _lease_seconds(steps)
    result = Result(
        problem=setup.workload.name,
        language=setup.workload.language,
        outcome=outcome,
        verified=gates.performance,
        cause=cause,
        reason=reason,
        speedup=speedup,
        measured_speedup=speed.speedup if speed else None,
        speedup_interval=speed.interval if speed else None,
        batch_speedup=speed.batch_speedup if speed else None,
        speedup_vs={mode: speedup * ms / baselines.ms[baselines.best] for mode, ms in baselines.ms.items()},
        missing_modes=baselines.missing,
        baseline_mode=baselines.best,
        baseline_ms=baseline_ms,
        optimized_ms=baseline_ms / speedup,
        floor_ms=findings.analysis.floor_ms,
        error_ratio=verdict.error_ratio,
        eager_error_ratio=verdict.eager_error_ratio,
        degenerate=setup.trials.degenerate,
        dropped_draws=verdict.dropped or setup.trials.dropped,
        mode=delivered.mode,
        edits=tuple(
            EditSummary(edit.kind, edit.name, edit.origin, findings.origin_of(edit)) for edit in delivered.edits
        ),
        cases=_cases(setup.facts, won, baseline_ms),
        edits_by_case=verdict.edits_by_case if won else (),
        candidates=len(findings.searched),
        remembered=tuple(dict.fromkeys(filter(None, remembered))),
        device=setup.hardware.name,
        versions=setup.hardware.versions,
        settings=_published(setup.settings, setup.hardware.kind),
        flags=setup.facts.flags,
        source_hash=setup.workload.hash,
        gpu_seconds=sum(leases.values()) if setup.hardware.kind == "cuda" else None,
        wall_seconds=sum(stages.values()),
        stage_seconds=stages,
        lease_seconds=leases,
        waiting_seconds=steps.snapshot.device_time.waited,
        llm=usage,
        dimensions=setup.facts.interface.dimensions,
        autocast=setup.settings.autocast,
        least_elements=delivered.least_elements,
    )
    speeds, out_of_time = [speed for *_, speed in sound], steps.budget.is_spent or steps.passed_over > 0
    overdue = next((verdict.reason for verdict in unbuilt.values() if verdict.overdue), "")
    evidence = Evidence(setup, result, findings.profile.dispatch, findings.analysis, speeds, out_of_time, overdue)
    return msgspec.structs.replace(result, next_steps=next_steps(evidence)), delivered


def _cases(facts: Facts, won: Speed | None, baseline_ms: float) -> tuple[CaseResult, ...]:
    """Without a gain, only the mean over all cases was kept."""
    named = list(zip(facts.signatures, facts.interface.timed or [{}] * len(facts.signatures), strict=True))
    if not won:
        ms = baseline_ms if len(named) == 1 else None
        return tuple(CaseResult(name, ms, ms, 1.0, sizes) for name, sizes in named)
    return tuple(
        CaseResult(name, case.baseline_ms, case.ms, case.baseline_ms / case.ms, sizes, case.is_stock)
        for (name, sizes), case in zip(named, won.cases, strict=True)
    )


def _lease_seconds(steps: StoredSteps) -> dict[str, float]:
    """The steps that an earlier release stored have only a total."""
    leased = steps.snapshot.device_time.leased
    rest = steps.device_seconds - sum(leased.values())
    return leased | ({UNRECORDED: rest} if rest > _ROUNDING_SECONDS else {})


def _too_small(steps: StoredSteps) -> str | None:
    """Why no candidate was tried, where the budget went on what comes before the search."""
    stages, budget = steps.snapshot.stage_seconds, steps.budget.minutes * 60
    before = sum(stages.get(stage, 0.0) for stage in ("startup", "prepare", "baselines"))
    if UNRECORDED in stages:
        return None
    lack = "is too small even for the baselines" if before >= budget else "left no time to try and verify a candidate"
    return (
        f"The budget of {budget:.0f} s {lack}: starting up, preparing the check and timing the stock modes "
        f"took {before:.0f} s."
    )


def _judged(findings: Findings) -> bool:
    """Whether "no gain" is a finding, and not the effect of our own faults. What memory holds cannot fail a run."""
    if any(verdict.our_fault for _, verdict in findings.finals):
        return False
    own = [verdict for recipe, verdict in findings.searched if not any(map(findings.origin_of, recipe.edits))]
    return not own or not all(verdict.our_fault for verdict in own)


def _published(settings: Settings, device: DeviceKind) -> dict[str, Any]:
    """A result is passed round, so it names no path, and of a URL, which can hold a password, only the host."""
    memory = settings.memory if settings.memory in ("off", "run") else "lasting"
    host = settings.llm.base_url and urlsplit(settings.llm.base_url).netloc.rpartition("@")[2]
    plain = msgspec.to_builtins(settings)
    return dict(plain, device=device, cache_dir=None, memory=memory, llm=plain["llm"] | {"base_url": host})


def _caveats(gates: Gates, usage: LlmUsage, faults: list[str]) -> Iterator[str]:
    if faults:
        yield f"{len(faults)} of the candidates could not be judged. {faults[0]}"
    if gates.accuracy == "paper":
        yield "Accuracy was checked as in the paper, which lets lower precision through."
    if not gates.performance:
        yield "The performance gate was off, so the result is unverified."
    if usage.failures:
        counts = ", ".join(f"{kind} {count}" for kind, count in usage.failures.items())
        yield f"Some LLM requests got no usable reply: {counts}."


def _lost_in_model(searched: list[tuple[Recipe, Verdict]]) -> str:
    for _, verdict, speed in _sound(searched):
        for name, alone in verdict.alone.items():
            if alone > MARGIN and not speed.wins:
                return f" '{name}' ran at {alone:.2f}x alone, but the model with it at {speed.speedup:.2f}x."
    return ""


def _on_trial(findings: Findings, recipe: Recipe) -> Sequence[Edit]:
    """The recipe's remembered edits that failed, or those that got past gate 1 in no candidate, or else its last."""
    if unfit := [edit for edit in findings.unfit if edit in recipe.edits]:
        return unfit
    built = {edit.id for other, verdict in findings.searched if verdict.failed_gate != 1 for edit in other.edits}
    return [edit for edit in recipe.edits if edit.id not in built] or recipe.edits[-1:]


def _incorrect(findings: Findings, verdicts: list[tuple[Recipe, Verdict]]) -> list[tuple[Recipe, Verdict]]:
    return [
        (recipe, verdict)
        for recipe, verdict in verdicts
        if verdict.failed_gate and not verdict.our_fault and not does_not_apply(_on_trial(findings, recipe), verdict)
    ]


def _unbuilt_rules(findings: Findings) -> dict[str, Verdict]:
    """By name, those whose edit could not be built in any candidate."""
    trials = [(_on_trial(findings, recipe), verdict) for recipe, verdict in findings.searched if not verdict.speed]
    built = {edit.name for recipe, verdict in findings.searched if verdict.speed for edit in recipe.edits}
    failed = ((edit, verdict) for edits, verdict in trials if does_not_apply(edits, verdict) for edit in edits)
    return {edit.name: verdict for edit, verdict in failed if edit.origin == "rule" and edit.name not in built}


def _inapplicable(unbuilt: dict[str, Verdict], unfit: Iterable[Edit]) -> str:
    """Sentences on the rules that could not be built, and on the remembered edits that did not fit."""
    rules = _do_not_apply("rule", (name for name, verdict in unbuilt.items() if not verdict.overdue))
    late = "".join(f" The rule '{name}' missed a deadline." for name, verdict in unbuilt.items() if verdict.overdue)
    return rules + late + _do_not_apply("remembered edit", (edit.name for edit in unfit))


def _do_not_apply(kind: str, names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in dict.fromkeys(names)]
    if len(quoted) > 1:
        return f" The {kind}s {', '.join(quoted)} do not apply to this model."
    return f" The {kind} {quoted[0]} does not apply to this model." if quoted else ""


def _cause(findings: Findings, best: Speed | None) -> tuple[Cause, str]:
    analysis = findings.analysis
    tried = f" The best of {len(findings.searched)} candidates measured {best.speedup:.2f}x." if best else ""
    tried += _lost_in_model(findings.searched)
    failed = _incorrect(findings, [*findings.finals, *findings.searched])
    promising = [entry for entry in failed if entry[1].speed and entry[1].speed.speedup > MARGIN]
    if analysis.at_roofline:
        return ("at_roofline", f"The model already runs at the memory roofline of {analysis.floor_ms:.3g} ms.{tried}")
    if findings.out_of_budget:
        return "budget", f"The budget ran out before a gain was found.{tried}"
    if promising or (failed and not best) or _incorrect(findings, findings.finals):
        recipe, verdict = (promising or failed)[0]
        return "correctness", f"{recipe.label} failed gate {verdict.failed_gate}. {verdict.reason}"
    if best and best.speedup > _WORTH_TIMING_AGAIN and best.interval[0] <= 1:
        figures = f"{best.speedup:.2f}x, with an interval of {best.interval[0]:.2f}x to {best.interval[1]:.2f}x"
        return "performance_gate", f"The best candidate measured {figures}: too noisy to prove a gain."
    for recipe, verdict in findings.finals:
        first = next(old.speed for other, old in findings.searched if other.id == recipe.id)
        if first and first.wins and verdict.speed and verdict.speed.wins_overall and len(verdict.speed.cases) > 1:
            loss = max(case.ms / case.baseline_ms for case in verdict.speed.cases) - 1
            figures = f"{verdict.speed.speedup:.2f}x over all sizes, but was {loss:.0%} slower on one"
            return "performance_gate", f"{recipe.label} measured {figures}, and none may lose over {MARGIN - 1:.0%}."
        if first and first.wins and verdict.speed:
            figures = f"{first.speedup:.2f}x in the search, but {verdict.speed.speedup:.2f}x when timed again"
            return "performance_gate", f"{recipe.label} measured {figures}, which proves no gain."
    for recipe, verdict in (*findings.finals, *findings.searched):
        first = next(old.speed for other, old in findings.searched if other.id == recipe.id)
        if first and first.wins and recipe.is_by_rules and does_not_apply(_on_trial(findings, recipe), verdict):
            figure, why = f"{first.speedup:.2f}x in the search", verdict.reason.splitlines()[0]
            return "performance_gate", f"{recipe.label} measured {figure}, but could not be built again. {why}"
    if analysis.gemm_share > _DOMINANT:
        return "gemm_dominant", f"Vendor matrix products take {analysis.gemm_share:.0%} of the time.{tried}"
    if analysis.convolution_share > _DOMINANT:
        return ("conv_dominant", f"Vendor convolutions take {analysis.convolution_share:.0%} of the time.{tried}")
    if best:
        return "performance_gate", f"No candidate was clearly faster.{tried}"
    if findings.profile.dispatch.file:
        return "no_plan", "No other launch settings were faster."
    if not findings.profile.dispatch.kernel_sources:
        why = f" ({findings.profile.problem.splitlines()[0]})" if findings.profile.problem else ""
        return (
            "no_triton_kernels",
            f"The compiled model has no Triton kernel to edit{why}, and no graph rule applies.",
        )
    return "no_plan", "No plan led to an edit that applies." if findings.searched else "No plan led to an edit."
