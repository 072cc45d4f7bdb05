"""Rewrite the tables of docs/results.md and README.md, and docs/results.svg, from benchmarks/results/.

python -m benchmarks.results_page

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`. The text round it is left alone.
"""

import argparse
import json
import re
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks import campaign_tables, generation_tables, llm_tables, tabulate
from benchmarks.published import LIBRARY_MODELS, Row, kernel_files, rows_in, speedup_of
from benchmarks.tabulate import gpu, markdown
from kernelopt.errors import InputError

ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load(path: Path) -> Any:
    return json.loads(path.read_text())


def _problems(folder: Path) -> str:
    return tabulate.table(rows_in(folder))


def _library_geomeans(models: dict[str, Row]) -> list[tuple[str, str, str]]:
    lines = []
    for precision, names in LIBRARY_MODELS.items():
        if rows := [models[name] for name in names if name in models]:
            which = f"all {len(names)}" if len(rows) == len(names) else f"{', '.join(row.name for row in rows)} alone"
            measured = "; ".join(dict.fromkeys(tabulate.conditions(row.result) for row in rows))
            lines.append((f"Library models in {precision}, {which}", speedup_of(rows), measured))
        else:
            lines.append((f"Library models in {precision}", "not run", ""))
    return lines


def _library_models(models: dict[str, Row]) -> str:
    columns = ("GPU", "Stock ms, mode", "Our ms", "Speedup", "Error ratio", "What won")
    lines = []
    for precision, name in ((precision, name) for precision, names in LIBRARY_MODELS.items() for name in names):
        result = models[name].result if name in models else {}
        cells = (
            dict(zip(tabulate.HEADER, tabulate.cells(name, result), strict=True)) if result else {"Speedup": "not run"}
        )
        shares = ", ".join(f"{what} {share:.0%}" for what, share in result.get("remaining", {}).items())
        lines.append((name, precision, *(cells.get(column, "") for column in columns), shares))
    return markdown(("Model", "Precision", *columns, "Where the rest of the time goes"), lines)


def _max_autotune(folder: Path) -> str:
    """Each file has the stock modes alone. A speedup shrinks by as much as max-autotune beat the others there."""
    rows = []
    for row in rows_in(folder):
        ms = {mode: row.result["baseline_ms"] * ratio for mode, ratio in row.result["speedup_vs"].items()}
        tuned, mode = ms.pop("max-autotune"), min(ms, key=ms.__getitem__)
        speedup = _load(folder.parent / f"library_models/{row.name}.json")["speedup"] * min(tuned / ms[mode], 1)
        rows.append((row.name, gpu(row.result), f"{ms[mode]:.3g}, {mode}", f"{tuned:.3g}", f"{speedup:.2f}x"))
    return markdown(("Model", "GPU", "Best other ms, mode", "max-autotune ms", "Our speedup over the faster"), rows)


def _accuracy(folder: Path) -> str:
    draws, lines = ("as given", "signed"), []
    for row in sorted(rows_in(folder), key=lambda row: [int(number) for number in row.name.split("/")]):
        cells = dict(zip(tabulate.HEADER, tabulate.cells(row.name, row.result), strict=True))
        path = folder / f"errors_{row.name.replace('/', '_')}.json"
        ratios = [f"{_load(path)['errors'][draw]['ratio']:.2f}" if path.exists() else "not run" for draw in draws]
        lines.append([row.name, cells["GPU"], *ratios, cells["What won"]])
    errors = (f"Our error over stock's, inputs {draw}" for draw in draws)
    return markdown(("Problem", "GPU", *errors, "What won"), lines)


def _host_time(path: Path) -> str:
    figures = _load(path)
    device = gpu({"device": figures.pop("device")})
    return "\n\n".join(
        markdown(("Microseconds", "GPU", *ways), ((name, device, *map(str, times.values())) for name, times in group))
        for ways, group in groupby(figures.items(), lambda item: tuple(item[1]))
    )


