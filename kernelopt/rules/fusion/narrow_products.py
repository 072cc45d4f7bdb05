"""16-bit products that share an input, form a gate or have an epilogue, as one launch. Plain lone ones stay cuBLAS's.

Under autocast, the weights of the products that stay are cast several at a time. A second proposal does only that.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.matching.own_calls import is_contiguous
from kernelopt.rules.matching.product_groups import Group, before_cast, composed, groups_of, weight_of
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, launch_ms, pass_ms
from kernelopt.rules.matching.views import SIXTEEN_BITS
from kernelopt.rules.proposal import Proposal, RuleContext

_KERNEL, _ENTRY = "narrow_products", "products_or_cast"
_SLOWDOWN = 0.08  # against cuBLAS, on the product alone; 0.04 to 0.08 on an H200, without an epilogue
_EPILOGUE_SHARE = 0.4  # of the pass that it replaces, which an epilogue is assumed to cost
_TILE = 128
_CASTS_A_LAUNCH = 8  # more would keep more copies alive, and out of L2 by the time that they are read
_SHARED_BYTES = 227 << 10  # that the tiles for TMA need


def propose(context: RuleContext) -> Iterator[Proposal]:
    if (context.hardware.capability or (0, 0)) < (8, 0):
        return
    found = (group for canonical in context.canonical for group in groups_of(canonical, _is_wanted))
    gains = [(group, saved) for group in found if (saved := _saving(context, group)) > 0]
    groups = [group for group, _ in gains]
    source, names = composed(_KERNEL, groups)
    if groups:
        sites = [_site(context, group, own) for group, own in zip(groups, names, strict=True)]
        casts = list(_casts(context, {(site.graph, name) for site in sites for name in site.ops}))
        edit = context.edit("fused 16-bit products", source, _ENTRY, sites)
        # The casts match last, or they could take a weight from a group.
        rest = context.edit(edit.name, source, _ENTRY, [site for site, _ in casts]).patterns
        evidence = f"{len(sites)} groups of 16-bit products share an input, or have their results read back"
        saving = sum(saved for _, saved in (*gains, *casts))
        yield Proposal(replace(edit, patterns=edit.patterns + rest), "fusion", evidence, saving)
    if casts := list(_casts(context, set())):
        edit = context.edit("weights cast together", composed(_KERNEL, [])[0], _ENTRY, [site for site, _ in casts])
        evidence = f"{sum(len(site.ops) for site, _ in casts)} weights are cast with a launch each"
        yield Proposal(edit, "fusion", evidence, sum(saved for _, saved in casts))


def _is_wanted(product: Product) -> bool:
    """Sizes that are multiples of 16 keep rows aligned for TMA and wide loads, in the halves of a gate too."""
    b = product.b.tensor
    return b.device == "cuda" and b.dtype in SIXTEEN_BITS and all(size % 16 == 0 for size in b.shape[-2:])


def _site(context: RuleContext, group: Group, epilogues: list[str]) -> Site:
    hardware, out = context.hardware, group.members[0].product.op.tensor
    tma = (hardware.capability or (0, 0))[0] == 9 and (hardware.shared_memory_bytes or 0) >= _SHARED_BYTES
    tile = None if tma else "paired"
    if tma and context.has_range:  # with an autotuner, each new size would be launched from Python
        is_long = any(len(part.epilogue.ops) and not part.gated for part in group.parts)
        tile = "paired" if is_long else "wide"
    return group.site(epilogues, dtype=out.dtype, multiprocessors=hardware.multiprocessors, tma=tma, tile=tile)


def _saving(context: RuleContext, group: Group) -> float:
    """Nothing for a plain lone product."""
    members, fused = group.members, [part for part in group.parts if part.epilogue.ops]
    if len(members) == 1 and not fused:
        return 0.0
    products = [member.product for member in members]
    casts = sum(op.kind == "_to_copy" for member in members for op in member.ops)
    launches = len(members) - 1 + len(fused) + max(casts - 1, 0)
    # A gate stores half as much as its products would, which pays for its epilogue.
    passes = sum(
        pass_ms(context, *(each.product.op for each in part.members), part.epilogue.result)
        * (1 if part.gated else 1 - _EPILOGUE_SHARE)
        for part in fused
    )

    rows, depth = products[0].a.tensor.shape[-2:]
    tiles = -(-rows // _TILE) * sum(-(-member.width // _TILE) for member in members)
    idle = max(context.hardware.multiprocessors - tiles, 0)  # cuBLAS would take smaller tiles, or split K
    flops = _SLOWDOWN * sum(product.flops for product in products) + idle * _TILE * _TILE * depth
    # Each product that goes also spares filling and draining the GPU once.
    saved = launches * launch_ms(context) + (len(members) - 1) * KERNEL_MS + passes
    return float(saved - arithmetic_ms(context, products[0].op, flops))


def _casts(context: RuleContext, taken: set[tuple[str, str]]) -> Iterator[Match]:
    for canonical in context.canonical:
        graph = canonical.graph
        found = [op for product in canonical.products for op in _weight_casts(graph, product)]
        for dtype in SIXTEEN_BITS:
            casts = [op for op in found if op.tensor.dtype == dtype and (graph.fingerprint, op.name) not in taken]
            for start in range(0, len(casts) - 1, _CASTS_A_LAUNCH):
                batch = casts[start : start + _CASTS_A_LAUNCH]
                names, inputs = tuple(op.name for op in batch), tuple(op.operands[0] for op in batch)
                # One call of ours takes the host about as long as two of Inductor's.
                saved = (len(batch) - 2) * launch_ms(context) + KERNEL_MS
                yield Site(graph.fingerprint, names, inputs, names, {"dtype": dtype}), saved


def _weight_casts(graph: Graph, product: Product) -> Iterator[Op]:
    ops = weight_of(graph, product)[2] + (before_cast(graph, product.bias)[1] if product.bias else [])
    for op in ops:
        is_given = op.kind == "_to_copy" and graph.by_name[op.operands[0]].target in ("input", "weight")
        if is_given and op.tensor.device == "cuda" and is_contiguous(op.tensor) and not varies(*op.tensor.shape):
            yield op
