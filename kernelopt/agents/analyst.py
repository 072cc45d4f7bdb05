"""The strategy analyst: what limits each call, and how much there is to gain. It is deterministic."""

from typing import Literal

from kernelopt.agents.profiler import Profile
from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.recipe import Precision
from kernelopt.measure.ncu import Counters
from kernelopt.measure.roofline import Hardware, is_convolution, is_gemm
from kernelopt.record import Record
from kernelopt.workers.client import Setup

Tier = Literal["near-optimal", "memory-bound", "compute-bound", "underutilized"]
NEAR_OPTIMAL = 0.8
_BUSY = 0.3  # below this share of either ceiling, neither is what holds a call back
_AT_ROOFLINE = 1.08


class Finding(Record, frozen=True):
    call: int  # its place in the dispatch map
    tier: Tier
    share: float  # of the time in all calls
    floor_ms: float
    saving_ms: float


class Analysis(Record, frozen=True):
    findings: tuple[Finding, ...]  # the largest possible saving first
    vendor_share: float
    gemm_share: float
    convolution_share: float
    ceiling: float  # the speedup if all but the vendor calls reached their roofline
    floor_ms: float  # to read the inputs and weights and write the outputs, once
    at_roofline: bool


def analyze(setup: Setup, profile: Profile, ms: float) -> Analysis:
    """`ms` is the recipe's time as a whole."""
    hardware, precision, calls = setup.hardware, setup.settings.precision, profile.dispatch.calls
    total = profile.dispatch.ms or 1.0
    findings = []
    for index, call in enumerate(calls):
        floor = min(hardware.floor_ms(call, precision), call.ms)
        level = tier(call, hardware, precision, next(iter(profile.counters_of(index)), None))
        findings.append(Finding(index, level, call.ms / total, floor, call.ms - floor))
    at_best = sum(
        call.ms if call.kind == "vendor" else finding.floor_ms for call, finding in zip(calls, findings, strict=True)
    )
    floor_ms = hardware.memory_ms(setup.facts.least_bytes)
    # A CPU keeps a model's data in its caches between calls, where the measured bandwidth is no limit.
    beyond_cache = hardware.kind == "cuda" or setup.facts.least_bytes > 2**28
    return Analysis(
        findings=tuple(sorted(findings, key=lambda finding: -finding.saving_ms)),
        vendor_share=sum(call.ms for call in calls if call.kind == "vendor") / total,
        gemm_share=sum(call.ms for call in calls if is_gemm(call)) / total,
        convolution_share=sum(call.ms for call in calls if is_convolution(call)) / total,
        ceiling=total / at_best if at_best else 1.0,
        floor_ms=floor_ms,
        at_roofline=beyond_cache and ms <= _AT_ROOFLINE * floor_ms,
    )


def tier(call: Call, hardware: Hardware, precision: Precision, counters: Counters | None = None) -> Tier:
    """Counters say how busy a unit is, and the roofline how much of that work was needed."""
    memory, compute = hardware.memory_ms(call.bytes) / call.ms, hardware.compute_ms(call, precision) / call.ms
    busy_memory, busy_compute = (counters.memory / 100, counters.compute / 100) if counters else (memory, compute)
    if not call.flops:  # only products have a count, so elsewhere the counters are all there is
        compute = busy_compute
    if min(memory, busy_memory) > NEAR_OPTIMAL or min(compute, busy_compute) > NEAR_OPTIMAL:
        return "near-optimal"
    if max(busy_memory, busy_compute) < _BUSY:
        return "underutilized"
    return "memory-bound" if busy_memory >= busy_compute else "compute-bound"
