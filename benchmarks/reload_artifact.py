"""Load a run's artifact in this fresh process, and check its speed and its answer with plain tools.

python -m benchmarks.reload_artifact MODEL_FILE RUN
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from triton.testing import do_bench

import kernelopt
from benchmarks.plain_problem import PlainProblem, in_float64, largest_error

ROUNDS = 7


def median_ms(call: Callable[[], object], device: str) -> float:
    if device == "cuda":
        return do_bench(call, return_mode="median")
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=25))


@torch.no_grad()
def main(file: str, run: Path) -> None:
    reported = json.loads((run / "result.json").read_text())
    problem = PlainProblem(file, reported["settings"]["device"])
    model, inputs, mode = problem.model(1), problem.inputs(1), reported["baseline_mode"]
    fast = kernelopt.load(run / "artifact", model, strict=True)
    stock = model if mode == "eager" else torch.compile(model, mode=mode)
    rounds = [[median_ms(lambda f=f: f(*inputs), problem.device) for f in (stock, fast)] for _ in range(ROUNDS)]
    stock_ms, fast_ms = map(statistics.median, zip(*rounds, strict=True))

    def answer(module: Callable[..., object]) -> object:
        torch.manual_seed(1)  # the model may draw numbers
        return module(*inputs)

    before, other = answer(fast), problem.model(2)
    fast.load_state_dict(other.state_dict())
    after, eager = answer(fast), answer(other)
    truth = answer(in_float64(other))
    report = {
        "device": problem.device_name,
        "baseline_mode": mode,
        "baseline_ms": stock_ms,
        "optimized_ms": fast_ms,
        "speedup": stock_ms / fast_ms,
        "reported_speedup": reported["speedup"],
        "error_with_other_weights": largest_error(after, truth),
        "eager_error_with_other_weights": largest_error(eager, truth),
        "error_if_the_weights_were_stale": largest_error(before, truth),
        "ray_imported": "ray" in sys.modules,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
