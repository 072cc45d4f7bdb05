"""Products of up to 16 rows, as in a decoder's step: each group is one launch, with its norm and its epilogues."""

import functools
from collections.abc import Iterator

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, is_contiguous
from kernelopt.rules.matching.product_groups import Group, composed, groups_of
from kernelopt.rules.matching.row_norm import RowNorm, norm_through_casts
from kernelopt.rules.matching.savings import (
    KERNEL_MS,
    LEAST_SHARE,
    has_dependent_launch,
    launch_ms,
    measured_ms,
    pass_ms,
)
from kernelopt.rules.matching.views import is_reshape
from kernelopt.rules.proposal import Proposal, RuleContext

_MOST_ROWS = 16
_DEPTHS = range(16, 32769)  # a longer one needs its sum shared among programs
_FEWEST_COLUMNS = 16
# Both are assumed, not measured.
_BUS_SHARE = 0.9  # of the measured bandwidth, at which the kernel reads weights
_READING_GAIN = 0.1  # of the time to read the weights, where no vendor call was timed


def propose(context: RuleContext) -> Iterator[Proposal]:
    if (context.hardware.capability or (0, 0)) < (8, 0):
        return
    is_wanted = functools.partial(_is_wanted, context.hardware.kind)
    groups = [group for canonical in context.canonical for group in groups_of(canonical, is_wanted, few_rows=True)]
    found = [(group, *_norm_before(group)) for group in groups]
    saving = sum(_saving(context, group, norm) for group, norm, _ in found)
    if not groups or saving < LEAST_SHARE * context.ms:
        return
    # A pattern knows its inputs only by their types, so one weight that must wait speaks for all of its type.
    late = {
        (member.weight.tensor.shape, member.weight.tensor.dtype)
        for group, norm, _ in found
        for member in group.members
        if not _is_settled(group.graph, member.weight, norm.x if norm else group.x)
    }
    source, names = composed("few_rows", groups)
    sites = []
    for (group, norm, path), epilogues in zip(found, names, strict=True):
        early = late.isdisjoint((each.weight.tensor.shape, each.weight.tensor.dtype) for each in group.members)
        dtype = group.members[0].product.op.tensor.dtype
        site = group.site(epilogues, dtype=dtype, norm=None, early=early, dependent=has_dependent_launch(context))
        sites.append(_with_norm(site, norm, path) if norm else site)
    evidence = f"{len(sites)} groups of products have few rows, and are bound by launches and by reading their weights"
    yield Proposal(context.edit("products of few rows", source, "few_rows", sites), "fusion", evidence, saving)


def _is_wanted(device: str, product: Product) -> bool:
    a, b = product.a.tensor, product.b.tensor
    is_few = not varies(*a.shape) and a.shape[-2] <= _MOST_ROWS and a.shape[-1] in _DEPTHS
    return is_few and b.shape[-1] >= _FEWEST_COLUMNS and b.device == device and b.dtype in FLOAT_SIZES


def _norm_before(group: Group) -> tuple[RowNorm | None, list[Op]]:
    """The norm that only the group reads, and the reshapes after it."""
    graph, path = group.graph, [group.x]
    while is_reshape(graph, path[-1]) and is_contiguous((source := graph.by_name[path[-1].operands[0]]).tensor):
        path.append(source)
    norm = norm_through_casts(graph, path[-1])
    if not norm or norm.x.tensor.shape[-1] != group.members[0].product.a.tensor.shape[-1]:
        return None, []
    inside = {op.name for op in (*group.ops, *path)}
    is_private = all(user.name in inside for op in path for user in graph.users(op))
    return (norm, path[:-1]) if is_private and not any(op in path for op in group.reads[1:]) else (None, [])


def _with_norm(site: Site, norm: RowNorm, path: list[Op]) -> Site:
    return replace(
        site,
        ops=(*(op.name for op in (*norm.ops, *path)), *site.ops),
        inputs=(norm.x.name, *site.inputs[1:], *(op.name for op in (norm.gain, norm.shift) if op)),
        constants=site.constants | {"norm": [norm.eps, norm.centered, bool(norm.gain), bool(norm.shift)]},
    )


def _is_settled(graph: Graph, weight: Op, x: Op) -> bool:
    """Whether the kernel before the product cannot be writing the weight. The call's first follows the caller's."""
    weight, x = _base(graph, weight), _base(graph, x)
    is_written = any(user.kind.endswith("_") for user in graph.users(weight))
    follows_a_kernel = bool(x.operands) and x.kind != "clone"  # which Inductor may drop
    return weight.target == "weight" and not is_written and follows_a_kernel


def _base(graph: Graph, op: Op) -> Op:
    while op.is_view and op.operands:
        op = graph.by_name[op.operands[0]]
    return op


def _saving(context: RuleContext, group: Group, norm: RowNorm | None) -> float:
    members = group.members
    launches = len(members) - 1 + bool(norm) + any(part.epilogue.ops for part in group.parts)
    reading = pass_ms(context, *(member.weight for member in members))
    measured = sum(measured_ms(context, member.product.a, member.product.b) for member in members)
    faster = measured - reading / _BUS_SHARE - KERNEL_MS if measured else _READING_GAIN * reading
    return launches * launch_ms(context) + max(faster, 0) + KERNEL_MS * has_dependent_launch(context)
