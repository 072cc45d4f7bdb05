"""Time the kernels for groups of products at the library models' sizes, for each tile, beside eager.

Run as `python -m benchmarks.product_groups [CASE ...]`. `products` is the time of eager's products alone, and `rho` the
max error against float64 over eager's. For fp32, `lone` is `two_term_matmul` with eager's other ops.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from triton.testing import do_bench_cudagraph

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.fusion import narrow_products, two_term_groups, two_term_matmul
from kernelopt.rules.proposal import RuleContext

Tensor = torch.Tensor


def shared(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [F.linear(x, weight) for weight in weights]


def normed(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return shared(F.layer_norm(x, x.shape[1:]), *weights)


def gelu(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [F.gelu(F.linear(x, weight))]


def gate(x: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
    return [F.silu(F.linear(x, first)) * F.linear(x, second)]


# The type, the rows, K, and each weight's N.
CASES: dict[str, tuple[Callable[..., list[Tensor]], torch.dtype, int, int, list[int]]] = {
    "qwen2-qkv": (shared, torch.bfloat16, 4096, 896, [896, 128, 128]),
    "qwen2-gate": (gate, torch.bfloat16, 4096, 896, [4864, 4864]),
    "llama-gate": (gate, torch.bfloat16, 4096, 2048, [8192, 8192]),
    "vit-qkv": (shared, torch.bfloat16, 12608, 768, [768] * 3),
    "vit-gelu": (gelu, torch.bfloat16, 12608, 768, [3072]),
    "bert-qkv": (normed, torch.float32, 8192, 768, [768] * 3),
    "bert-gelu": (gelu, torch.float32, 8192, 768, [3072]),
    "bert-down": (shared, torch.float32, 8192, 3072, [768]),
    "convnext-up": (gelu, torch.float32, 200704, 96, [384]),
    "convnext-down": (shared, torch.float32, 200704, 384, [96]),
    "small-k": (shared, torch.float32, 16384, 64, [16384]),
    "large": (shared, torch.float32, 1024, 8192, [8192]),
}


def edited(rule: Any, function: Callable[..., list[Tensor]], inputs: list[Tensor], tile: str | None) -> Any:
    """The function with the rule's first proposal. The ceilings are such that every product gains."""
    gpu, module = torch.cuda.get_device_properties(), trace(function, inputs)
    sizes = gpu.multi_processor_count, (gpu.major, gpu.minor), gpu.L2_cache_size, gpu.shared_memory_per_block_optin
    hardware = Hardware("cuda", gpu.name, gpu.total_memory, *sizes, 3e9, {"float32": 1e9, "half": 1e14}, {})
    graph = describe(module)
    context = RuleContext(Recipe("default"), 1.0, DispatchMap((graph,), (), {}, None, ()), hardware, "default")
    edit = next(rule.propose(context)).edit
    changes = {"tile": tile} if tile else {}
    apply_edit(module, edit, [replace(site, constants=site.constants | changes) for site in edit.sites_in(graph)])
    return module


def error(results: list[Tensor], exact: list[Tensor]) -> float:
    return max(float((result - truth).abs().max()) for result, truth in zip(results, exact, strict=True))


def report(name: str) -> None:
    function, dtype, rows, depth, widths = CASES[name]
    weights = [torch.randn(width, depth, device="cuda", dtype=dtype) / depth**0.5 for width in widths]
    inputs = [torch.randn(rows, depth, device="cuda", dtype=dtype), *weights]
    exact = function(*(each.double() for each in inputs))
    reference = error(function(*inputs), exact)
    calls: dict[str, Any] = {"eager": function, "products": shared}
    if dtype == torch.float32:
        calls["lone"] = edited(two_term_matmul, function, inputs, None)
        calls |= {tile: edited(two_term_groups, function, inputs, tile) for tile in ("tall", "paired")}
    else:
        calls |= {tile: edited(narrow_products, function, inputs, tile) for tile in ("wide", "paired")}
    for label, call in calls.items():
        try:
            rho = "" if label == "products" else f"{error(call(*inputs), exact) / reference:.2f}"
            ms = do_bench_cudagraph(partial(call, *inputs), rep=10, return_mode="median")
            print(f"{name:14} {label:9} {ms:7.3f} {rho:>6}", flush=True)
        except Exception as failure:  # A tile may not fit this GPU.
            print(f"{name:14} {label:9} failed: {failure!r}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, normal data, in a CUDA graph\n{'':24} {'ms':>7} {'rho':>6}")
    for name in sys.argv[1:] or CASES:
        report(name)


if __name__ == "__main__":
    main()
