"""Check a seeded sample of a campaign's artifacts from outside, each in fresh processes.

python -m benchmarks.sampled_artifacts KERNELBENCH CAMPAIGN

It writes CAMPAIGN/reloaded.json after each artifact, and goes on from there. It exits with 1 if a speedup is over 10%
from the campaign's, or an error is outside the rule. Give it a machine to itself.
"""

import argparse
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.whole_campaign import RELOADED, holds, problem_file, results_in
from kernelopt.errors import InputError

_AT_ONCE = 5  # checks of errors, which time nothing
Report = dict[str, Any]


def _report(script: str, arguments: list[Path], kernels: str) -> Report:
    """Processes share Triton's compiled `kernels`, but none of Inductor's choices, which others may have disturbed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as choices:
        caches = {"TRITON_CACHE_DIR": kernels, "TORCHINDUCTOR_CACHE_DIR": choices}
        command = [sys.executable, "-m", f"benchmarks.{script}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | caches)
    if not done.stdout:
        return {"error": f"{script}: {done.stderr.strip().rpartition(chr(10))[2]}"}
    return json.loads(done.stdout)


def checked(names: list[str], kernelbench: Path, campaign: Path) -> Iterator[tuple[str, Report]]:
    """Errors are measured side by side, which also compiles the kernels. Each timing then runs alone."""
    problems = [[problem_file(name, kernelbench), campaign / "problems" / name.replace("/", "_")] for name in names]
    with tempfile.TemporaryDirectory() as kernels:
        errors_of = functools.partial(_report, "artifact_errors", kernels=kernels)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            side_by_side = list(threads.map(errors_of, problems))
        for name, arguments, found in zip(names, problems, side_by_side, strict=True):
            errors = errors_of(arguments) if "error" in found else found  # the others may have taken its memory
            yield name, _row(_report("reload_artifact", arguments, kernels), errors)


def _row(timed: Report, errors: Report) -> Report:
    return next((each for each in (timed, errors) if "error" in each), None) or {
        **{field: timed[field] for field in ("device", "speedup", "reported_speedup")},
        "within_the_rule": all(draw["within_the_rule"] for draw in errors["errors"].values()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("campaign", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    path = options.campaign / RELOADED
    try:
        won = [name for name, result in results_in(options.campaign).items() if result.get("edits")]
        sample = random.Random(options.seed).sample(won, min(options.count, len(won)))
        rows = json.loads(path.read_text()) if path.exists() else {}
        for name, row in checked([name for name in sample if name not in rows], options.kernelbench, options.campaign):
            rows[name] = row
            path.write_text(json.dumps(rows, indent=1))
            print(name, row, flush=True)
    except InputError as error:
        parser.error(str(error))
    return int(not all(holds(rows[name]) for name in sample))


if __name__ == "__main__":
    sys.exit(main())
