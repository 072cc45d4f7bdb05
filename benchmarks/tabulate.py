"""Print results as a Markdown table, and draw their speedups as a chart.

python -m benchmarks.tabulate RESULT.json... [--chart FILE.svg] [--geomean LEVEL:PROBLEMS...]

A file holds the result of a run or of a campaign.
"""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from kernelopt.errors import InputError
from kernelopt.report.html_charts import axis

Named = tuple[str, dict[str, Any]]
HEADER = (
    *("Problem", "GPU", "Effort", "Stock ms, mode", "Our ms", "Speedup", "95% interval"),
    *("Error ratio", "What won", "Over the floor", "GPU s"),
)
_LEFT, _PLOT, _RIGHT, _ROW = 110, 540, 50, 24  # pixels
_CLOCKS_AGREE = 0.1  # a wider gap between the two clocks is shown


def read_all(paths: list[Path]) -> list[Named]:
    results: list[Named] = []
    for path in paths:
        try:
            table(found := list(_read(path)))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Only a finished run has a result.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not the result of a run or a campaign ({error!r}). Leave it out.") from None
        results += found
    return results


def _read(path: Path) -> Iterator[Named]:
    stored = json.loads(path.read_text())
    if "problems" in stored:
        yield from ((result["problem"], result) for result in stored["problems"])
    else:
        name = path.absolute().parent.name if path.stem == "result" else path.stem
        yield re.sub(r"^(\d+)_(\d+)$", r"\1/\2", name), stored


def gpu(result: dict[str, Any]) -> str:
    return result.get("device", "").removeprefix("NVIDIA ").partition(" ")[0]


def conditions(result: dict[str, Any]) -> str:
    return f"{gpu(result)}, {result['settings']['effort']} effort" if "outcome" in result else "an error"


def milliseconds(ms: float) -> str:
    return f"{ms:#.3g}".rstrip(".")


def interval(result: dict[str, Any]) -> str:
    """A gain's 95% interval, with the outside clock's speedup where that disagrees."""
    text, outside = "{:.2f} to {:.2f}".format(*result["speedup_interval"]), result.get("batch_speedup")
    disagrees = outside and abs(outside / result["speedup"] - 1) > _CLOCKS_AGREE
    return f"{text} (outside clock: {outside:.2f}x)" if disagrees else text


def cells(name: str, result: dict[str, Any]) -> tuple[str, ...]:
    if "outcome" not in result:
        return name, "", "", "", "", "1.00x", "", "", f"error: {result['error'].splitlines()[0]}", "", ""
    won = result["outcome"] == "optimized"
    mode = result["baseline_mode"] if result.get("language", "torch") == "torch" else "own kernel"
    if lost := [missing for missing in result["settings"]["timing"]["modes"] if missing in result["missing_modes"]]:
        mode += f" (not timed: {', '.join(lost)})"
    return (
        name,
        gpu(result),
        result["settings"]["effort"],
        f"{milliseconds(result['baseline_ms'])}, {mode}",
        milliseconds(result["optimized_ms"]),
        f"{result['speedup']:.2f}x",
        interval(result) if won else "",
        f"{result['error_ratio']:.2f}" if won else "",
        " + ".join(edit["name"] for edit in result["edits"]) or f"{result['outcome']}: `{result['cause']}`",
        f"{result['optimized_ms'] / result['floor_ms']:.1f}x",
        f"{result['gpu_seconds'] or 0:.0f}",
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ("---",) * len(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(results: Iterable[Named]) -> str:
    return markdown(HEADER, (cells(*named) for named in results))


def geomean_figure(speedups: Sequence[float], problems: int) -> str:
    """A problem with no speedup counts as 1.0, so the figure is then a lower bound, and is rounded down."""
    mean = math.prod(speedups) ** (1 / max(problems, len(speedups)))
    return f"{mean:.2f}x" if len(speedups) >= problems else f"at least {math.floor(mean * 100) / 100:.2f}x"


def geomean(results: list[Named], level: str, problems: int) -> str:
    if twice := [name for name, count in Counter(name for name, _ in results).items() if count > 1]:
        raise InputError(f"A geomean needs one result a problem, and {twice[0]} has several. Leave all but one out.")
    speedups = [result.get("speedup", 1.0) for name, result in results if name.startswith(f"{level}/")]
    if len(speedups) > problems:
        raise InputError(
            f"Level {level} has {len(speedups)} results, which is more than {problems}. "
            f"After '{level}:', count every problem that was selected, finished or not."
        )
    figure = geomean_figure(speedups, problems)
    return f"Level {level}: {figure}, with results for {len(speedups)} of {problems} problems"


def level_and_size(text: str) -> tuple[str, int]:
    level, _, problems = text.partition(":")
    if not problems.isdecimal() or not int(problems):
        raise argparse.ArgumentTypeError(f"'{text}' is not a level and its number of problems, such as 2:10")
    return level, int(problems)


def chart(results: list[Named]) -> str:
    scale, bottom = axis(result.get("speedup") for _, result in results), _ROW * len(results) + 8

    def x(speedup: float) -> int:
        return round(_LEFT + scale.at(speedup) * _PLOT / 100)

    parts = []
    for tick in scale.ticks:
        parts.append(f'<path d="M{x(tick)} 4V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}x</text>')
    for row, (name, result) in enumerate(results):
        speedup, y = result.get("speedup", 1.0), 8 + row * _ROW
        parts.append(f'<text x="{x(1) - 8}" y="{y + 13}" text-anchor="end">{escape(name)} ({gpu(result)})</text>')
        parts.append(f'<rect x="{x(1)}" y="{y}" width="{max(x(speedup) - x(1), 1)}" height="16" fill="#2563a8"/>')
        parts.append(f'<text x="{x(speedup) + 6}" y="{y + 13}">{speedup:.2f}x</text>')
    caption = "Speedup over the fastest stock mode that was timed, on a log scale"
    parts.append(f'<text x="{_LEFT + _PLOT // 2}" y="{bottom + 36}" text-anchor="middle">{caption}</text>')
    return svg(_LEFT + _PLOT + _RIGHT, bottom + 46, parts)


def svg(width: int, height: int, parts: Sequence[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--geomean", nargs="+", default=[], type=level_and_size, metavar="LEVEL:PROBLEMS")
    options = parser.parse_args()
    try:
        results = read_all(options.files)
        geomeans = [geomean(results, level, problems) for level, problems in options.geomean]
    except InputError as error:
        parser.error(str(error))
    print(table(results), *geomeans, sep="\n")
    if options.chart:
        try:
            options.chart.write_text(chart(results))
        except OSError as error:
            parser.error(f"Cannot write {options.chart}: {error.strerror}.")


if __name__ == "__main__":
    main()
