"""Running Nsight Compute, and distilling its report to what decides the next edit."""

import csv
import os
import shutil
from collections import defaultdict
from pathlib import Path

from kernelopt.record import Record

RANGE = "kernelopt_call_"  # NVTX ranges of this name say which call launched a kernel
MOST_LAUNCHES = 6  # each is replayed some forty times
_ADVICE_CHARACTERS = 330
# Older releases spell out "second", wherever it stands in a unit.
_MS = {
    prefix + second: ms
    for prefix, ms in {"n": 1e-6, "u": 1e-3, "m": 1.0, "": 1e3}.items()
    for second in ("s", "second")
}
_GB_PER_S = {
    f"{prefix}byte/{time}": gb * 1e3 / ms
    for prefix, gb in {"": 1e-9, "K": 1e-6, "M": 1e-3, "G": 1.0, "T": 1e3, "P": 1e6}.items()
    for time, ms in _MS.items()
}
_BEYOND_A_KERNEL = ("MemoryL2Compression",)  # it asks for another kind of allocation


class Advice(Record, frozen=True):
    """A recommendation from one of Nsight Compute's own rules."""

    rule: str
    scope: str  # "global" for the whole kernel's time; "local" for one unit's, which misleads
    estimated_speedup: float  # per cent
    text: str


class Counters(Record, frozen=True):
    """The hardware counters of one kernel launch. Throughputs are per cent of the speed of light."""

    kernel: str
    call: int | None
    ms: float
    memory: float
    dram: float
    compute: float
    gb_per_s: float | None
    grid: str
    block: str
    registers: float | None
    spills: float | None
    occupancy: float | None
    theoretical_occupancy: float | None
    l2_hit_rate: float | None
    advice: tuple[Advice, ...]

    def __str__(self) -> str:
        figures = [
            f"{self.ms:.4g} ms",
            f"speed of light: memory {self.memory:.0f}% (DRAM {self.dram:.0f}%), compute {self.compute:.0f}%",
            f"grid {self.grid}, block {self.block}",
        ]
        optional = {
            "{:.0f} GB/s": self.gb_per_s,
            "{:.0f} registers": self.registers,
            "{:.0f} spill requests": self.spills or None,
            "occupancy {:.0f}%": self.occupancy,
            "possible occupancy {:.0f}%": self.theoretical_occupancy,
            "L2 hits {:.0f}%": self.l2_hit_rate,
        }
        figures += [form.format(value) for form, value in optional.items() if value is not None]
        advice = (f"- {item.rule} ({item.estimated_speedup:.0f}%, {item.scope}): {item.text}" for item in self.advice)
        return "\n".join([f"{self.kernel[:80]}: {'; '.join(figures)}", *advice])


def executable() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit)


def command(ncu: str, report: Path) -> list[str]:
    """Clocks are left alone, and only what runs between the profiler's start and stop is replayed."""
    options = f"--set full --clock-control none --profile-from-start off --nvtx --launch-count {MOST_LAUNCHES}"
    return [ncu, *options.split(), "--csv", "--page", "details", "--log-file", str(report)]


def why_empty(report: str) -> str:
    if "ERR_NVGPUCTRPERM" in report:
        return "this host denies GPU performance counters (ERR_NVGPUCTRPERM); an administrator can allow them"
    errors = [line.partition("==ERROR==")[2].strip() for line in report.splitlines() if "==ERROR==" in line]
    return f"ncu failed: {errors[0]}" if errors else "ncu reported no kernel"


def distill(report: str) -> tuple[Counters, ...]:
    lines = [line for line in report.splitlines() if not line.startswith("==")]
    start = next((index for index, line in enumerate(lines) if line.startswith('"ID"')), len(lines))
    launches = defaultdict(list)
    for row in csv.DictReader(lines[start:], restval=""):
        launches[row["ID"]].append(row)
    return tuple(counters for rows in launches.values() if (counters := _launch(rows)))


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None


def _launch(rows: list[dict[str, str]]) -> Counters | None:
    metrics: dict[str, float] = {}
    for row in rows:
        name, unit, value = row["Metric Name"], row["Metric Unit"], _number(row["Metric Value"])
        if value is not None:
            # "Memory Throughput" stands twice, as a percentage and as a rate. In an unknown unit it is neither.
            if name == "Memory Throughput" and unit != "%":
                name = "rate" if unit in _GB_PER_S else unit
            metrics.setdefault(name, value * (_MS | _GB_PER_S).get(unit, 1))
    if not {"Duration", "Memory Throughput", "Compute (SM) Throughput"} <= metrics.keys():
        return None
    first = rows[0]
    ranges = [text.partition(RANGE)[2].partition("_")[0] for text in map(str, first.values()) if RANGE in text]
    return Counters(
        kernel=first["Kernel Name"],
        call=int(ranges[0]) if ranges else None,
        ms=metrics["Duration"],
        memory=metrics["Memory Throughput"],
        dram=metrics.get("DRAM Throughput", 0.0),
        compute=metrics["Compute (SM) Throughput"],
        gb_per_s=metrics.get("rate"),
        grid=first["Grid Size"],
        block=first["Block Size"],
        registers=metrics.get("Registers Per Thread"),
        spills=metrics.get("Local Memory Spilling Requests"),
        occupancy=metrics.get("Achieved Occupancy"),
        theoretical_occupancy=metrics.get("Theoretical Occupancy"),
        l2_hit_rate=metrics.get("L2 Hit Rate"),
        advice=_advice(rows),
    )


def _advice(rows: list[dict[str, str]]) -> tuple[Advice, ...]:
    found = [
        Advice(row["Rule Name"], row["Estimated Speedup Type"], estimate, _shorten(row["Rule Description"]))
        for row in rows
        if (estimate := _number(row.get("Estimated Speedup", ""))) and row["Rule Name"] not in _BEYOND_A_KERNEL
    ]
    ranked: dict[str, Advice] = {}
    for advice in sorted(found, key=lambda advice: (advice.scope != "global", -advice.estimated_speedup)):
        ranked.setdefault(advice.rule, advice)
    return tuple(ranked.values())[:3]


def _shorten(text: str) -> str:
    """The first sentences carry the finding, and the rest points to manuals."""
    if len(text) <= _ADVICE_CHARACTERS:
        return text
    return (text[:_ADVICE_CHARACTERS].rpartition(". ")[0] or text[:_ADVICE_CHARACTERS]) + "."
