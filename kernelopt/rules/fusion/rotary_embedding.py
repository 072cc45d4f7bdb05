"""x * cos + cat([-high, low]) * sin as one kernel, for which tables that the model computes are computed once."""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal, stride_unit
from kernelopt.rules.matching.own_calls import FLOAT_SIZES
from kernelopt.rules.matching.rotary import Rotary, rotary
from kernelopt.rules.matching.row_norm import is_stored
from kernelopt.rules.matching.savings import Match, has_dependent_launch, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext

_TRIGONOMETRY_PASSES = 5  # what a sine and a cosine for each element cost, in passes over 16-bit data on an H200
_MOST_ROWS = 2**30
_WIDEST = 2048


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (
        _match(context, graph, found)
        for graph in context.dispatch.graphs
        for op in graph.of_kind("add", "cat")
        if op.type and op.type.device == "cuda" and not varies(*op.type.shape[-1:]) and (found := rotary(graph, op))
    )
    evidence = "a sine and a cosine are computed for each element that is rotated"
    return offer(context, "rotary tables read once", "rotary_embedding.rotary_embedding", "fusion", evidence, matches)


def _match(context: RuleContext, graph: Graph, found: Rotary) -> Match | None:
    ops, reads = tuple({op.name: op for op in found.ops}.values()), (found.x, found.cos, found.sin)
    out, rank = ops[-1].tensor, len(ops[-1].tensor.shape)
    if not (1 < rank <= 4 and 0 < out.numel < _MOST_ROWS and out.shape[-1] <= _WIDEST):
        return None
    if not always_equal(found.x.tensor.shape, out.shape) or not all(_suits(graph, op) for op in (*reads, ops[-1])):
        return None
    if not all(user in ops for op in ops[:-1] for user in graph.users(op)) or not _is_computed(graph, found.cos):
        return None
    order = [*sorted(range(rank - 1), key=lambda dim: -out.strides[dim]), rank - 1]
    constants = {"order": order, "dtype": out.dtype, "dependent": has_dependent_launch(context)}
    passes = _TRIGONOMETRY_PASSES * 2 / FLOAT_SIZES[out.dtype] - (0 if is_stored(graph, found.x, ops) else 2)
    return Site.of(graph, ops, reads, ops[-1:], constants), passes * pass_ms(context, ops[-1])


def _suits(graph: Graph, op: Op) -> bool:
    """Triton would compile again where a stride that varies stopped being a multiple of 16."""
    own = op.tensor
    return own.dtype in FLOAT_SIZES and own.strides[-1] == 1 and stride_unit(graph, op) % 16 == 0


def _is_computed(graph: Graph, table: Op) -> bool:
    """Whether it comes from a cosine in this graph, through moves and factors, which Inductor would all repeat."""
    while table.kind != "cos" and table.operands and not table.is_vendor:
        table = graph.by_name[table.operands[0]]
    return table.kind == "cos"
