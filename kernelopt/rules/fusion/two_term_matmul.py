"""An fp32 product as three fp16 products on tensor cores: (hi + lo)(hi' + lo') without lo * lo'.

A `triu` or `tril` of the product is taken in, so that the tiles which it would erase are never computed.
A further proposal takes in the pointwise ops after each product.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.fusion.product_epilogue import with_epilogues
from kernelopt.rules.fusion.size_range import always_equal, stride_unit
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

_TENSOR_CORE_SHARE = 0.75  # of the fp16 ceiling, which the kernel reaches on large products
_LAUNCHES_MS = 0.03
_SUM_MS = 0.01  # the launch that adds up the parts of a split K
_TILE = 128
_STAGE_BYTES = 4 * _TILE * 2  # four fp16 tiles, for each step of K
_SHORTEST_PART = 512  # of K; below that, filling the pipeline and storing the tile outweigh the loop
_PART_ALIGNMENT = 16  # as in the kernel: what is left of K becomes one more product
_LONGEST_WHOLE_LINE = 16384  # as in the kernel: longer lines are read twice, and strided ones from 1/32 of this
_STRIDE_ALIGNMENT = 16  # elements; Triton compiles anew for a stride that is a multiple of this
_TMA_RANK = 0.9  # which way of loading is faster depends on the shape, so both are measured


def propose(context: RuleContext) -> Iterator[Proposal]:
    hardware = context.hardware
    capability = hardware.capability or (0, 0)
    if context.precision != "default" or capability < (8, 0):
        return
    sites, saving = [], 0.0
    for canonical in context.canonical:
        for product in canonical.products:
            if product.is_plain and product.op.tensor.is_gpu_float32:
                site, saved = lone_site(canonical.graph, product, hardware)
                if saved > 0:
                    sites.append(site)
                    saving += saved
    if not sites:
        return
    edit = context.edit("two-term matmul", whole_source("split_matmul"), "matmul", sites)
    evidence = f"{len(sites)} fp32 products run without tensor cores"
    yield Proposal(edit, "tensor_cores", evidence, saving)
    if capability[0] == 9:
        sites = [replace(site, constants=site.constants | {"tma": True}) for site in sites]
        edit = context.edit("two-term matmul with TMA", edit.source, edit.entry, sites)
        saving *= _TMA_RANK
        yield Proposal(edit, "tensor_cores", evidence, saving)
    if fusion := with_epilogues(context, edit.name, sites):
        fused, saved = fusion
        yield Proposal(fused, "tensor_cores", f"{evidence}, and pointwise ops read their results back", saving + saved)


def lone_site(graph: Graph, product: Product, hardware: Hardware) -> tuple[Site, float]:
    """The best way to run one product, and the milliseconds that it saves."""
    out = product.op.tensor
    constants: dict[str, Any] = {"block_k": block_depth(hardware)}
    stock = stock_ms(product, hardware)
    region = [product.op, *_triangle(graph, product.op)]
    last = region[-1]
    if last is not product.op:
        constants[last.kind] = last.args["diagonal"]
        if last.tensor.shape != out.shape:
            constants["shape"] = list(last.tensor.shape)
        stock += hardware.memory_ms(8 * out.numel)

    tiles = _tiles(out, last)
    choices = [1]
    # Where K and the tiles both vary, only a corner of the range would be split, which a warmup may not visit.
    is_plain = (
        len(region) == 1 and len(out.shape) == 2 and not (varies(*out.shape) and varies(product.a.tensor.shape[-1]))
    )
    if is_plain and 2 * tiles <= hardware.multiprocessors:
        choices += range(2, min(hardware.multiprocessors, product.a.tensor.shape[-1] // _SHORTEST_PART) + 1)
    ours, parts = min((_ms(product, tiles, parts, hardware), parts) for parts in choices)
    if parts > 1:
        constants["split_k"] = parts
        if varies(*out.shape):
            constants["most_split_tiles"] = hardware.multiprocessors // 2
    if varying := varying_in(graph, product):
        constants["varying"] = varying
    inputs = tuple(op.name for op in (product.a, product.b, product.bias) if op)
    site = Site(graph.fingerprint, tuple(op.name for op in region), inputs, (last.name,), constants)
    return site, float(stock - ours)


def block_depth(hardware: Hardware) -> int:
    """For three stages, as deep in K as shared memory allows."""
    return 64 if (hardware.shared_memory_bytes or 0) >= 3 * 64 * _STAGE_BYTES else 32


def stock_ms(product: Product, hardware: Hardware) -> float:
    moved = 4 * sum(op.tensor.numel for op in (product.a, product.b, product.op))
    return max(product.flops / hardware.flops_per_ms["float32"], hardware.memory_ms(moved))


def varying_in(graph: Graph, product: Product) -> list[str]:
    """What the kernels must not be compiled for, by their names for it."""
    *batches, m, k = product.a.tensor.shape
    sizes = {"batches": math.prod(batches), "m": m, "n": product.b.tensor.shape[-1], "k": k}
    tensors = {"a": product.a, "b": product.b, "bias": product.bias}
    unaligned = [name for name, op in tensors.items() if op and stride_unit(graph, op) % _STRIDE_ALIGNMENT]
    return [name for name, size in sizes.items() if varies(size)] + unaligned


def _triangle(graph: Graph, op: Op) -> list[Op]:
    """The ops up to a `triu` or `tril` that alone reads the product, through views of its batches."""
    user = graph.sole_user(op)
    if not user or not user.type or not always_equal(user.type.shape[-2:], op.tensor.shape[-2:]):
        return []
    if user.target in ("aten.triu.default", "aten.tril.default"):
        diagonal = user.args["diagonal"]
        return [user] if isinstance(diagonal, int) and not varies(diagonal) else []
    if user.target in ("aten.view.default", "aten._unsafe_view.default") and (rest := _triangle(graph, user)):
        return [user, *rest]
    return []


def _tiles(out: TensorType, last: Op) -> int:
    """How many output tiles are computed. One that is partly outside the matrix costs as much as any."""
    rows, columns = (-(-size // _TILE) for size in out.shape[-2:])
    kept = rows * columns
    if last.kind in ("triu", "tril"):
        diagonal = last.args["diagonal"]
        if last.kind == "tril":
            rows, columns, diagonal = columns, rows, -diagonal
        kept = sum(min(max(columns - row - diagonal // _TILE, 0), columns) for row in range(rows))
    return math.prod(out.shape[:-2]) * kept


def _ms(product: Product, tiles: int, parts: int, hardware: Hardware) -> float:
    a, b, out = product.a.tensor, product.b.tensor, product.op.tensor
    depth = a.shape[-1]
    length = depth if parts == 1 else depth // (parts * _PART_ALIGNMENT) * _PART_ALIGNMENT
    splits = split_bytes(a, a.strides[-1], length) + split_bytes(b, b.strides[-2], length)
    loop = max(_waves_ms(tiles * parts, length, hardware), hardware.memory_ms(4 * (a.numel + b.numel + out.numel)))
    ms = hardware.memory_ms(splits) + loop + _LAUNCHES_MS
    if parts > 1:
        ms += hardware.memory_ms(8 * parts * out.numel) + _SUM_MS
    if rest := depth - parts * length:
        ms += _waves_ms(tiles, rest, hardware) + _LAUNCHES_MS
    return ms


def split_bytes(operand: TensorType, stride_k: int, length: int) -> int:
    whole_lines = not varies(length) and length * (1 if stride_k == 1 else 32) <= _LONGEST_WHOLE_LINE
    return operand.numel * (8 if whole_lines else 12)


def _waves_ms(tiles: int, length: int, hardware: Hardware) -> float:
    """A multiprocessor holds one tile at a time, so a last wave that is partly empty takes as long as any."""
    slots = -(-tiles // hardware.multiprocessors) * hardware.multiprocessors
    flops = 3 * 2 * slots * _TILE * _TILE * (-(-length // 64) * 64)
    return flops / (hardware.flops_per_ms["half"] * _TENSOR_CORE_SHARE)
