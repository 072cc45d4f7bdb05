"""The work of `kernelopt verify`: running the search's own gates on a ModelNew from anywhere."""

import msgspec
import structlog

from kernelopt.errors import KernelOptError
from kernelopt.ir.recipe import Mode
from kernelopt.measure.baselines import Baselines, corrected, survey
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.result import Outcome
from kernelopt.settings import Settings
from kernelopt.verify.calibration import prepare
from kernelopt.verify.gates import GATE_NAMES, Examination, Verdict, examine
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workload.spec import SourceFile, Workload

log = structlog.get_logger()


class Verification(Record, frozen=True, kw_only=True):
    """The result of `kernelopt verify`.

    A correct candidate that is slow has no failed gate: `outcome` is the finding of gate 4.
    """

    format_version: int = FORMAT_VERSION
    correct: bool
    failed_gate: int | None = None
    reason: str
    unverifiable: bool = False  # it was not shown to be wrong, but the check failed its own test
    error_ratio: float | None = None
    eager_error_ratio: float | None = None
    outcome: Outcome | None = None
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    batch_speedup: float | None = None
    baseline_mode: Mode | None = None
    baseline_ms: float | None = None
    candidate_ms: float | None = None
    missing_modes: dict[Mode, str] | None = None
    draws: int
    dropped_draws: tuple[str, ...]
    degenerate: bool
    device: str


async def set_up(client: Client, workload: Workload, settings: Settings) -> Setup:
    hardware = await client.hardware()
    # On a CPU, a C++ compile would take most of the time.
    if workload.language != "torch" or (settings.effort == "quick" and hardware.kind == "cpu"):
        settings = msgspec.structs.replace(settings, timing=msgspec.structs.replace(settings.timing, modes=("eager",)))
    log.info("started")
    prepared = await prepare(client, workload, settings, implies_range=False)  # a ModelNew need not take other sizes
    return Setup(workload, settings, hardware, prepared.facts, prepared.trials)


async def verify(client: Client, setup: Setup, candidate: SourceFile | None) -> Verification:
    """Correctness comes first, so that a wrong candidate costs no baseline compiles."""
    spec = p.Foreign(candidate)
    log.info("verifying", recipe="ModelNew")
    modes = tuple(setup.settings.timing.modes)
    allowance: Mode = "default" if "default" in modes else "eager"
    checked = await examine(client, setup, Examination(spec, allowance, "none", stock_modes=modes))
    if checked.failed_gate:
        return _rejected(setup, checked)
    log.info("checked")

    def final(found: Baselines) -> Examination:
        return Examination(spec, found.best, "final", None, checked.known, tuple(found.ms))

    first = await survey(client, setup)
    timed = await examine(client, setup, final(first))
    baselines = await corrected(first, [timed.speed], lambda: survey(client, setup))
    if baselines.best != first.best and not timed.failed_gate:
        timed = await examine(client, setup, final(baselines))
    if timed.failed_gate or not timed.speed:
        return _rejected(setup, timed)
    speed = timed.speed
    pace = "faster than" if speed.wins else "not provably faster than" if speed.passes else "slower than"
    return Verification(
        correct=True,
        reason=f"Correct on every draw, and {pace} {baselines.best}, the fastest stock mode that was timed.",
        error_ratio=checked.error_ratio,
        eager_error_ratio=checked.eager_error_ratio,
        outcome="optimized" if speed.wins else "matched" if speed.passes else "fallback",
        speedup=speed.speedup,
        speedup_interval=speed.interval,
        batch_speedup=speed.batch_speedup,
        baseline_mode=baselines.best,
        baseline_ms=speed.baseline_ms,
        candidate_ms=speed.ms,
        missing_modes=baselines.missing,
        draws=len(setup.trials.draws) + len(setup.trials.dropped) - len(checked.dropped),
        dropped_draws=checked.dropped,
        degenerate=setup.trials.degenerate,
        device=setup.hardware.name,
    )


def _rejected(setup: Setup, verdict: Verdict) -> Verification:
    if verdict.our_fault or not verdict.failed_gate:
        raise KernelOptError(verdict.reason)
    failed = f"Failed gate {verdict.failed_gate} ({GATE_NAMES[verdict.failed_gate]}). "
    return Verification(
        correct=False,
        failed_gate=verdict.failed_gate,
        reason=verdict.reason if verdict.unverifiable else failed + verdict.reason,
        unverifiable=verdict.unverifiable,
        error_ratio=verdict.error_ratio,
        draws=len(setup.trials.draws),
        dropped_draws=setup.trials.dropped,
        degenerate=setup.trials.degenerate,
        device=setup.hardware.name,
    )
