"""The host's time for one call of a delivered module, on layers so small that the GPU never holds it up.

Run as `python -m benchmarks.host_time`. Figures are microseconds: the median of alternating rounds.
"""

import json
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from kernelopt.compiler.taping import taped
from kernelopt.ir.pattern import Pattern, Site, patterns_of
from kernelopt.ir.recipe import DispatchEdit, GraphEdit, Recipe
from kernelopt.rules.proposal import whole_source
from kernelopt.runtime.device import lease_name
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from kernelopt.workers.host_lock import alone_on

ROUNDS, CALLS = 15, 100


@triton.jit
def _increment(source: tl.tensor, target: tl.tensor) -> None:
    tl.store(target, tl.load(source) + 1)


def _four_launches(x: torch.Tensor, wrap: Callable[[Any], Any] = lambda kernel: kernel) -> torch.Tensor:
    for _ in range(4):
        x, source = torch.empty_like(x), x
        wrap(_increment)[(1,)](source, x)
    return x


@torch.library.triton_op("host_time::four_launches", mutates_args=())
def _four_launches_op(x: torch.Tensor) -> torch.Tensor:
    return _four_launches(x, torch.library.wrap_triton)


def replacing(
    model: nn.Module, x: torch.Tensor, kind: str, operands: list[str], **constants: Any
) -> tuple[Pattern, ...]:
    module = optimized_module(model, Recipe("eager", (DispatchEdit("capture", "rule", "contiguous"),)))
    module(x)
    graph = module.forward.backend.programs[0].graph
    (op,) = graph.of_kind(kind)
    inputs = tuple(op.args[name]["ref"] for name in operands)
    return patterns_of([graph], [Site(graph.fingerprint, (op.name,), inputs, (op.name,), constants)])


def delivered(model: nn.Module, x: torch.Tensor, *edits: GraphEdit) -> nn.Module:
    return optimized_module(model, Recipe("default", edits), signatures=[signature_of((x,), {})], strict=True)


def microseconds(call: Callable[..., Any], x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    began = perf_counter()
    for _ in range(CALLS):
        call(x)
    return (perf_counter() - began) / CALLS * 1e6


def medians(calls: dict[str, Callable[..., Any]], x: torch.Tensor) -> dict[str, int]:
    with alone_on(lease_name(x.device)):
        rounds = [{name: microseconds(call, x) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    return {name: round(statistics.median(each[name] for each in rounds)) for name in calls}


def compare(layer: nn.Module, x: torch.Tensor, kernel: str, entry: str, *site: Any, **constants: Any) -> dict[str, int]:
    model, x = nn.Sequential(layer, nn.ReLU()).cuda().eval(), x.cuda()
    patterns, source = replacing(model, x, *site, **constants), whole_source(kernel)
    torch.compiler.reset()  # or the second model would be compiled for changing shapes
    calls = {
        "stock": torch.compile(model),
        "fallback": delivered(model, x),
        # Only a rule's edit is taped. Equal sources would share one op.
        "without a tape": delivered(model, x, GraphEdit(entry, "llm", f"{source}\n", entry, patterns)),
        "from a tape": delivered(model, x, GraphEdit(entry, "rule", source, entry, patterns)),
    }
    return medians(calls, x)


def compare_launchers() -> dict[str, int]:
    """The same four launches as a `triton_op` in a compiled call, and from a tape."""
    x = torch.zeros(1, device="cuda")
    on_tape = taped(lambda x: [_four_launches(x)])
    calls = {
        "a compiled call with no launch": torch.compile(lambda x: x.view(-1)),
        "through Inductor's wrapper": torch.compile(lambda x: _four_launches_op(x)),
        "a tape alone": on_tape,
    }
    return medians(calls, x)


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
        "four launches": compare_launchers(),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
