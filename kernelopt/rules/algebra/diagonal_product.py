"""diag(a) @ B scales the rows of B by a, and B @ diag(a) its columns. Batches of them too."""

from collections.abc import Iterator

from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.layers import Layer
from kernelopt.rules.matching.savings import Match, layer_ms, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (_match(context, canonical, layer) for canonical in context.canonical for layer in canonical.layers)
    evidence = "a product has a diagonal operand"
    return offer(context, "diagonal product", "diagonal_scale.diagonal_scale", "algebra", evidence, matches)


def _match(context: RuleContext, canonical: CanonicalGraph, layer: Layer) -> Match | None:
    view, product = canonical.view(layer.weight), layer.product
    diagonal = view.source
    if diagonal.kind != "diag_embed" or diagonal.args["offset"] or not canonical.graph.sole_user(diagonal):
        return None
    if not (product and product.is_plain) or layer.op.operands.count((layer.weight, *layer.repeats)[-1].name) > 1:
        return None
    # The matrices must be the diagonal ones, in their order. A transpose leaves each as it is.
    shape, held = diagonal.tensor.shape, (view.arrangement, view.arrangement.transposed())
    if {diagonal.args[name] % len(shape) for name in ("dim1", "dim2")} != {len(shape) - 2, len(shape) - 1}:
        return None
    if not any(each and each.is_in_order and each.shape[-2:] == shape[-2:] for each in held):
        return None
    names = tuple(op.name for op in (diagonal, *view.ops, *layer.repeats, layer.op))
    inputs = (diagonal.operands[0], layer.x.name, *([product.bias.name] if product.bias else []))
    site = Site(canonical.graph.fingerprint, names, inputs, names[-1:], {"left": layer.flipped})
    return site, layer_ms(context, layer) + pass_ms(context, diagonal) - pass_ms(context, layer.x, layer.x, layer.op)
