"""The work of `kernelopt profile`: the profile and the analysis of the stock model, with no search."""

from kernelopt.agents.analyst import Tier
from kernelopt.errors import InputError
from kernelopt.ir.recipe import Mode, Recipe
from kernelopt.ir.wrapper import CallKind
from kernelopt.measure.ncu import Counters
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.search.stored_steps import StoredSteps


class CallReport(Record, frozen=True):
    kind: CallKind
    name: str
    source_ops: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    ms: float
    share: float
    bytes: int
    flops: int
    floor_ms: float
    tier: Tier
    ncu: tuple[Counters, ...]
    modules: tuple[str, ...]  # the user's, whose ops it computes


class Diagnosis(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    problem: str
    device: str
    mode: Mode
    total_ms: float
    floor_ms: float
    vendor_share: float
    ceiling: float
    calls: tuple[CallReport, ...]  # in the order in which they run
    fusible_groups: tuple[tuple[int, ...], ...]
    ncu_problem: str | None


async def diagnose(steps: StoredSteps) -> Diagnosis:
    await steps.begin()
    profile, analysis = await steps.study(Recipe("default"), None, counters=True, budgeted=False)
    if profile.problem:
        raise InputError(f"{steps.workload.name} does not compile: {profile.problem.splitlines()[0]}")
    findings = {finding.call: finding for finding in analysis.findings}
    calls = [
        CallReport(
            call.kind,
            call.name,
            call.source_ops,
            call.reads,
            call.writes,
            call.ms,
            findings[index].share,
            call.bytes,
            call.flops,
            findings[index].floor_ms,
            findings[index].tier,
            tuple(profile.counters_of(index)),
            call.modules,
        )
        for index, call in enumerate(profile.dispatch.calls)
    ]
    return Diagnosis(
        problem=steps.workload.name,
        device=steps.setup.hardware.name,
        mode="default",
        total_ms=profile.dispatch.ms,
        floor_ms=analysis.floor_ms,
        vendor_share=analysis.vendor_share,
        ceiling=analysis.ceiling,
        calls=tuple(calls),
        fusible_groups=tuple(profile.dispatch.fusible_groups()),
        ncu_problem=profile.no_counters,
    )
