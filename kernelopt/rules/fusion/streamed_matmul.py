"""The two-term matmul where one operand meets few lines of the other, so that it is split as it is read.

It is proposed for the products where that is expected to beat both cuBLAS and splitting in a pass beforehand.
"""

from collections.abc import Iterator
from typing import Any

from kernelopt.ir.graph import Graph, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.fusion.size_range import has_fixed_strides
from kernelopt.rules.fusion.two_term_matmul import block_depth, lone_site, split_bytes, stock_ms, varying_in
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

_LINES = 128  # of the streamed operand in a tile, and the most of the other
_LEAST_LINES = 32  # of the other operand in a tile
_STEP = 64  # of K
_LEAST_PART_STEPS = 8
# A step's time over that of a whole tile's three products: for its split, and for its products if the tile is whole.
_SPLIT_SHARE, _PRODUCT_SHARE = 0.6, 0.83
_MEMORY_SHARE = 0.95
_LAUNCHES_MS = 0.028


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.precision != "default" or (context.hardware.capability or (0, 0)) < (8, 0):
        return
    sites, saving = [], 0.0
    for canonical in context.canonical:
        for product in canonical.products:
            out = product.op.tensor
            if product.is_plain and out.is_gpu_float32 and len(out.shape) == 2 and out.numel and product.flops:
                site, saved = _site(canonical.graph, product, context.hardware)
                if site and saved > max(lone_site(canonical.graph, product, context.hardware)[1], 0):
                    sites.append(site)
                    saving += saved
    if sites:
        edit = context.edit("streamed two-term matmul", whole_source("streamed_matmul"), "streamed_matmul", sites)
        yield Proposal(edit, "tensor_cores", f"{len(sites)} fp32 products use a large operand only briefly", saving)


def _site(graph: Graph, product: Product, hardware: Hardware) -> tuple[Site | None, float]:
    """With the milliseconds that it saves. In a range, only the rows of `a` may vary."""
    a, b, (m, n) = product.a.tensor, product.b.tensor, product.op.tensor.shape
    streams = "a" if m > n and not varies(m) else "b"
    varying = varying_in(graph, product)
    if varies(*b.shape) or not has_fixed_strides(graph, product.b) or (streams == "a" and varying):
        return None, 0.0
    small, stride_k, lines, streamed = (a, a.strides[1], m, n) if streams == "b" else (b, b.strides[0], n, m)
    block_m = min(max(1 << (int(lines) - 1).bit_length(), _LEAST_LINES), _LINES)
    most_parts = max(min(a.shape[1] // (_STEP * _LEAST_PART_STEPS), hardware.multiprocessors), 1)
    ms, parts = min(
        (_ms(small, lines, streamed, block_m, parts, hardware), parts) for parts in range(1, most_parts + 1)
    )
    ms += hardware.memory_ms(split_bytes(small, stride_k, a.shape[1])) + _LAUNCHES_MS
    constants: dict[str, Any] = {
        "streams": streams,
        "parts": parts,
        "block_m": block_m,
        "block_k": block_depth(hardware),
    }
    inputs = tuple(op.name for op in (product.a, product.b, product.bias) if op)
    name = (product.op.name,)
    site = Site(graph.fingerprint, name, inputs, name, constants | ({"varying": varying} if varying else {}))
    return site, float(stock_ms(product, hardware) - ms)


def _ms(small: TensorType, lines: int, streamed: int, block_m: int, parts: int, hardware: Hardware) -> float:
    """A multiprocessor holds one tile at a time, so a last wave that is partly empty takes as long as any."""
    depth, count = small.numel // lines, hardware.multiprocessors
    waves = -(-(-(-lines // block_m) * -(-streamed // _LINES) * parts) // count)
    whole_ms = 3 * 2 * _LINES * _LINES * _STEP * count / hardware.flops_per_ms["half"]
    loop = waves * -(-depth // (_STEP * parts)) * whole_ms * (_SPLIT_SHARE + _PRODUCT_SHARE * block_m / _LINES)
    reading = hardware.memory_ms(4 * streamed * depth) / _MEMORY_SHARE
    return float(max(loop, reading) + hardware.memory_ms(4 * (2 * parts + 1) * lines * streamed))