def _recurrent(path: Path) -> str:
    device, _, *lines = path.read_text().strip().splitlines()
    rows = []
    for line in lines:
        _, eager, ours, eager_error, our_error, layer = line.strip().split(maxsplit=5)
        speedup = f"{float(eager) / float(ours):.2f}x"
        rows.append((f"`{layer}`", gpu({"device": device}), eager, ours, speedup, eager_error, our_error))
    return markdown(("Layer", "GPU", "Eager µs", "Our µs", "Over eager", "Eager's error", "Our error"), rows)


def _matmul(path: Path) -> str:
    title, _, *lines = path.read_text().splitlines()
    rows = ((line[16:], line[:7].strip(), line[8:14].strip()) for line in lines)  # the script's fixed columns
    return markdown((title, "ms", "Error over cuBLAS's"), rows)


def _checks(results: Path) -> str:
    itself = _load(results / "gate_checks/self_timing.json")
    speedups = itself["speedups"]
    right, wrong = (_load(results / f"gate_checks/1_34_{which}.json") for which in ("right", "wrong"))
    reloaded, kept = (_load(results / f"first_problems/{name}.json") for name in ("2_64_reloaded", "1_24"))
    alone = _load(results / "moved_campaign/timed_alone.json")
    fallbacks = _load(results / "fallbacks.json")
    gates, first = "`benchmarks/gate_checks.sh KERNELBENCH OUT`", "`benchmarks/first_problems.sh KERNELBENCH OUT`"
    verdicts = {True: "accepted", False: "rejected"}
    rows = [
        (
            f"A model is timed against itself {itself['timed']} times",
            f"`optimized` {itself['optimized']} times; {min(speedups):.3f}x to {max(speedups):.3f}x",
            gpu(itself),
            gates,
        ),
        (
            "A right candidate for 1/34, whose large output is compared whole",
            verdicts[right["correct"]],
            gpu(right),
            gates,
        ),
        ("One that is wrong in a single element", verdicts[wrong["correct"]], gpu(wrong), gates),
        (
            "2/64's artifact in a new process, after `load_state_dict` with other weights",
            f"largest error {reloaded['error_with_other_weights']:.1e}, "
            f"and eager's {reloaded['eager_error_with_other_weights']:.1e}",
            gpu(reloaded),
            first,
        ),
        ("1/24 under `--vendor keep`", f"{kept['speedup']:.2f}x", gpu(kept), first),
        (
            f"A campaign of {len(alone['problems'])} problems is resumed on another machine, then timed again alone",
            f"times and speedups differ by {alone['widest_gap']:.2%} at most",
            gpu(alone["problems"][0]["alone"]),
            "`python -m benchmarks.timed_alone RUN`",
        ),
        *(
            (
                f"{each['problem']}, with no gain: the delivered module against its stock mode",
                "{:.3f}x ({:.3f} to {:.3f})".format(each["speedup"], *each["interval"]),
                gpu(each),
                "`python -m benchmarks.fallbacks KERNELBENCH RESULT.json...`",
            )
            for each in fallbacks
        ),
    ]
    return markdown(("Check", "Result", "GPU", "Command"), rows)


def _sentence_encoder(path: Path) -> str:
    each = _load(path)
    counts = (each["requests"], each["stats"]["optimized"], each["compiled_after_warmup"])
    header = ("Device", "Outcome", "Requests", "In range", "Compiles after `warmup`", "Largest difference from stock")
    return markdown(header, [(each["device"], each["outcome"], *map(str, counts), f"{each['largest_difference']:.1e}")])


def _changing_shapes(folder: Path) -> str:
    rows = []
    for each in map(_load, sorted(folder.glob("*.json"), reverse=True)):
        about = (each["autocast"] or "none", gpu(each), " + ".join(each["edits"]) or each["outcome"])
        for name in ("first", "repeated"):
            own = each[name]
            totals = (f"{own['total_ms'][side]:.0f}" for side in ("eager", "default", "kernelopt"))
            worst = f"{own['slowest'][0][0]:.2f}x"
            counts = (own["over_3_percent_slower"], each["missed"], each["compiled_after_warmup"])
            rows.append((*about, name, *totals, f"{own['speedup']:.2f}x", worst, *map(str, counts)))
    header = ("Autocast", "GPU", "What won", "Pass", "Eager ms", "Default ms", "Our ms", "Speedup", "Worst size")
    return markdown((*header, "Sizes over 3% slower", "Misses", "Compiles after warming up"), rows)


