"""Measure an artifact's error against float64, and that of each stock mode that its run timed, without the gates.

python -m benchmarks.artifact_errors MODEL_FILE RUN
"""

import copy
import json
import runpy
import sys
from pathlib import Path

import torch
from triton.runtime.autotuner import Autotuner

import kernelopt

SEEDS = (11, 12, 13)  # none that a search uses for its weights
LIMIT = 10


def largest_error(module, inputs, truth):
    results = [module(*inputs).double() for _ in range(3)]  # CUDA graphs replay from the third call
    return float((results[-1] - truth).abs().max())


@torch.no_grad()
def main(file: str, run: Path) -> int:
    reported = json.loads((run / "result.json").read_text())
    problem = runpy.run_path(file)
    torch.manual_seed(SEEDS[0])
    model = problem["Model"](*problem["get_init_inputs"]()).cuda().eval()
    wide, fast = copy.deepcopy(model).double(), kernelopt.load(run / "artifact", model, strict=True)
    stock = {mode: model if mode == "eager" else torch.compile(model, mode=mode) for mode in reported["speedup_vs"]}
    timed, bench = [], Autotuner._bench
    Autotuner._bench = lambda *args, **kwargs: timed.append(None) or bench(*args, **kwargs)
    draws = {}
    for name, spread in (("as given", lambda x: x), ("signed", torch.randn_like)):
        errors = dict.fromkeys(["artifact", *stock], 0.0)
        for seed in SEEDS:
            torch.manual_seed(seed)
            with torch.device("cuda"):
                inputs = [spread(tensor) for tensor in problem["get_inputs"]()]
            truth = wide(*(tensor.double() for tensor in inputs))
            for mode, module in ({"artifact": fast} | stock).items():
                errors[mode] = max(errors[mode], largest_error(module, inputs, truth))
        draws[name] = errors | {"ratio": errors["artifact"] / max(errors[mode] for mode in stock)}
    report = {
        "problem": reported["problem"],
        "device": torch.cuda.get_device_name(),
        "outcome": reported["outcome"],
        "errors": draws,
        "triton_configurations_timed_after_loading": len(timed),
    }
    print(json.dumps(report, indent=2))
    return int(not all(errors["ratio"] <= LIMIT for errors in draws.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
