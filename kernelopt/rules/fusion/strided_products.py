"""copy(copy(f * A) @ copy(B)) for a batch of small matrices, as one kernel that reads and writes them where they lie.

`einsum` and `matmul` copy an operand whose batch dimensions do not merge. A product with no copy is taken only where
its measured time is far above the estimate. What an attention rule proposes to take is left to it.
"""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.fusion import attention_kernels, fused_attention, pointwise_attention, step_attention
from kernelopt.rules.fusion.two_term_matmul import lone_site
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.matching.product_layouts import Access, Layout, reads, writes
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, measured_ms, offer, pass_ms
from kernelopt.rules.matching.tile_epilogue import must_be_stored
from kernelopt.rules.matching.views import FLOAT_WIDTHS, SIXTEEN_BITS, slot
from kernelopt.rules.proposal import Proposal, RuleContext

_ATTENTION_RULES = (attention_kernels, fused_attention, pointwise_attention, step_attention)
_DEEPEST_PLAIN = 8  # up to this depth, padding a tile for the tensor cores costs more than they save
_LONGEST = 2**30  # batches, rows, columns and depth are counted in 32 bits; only offsets have 64
_SECTOR_BYTES = 32  # the least that a load or a store moves
_MEMORY_SHARE, _ARITHMETIC_SHARE = 0.75, 0.3  # of the device's ceilings
_RESIDENT = 4  # programs on a multiprocessor
_PROGRAM_MS, _STEP_MS = 0.0015, 0.0004  # a program's waits for memory: at its ends, and for each block of the depth
_MARGIN = 0.1  # the least saving, as a share of our own estimate


class _Choice(NamedTuple):
    access: Access
    traffic_ms: float  # of our kernel
    spared_ms: float  # of the passes that go away


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.has_range or not attention_kernels.has_tensor_cores(context) or not any(_matches(context, [])):
        return
    edits = [each.edit for rule in _ATTENTION_RULES for each in rule.propose(context)]
    matches = _matches(context, [edit for edit in edits if isinstance(edit, GraphEdit)])
    evidence = "batched products have their operands or results copied, or run far from the memory's ceiling"
    yield from offer(context, "strided products", "strided_products.strided_product", "fusion", evidence, matches)


def _matches(context: RuleContext, rivals: list[GraphEdit]) -> Iterator[Match]:
    """The last product comes first, so that a copy between two goes with the one that reads it."""
    for canonical in context.canonical:
        graph = canonical.graph
        taken = {name for edit in rivals for site in edit.sites_in(graph) for name in site.ops}
        for product in reversed(canonical.products):
            if product.op.name not in taken and _suits(product) and (match := _match(context, graph, product, taken)):
                taken.update(match[0].ops)
                yield match


def _suits(product: Product) -> bool:
    out, depth = product.op.tensor, product.a.tensor.shape[-1]
    is_usual = product.op.kind == "bmm" and out.device == "cuda" and out.dtype in ("float32", *SIXTEEN_BITS)
    return is_usual and max(*out.shape, depth) <= _LONGEST


