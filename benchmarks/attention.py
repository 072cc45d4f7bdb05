"""Time the attention kernels against PyTorch's fused attention, which gets its masks and heads written out.

Run as `python -m benchmarks.attention [NAME ...]`. `rho` is the max error against float64 over PyTorch's own, on the
first sample. With ReLU in place of the softmax, stock is the written-out form, as `torch.compile` runs it.
With `--tiles`, each tile that the autotuner chooses from is timed apart, which compiles for longer.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.testing import do_bench

from kernelopt.kernels import tiled_attention, vendor_attention
from kernelopt.kernels.epilogue_ops import _aten_relu
from kernelopt.kernels.pointwise_attention import pointwise_attention
from kernelopt.kernels.wide_attention import wide_attention

_CUDNN_FILL = -65504.0  # what PyTorch makes of a boolean mask for cuDNN


class Case(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, int, int, int, int, int]  # batch, heads, key heads, queries, keys, head size
    mask: str = ""
    varying: bool = False
    relu: bool = False


CASES = {
    "whisper": Case(torch.float32, (8, 12, 12, 1500, 1500, 64)),
    "gpt2": Case(torch.float32, (4, 12, 12, 1024, 1024, 64), "causal"),
    "bert": Case(torch.float32, (32, 12, 12, 256, 256, 64), "padding"),
    "t5": Case(torch.float32, (32, 12, 12, 256, 256, 64), "padding and bias"),
    "one-query": Case(torch.float32, (8, 32, 32, 1, 4096, 128)),
    "1/97": Case(torch.float32, (32, 32, 32, 512, 512, 1024)),
    "roberta": Case(torch.float16, (32, 16, 16, 256, 256, 64), "padding"),
    "qwen2": Case(torch.bfloat16, (4, 14, 2, 1024, 1024, 64), "causal"),
    "bert-range": Case(torch.bfloat16, (53, 12, 12, 389, 389, 64), "padding", varying=True),
    "3/50": Case(torch.float32, (16, 12, 12, 1024, 1024, 64), relu=True),
    "relu-bf16": Case(torch.bfloat16, (16, 12, 12, 1024, 1024, 64), relu=True),
}


@triton.jit
def _scaled(y: tl.tensor, entries: tl.tuple, distance: tl.tensor) -> tl.tensor:
    return y * 0.125


@triton.jit
def _rectified(y: tl.tensor, entries: tl.tuple, distance: tl.tensor) -> tl.tensor:
    return _aten_relu(y)


def relu_calls(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, every_tile: bool
) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    """As `calls`. The mask is causal, but is a tensor that the kernel must read."""
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)

    def written(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return (q @ k.mT * 0.125).masked_fill(hidden, -torch.inf).relu() @ v

    yield "truth", partial(written, *(each[:1].double() for each in (q, k, v)))
    yield "stock", partial(torch.compile(written, dynamic=False), q, k, v)
    ours = partial(pointwise_attention, q, k, v, hidden, operands=[[0], [1], [2]], mask=[3, False, False], fill="-inf")
    for tile in tiled_attention.TILES[q.element_size(), q.shape[3]][: None if every_tile else 1]:
        yield f"tile {tile}", partial(ours, functions=[_scaled, _rectified], by_query=True, tile=tile)


def calls(case: Case, every_tile: bool) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    """The truth for the first sample, stock, and then ours."""
    samples, heads, key_heads, rows, count, size = case.sizes
    new = partial(torch.randn, device="cuda", dtype=case.dtype)
    shapes = (rows, heads), (count, key_heads), (count, key_heads)
    q, k, v = (new(samples, *shape, size).transpose(1, 2) for shape in shapes)
    if case.relu:
        yield from relu_calls(q, k, v, every_tile)
        return
    if size > 128:
        q, k, v = (part.contiguous() for part in (q, k, v))
    seen = torch.ones(samples, 1, rows, count, dtype=torch.bool, device="cuda")
    table, mask = new(rows, count, heads).permute(2, 0, 1), None
    options: dict[str, Any] = {"operands": [[0], [1], [2]], "scale": size**-0.5, "varying": case.varying}
    if case.mask == "causal":
        seen, options["causal"] = seen.tril(), True
    elif case.mask:
        seen &= (torch.arange(count) < torch.randint(count // 2, count + 1, (samples, 1, 1, 1))).cuda()
        options["mask"] = [3, True, True]
    if "bias" in case.mask:
        options |= {"biases": [[4, 1.0]], "fill": torch.finfo(case.dtype).min}
        mask = torch.where(seen, table, options["fill"]).contiguous()
    elif case.mask:
        options["fill"] = None if case.dtype == torch.float32 else _CUDNN_FILL
        mask = torch.where(seen, 0.0, options["fill"] or -torch.inf).to(case.dtype)
    repeated = [part.repeat_interleave(heads // key_heads, 1) if key_heads < heads else part for part in (k, v)]
    first = [each if each is None else each[:1].double() for each in (q, *repeated, mask)]
    yield "truth", partial(F.scaled_dot_product_attention, *first)
    yield "stock", partial(F.scaled_dot_product_attention, q, *repeated, mask)

    tensors = q, k, v, seen, table
    if size > 128:
        yield (
            "two products",
            partial(wide_attention, *tensors, **options, tma=torch.cuda.get_device_capability()[0] == 9),
        )
    elif rows == 1:
        for parts in (4, 8, 16):
            yield f"{parts} parts", partial(tiled_attention.attention, *tensors, **options, parts=parts)
    else:
        for tile in tiled_attention.TILES[q.element_size(), size][: None if every_tile else 1]:
            yield f"tile {tile}", partial(tiled_attention.attention, *tensors, **options, by_query=True, tile=tile)
    if case.dtype != torch.float32 and not case.varying:
        yield "own arguments", partial(vendor_attention.vendor_attention, *tensors, **options)


def replayed_ms(call: Callable[[], torch.Tensor]) -> float:
    """As a CUDA graph, since a launch tape spares the host the kernels' Python."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return do_bench(graph.replay, warmup=5, rep=40, return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--tiles", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, normal data\n{'ms':>8} {'rho':>6}")
    for name in arguments.names:
        (_, exact), *others = calls(CASES[name], arguments.tiles)
        truth = exact()
        own = (others[0][1]()[:1] - truth).abs().max()
        for label, call in others:
            try:
                rho = (call()[:1] - truth).abs().max() / own
                print(f"{replayed_ms(call):8.4f} {rho:6.2f}  {name}, {label}", flush=True)
            except Exception as error:  # A tile may not fit this GPU.
                print(f"{'failed':>15}  {name}, {label}: {error!r}", flush=True)


if __name__ == "__main__":
    main()
