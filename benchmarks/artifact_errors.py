"""Measure an artifact's error against float64, and that of each stock mode that its run timed, without the gates.

python -m benchmarks.artifact_errors MODEL_FILE RUN
"""

import json
import sys
from pathlib import Path

import torch
from triton.runtime.autotuner import Autotuner

import kernelopt
from benchmarks.plain_problem import PlainProblem, in_float64, largest_error, with_floats

SEEDS = (11, 12, 13)  # none that a search uses for its weights
LIMIT, FLOOR = 10, 2e-6  # of the error rule: over the worst stock mode's error, and of the largest true value
CALLS = 3  # CUDA graphs replay from the third


def settled(module, inputs):
    for _ in range(CALLS - 1):
        module(*inputs)
    torch.manual_seed(SEEDS[0])  # the model may draw numbers
    return module(*inputs)


def in_mode(model, mode):
    """With eager's random numbers."""
    if mode == "eager":
        return model
    return torch.compile(model, options=torch._inductor.list_mode_options(mode) | {"fallback_random": True})


@torch.no_grad()
def main(file: str, run: Path) -> int:
    reported = json.loads((run / "result.json").read_text())
    problem = PlainProblem(file, reported["settings"]["device"])
    # Each has a model of its own, since a model may keep state.
    wide = in_float64(problem.model(SEEDS[0]))
    fast = kernelopt.load(run / "artifact", problem.model(SEEDS[0]), strict=True)
    stock = {mode: in_mode(problem.model(SEEDS[0]), mode) for mode in reported["speedup_vs"]}
    timed, bench = [], Autotuner._bench
    Autotuner._bench = lambda *args, **kwargs: timed.append(None) or bench(*args, **kwargs)
    draws = {}
    for name, spread in (("as given", lambda x: x), ("signed", torch.randn_like)):
        errors, largest = dict.fromkeys(["artifact", *stock], 0.0), 0.0
        for seed in SEEDS:
            inputs = with_floats(spread, problem.inputs(seed))
            truth = settled(wide, inputs)
            largest = max(largest, largest_error(with_floats(torch.zeros_like, truth), truth))
            for mode, module in ({"artifact": fast} | stock).items():
                errors[mode] = max(errors[mode], largest_error(settled(module, inputs), truth))
        ours, worst = errors["artifact"], max(errors[mode] for mode in stock)
        within = ours <= max(LIMIT * worst, FLOOR * largest)
        draws[name] = errors | {"ratio": ours / worst if worst else None, "within_the_rule": within}
    report = {
        "problem": reported["problem"],
        "device": problem.device_name,
        "outcome": reported["outcome"],
        "errors": draws,
        "triton_configurations_timed_after_loading": len(timed),
    }
    print(json.dumps(report, indent=2))
    return int(not all(each["artifact"] <= LIMIT * max(map(each.get, stock)) for each in draws.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