def _match(context: RuleContext, graph: Graph, product: Product, taken: Container[str]) -> Match | None:
    options = [[_read(context, graph, each) for each in reads(graph, op, taken)] for op in (product.a, product.b)]
    options.append([_write(context, graph, each) for each in writes(graph, product.op, taken)])
    chosen = [min(own, key=lambda choice: choice.traffic_ms - choice.spared_ms) for own in options]
    (batches, rows, columns), depth = product.op.tensor.shape, product.a.tensor.shape[-1]
    a, b, out = (choice.access for choice in chosen)
    if rows < columns:  # tensor cores take tall tiles
        a, b, out, rows, columns = b.transposed(), a.transposed(), out.transposed(), columns, rows
    tile = _tile(rows, columns, depth, FLOAT_WIDTHS[product.op.tensor.dtype])
    programs, steps = batches * -(-rows // tile[0]) * -(-columns // tile[1]), -(-depth // tile[2])
    traffic_ms = sum(choice.traffic_ms for choice in chosen)
    ours = KERNEL_MS + max(traffic_ms, _work_ms(context, product.op, tile, programs, steps))
    floor = max(arithmetic_ms(context, product.op, product.flops), _floor_ms(context, product))
    stock = max(measured_ms(context, product.a, product.b), KERNEL_MS + floor)
    stock += sum(choice.spared_ms for choice in chosen)
    is_split = product.op.tensor.is_gpu_float32 and context.precision == "default"
    if stock - ours < max(_MARGIN * ours, KERNEL_MS, lone_site(graph, product, context.hardware)[1] if is_split else 0):
        return None
    inputs: list[str] = []
    operands = [
        {"parts": [[slot(inputs, each.holder), _listed(each)] for each in side.layouts], "gain": side.gain}
        for side in (a, b)
    ]
    last = out.layouts[0].holder
    result = {"shape": list(last.tensor.shape), "strides": list(last.tensor.strides), "axes": _listed(out.layouts[0])}
    ops = sorted({op.name for op in (*a.ops, *b.ops, product.op, *out.ops)}, key=graph.places.__getitem__)
    constants = {"operands": operands, "result": result, "tile": list(tile)}
    return Site(graph.fingerprint, tuple(ops), tuple(inputs), (last.name,), constants), stock - ours


def _listed(layout: Layout) -> list[list[list[int]]]:
    return [[list(axis) for axis in own] for own in layout.axes]


def _tile(rows: int, columns: int, depth: int, width: int) -> tuple[int, int, int]:
    """A depth of 1 stands for plain multiplications."""
    m, n, k = (1 << (size - 1).bit_length() for size in (rows, columns, depth))
    n = min(n, 64)
    if depth <= _DEEPEST_PLAIN:
        return min(m, 2048 // n, 1024), n, 1
    return min(max(m, 16), 64 if n > 32 and width == 4 else 128), max(n, 16), min(k, 128 // width)


def _work_ms(context: RuleContext, product: Op, tile: tuple[int, int, int], programs: int, steps: int) -> float:
    """For the arithmetic on padded tiles, or for the programs' waits where those are longer."""
    is_plain, is_split = tile[2] == 1, product.tensor.dtype == "float32"
    unit, terms = ("float32", 1) if is_plain else ("tf32", 3) if is_split else ("half", 1)
    flops = 2 * terms * programs * steps * math.prod(tile)
    waves = -(-programs // (_RESIDENT * context.hardware.multiprocessors))
    waits = waves * (_PROGRAM_MS + (0 if is_plain else steps * _STEP_MS))
    return max(flops / (context.hardware.flops_per_ms[unit] * _ARITHMETIC_SHARE), waits)


def _floor_ms(context: RuleContext, product: Product) -> float:
    """To move each distinct element of the vendor's call once."""
    tensors = (op.tensor for op in (product.a, product.b, product.op))
    counts = (math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride) for x in tensors)
    return context.hardware.memory_ms(sum(counts) * FLOAT_WIDTHS[product.op.tensor.dtype])


def _traffic_ms(context: RuleContext, layout: Layout) -> float:
    """A matrix whose elements lie apart wastes the rest of each sector."""
    like, run = layout.holder.tensor, 1
    batch, rows, columns = (
        [(like.strides[dim] * step, size) for dim, size, step in own if step] for own in layout.axes
    )
    for stride, size in sorted(rows + columns):
        run *= size if stride == run else 1
    count = math.prod(size for stride, size in batch + rows + columns if stride)
    return context.hardware.memory_ms(count * max(FLOAT_WIDTHS[like.dtype], _SECTOR_BYTES // run)) / _MEMORY_SHARE


def _read(context: RuleContext, graph: Graph, access: Access) -> _Choice:
    """Inductor runs an operand's copies and factors as one pass, within the pass that computes its source."""
    holders, copies = [layout.holder for layout in access.layouts], [op for op in access.ops if not op.is_view]
    spared = 0.0
    if copies:
        spared = max(pass_ms(context, op) for op in copies)
        spared += sum(pass_ms(context, op) * (1 if _is_stored(graph, op) else -1) for op in holders)
    return _Choice(access, sum(_traffic_ms(context, layout) for layout in access.layouts), spared)


def _write(context: RuleContext, graph: Graph, access: Access) -> _Choice:
    (layout,) = access.layouts
    spared = 2 * pass_ms(context, layout.holder) if access.ops and must_be_stored(graph, layout.holder) else 0.0
    return _Choice(access, _traffic_ms(context, layout), spared)


def _is_stored(graph: Graph, op: Op) -> bool:
    """Whether the op is a view of an input, or of what a vendor's call or an edit gives."""
    if op.is_view:
        return _is_stored(graph, graph.by_name[op.operands[0]])
    return op.is_vendor or not op.target.startswith("aten.")
