"""Optimize models from library code, with random weights, and print each result as a line of JSON.

python -m benchmarks.real_models [NAME...] --out FOLDER [--max-autotune]

It needs transformers, and downloads nothing. The same command goes on after an interruption.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

import kernelopt
from benchmarks.library_models import MODELS, Scale


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--out", type=Path, required=True, help="gets a run folder for each model")
    parser.add_argument("--budget-minutes", type=float, help="for each model")
    parser.add_argument("--max-autotune", action="store_true", help="time that stock mode too")
    parser.add_argument("--layers", type=int, help="cut each transformer to this depth, for a quicker look")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU against eager, to check this script")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    modes = ["eager"] if options.tiny else ["eager", "default", "reduce-overhead"]
    modes += ["max-autotune-no-cudagraphs", "max-autotune"] if options.max_autotune else []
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
                timing={"modes": modes},
                budget_minutes=options.budget_minutes,
                out=options.out / name,
            ).to_dict()
        except kernelopt.KernelOptError as error:
            result, status = {"error": str(error)}, 1
        print(json.dumps({"model": name} | result), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