def _exported(path: Path) -> str:
    stored = _load(path)
    rows = (
        (
            " by ".join(map(str, each["shape"])),
            gpu(stored),
            *(f"{each[f'{side}_ms']:.3g}" for side in ("stock", "ours")),
            f"{each['speedup']:.2f}x",
            *(f"{each[f'{side}_from_eager']:.1e}" for side in ("stock", "ours")),
        )
        for each in stored["sizes"]
    )
    header = ("Batch and length", "GPU", "Stock ms", "Our ms", "Speedup")
    return markdown((*header, "Stock's largest difference from eager", "Ours"), rows)


def _model_new(path: Path) -> str:
    rows = (
        (
            each["problem"],
            gpu({"device": each["harness"]["hardware"]}),
            " + ".join(each["edits"]),
            ", ".join(left["edit"] for left in each["left_out"]),
            each["harness"]["correctness_trials"].strip("()"),
            "passed" if each["static_check"] == "passed" else "refused: no Triton kernel",
        )
        for each in map(json.loads, path.read_text().splitlines())
    )
    return markdown(("Problem", "GPU", "Edits", "Left out", "Trials passed", "Optional static check"), rows)


def _scaling(path: Path) -> str:
    stored = _load(path)
    beam = (stored["planning"]["by_beam"], "beam and plans")
    devices, problems = (stored["throughput"]["by_devices"], "devices"), (stored["growth"]["by_problems"], "problems")
    rows = []
    for title, field, (by_size, varied) in (
        (f"Seconds of planning, at {stored['planning']['reply_seconds']:g} s a reply", "seconds", beam),
        ("Problems a minute", "problems_a_minute", devices),
        ("The same, with the command's start-up", "problems_a_minute_with_startup", devices),
        ("Seconds a problem, where workers answer at once", "seconds_a_problem", problems),
        ("The driver's peak MiB", "driver_peak_mib", problems),
        ("The command's peak MiB", "command_peak_mib", problems),
    ):
        small, large = (figures[field] for figures in by_size.values())
        rows.append(
            (title, f"{varied}: {', '.join(by_size)}", f"{small:#.3g}", f"{large:#.3g}", f"{large / small:.2f}")
        )
    return markdown(("Figure", "Sizes", "Small", "Large", "Ratio"), rows)


def _search_cost(folder: Path) -> str:
    stages = {
        "startup": "Starting",
        "prepare": "The check",
        "baselines": "Baselines",
        "search": "Search",
        "final": "Final",
    }
    rows = []
    for path in (folder / "pooled_scorer.json", folder.parent / "library_models/bert.json"):
        result = _load(path)
        seconds = (result["wall_seconds"], *(result["stage_seconds"][stage] for stage in stages), result["gpu_seconds"])
        rows.append((path.stem, gpu(result), str(result["candidates"]), *(f"{each:.0f}" for each in seconds)))
    return markdown(("Seconds", "GPU", "Candidates", "In all", *stages.values(), "Under leases"), rows)


def _mixed(folder: Path) -> str:
    rows = []
    for name, title in (("in_order", "In order of arrival"), ("fair", "Fair, as now")):
        figures = _load(folder / f"{name}.json")["mixed"]
        alone, small, large = (f"{figures[f'{which}_seconds']:.0f}" for which in ("small_alone", "small", "large"))
        leases = "{small:.1f}, {large:.1f}".format(**figures["lease_seconds_a_problem"])
        rows.append((title, alone, small, f"{figures['ratio']:.2f}", large, leases))
    header = ("Queues", "Small ones alone, s", "Beside the large ones, s", "Ratio", "Large ones done, s")
    return markdown((*header, "Leases of a small and a large one, s"), rows)


