"""norm(x + residual) as one pass that also stores the sum, if that has other readers."""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, is_contiguous
from kernelopt.rules.matching.row_norm import RowNorm, is_stored, norm_through_casts, terms_of
from kernelopt.rules.matching.savings import Match, has_dependent_launch, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext

_WIDTHS = range(32, 8193)  # a row stays in registers
# What it spares, in passes over the sum. Inductor reads terms again only where the sum has other readers.
_FROM_L2, _TERMS_AGAIN = 0.5, 1.7


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (
        _match(context, graph, norm)
        for graph in context.dispatch.graphs
        for op in graph.of_kind("getitem", "mul", "_to_copy")
        if op.type and op.type.device == "cuda" and (norm := norm_through_casts(graph, op))
    )
    evidence = "norms add up their residuals again, and find little of them in L2"
    # A pattern that gives the sum would also match where nothing reads it, so it comes after one that does not.
    in_turn = sorted(filter(None, matches), key=lambda match: (-len(match[0].ops), len(match[0].outputs)))
    return offer(context, "residual sums in their norms", "residual_norm.residual_norm", "fusion", evidence, in_turn)


def _match(context: RuleContext, graph: Graph, norm: RowNorm) -> Match | None:
    total, shape = norm.x, norm.result.tensor.shape
    terms, ops = terms_of(graph, total), (total, *norm.ops)
    if not (terms and shape and norm.result.tensor.numel) or varies(shape[-1]) or shape[-1] not in _WIDTHS:
        return None
    if not all(_fits(op, norm) for op in (*terms, total, norm.result)):
        return None
    if not all(is_stored(graph, term, ops) for term in terms):
        return None
    gives = [norm.result, *([total] if any(user not in ops for user in graph.users(total)) else [])]
    vectors = {name: op for name, op in (("gain", norm.gain), ("shift", norm.shift)) if op}
    constants = {
        "reads": [*vectors],
        "eps": float(norm.eps),
        "centered": norm.centered,
        "dtypes": [op.tensor.dtype for op in gives],
        "dependent": has_dependent_launch(context),
    }
    passes = _FROM_L2 + _TERMS_AGAIN * (len(gives) - 1)
    return Site.of(graph, ops, (*terms, *vectors.values()), gives, constants), passes * pass_ms(context, total)


def _fits(op: Op, norm: RowNorm) -> bool:
    own, like = op.tensor, norm.result.tensor
    is_alike = own.dtype in FLOAT_SIZES and own.device == like.device and always_equal(own.shape, like.shape)
    return is_alike and is_contiguous(own)
