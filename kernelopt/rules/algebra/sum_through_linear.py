"""sum(x @ W + b) = x @ sum(W) + sum(b), and likewise over rows, and for a mean.

Reshapes that keep the last dimension, constant factors and further biases may stand in between, and after
those, transposes. Anything else, such as a nonlinearity or a second reader of the product, blocks the rule.
"""

import math
from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.products import Product, products
from kernelopt.rules.matching.views import RESHAPES, constant_factor, permutation
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = [
        (product, site)
        for graph in context.dispatch.graphs
        for product in products(graph, "mm", "addmm")
        if (site := _match(graph, product))
    ]
    # Two products that are added and then summed would both claim the sum.
    matches = list({site.outputs: (product, site) for product, site in matches}.values())
    if matches:
        sites = tuple(site for _, site in matches)
        flops = sum(product.flops for product, _ in matches)
        yield Proposal(
            context.edit("sum through linear", kernel_source("summed_product"), "summed_product", sites),
            "algebra",
            f"{flops / 1e9:.3g} GFLOP of matrix products are only summed",
            flops / context.hardware.flops_per_ms["float32"],
        )


def _match(graph: Graph, product: Product) -> Site | None:
    kind, columns = product.op.tensor.dtype, product.op.tensor.shape[-1]
    if "float" not in kind or (product.bias and not _is_bias(product.bias, columns)):
        return None
    chain, scale = [product.op], 1.0
    biases = [(product.bias.name, 1.0)] if product.bias else []
    # The chain's value is a tensor of `shape`, whose last dimension is the columns, permuted by `axes`.
    shape, axes = product.op.tensor.shape, [0, 1]
    while (op := graph.sole_user(chain[-1])) and op.type and op.type.dtype == kind:
        value = chain[-1]
        chain.append(op)
        if op.kind in ("sum", "mean"):
            dims = sorted(axes[dim] for dim in op.args.get("dim") or range(len(shape)))
            kept = [axis for axis in axes if axis not in dims]
            count = math.prod(shape[dim] for dim in dims)
            share = 1 / count if op.kind == "mean" else 1
            constants = {
                "rows": list(shape[:-1]),
                "dims": dims,
                "scale": scale * share,
                "bias_scales": [factor * share for _, factor in biases],
                "order": [sorted(kept).index(axis) for axis in kept],
                "shape": list(op.type.shape),
            }
            inputs = (product.a.name, product.b.name, *(name for name, _ in biases))
            return (
                Site(graph.fingerprint, tuple(link.name for link in chain), inputs, (op.name,), constants)
                if count > 1
                else None
            )
        if order := permutation(op):
            axes = [axes[dim] for dim in order]
            continue
        transposed = axes != sorted(axes)
        if op.type.shape != value.tensor.shape:
            if transposed or op.type.shape[-1:] != (columns,) or op.type.numel != value.tensor.numel:
                return None
            shape, axes = op.type.shape, list(range(len(op.type.shape)))
        if (factor := constant_factor(op)) is not None:
            scale *= factor
            biases = [(name, old * factor) for name, old in biases]
        elif not transposed and (bias := _added_bias(graph, op, value, columns)):
            biases.append(bias)
        elif op.kind not in RESHAPES:
            return None
    return None


def _added_bias(graph: Graph, op: Op, value: Op, columns: int) -> tuple[str, float] | None:
    if op.kind not in ("add", "sub") or op.args.get("alpha") != 1:
        return None
    first, second = graph.operand(op, "self"), graph.operand(op, "other")
    bias = second if first is value else first if op.kind == "add" else None
    if bias and bias is not value and _is_bias(bias, columns):
        return bias.name, 1.0 if op.kind == "add" else -1.0
    return None


def _is_bias(op: Op, columns: int) -> bool:
    """The same for every row."""
    return op.type is not None and (op.type.numel == 1 or op.type.numel == op.type.shape[-1] == columns)
