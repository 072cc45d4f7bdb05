"""Time layers of a decode step with the rules' kernels, for each tile and with and without dependent launch.

Run as `python -m benchmarks.decode_kernels [CASE ...]`. Each time is that of one layer among eight with weights of
their own, in one CUDA graph. `TB/s` counts the weights and the filled cache. `rho` is the max error against float32
over eager's.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench_cudagraph

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.compiler.in_place import write_in_place
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.fusion import few_rows, step_attention
from kernelopt.rules.proposal import RuleContext

Tensor = torch.Tensor
LAYERS, PER_LAYER = 8, 9


class Case(NamedTuple):
    rows: int
    length: int
    filled: int
    width: int = 2048
    inner: int = 8192
    heads: int = 32
    key_heads: int = 8
    size: int = 64
    by_depth: bool = False  # whether weights are stored as [K, N]


CASES = {
    "llama": Case(1, 256, 192),
    "llama-batch": Case(8, 256, 192),
    "llama-long": Case(1, 4096, 4000),
    "qwen3": Case(1, 256, 192, 1024, 3072, 16, 8, 128),
    "gpt2-like": Case(1, 256, 192, 768, 2048, 12, 12, 64, by_depth=True),
}


def step(x: Tensor, position: Tensor, mask: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, *layers: Tensor) -> Tensor:
    def heads(rows: Tensor) -> Tensor:
        return rows.view(len(rows), -1, 1, len(cos))

    def rotated(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin

    for start in range(0, len(layers), PER_LAYER):
        q, k, v, out, gate, up, down, keys, values = layers[start : start + PER_LAYER]
        normed = F.rms_norm(x, gain.shape, gain, 1e-5)
        query = rotated(heads(normed @ q))
        keys.index_copy_(2, position, rotated(heads(normed @ k)))
        values.index_copy_(2, position, heads(normed @ v))
        if (group := query.shape[1] // keys.shape[1]) > 1:
            keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
        x = x + F.scaled_dot_product_attention(query, keys, values, mask).flatten(1) @ out
        normed = F.rms_norm(x, gain.shape, gain, 1e-5)
        x = x + (F.silu(normed @ gate) * (normed @ up)) @ down
    return x


def inputs_of(case: Case, new: dict[str, Any]) -> list[Tensor]:
    def weight(k: int, n: int) -> Tensor:
        return torch.randn(k, n, **new) / k**0.5 if case.by_depth else (torch.randn(n, k, **new) / k**0.5).T

    queries, keys = case.heads * case.size, case.key_heads * case.size
    shapes = [(case.width, n) for n in (queries, keys, keys)] + [(queries, case.width)]
    shapes += [(case.width, case.inner)] * 2 + [(case.inner, case.width)]
    places, angles = torch.arange(case.length, device=new["device"]), torch.randn(case.size, **new)
    inputs = [torch.randn(case.rows, case.width, **new), places[case.filled, None].clone()]
    inputs += [places.view(1, 1, 1, -1) <= case.filled, torch.ones(case.width, **new), angles.cos(), angles.sin()]
    for _ in range(LAYERS):
        inputs += [weight(*shape) for shape in shapes]
        inputs += [torch.randn(case.rows, case.key_heads, case.length, case.size, **new) for _ in range(2)]
    return inputs


def edited(inputs: list[Tensor], hardware: Hardware, **changes: Any) -> Any:
    """The step with both rules' first proposals. No kernel here writes a weight, so all may load theirs early."""
    module = trace(step, inputs)
    for rule in (few_rows, step_attention):
        graph = describe(module)
        context = RuleContext(Recipe("default"), 0.01, DispatchMap((graph,), (), {}, None, ()), hardware, "default")
        edit = next(rule.propose(context)).edit
        own = {"early": True} | changes if rule is few_rows else {k: v for k, v in changes.items() if k == "dependent"}
        apply_edit(module, edit, [replace(site, constants=site.constants | own) for site in edit.sites_in(graph)])
    write_in_place(module)
    return module


def report(name: str, hardware: Hardware) -> None:
    case = CASES[name]
    inputs = inputs_of(case, {"device": "cuda", "dtype": torch.bfloat16})
    exact = step(*(each.float() if each.is_floating_point() else each for each in inputs))
    reference = float((step(*inputs) - exact).abs().max())
    *weights, keys, _ = inputs[-PER_LAYER:]
    read = sum(each.nbytes for each in weights) + 2 * keys.nbytes * case.filled / case.length
    variants: dict[str, dict[str, Any]] = {"rules": {}, "no overlap": {"dependent": False}}
    if case.rows > 1 or case.by_depth:
        variants |= {f"tile {tile}": {"tile": tile} for tile in range(4 if case.rows > 1 else 3)}
    if case.rows == 1:
        variants["prefetch"] = {"early": False}
    for label, call in (
        {"eager": step} | {key: edited(inputs, hardware, **own) for key, own in variants.items()}
    ).items():
        rho = float((call(*inputs) - exact).abs().max()) / reference
        ms = do_bench_cudagraph(partial(call, *inputs), rep=10, return_mode="median") / LAYERS
        print(f"{name:12} {label:11} {1000 * ms:7.1f} {read / ms / 1e9:6.2f} {rho:6.2f}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    gpu = torch.cuda.get_device_properties()
    sizes = gpu.multi_processor_count, (gpu.major, gpu.minor), gpu.L2_cache_size, gpu.shared_memory_per_block_optin
    hardware = Hardware("cuda", gpu.name, gpu.total_memory, *sizes, 3e9, {"float32": 5e10, "half": 6e11}, {})
    print(f"{gpu.name}, bf16, normal data\n{'':24} {'us':>7} {'TB/s':>6} {'rho':>6}")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for name in sys.argv[1:] or CASES:
            report(name, hardware)


if __name__ == "__main__":
    main()
