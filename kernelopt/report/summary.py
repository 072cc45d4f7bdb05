"""A campaign's summary statistics. Every problem counts, and one without a verified gain counts as 1.0."""

import csv
import io
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from kernelopt.ir.recipe import Mode
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.result import Result
from kernelopt.settings import Timing
from kernelopt.workload.discovery import Listing

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)  # those that KernelBench's own harness reports
_THRESHOLDS_VS_BEST = (1.0, 1.5, 2.0, 5.0)  # nothing slower than the best stock mode is delivered
_EDGES = (1.03, 1.1, 1.25, 1.5, 2.0, 5.0, 10.0)
BINS = ("<1.03", "1.03-1.1", "1.1-1.25", "1.25-1.5", "1.5-2", "2-5", "5-10", ">=10")


@dataclass(frozen=True)
class Row:
    listing: Listing
    result: Result | None
    error: str | None = None

    @property
    def speedup(self) -> float:
        return self.result.speedup if self.result else 1.0

    def speedup_vs(self, mode: Mode) -> float | None:
        """Of our own module: a fallback to one stock mode earns nothing against another."""
        return self.result.speedup_vs.get(mode) if self.result and self.result.edits else None


class Summary(Record, frozen=True):
    problems: int
    geomean: float
    geomean_without_degenerate: float | None
    geomean_vs: dict[Mode, float | None]  # None for a mode that was never timed
    not_timed: dict[Mode, int]  # problems that count as 1.0 there, for want of that mode's time
    outcomes: dict[str, int]
    degenerate: int
    fast_p: dict[str, float | None]  # as in KernelBench: the share that is correct, and over p times eager
    fast_p_vs_best: dict[str, float]
    histogram: dict[str, int]
    causes: dict[str, int]
    gpu_seconds: float | None
    dollars: float | None


class CampaignResult(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    problems: tuple[dict[str, Any], ...]
    summary: dict[str, Summary]  # by level, and "all"
    devices: tuple[str, ...]
    wall_seconds: float


def summarize(rows: Sequence[Row], wall_seconds: float) -> CampaignResult:
    levels = sorted({row.listing.level for row in rows if row.listing.level}, key=int)
    summary = {level: _summary([row for row in rows if row.listing.level == level]) for level in levels}
    problems = [
        (msgspec.to_builtins(row.result) if row.result else {"error": row.error})
        | {"problem": row.listing.name, "level": row.listing.level}
        for row in rows
    ]
    devices = tuple(sorted({row.result.device for row in rows if row.result}))
    return CampaignResult(
        problems=tuple(problems), summary=summary | {"all": _summary(rows)}, devices=devices, wall_seconds=wall_seconds
    )


def _summary(rows: Sequence[Row]) -> Summary:
    results = [row.result for row in rows if row.result]
    sound = [row.speedup for row in rows if not (row.result and row.result.degenerate)]
    timed = {mode for result in results for mode in result.speedup_vs}
    outcomes = Counter(row.result.outcome if row.result else "error" for row in rows)
    bins = Counter(bisect_right(_EDGES, row.speedup) for row in rows)
    seconds = [result.gpu_seconds for result in results if result.gpu_seconds is not None]
    dollars = [result.llm.dollars for result in results]

    def share(speedup: Callable[[Row], float | None], threshold: float) -> float:
        return sum((speedup(row) or 0) > threshold for row in rows) / len(rows)

    return Summary(
        problems=len(rows),
        geomean=statistics.geometric_mean(row.speedup for row in rows),
        geomean_without_degenerate=statistics.geometric_mean(sound) if sound else None,
        geomean_vs={
            mode: statistics.geometric_mean(row.speedup_vs(mode) or 1.0 for row in rows) if mode in timed else None
            for mode in Timing().modes
        },
        not_timed={
            mode: sum(bool(result.edits) and mode not in result.speedup_vs for result in results)
            for mode in Timing().modes
            if mode in timed
        },
        outcomes={outcome: outcomes[outcome] for outcome in ("optimized", "matched", "fallback", "error")},
        degenerate=len(rows) - len(sound),
        fast_p={
            f"{p:g}": share(lambda row: row.speedup_vs("eager"), p) if "eager" in timed else None for p in THRESHOLDS
        },
        fast_p_vs_best={f"{p:g}": share(lambda row: row.speedup, p) for p in _THRESHOLDS_VS_BEST},
        histogram={name: bins[index] for index, name in enumerate(BINS)},
        causes=dict(Counter(str(result.cause) for result in results if result.cause).most_common()),
        gpu_seconds=sum(seconds) if seconds else None,
        dollars=None if None in dollars else sum(filter(None, dollars)),
    )


_COLUMNS = (
    *(
        "problem",
        "level",
        "outcome",
        "speedup",
        "interval_low",
        "interval_high",
        "baseline_mode",
        "baseline_ms",
        "optimized_ms",
    ),
    *(
        "floor_ms",
        "error_ratio",
        "verified",
        "degenerate",
        "cause",
        "edits",
        "gpu_seconds",
        "dollars",
        "device",
        "error",
    ),
)


def as_csv(campaign: CampaignResult) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, *(f"speedup_vs_{mode}" for mode in Timing().modes)])
    for problem in campaign.problems:
        # With no edit delivered, the interval is that of a rejected candidate.
        low, high = problem["speedup_interval"] if problem.get("edits") else (None, None)
        edits = "; ".join(
            edit["name"] + " (from memory)" * (edit["origin"] == "memory") for edit in problem.get("edits", ())
        )
        fields = {"outcome": "error", **problem, "interval_low": low, "interval_high": high, "edits": edits}
        fields["dollars"] = problem.get("llm", {}).get("dollars")
        writer.writerow(
            [*(_cell(fields.get(name)) for name in _COLUMNS), *map(problem.get("speedup_vs", {}).get, Timing().modes)]
        )
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Names come from files and from LLMs, and a spreadsheet would run one that starts like a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
