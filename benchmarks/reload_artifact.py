"""Load a run's artifact in this fresh process, and check its speed and its answer with plain tools.

python -m benchmarks.reload_artifact MODEL_FILE RUN
"""

import json
import runpy
import statistics
import sys
from pathlib import Path

import torch
from triton.testing import do_bench

import kernelopt

ROUNDS = 7


@torch.no_grad()
def main(file: str, run: Path) -> None:
    reported = json.loads((run / "result.json").read_text())
    problem = runpy.run_path(file)

    def new_model(seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        return problem["Model"](*problem["get_init_inputs"]()).cuda().eval()

    model, inputs = new_model(1), [tensor.cuda() for tensor in problem["get_inputs"]()]
    fast = kernelopt.load(run / "artifact", model, strict=True)
    mode = reported["baseline_mode"]
    stock = model if mode == "eager" else torch.compile(model, mode=mode)
    rounds = [[do_bench(lambda f=f: f(*inputs), return_mode="median") for f in (stock, fast)] for _ in range(ROUNDS)]
    stock_ms, fast_ms = map(statistics.median, zip(*rounds, strict=True))

    before, other = fast(*inputs), new_model(2)
    fast.load_state_dict(other.state_dict())
    after, eager = fast(*inputs), other(*inputs)
    truth = other.double()(*(tensor.double() for tensor in inputs))
    report = {
        "device": torch.cuda.get_device_name(),
        "baseline_mode": mode,
        "baseline_ms": stock_ms,
        "optimized_ms": fast_ms,
        "speedup": stock_ms / fast_ms,
        "reported_speedup": reported["speedup"],
        "error_with_other_weights": float((after - truth).abs().max()),
        "eager_error_with_other_weights": float((eager - truth).abs().max()),
        "error_if_the_weights_were_stale": float((before - truth).abs().max()),
        "ray_imported": "ray" in sys.modules,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
