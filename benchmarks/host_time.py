"""The host's time for one call of a delivered module, on layers so small that the GPU never holds it up.

Run as `python -m benchmarks.host_time`. Figures are microseconds: the median of alternating rounds.
"""

import json
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import nn

from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import DispatchEdit, GraphEdit, Recipe
from kernelopt.rules.proposal import kernel_source
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of

ROUNDS, CALLS = 15, 100


def edited_site(model: nn.Module, x: torch.Tensor, kind: str, operands: list[str], **constants: Any) -> Site:
    module = optimized_module(model, Recipe("eager", (DispatchEdit("capture", "rule", "contiguous"),)))
    module(x)
    graph = module.forward.backend.programs[0].graph
    (op,) = graph.of_kind(kind)
    return Site(graph.fingerprint, (op.name,), tuple(op.args[name]["ref"] for name in operands), (op.name,), constants)


def microseconds(call: Callable[..., Any], x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    began = perf_counter()
    for _ in range(CALLS):
        call(x)
    return (perf_counter() - began) / CALLS * 1e6


def compare(layer: nn.Module, x: torch.Tensor, kernel: str, entry: str, *site: Any, **constants: Any) -> dict[str, int]:
    model, x = nn.Sequential(layer, nn.ReLU()).cuda().eval(), x.cuda()
    sites, source = (edited_site(model, x, *site, **constants),), kernel_source(kernel)

    def delivered(*edits: GraphEdit) -> nn.Module:
        return optimized_module(model, Recipe("default", edits), signatures=[signature_of((x,), {})], strict=True)

    calls = {
        "stock": torch.compile(model, dynamic=False),
        "fallback": delivered(),
        # Only a rule's edit is taped. Equal sources would share one op.
        "without a tape": delivered(GraphEdit(entry, "llm", f"{source}\n", entry, sites)),
        "from a tape": delivered(GraphEdit(entry, "rule", source, entry, sites)),
    }
    rounds = [{name: microseconds(call, x) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    return {name: round(statistics.median(each[name] for each in rounds)) for name in calls}


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    tma = torch.cuda.get_device_capability() >= (9, 0)
    product = ("split_matmul", "matmul", "addmm", ["mat1", "mat2", "self"])
    convolution = ("implicit_gemm", "convolution", "convolution", ["input", "weight", "bias"])
    window = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
    figures = {
        "device": torch.cuda.get_device_name(),
        "matmul": compare(nn.Linear(128, 128), torch.randn(128, 128), *product, tma=tma),
        "convolution": compare(nn.Conv2d(3, 16, 3), torch.randn(2, 3, 32, 32), *convolution, **window),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
