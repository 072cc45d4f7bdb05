"""Optimize models from library code, with random weights, and write each result as FOLDER/NAME.json.

python -m benchmarks.real_models [NAME...] --out FOLDER [--max-autotune] [--no-rules]

It needs transformers, and downloads nothing. The same command goes on after an interruption.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import torch

import kernelopt
from benchmarks.library_models import MODELS, Scale
from kernelopt.ir.dispatch_map import Call
from kernelopt.measure.roofline import is_convolution
from kernelopt.search.log import SearchLog
from kernelopt.store.files import read_json
from kernelopt.store.run import RunDirectory


def _part(call: Call) -> str:
    if call.kind == "vendor":
        return "attention" if "attention" in call.name else "convolutions" if is_convolution(call) else "products"
    return call.name if call.kind == "edit" else "other kernels"


def remaining(run: RunDirectory) -> dict[str, float]:
    """Each part's share of the delivered module's time on the device, the largest first."""
    log = read_json(run.search, SearchLog, "a search log")
    profile = next((entry.profile for entry in log.entries if entry.id == log.delivered), None)
    profile = profile or next(entry.profile for entry in log.entries if entry.profile and not entry.recipe.edits)
    shares = Counter[str]()
    for call in profile.dispatch.calls:
        shares[_part(call)] += call.ms / profile.dispatch.ms
    return dict(shares.most_common())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--out", type=Path, required=True, help="gets a run folder for each model")
    parser.add_argument("--budget-minutes", type=float, help="for each model")
    parser.add_argument("--max-autotune", action="store_true", help="time that stock mode too")
    parser.add_argument("--no-rules", action="store_true", help="only time the stock modes")
    parser.add_argument("--layers", type=int, help="cut each transformer to this depth, for a quicker look")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU against eager, to check this script")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    modes = ["eager"] if options.tiny else ["eager", "default", "reduce-overhead"]
    modes += ["max-autotune"] if options.max_autotune else []
    status = 0
    for name in options.names or MODELS:
        torch.manual_seed(0)
        model, inputs = MODELS[name](Scale(options.layers, options.tiny))
        try:
            result = kernelopt.optimize(
                model.eval(),
                inputs,
                device="cpu" if options.tiny else "cuda",
                effort="quick",
                memory="off",
                rules=not options.no_rules,
                timing={"modes": modes},
                limits={"compile_seconds": 1800} if options.max_autotune else {},
                budget_minutes=options.budget_minutes,
                out=options.out / name,
            ).to_dict() | {"remaining": remaining(RunDirectory(options.out / name))}
        except kernelopt.KernelOptError as error:
            result, status = {"error": str(error)}, 1
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
