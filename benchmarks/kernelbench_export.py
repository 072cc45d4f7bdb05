"""Export a campaign's optimized problems, and put each file through KernelBench's own correctness check.

python -m benchmarks.kernelbench_export CHECKOUT CAMPAIGN [--out FOLDER] [--problems 1/7 2/37] [--jobs N] [--time]

The reference models and the harness are those of the checkout. One JSON object is printed for each problem, as it
finishes. The exit status is 1 if a file that was written does not pass. It needs no network.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec

from kernelopt.errors import KernelOptError
from kernelopt.exporting.records import Skipped
from kernelopt.exporting.stored_runs import export_problem
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.workers.environment import package_path
from kernelopt.workload.discovery import Listing

TRIALS, SEED = 5, 42  # as the harness's own scripts have them
# The harness's package imports these to ask LLMs for kernels. Its check uses none, and litellm would go online.
_LLM_CLIENTS = ("dotenv", "litellm", "openai")
_MOST_CHECKS = 3  # at a time; the harness holds several copies of a result
_IN_HARNESS = "--in-harness"


def harness_verdict(checkout: Path, reference: Path, exported: Path, device: str, timed: bool) -> dict[str, Any]:
    """Runs in a process of its own, as in the harness's scripts."""
    import torch

    sys.path.insert(0, str(checkout / "src"))
    sys.modules.update({name: mock.Mock() for name in _LLM_CLIENTS})
    harness, checker = (importlib.import_module(f"kernelbench.{name}") for name in ("eval", "kernel_static_checker"))
    sources = reference.read_text(), exported.read_text()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if device == "cuda":
            settings = {"num_correct_trials": TRIALS, "measure_performance": timed, "num_perf_trials": 100}
            result = harness.eval_kernel_against_ref(*sources, SEED, backend="triton", **settings)
        else:
            with mock.patch.object(torch.cuda, "synchronize"):
                result = _on_cpu(harness, *sources)
    is_valid, errors, _ = checker.validate_kernel_static(sources[1], backend="triton", precision="fp32")
    return {
        "correct": bool(result and result.correctness),
        "ran_the_reference": any("running the reference model" in str(each.message) for each in warned),
        "static_check": "passed" if is_valid else "; ".join(errors),
        "harness": {name: str(value)[-1500:] for name, value in result.metadata.items()} if result else None,
        **({"ms": result.runtime, "eager_ms": result.ref_runtime} if result and result.runtime > 0 else {}),
    }


def _on_cpu(harness: Any, reference: str, exported: str) -> Any:
    """The harness's entry point insists on a GPU. Its loaders and its comparison do not."""
    model, get_init_inputs, get_inputs = harness.load_original_model_and_inputs(reference, {})
    model_new, file = harness.load_custom_model_with_tempfile(exported)
    try:
        harness.set_seed(SEED)
        arguments, models = get_init_inputs(), []
        for kind in (model, model_new):
            harness.set_seed(SEED)
            models.append(kind(*arguments))
        return harness.run_and_check_correctness(*models, get_inputs, {}, TRIALS, seed=SEED, device="cpu")
    finally:
        Path(file.name).unlink()


def examine(options: argparse.Namespace, problem: Listing, checks: threading.Semaphore) -> dict[str, Any]:
    began, campaign = time.monotonic(), CampaignDirectory(options.campaign.absolute())
    exported = export_problem(campaign, problem, options.out.absolute())
    row = msgspec.to_builtins(exported) | {"export_seconds": round(time.monotonic() - began)}
    if isinstance(exported, Skipped):
        return row
    level, number = problem.name.split("/")
    reference = next((options.checkout / "KernelBench" / f"level{level}").glob(f"{number}_*.py"), None)
    if reference is None:
        return row | {"correct": False, "harness": f"{options.checkout} has no problem {problem.name}"}
    result = campaign.run_of(problem).read_result()
    arguments = [options.checkout, reference, exported.path, "cpu" if "(CPU" in result.device else "cuda"]
    command = [sys.executable, "-P", __file__, _IN_HARNESS, *map(str, arguments), *["timed"] * options.time]
    environment = os.environ | {"PYTHONPATH": package_path(os.environ)}
    with checks:
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        return row | {"correct": False, "harness": child.stderr[-1500:]}
    return row | {"run_ms": result.optimized_ms} | json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    if sys.argv[1:2] == [_IN_HARNESS]:
        checkout, reference, exported = map(Path, sys.argv[2:5])
        print(f"\n{json.dumps(harness_verdict(checkout, reference, exported, sys.argv[5], 'timed' in sys.argv[6:]))}")
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("campaign", type=Path)
    parser.add_argument("--out", type=Path, help="where the files go; by default a temporary folder")
    parser.add_argument("--problems", nargs="+", metavar="LEVEL/ID", help="by default all that were optimized")
    parser.add_argument("--jobs", type=int, default=1, help="problems at a time")
    parser.add_argument("--time", action="store_true", help="also take the harness's timings, one problem at a time")
    options = parser.parse_args()
    if not (options.checkout / "src/kernelbench/eval.py").is_file():
        parser.error(f"{options.checkout} is not a KernelBench checkout: it has no src/kernelbench/eval.py.")
    if options.jobs < 1 or (options.time and options.jobs > 1):
        parser.error("--jobs must be at least 1, and with --time exactly 1.")
    options.out = options.out or Path(tempfile.mkdtemp(prefix="kernelbench-export-"))
    try:
        rows = _examine_all(options)
    except KernelOptError as error:
        parser.error(str(error))
    written = [row for row in rows if "path" in row]
    passed = [row for row in written if row["correct"]]
    edited = sum(not row["ran_the_reference"] for row in passed)
    print(
        f"Of {len(rows)} problems, {len(written)} were exported and {len(passed)} passed KernelBench's check, "
        f"{edited} of them without running the reference.",
        file=sys.stderr,
    )
    sys.exit(not written or len(passed) < len(written))


def _examine_all(options: argparse.Namespace) -> list[dict[str, Any]]:
    campaign, checks = CampaignDirectory(options.campaign), threading.Semaphore(_MOST_CHECKS)
    problems = [
        problem
        for problem in campaign.read_campaign().problems
        if re.fullmatch(r"\d+/\d+", problem.name) and problem.name in (options.problems or [problem.name])
        if (run := campaign.run_of(problem)).has_result() and run.read_result().outcome == "optimized"
    ]
    rows = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for done in as_completed([pool.submit(examine, options, problem, checks) for problem in problems]):
            rows.append(done.result())
            print(json.dumps(rows[-1]), flush=True)
    return rows


if __name__ == "__main__":
    main()
