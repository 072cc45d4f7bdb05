"""The tables and the chart of the whole KernelBench campaign, from its compact file.

python -m benchmarks.campaign_tables FILE
"""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.tabulate import gpu, interval, markdown, milliseconds, svg
from benchmarks.whole_campaign import LEVELS, SAMPLE, Results, holds
from kernelopt.errors import InputError
from kernelopt.report.html_charts import axis

# Geomeans by level, as their authors report them. docs/results.md says how their methods differ from ours.
PUBLISHED = {"The KernelOPT paper": (1.40, 1.15, 1.07), "CUDA Agent": (1.87, 2.80, 1.52)}
# The rules after which most of the model's arithmetic may be gone.
COLLAPSING = {
    "sum through linear",
    "sum through convolution",
    "pool through layer",
    "diagonal product",
    "only the rows that are read",
}
_LEFT, _PLOT, _HEIGHT, _TOP, _GAP = 50, 750, 240, 30, 15  # pixels


def read(path: Path) -> dict[str, Any]:
    try:
        summary(figures := json.loads(path.read_text()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `make bench` writes runs/kernelbench.json.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not a campaign's compact file. `make bench` writes runs/kernelbench.json."
        ) from None
    return figures


def _by_level(rows: Results) -> list[list[dict[str, Any]]]:
    return [[row for name, row in rows.items() if name.startswith(f"{level}/")] for level in LEVELS]


def geomean(rows: Iterable[dict[str, Any]], field: str = "speedup") -> str:
    """A row with no such figure counts as 1.0."""
    values = [row.get(field, 1.0) for row in rows]
    return f"{statistics.geometric_mean(values):.2f}x" if values else "none"


def _median(rows: Iterable[dict[str, Any]]) -> str:
    return f"{statistics.median(row['speedup'] for row in rows):.2f}x"


def _kernels_alone(rows: Iterable[dict[str, Any]]) -> str:
    kept = [row for row in rows if not row.get("degenerate") and COLLAPSING.isdisjoint(row.get("edits", ()))]
    return f"{geomean(kept)} ({len(kept)})"


def _geomeans_of_sample(rows: Results) -> list[str]:
    return list(map(geomean, _by_level({name: rows[name] for name in SAMPLE})))


def conditions(figures: dict[str, Any]) -> str:
    return f"{gpu(figures)}, quick effort, commit {figures['commit']}"


def headline(figures: dict[str, Any]) -> tuple[str, str, str]:
    geomeans, medians = (", ".join(map(figure, _by_level(figures["quick"]))) for figure in (geomean, _median))
    title = f"KernelBench levels 1, 2 and 3, all {len(figures['quick'])} problems"
    return title, f"{geomeans} (medians {medians})", conditions(figures)


def summary(figures: dict[str, Any]) -> str:
    levels = _by_level(figures["quick"])
    lines = {
        "**Geomean, over the fastest stock mode**": [f"**{geomean(rows)}**" for rows in levels],
        "Median": list(map(_median, levels)),
        "Geomean without constant references and algebra": list(map(_kernels_alone, levels)),
        "Geomean over default `torch.compile`, with no gain as 1.0": [geomean(rows, "over_default") for rows in levels],
        "Problems with a gain": [f"{sum('edits' in row for row in rows)} of {len(rows)}" for rows in levels],
        "Errors": [str(sum("error" in row for row in rows)) for rows in levels],
        "Ids that end in 4, quick effort": _geomeans_of_sample(figures["quick"]),
        "The same at standard effort, with max-autotune": _geomeans_of_sample(figures["standard"]),
    } | {name: [f"{each:.2f}x" for each in geomeans] for name, geomeans in PUBLISHED.items()}
    header = (conditions(figures), *(f"Level {level}" for level in LEVELS))
    return markdown(header, ((title, *cells) for title, cells in lines.items()))


def reloaded(figures: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        if "error" in row:
            return "", "", f"failed: {row['error']}"
        within = "within the rule" if row["within_the_rule"] else "outside the rule"
        return f"{row['reported_speedup']:.2f}x", f"{row['speedup']:.2f}x", within

    rows = figures["reloaded"]
    lines = ((name, *cells(row), "yes" if holds(row) else "**no**") for name, row in rows.items())
    header = ("Artifact", "In the campaign", "In a fresh process", "Error", "Holds")
    return markdown(header, lines) if rows else "No artifact has been checked in a fresh process."


def problems(figures: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        if "error" in row:
            return "", "1.00x", "", "", f"error: {row['error']}", ""
        lost = f" (not timed: {', '.join(row['not_timed'])})" if "not_timed" in row else ""
        won = " + ".join(row.get("edits", ())) or f"`{row['cause']}`"
        return (
            f"{milliseconds(row['baseline_ms'])}, {row['baseline_mode']}{lost}",
            f"{row['speedup']:.2f}x",
            *((interval(row), f"{row.get('error_ratio', 0):.2f}") if "edits" in row else ("", "")),
            won + " (a constant reference)" * ("degenerate" in row),
            f"{row['optimized_ms'] / row['floor_ms']:.1f}x",
        )

    header = ("Problem", "Stock ms, mode", "Speedup", "95% interval", "Error ratio", "What won, or the cause")
    return markdown((*header, "Over the floor"), ((name, *cells(row)) for name, row in figures["quick"].items()))


def cost(figures: dict[str, Any]) -> str:
    count, leased = len(figures["quick"]), figures["lease_seconds"]
    seconds = (f"{total / count:.1f}" for total in (figures["wall_seconds"], *leased.values()))
    header = (
        "Seconds, divided by the number of problems",
        "GPU",
        "The campaign's wall time",
        *(f"Leased: {purpose}" for purpose in leased),
    )
    return markdown(header, [(f"{count} problems", gpu(figures), *seconds)])


def _cut_by_cudnn_search(path: Path) -> list[tuple[str, ...]]:
    """The speedups again, over the faster of the stock mode and its time in `benchmarks.cudnn_search`'s file."""
    figures, times, lines = read(path.with_name("kernelbench.json")), json.loads(path.read_text()), []
    for level in LEVELS:
        rows = {name: row for name, row in figures["quick"].items() if name.startswith(f"{level}/")}
        if any("edits" in row and name not in times for name, row in rows.items()):
            lines.append((level, gpu(figures), "not finished", "", "", "", ""))
            continue
        timed = {name: row for name, row in rows.items() if times.get(name)}
        cut = {name: row["speedup"] * min(times[name] / row["baseline_ms"], 1) for name, row in timed.items()}
        slower = ", ".join(f"{name} ({speedup:.2f}x)" for name, speedup in cut.items() if speedup < 1)
        after = [row | {"speedup": cut.get(name, row["speedup"])} for name, row in rows.items()]
        averages = (average(after) for average in (geomean, _median, _kernels_alone))
        lines.append((level, gpu(figures), *averages, str(len(timed)), slower))
    return lines


def against_cudnn_search(path: Path) -> str:
    averages = ("Geomean", "Median", "Without constant references and algebra")
    header = ("Level", "GPU", *averages, "Timed with the flag", "Where we are then slower")
    return markdown(header, _cut_by_cudnn_search(path))


def cudnn_search_headline(path: Path) -> tuple[str, str, str]:
    title = "The same, where stock may turn on `cudnn.benchmark`"
    if not path.exists():
        return title, "not run", ""
    _, gpus, geomeans, *_ = zip(*_cut_by_cudnn_search(path), strict=True)
    return title, ", ".join(geomeans), f"{gpus[0]}, stock timed again"


def chart(figures: dict[str, Any]) -> str:
    """A bar for each problem, falling within each level, with a line at each geomean."""
    levels = [sorted((row["speedup"] for row in rows), reverse=True) for rows in _by_level(figures["quick"])]
    scale = axis([*(max(level) for level in levels), *map(max, PUBLISHED.values())])
    width = (_PLOT - _GAP * len(levels)) / sum(map(len, levels))
    lines = dict(zip(("KernelOpt", *PUBLISHED), ("#111", "#b45309", "#15803d"), strict=True))

    def y(speedup: float) -> float:
        return round(_TOP + _HEIGHT * (1 - scale.at(speedup) / 100), 1)

    parts, left = [], float(_LEFT + _GAP)
    for tick in scale.ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}h{_PLOT}" stroke="#ccc"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}x</text>')
    for place, (level, speedups) in enumerate(zip(LEVELS, levels, strict=True)):
        bars = "".join(f"M{left + (n + 0.5) * width:.1f} {y(1)}V{y(each)}" for n, each in enumerate(speedups))
        parts.append(f'<path d="{bars}" stroke="#7aa5d6" stroke-width="{0.8 * width:.1f}"/>')
        span, means = len(speedups) * width, (each[place] for each in PUBLISHED.values())
        for colour, mean in zip(lines.values(), (statistics.geometric_mean(speedups), *means), strict=True):
            parts.append(f'<path d="M{left:.1f} {y(mean)}h{span:.1f}" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{left + span / 2:.1f}" y="{y(1) + 20}" text-anchor="middle">Level {level}</text>')
        left += span + _GAP
    legend = "".join(f'<tspan dx="14" fill="{colour}">{name}</tspan>' for name, colour in lines.items())
    parts.append(f'<text x="{_LEFT}" y="16">{conditions(figures)}. Geomeans:{legend}</text>')
    caption = "Speedup over the fastest stock mode, on a log scale. Others' geomeans are over their own baselines."
    parts.append(f'<text x="{_LEFT}" y="{_TOP + _HEIGHT + 34}">{caption}</text>')
    return svg(_LEFT + _PLOT + 10, _TOP + _HEIGHT + 44, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    try:
        print(summary(read(parser.parse_args().file)))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