# For each marked table that has files of its own: how it is made, from what, and what to call it while they are absent.
_FROM_FILES: dict[str, tuple[Callable[[Path], str], str, str]] = {
    "cudnn_search": (
        campaign_tables.against_cudnn_search,
        "cudnn_search.json",
        "[cuDNN's search](#against-cudnns-search)",
    ),
    "accuracy": (_accuracy, "accuracy", "[Errors, outside the gates](#errors-outside-the-gates)"),
    "beyond_rules": (llm_tables.beyond_rules, "beyond_rules", "[An LLM's kernels](#model-written-kernels)"),
    "from_memory": (_problems, "beyond_rules/memory", "[Kept edits](#from-memory)"),
    "max_autotune": (_max_autotune, "max_autotune", "[Library models against max-autotune](#against-max-autotune)"),
    "sentence_encoder": (_sentence_encoder, "sentence_encoder.json", "[A sentence encoder](#a-sentence-encoder)"),
    "changing_shapes": (_changing_shapes, "changing_shapes", "[BERT over a range](#bert-over-a-range-of-shapes)"),
    "exported": (_exported, "exported.json", "[Its package](#its-package)"),
    "generation": (generation_tables.speeds, "generation", "[The speed of generation](#generation)"),
    "greedy_text": (generation_tables.greedy_text, "greedy_text.jsonl", "[Generated text](#the-same-text)"),
    "model_new": (_model_new, "kernelbench_export.jsonl", "[Exported files](#files-for-kernelbenchs-harness)"),
    "host_time": (_host_time, "host_time.json", "[The host's time](#the-hosts-time)"),
    "recurrent": (_recurrent, "recurrent.txt", "[Recurrent layers](#recurrent-layers)"),
    "matmul": (_matmul, "split_matmul.txt", "[The matmul alone](#the-matmul-alone)"),
    "checks": (_checks, ".", "[Checks](#checks)"),
    "scaling": (_scaling, "scaling.json", "[Scaling](#scaling-on-simulated-devices)"),
    "search_cost": (_search_cost, "search_cost", "What a search costs"),
    "mixed": (_mixed, "mixed_sizes", "[Small problems beside large ones](#small-problems-beside-large-ones)"),
}


def _marked_tables(results: Path, campaign: dict[str, Any]) -> dict[str, str]:
    models = {row.name: row for row in rows_in(results / "library_models")}
    geomeans = _library_geomeans(models)
    made = {
        "whole": campaign_tables.summary(campaign),
        "reloaded": campaign_tables.reloaded(campaign),
        "every_problem": campaign_tables.problems(campaign),
        "campaign_cost": campaign_tables.cost(campaign),
        "library_geomeans": markdown(("Models", "Geomean", "Measured on"), geomeans),
        "library_models": _library_models(models),
        "kernel_files": tabulate.table(kernel_files(results / "kernel_files")),
    }
    not_run = []
    for name, (make, source, title) in _FROM_FILES.items():
        if not (path := results / source).exists():
            made[name] = "Not run yet."
            not_run.append(f"- {title}: there is no result file yet.")
            continue
        try:
            made[name] = make(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} does not hold what the table '{name}' needs ({error!r}).") from None
    headline = (
        campaign_tables.headline(campaign),
        campaign_tables.cudnn_search_headline(results / "cudnn_search.json"),
        *geomeans,
        generation_tables.headline(results / "generation"),
    )
    return made | {"headline": markdown(("Models", "Speedup", "Measured on"), headline), "not_run": "\n".join(not_run)}


def pages(root: Path = ROOT) -> dict[Path, str]:
    """The text that each file should have."""
    results = root / "benchmarks" / "results"
    campaign = campaign_tables.read(results / "kernelbench.json")
    made = _marked_tables(results, campaign)
    texts = {
        path: _MARKED.sub(lambda found: f"{found[1]}\n{made[found[2]]}\n\n{found[3]}", path.read_text("utf-8"))
        for path in (root / "README.md", root / "docs" / "results.md")
    }
    if unplaced := made.keys() - {found[2] for text in texts.values() for found in _MARKED.finditer(text)}:
        raise InputError(f"No page has the lines `<!-- table: {min(unplaced)} -->` and `<!-- end -->`. Put them back.")
    return texts | {root / "docs" / "results.svg": campaign_tables.chart(campaign)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    try:
        for path, text in pages().items():
            path.write_text(text, "utf-8")
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
