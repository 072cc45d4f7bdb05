"""diag(a) @ B scales the rows of B by a, and B @ diag(a) its columns. Batches of them too."""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.products import Product, products
from kernelopt.rules.matching.savings import Match, arithmetic_ms, is_real, measured_ms, offer, pass_ms
from kernelopt.rules.matching.views import before_reshapes
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (
        _match(context, graph, product, left)
        for graph in context.dispatch.graphs
        if graph.of_kind("diag_embed")
        for product in products(graph, "mm", "bmm")
        for left in (True, False)
    )
    evidence = "a product has a diagonal operand"
    return offer(context, "diagonal product", "diagonal_scale.diagonal_scale", "algebra", evidence, matches)


def _match(context: RuleContext, graph: Graph, product: Product, left: bool) -> Match | None:
    operand, matrix = (product.a, product.b) if left else (product.b, product.a)
    diagonal, path = before_reshapes(graph, operand)
    if diagonal.kind != "diag_embed" or not graph.sole_user(diagonal) or operand is matrix or not is_real(matrix):
        return None
    rank = len(diagonal.tensor.shape)
    if diagonal.args["offset"] or {diagonal.args[name] % rank for name in ("dim1", "dim2")} != {rank - 2, rank - 1}:
        return None
    names = tuple(op.name for op in (diagonal, *path, product.op))
    site = Site(graph.fingerprint, names, (diagonal.operands[0], matrix.name), names[-1:], {"left": left})
    floor = max(arithmetic_ms(context, product.op, product.flops), pass_ms(context, operand, matrix, product.op))
    before = max(floor, measured_ms(context, operand, matrix)) + pass_ms(context, diagonal)
    return site, before - pass_ms(context, matrix, matrix, product.op)
