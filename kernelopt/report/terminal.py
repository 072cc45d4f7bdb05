"""Results as a few lines of text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.text import Text

from kernelopt.ir.recipe import Mode
from kernelopt.report.module_label import module_label
from kernelopt.report.time_spent import duration, time_spent
from kernelopt.result import CaseResult, LlmUsage, Result
from kernelopt.search.diagnosis import CallReport, Diagnosis
from kernelopt.settings import Gates
from kernelopt.store.run import RunDirectory
from kernelopt.verify.standalone import Verification

_MOST_CALLS = 25
_FIGURES = ("#", "ms", "share", "floor ms", "MB", "GFLOP")
_Repeats = list[tuple[int, CallReport]]  # calls that are alike, each with its place
_BY = {"rule": "by rule", "llm": "by llm", "memory": "from memory"}
_STRICT = msgspec.to_builtins(Gates())


def show_fields(console: Console, headline: Text, fields: Iterable[tuple[str, str | None]]) -> None:
    console.print(headline, soft_wrap=True)
    for name, value in fields:
        if value:
            console.print(Text.assemble((f"  {name:<13}", "dim"), value), soft_wrap=True)


def interval_text(interval: tuple[float, float] | None) -> str:
    return f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""


def ratio_text(ratio: float | None, eager: float | None) -> str:
    against_eager = "" if eager is None else f", {eager:.2f} against eager alone"
    return f"{ratio:.2f} (its error over the stock modes' own; the limit is 10){against_eager}"


def missing_text(missing: Mapping[Mode, str]) -> str:
    reasons = {why: [mode for mode in missing if missing[mode] == why] for why in missing.values()}
    return "; ".join(f"{', '.join(modes)}: {why}" for why, modes in reasons.items())


def range_text(result: Result) -> str:
    return ", ".join(map(str, result.dimensions))


def small_calls_text(result: Result) -> str:
    if not result.least_elements:
        return ""
    return (
        f"A call runs the stock mode if its inputs of varying size have under {result.least_elements:,} elements "
        "in all: the edits did not gain there."
    )


def _size_lines(result: Result) -> list[str]:
    """The smallest first. Where a stock mode is delivered, there are only the sizes."""
    cases = by_size(result.cases) if result.dimensions else []
    if not result.edits:
        return ["; ".join(case.label for case in cases)]
    width = max((len(case.label) for case in cases), default=0)
    return [
        f"{case.label:<{width}}  {case.speedup:5.2f}x  {case.baseline_ms:.4g} ms -> {case.optimized_ms:.4g} ms"
        + (", runs stock" if case.runs_stock else "")
        for case in cases
    ]


def generation_lines(result: Result) -> list[str]:
    """For each batch, our loop beside the fastest stock mode."""
    lines = []
    for each in result.generation.timed if result.generation else ():
        stock, ours = each.stock[result.baseline_mode], each.ours
        lines.append(
            f"batch {each.batch}, {each.prompt_tokens} tokens in and {each.new_tokens} out: "
            f"first token {stock.first_token_ms:.3g} -> {ours.first_token_ms:.3g} ms, "
            f"then {stock.token_ms:.3g} -> {ours.token_ms:.3g} ms a token, "
            f"{each.roofline_share:.0%} of the memory roofline"
        )
    return lines


def remembered_lines(result: Result) -> list[str]:
    """Where each delivered edit from memory came from, and how many more were tried."""
    delivered = {edit.provenance: edit.name for edit in result.edits if edit.provenance}
    lines = [f"'{name}' was {origin}" for origin, name in delivered.items()]
    others = [origin.id for origin in result.remembered if origin not in delivered]
    return lines + [f"tried, and not delivered: {', '.join(others)}"] * bool(others)


def by_size(cases: Iterable[CaseResult]) -> list[CaseResult]:
    """Cases of fixed shapes keep their order."""
    return sorted(cases, key=lambda case: math.prod(case.sizes.values()))


DEGENERATE = "The output ignores the input, so passing the gates says little about this model."


def _spending(usage: LlmUsage) -> str | None:
    cost = "price unknown" if usage.dollars is None else f"${usage.dollars:.2f}"
    return (
        f"{usage.calls} calls" + (f", {usage.tokens:,} tokens, {cost}" if usage.tokens else "") if usage.calls else None
    )


def show_verdict(result: Result, run: RunDirectory | None) -> None:
    """The command's verdict, on standard error. `run` is None where its folder is not kept."""
    show_result(Console(stderr=True, highlight=False), result, run.path if run else None)


def _listed(name: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if place else name, line) for place, line in enumerate(lines)]


def _files(result: Result, run: Path | None) -> list[tuple[str, str]]:
    if run is None:
        return [
            ("Artifact", 'not kept; the result\'s .save("folder") writes it'),
            ("Report", 'not kept; optimize(..., out="folder") keeps the run, with its report'),
        ]
    artifact = run / "artifact" / ("" if result.language == "torch" else result.problem)
    return [("Artifact", str(artifact)), ("Report", str(run / "report.html"))]


