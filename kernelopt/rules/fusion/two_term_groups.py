"""The two-term matmul for layers: products that share an input split it once, in the kernel of the norm before them.

Gates, residuals and activations go into the epilogue. All other products run as `two_term_matmul` runs them.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from kernelopt.ir.pattern import Site
from kernelopt.rules.fusion.two_term_matmul import lone_site
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.matching.product_groups import Group, composed, groups_of
from kernelopt.rules.matching.row_norm import RowNorm, is_stored, row_norm
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, measured_ms, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext

_LONGEST_NORM = 4096  # as in the kernel
_SHARED_BYTES = 227 << 10  # that the tiles for TMA need
_SHORT_K = 256  # up to here the epilogue takes about as long as the loop, and two programs should overlap them
_SHALLOW_K = 64  # one step, so that there is nothing to pipeline
_LAUNCHES_MS = 0.02  # what `lone_site` charges a product, and one that joins a group does not pay

_Fusion = tuple[Group, RowNorm | None, float]  # with the milliseconds that it saves


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.precision != "default" or (context.hardware.capability or (0, 0)) < (8, 0):
        return
    fusions, others = list[_Fusion](), list[Match]()
    for canonical in context.canonical:
        lone = {
            product.op.name: lone_site(canonical.graph, product, context.hardware)
            for product in canonical.products
            if product.is_plain and product.op.tensor.is_gpu_float32
        }
        own = list(_fusions(context, canonical, lone))
        taken = {op.name for group, _, _ in own for op in group.ops}
        others += [(site, saved) for site, saved in lone.values() if saved > 0 and taken.isdisjoint(site.ops)]
        fusions += own
    if not fusions:
        return
    source, names = composed("split_products", [group for group, _, _ in fusions])
    sites = [_site(context, group, norm, own) for (group, norm, _), own in zip(fusions, names, strict=True)]
    edit = context.edit("two-term products in groups", source, "products_or_matmul", sites + [s for s, _ in others])
    evidence = f"{len(sites)} groups of fp32 products run without tensor cores"
    saving = sum(saved for _, _, saved in fusions) + sum(saved for _, saved in others)
    yield Proposal(edit, "tensor_cores", evidence, saving)


def _fusions(context: RuleContext, canonical: CanonicalGraph, lone: dict[str, Match]) -> Iterator[_Fusion]:
    def is_wanted(product: Product) -> bool:
        site = lone[product.op.name][0] if product.op.name in lone else None
        return bool(site and len(site.ops) == 1 and "split_k" not in site.constants)  # a triangle has more ops

    groups = list(groups_of(canonical, is_wanted))
    taken = {op.name for group in groups for op in group.ops}
    for group in groups:
        members = group.members
        saved = sum(lone[member.product.op.name][1] for member in members) + KERNEL_MS
        saved += sum(_beyond_floor_ms(context, member.product) for member in members)
        saved += (len(members) - 1) * (2 * pass_ms(context, group.x) + _LAUNCHES_MS)
        for part in group.parts:
            if part.epilogue.ops:
                saved += pass_ms(context, *(each.product.op for each in part.members), part.epilogue.result) + KERNEL_MS
        norm = _norm(group, taken)
        saved += pass_ms(context, group.x) + KERNEL_MS if norm else 0
        if saved > 0:
            taken.update(op.name for op in (norm.ops if norm else ()))
            yield group, norm, float(saved)


def _beyond_floor_ms(context: RuleContext, product: Product) -> float:
    """`lone_site` takes cuBLAS to run at the device's ceilings, from which it is far for a small K or N."""
    floor = max(arithmetic_ms(context, product.op, product.flops), pass_ms(context, product.a, product.b, product.op))
    return max(measured_ms(context, product.a, product.b) - floor, 0.0)


def _norm(group: Group, taken: set[str]) -> RowNorm | None:
    """The norm that gives the group's input, if its own inputs are in memory anyway."""
    graph, rows = group.graph, group.members[0].rows
    norm, depth = row_norm(graph, rows[-1]), rows[0].tensor.shape[-1]
    if not norm or depth > _LONGEST_NORM or rows[-1].tensor.shape[-1] != depth:
        return None
    read = {op.name for op in group.reads[1:]}
    if not (taken | read).isdisjoint(op.name for op in norm.ops):
        return None
    return norm if all(is_stored(graph, op, norm.ops) for op in (norm.x, norm.residual) if op) else None


def _site(context: RuleContext, group: Group, norm: RowNorm | None, epilogues: list[str]) -> Site:
    hardware, depth = context.hardware, group.members[0].product.a.tensor.shape[-1]
    tma = (hardware.capability or (0, 0))[0] == 9 and (hardware.shared_memory_bytes or 0) >= _SHARED_BYTES
    tile = None if tma else "paired"
    if tma and context.has_range:  # with an autotuner, each new size would be launched from Python
        tile = "paired" if depth <= _SHORT_K else "tall"
    block_k = 64 if tma and (depth > _SHORT_K or -depth % 64 < 32) else 32
    if depth <= _SHALLOW_K:
        tile, tma, block_k = "shallow", False, 32 if depth <= 32 else 64
    site = group.site(epilogues, multiprocessors=hardware.multiprocessors, tma=tma, tile=tile, block_k=block_k)
    return _with_norm(group, site, norm) if norm else site


def _with_norm(group: Group, site: Site, norm: RowNorm) -> Site:
    views = (op for member in group.members for op in member.rows[:-1])
    ops = dict.fromkeys((*(op.name for op in (*norm.ops, *views)), *site.ops))
    reads = {name: op for name, op in (("residual", norm.residual), ("gain", norm.gain), ("shift", norm.shift)) if op}
    gives = {
        name: op
        for name, op in (("total", norm.total), ("normed", norm.result))
        if op and any(user.name not in ops for user in group.graph.users(op))
    }
    settings: dict[str, Any] = {"eps": float(norm.eps), "centered": norm.centered, "reads": [*reads], "gives": [*gives]}
    return replace(
        site,
        ops=tuple(ops),
        inputs=(norm.x.name, *site.inputs[1:], *(op.name for op in reads.values())),
        outputs=(*site.outputs, *(op.name for op in gives.values())),
        constants=site.constants | {"norm": settings},
    )
