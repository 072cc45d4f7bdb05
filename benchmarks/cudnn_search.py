"""Time stock with `torch.backends.cudnn.benchmark` on, for each problem that gained and has a convolution.

python -m benchmarks.cudnn_search KERNELBENCH CAMPAIGN_FILE OUT_FILE

CAMPAIGN_FILE is the compact one. OUT_FILE is written after each problem, and the command goes on from there.
Give it a machine to itself, with the campaign's GPU model.
"""

import argparse
import gc
import json
from pathlib import Path

import torch

from benchmarks.artifact_errors import settled
from benchmarks.campaign_tables import read
from benchmarks.plain_problem import PlainProblem
from benchmarks.reload_artifact import median_ms
from benchmarks.whole_campaign import problem_file
from kernelopt.errors import InputError


@torch.no_grad()
def searched_ms(problem: PlainProblem, mode: str) -> float | None:
    """The time of the faster of eager and `mode`, or None where the model has no convolution."""
    model = problem.model(0)
    if not any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in model.modules()):
        return None
    inputs, times = problem.inputs(0), []
    for module in (model,) if mode == "eager" else (model, torch.compile(model, mode=mode)):
        settled(module, inputs)
        times.append(median_ms(lambda module=module: module(*inputs), problem.device))
    return round(min(times), 4)


def measure(kernelbench: Path, campaign_file: Path, out: Path) -> None:
    figures, device = read(campaign_file), "cuda" if torch.cuda.is_available() else "cpu"
    times = json.loads(out.read_text()) if out.exists() else {}
    for name, row in figures["quick"].items():
        if "edits" not in row or name in times:
            continue
        problem = PlainProblem(str(problem_file(name, kernelbench)), device)
        if problem.device_name != figures["device"]:
            raise InputError(
                f"The campaign ran on {figures['device']}, and this is {problem.device_name}. Use the same."
            )
        times[name] = searched_ms(problem, row["baseline_mode"])
        out.write_text(json.dumps(times, indent=0))
        print(name, times[name], flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()  # cuDNN tries only the algorithms whose workspace fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("kernelbench", "campaign_file", "out_file"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True  # from the start, since torch keeps the first plan that it made for a layer
    try:
        measure(options.kernelbench, options.campaign_file, options.out_file)
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