def show_result(console: Console, result: Result, run: Path | None) -> None:
    won = result.outcome == "optimized"
    stock = f"{result.baseline_mode}, the fastest stock mode" if result.language == "torch" else "your own kernel"
    if won:
        figure = f"{result.speedup:.2f}x{interval_text(result.speedup_interval)}"
        claim = f"{figure} against {stock}"
    elif result.edits or (result.generation and not result.generation.serving.stock_mode):
        claim = f"{result.speedup:.2f}x against {result.baseline_mode}, which is no proven gain"
    else:
        claim = f"no gain over {stock}, which is what the artifact runs"
    against = [f"{mode} {speedup:.2f}x" for mode, speedup in result.speedup_vs.items()]
    times = f"{result.baseline_ms:.4g} ms" + (f" -> {result.optimized_ms:.4g} ms" if won else "")
    mean = f", as a geometric mean over {len(result.cases)} sizes" if result.dimensions else ""
    stages = time_spent([result]).line
    show_fields(
        console,
        Text.assemble((result.outcome, "bold green" if won else "bold yellow"), f": {claim}"),
        [
            ("Cause", None if won else f"{result.cause}. {result.reason}"),
            ("Shapes", range_text(result)),
            ("Autocast", result.autocast and f"{result.autocast}, for the stock modes too"),
            ("Time", f"{times} on {result.device}{mean}"),
            *_listed("By size" if result.edits else "Timed at", _size_lines(result)),
            *_listed("generate()", generation_lines(result)),
            ("Small calls", small_calls_text(result)),
            ("Against", ", ".join(against) if len(against) > 1 else None),
            ("Not timed", missing_text(result.missing_modes)),
            (
                "Error ratio",
                ratio_text(result.error_ratio, result.eager_error_ratio) if won and result.edits else None,
            ),
            ("Changed", "; ".join(f"{edit.name} ({edit.kind} edit, {_BY[edit.origin]})" for edit in result.edits)),
            *_listed("Remembered", remembered_lines(result)),
            ("Took", duration(result.wall_seconds) + (f": {stages}" if stages else "")),
            ("LLM", _spending(result.llm)),
            ("Note", result.reason if won and (result.llm.failures or result.settings["gates"] != _STRICT) else None),
            ("Warning", DEGENERATE if result.degenerate else None),
            *_listed("Try next", [step.text for step in result.next_steps]),
            *_files(result, run),
        ],
    )


def show_verification(console: Console, found: Verification) -> None:
    verdict = (
        ("correct", "bold green")
        if found.correct
        else ("not verified" if found.unverifiable else "incorrect", "bold red")
    )
    fields: list[tuple[str, str | None]] = []
    if found.correct:
        fields = [
            ("Speedup", f"{found.speedup:.2f}x{interval_text(found.speedup_interval)}"),
            ("Time", f"{found.baseline_ms:.4g} ms -> {found.candidate_ms:.4g} ms on {found.device}"),
            ("Not timed", missing_text(found.missing_modes or {})),
            ("Error ratio", f"{ratio_text(found.error_ratio, found.eager_error_ratio)}, over {found.draws} draws"),
            ("Dropped", "; ".join(found.dropped_draws)),
            ("Warning", DEGENERATE if found.degenerate else None),
        ]
    show_fields(console, Text.assemble(verdict, f": {found.reason}"), fields)


def _cells(alike: _Repeats) -> tuple[str, ...]:
    (index, first), count = alike[0], len(alike)
    return (
        str(index),
        f"{sum(call.ms for _, call in alike):.3g}",
        f"{sum(call.share for _, call in alike):.0%}",
        f"{sum(call.floor_ms for _, call in alike):.3g}",
        f"{count * first.bytes / 1e6:.1f}",
        f"{count * first.flops / 1e9:.1f}",
        first.tier,
        first.kind,
        first.name if count == 1 else f"{first.name} ({count} calls)",
    )


def _show_calls(console: Console, groups: Sequence[_Repeats]) -> None:
    """Names are long, so they end their lines, and are never cut or folded."""
    rows = [(*_FIGURES, "tier", "kind", "call"), *map(_cells, groups)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    labels = ["", *(module_label(name for _, call in alike for name in call.modules) for alike in groups)]
    for place, (row, label) in enumerate(zip(rows, labels, strict=True)):
        cells = [
            cell.rjust(width) if column < len(_FIGURES) else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        console.print(Text("  ".join(cells).rstrip(), "" if place else "bold"), soft_wrap=True)
        if label:
            console.print(Text(f"{'':{widths[0]}}  in {label}", "cyan"), soft_wrap=True)


def show_diagnosis(console: Console, diagnosis: Diagnosis) -> None:
    repeats: dict[object, _Repeats] = {}
    for index, call in enumerate(diagnosis.calls):
        repeats.setdefault((call.name, call.bytes, call.flops), []).append((index, call))
    slowest = sorted(repeats.values(), key=lambda alike: -sum(call.ms for _, call in alike))[:_MOST_CALLS]
    if slowest:
        _show_calls(console, sorted(slowest, key=lambda alike: alike[0][0]))
    else:
        console.print("torch.compile captures no graph of this model.")
    for index, call in enumerate(diagnosis.calls):
        for counters in call.ncu:
            console.print(Text(f"\nNsight Compute, call {index}: {counters}"))
    hidden = len(diagnosis.calls) - sum(map(len, slowest))
    show_fields(
        console,
        Text(
            f"{diagnosis.total_ms:.4g} ms in {len(diagnosis.calls)} calls ({diagnosis.mode} mode) on {diagnosis.device}"
        ),
        [
            ("Not shown", f"the {hidden} quickest calls; --json has all" if hidden else None),
            ("Vendor share", f"{diagnosis.vendor_share:.0%}"),
            ("Ceiling", f"{diagnosis.ceiling:.2f}x with vendor calls as they are; a rewrite of those can pass it"),
            ("Memory floor", f"{diagnosis.floor_ms:.3g} ms, to move the inputs, weights and outputs once"),
            ("Fusible", "; ".join("+".join(map(str, group)) for group in diagnosis.fusible_groups[:_MOST_CALLS])),
        ],
    )
