"""[a @ W + b for a in parts] = split(cat(parts) @ W + b), where no part depends on another's product.

An unrolled loop makes many small products with one weight, and each costs a launch.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.products import Product
from kernelopt.rules.matching.savings import Match, launch_ms, offer, pass_ms
from kernelopt.rules.matching.unrolled_loops import Dependencies, Layer, repeated_layers, stacked_source
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (match for graph in context.dispatch.graphs for match in _matches(context, graph))
    evidence = "independent products share a weight"
    return offer(context, "batch products", "hoisted_products.batched_product", "fusion", evidence, matches)


def _matches(context: RuleContext, graph: Graph) -> Iterator[Match]:
    if not (layers := repeated_layers(graph)):
        return
    dependencies, launch = Dependencies(graph), launch_ms(context)
    for layer, uses in layers.items():
        members: dict[str, Product] = {}
        earlier = 0
        for product in uses:
            if not earlier & dependencies.needs([product.a.name]) and product.a.name not in layer.inputs:
                members.setdefault(product.a.name, product)
            earlier |= dependencies.bit(product)
        batch = list(members.values())
        if len(batch) > 2:
            site = _site(graph, layer, batch)
            copies = 2 * pass_ms(context, *(product.a for product in batch)) if site.constants["dim"] != 0 else 0
            saving = (len(batch) - 2) * launch - copies
            if saving > 0 and dependencies.merge(batch, site.inputs):
                yield site, saving


def _site(graph: Graph, layer: Layer, batch: list[Product]) -> Site:
    ops, parts = [op for product in batch for op in layer.ops(product)], [product.a for product in batch]
    source = stacked_source(graph, parts)
    if source:
        ops += parts
    outputs, shape = [product.op.name for product in batch], None
    # Results that are only joined again are never split.
    join = graph.sole_user(batch[0].op)
    joined = join and join.kind in ("cat", "stack") and join.args["dim"] == 0 and join.operands == outputs
    if join and joined and all(graph.sole_user(product.op) for product in batch):
        ops.append(join)
        outputs, shape = [join.name], list(join.tensor.shape)
    inputs = (*layer.inputs, *([source[0]] if source else (part.name for part in parts)))
    constants = {
        "transposed": layer.transposed,
        "biased": bool(layer.bias),
        "dim": source and source[1],
        "shape": shape,
    }
    return Site(graph.fingerprint, tuple(op.name for op in ops), inputs, tuple(outputs), constants)
