"""Cut a campaign over all of KernelBench's levels 1 to 3 down to one compact file, from which its tables are made.

python -m benchmarks.whole_campaign CAMPAIGN --standard CAMPAIGN --commit COMMIT --out FILE
python -m benchmarks.whole_campaign CAMPAIGN --furthest

`--standard` is the campaign at standard effort on the ids that end in 4.
`--furthest` lists what gained little, by its distance from the floor, and takes a campaign that has not finished.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.tabulate import markdown, read_all
from kernelopt.errors import InputError

LEVELS = {"1": 100, "2": 100, "3": 50}
PROBLEMS = [f"{level}/{number}" for level, count in LEVELS.items() for number in range(1, count + 1)]
SAMPLE = [name for name in PROBLEMS if name.endswith("4")]
RELOADED = "reloaded.json"
_LITTLE, _RELOADED_GAP = 1.2, 0.1
_KEPT = ("speedup", "baseline_mode", "baseline_ms", "optimized_ms", "floor_ms", "degenerate", "cause")
_KEPT_OF_A_GAIN = ("speedup_interval", "batch_speedup", "error_ratio")
_PURPOSES = ("timing", "autotune", "load", "first call", "calibrate", "verify")
Results = dict[str, dict[str, Any]]


def results_in(campaign: Path) -> Results:
    """Those of its problems that have one, or an error, in KernelBench's order."""
    whole = campaign / "result.json"
    found = dict(read_all([whole] if whole.exists() else list(campaign.glob("problems/*/result.json"))))
    if not (results := {name: found[name] for name in PROBLEMS if name in found}):
        raise InputError(f"{campaign} holds no result for KernelBench. Name the folder of `kernelopt bench --out`.")
    return results


def problem_file(name: str, kernelbench: Path) -> Path:
    level, number = name.split("/")
    if not (file := next(kernelbench.glob(f"**/level{level}/{number}_*.py"), None)):
        raise InputError(f"{kernelbench} has no problem {name}. Name the checkout that the campaign ran on.")
    return file


def holds(reloaded: dict[str, Any]) -> bool:
    """Whether an artifact did in a fresh process what its run reported."""
    return reloaded.get("within_the_rule", False) and (
        abs(reloaded["speedup"] / reloaded["reported_speedup"] - 1) <= _RELOADED_GAP
    )


def compact(quick: Path, standard: Path, commit: str) -> dict[str, Any]:
    """Refuses campaigns that lack a problem, or that mix GPU models, releases or settings."""
    campaigns = {"quick": _plain(quick, PROBLEMS, "quick"), "standard": _plain(standard, SAMPLE, "standard")}
    finished = [result for results in campaigns.values() for result in results.values() if "outcome" in result]
    shared = {}
    for field in ("device", "versions"):
        shared[field] = finished[0][field]
        if other := next((result[field] for result in finished if result[field] != shared[field]), None):
            raise InputError(f"The results mix {shared[field]} and {other}. Run those problems again on one of them.")
    rows = {effort: {name: _row(each) for name, each in results.items()} for effort, results in campaigns.items()}
    reloaded = json.loads((quick / RELOADED).read_text()) if (quick / RELOADED).exists() else {}
    return {"commit": commit, **shared, **_seconds(quick), **rows, "reloaded": reloaded}


def _plain(campaign: Path, names: list[str], effort: str) -> Results:
    """The results for `names`, which must be of that effort and otherwise of the defaults."""
    results = {name: result for name, result in results_in(campaign).items() if name in names}
    if missing := [name for name in names if name not in results]:
        raise InputError(f"{campaign} lacks {len(missing)} problems, from {missing[0]} on. Resume it.")
    for name, result in results.items():
        if "outcome" not in result:
            continue
        settings = result["settings"]
        is_plain = settings["precision"] == "default" and not settings["freeze_weights"] and result["verified"]
        if settings["effort"] != effort or not is_plain or any(edit["origin"] != "rule" for edit in result["edits"]):
            raise InputError(f"{name} in {campaign} is not of {effort} effort, built-in rules and default settings.")
    return results


def _seconds(campaign: Path) -> dict[str, Any]:
    if not (path := campaign / "result.json").exists():
        raise InputError(f"{campaign} stopped before it wrote its own result. Resume it.")
    whole = json.loads(path.read_text())
    leases = [each.get("lease_seconds", {}) for each in whole["problems"]]
    leased = {purpose: round(sum(each.get(purpose, 0) for each in leases)) for purpose in _PURPOSES}
    return {"wall_seconds": round(whole["wall_seconds"]), "lease_seconds": leased}


def _row(result: dict[str, Any]) -> dict[str, Any]:
    if "outcome" not in result:
        return {"speedup": 1.0, "error": result["error"].splitlines()[0]}
    row = {field: result[field] for field in _KEPT}
    if edits := [edit["name"] for edit in result["edits"]]:
        row |= {field: result[field] for field in _KEPT_OF_A_GAIN} | {"edits": edits}
        row["over_default"] = result["speedup_vs"].get("default")
    row["not_timed"] = [mode for mode in result["settings"]["timing"]["modes"] if mode in result["missing_modes"]]
    return {field: _rounded(value) for field, value in row.items() if value}


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.5g}") if isinstance(value, float) else value


def as_text(figures: dict[str, Any]) -> str:
    """JSON with a line for each problem."""

    def lines(value: Any) -> str:
        if not (isinstance(value, dict) and value.keys() & set(PROBLEMS)):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in value.items()) + "\n}"

    return "{\n" + ",\n".join(f"{json.dumps(field)}: {lines(value)}" for field, value in figures.items()) + "\n}\n"


def furthest(results: Results) -> str:
    """Errors come first."""
    rows = {name: _row(result) for name, result in results.items() if result.get("speedup", 1.0) < _LITTLE}
    over = {name: row["optimized_ms"] / row["floor_ms"] if "floor_ms" in row else 1e9 for name, row in rows.items()}
    lines = (
        (name, "", "", f"error: {row['error']}")
        if "error" in (row := rows[name])
        else (name, f"{row['speedup']:.2f}x", f"{over[name]:.1f}x", row.get("cause") or " + ".join(row["edits"]))
        for name in sorted(over, key=lambda name: -over[name])
    )
    return markdown(("Problem", "Speedup", "Over the floor", "Cause, or what won"), lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("campaign", type=Path)
    parser.add_argument("--standard", type=Path)
    parser.add_argument("--commit", help="of KernelOpt, on which both campaigns ran")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--furthest", action="store_true")
    options = parser.parse_args()
    given = (options.standard, options.commit, options.out)
    if any(given) if options.furthest else not all(given):
        parser.error("Give --standard, --commit and --out, or else --furthest.")
    try:
        if options.furthest:
            print(furthest(results_in(options.campaign)))
        else:
            options.out.write_text(as_text(compact(options.campaign, options.standard, options.commit)))
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
