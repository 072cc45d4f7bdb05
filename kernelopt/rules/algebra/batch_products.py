"""[a @ W + b for a in parts] = split(cat(parts) @ W + b), where no part depends on another's product.

An unrolled loop makes many small products with one weight, and each costs a launch.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.savings import Match, launch_ms, offer, pass_ms
from kernelopt.rules.matching.unrolled_loops import Dependencies, Parameters, Use, repeated_layers, stacked_source
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (match for canonical in context.canonical for match in _matches(context, canonical))
    evidence = "independent products share a weight"
    return offer(context, "batch products", "hoisted_products.batched_product", "fusion", evidence, matches)


def _matches(context: RuleContext, canonical: CanonicalGraph) -> Iterator[Match]:
    if not (layers := repeated_layers(canonical)):
        return
    dependencies, launch = Dependencies(canonical.graph), launch_ms(context)
    for parameters, uses in layers.items():
        members: dict[str, Use] = {}
        earlier = 0
        for use in uses:
            if not earlier & dependencies.needs([use.x.name]) and use.x.name not in parameters.inputs:
                members.setdefault(use.x.name, use)
            earlier |= dependencies.bit(use)
        batch = list(members.values())
        if len(batch) > 2:
            site = _site(canonical.graph, parameters, batch)
            copies = 2 * pass_ms(context, *(use.x for use in batch)) if site.constants["dim"] != 0 else 0
            saving = (len(batch) - 2) * launch - copies
            if saving > 0 and dependencies.merge(batch, site.inputs):
                yield site, saving


def _site(graph: Graph, parameters: Parameters, batch: list[Use]) -> Site:
    ops, parts = [op for use in batch for op in use.ops], [use.x for use in batch]
    source = stacked_source(graph, parts)
    if source:
        ops += parts
    outputs = [use.result for use in batch]
    # Results that are only joined again are never split.
    join = graph.sole_user(outputs[0])
    joined = join and join.kind in ("cat", "stack") and join.args["dim"] == 0
    if join and joined and join.operands == [op.name for op in outputs] and all(map(graph.sole_user, outputs)):
        ops.append(join)
        outputs = [join]
    inputs = (*parameters.inputs, *([source[0]] if source else (part.name for part in parts)))
    constants = {
        "transposed": parameters.transposed,
        "biased": bool(parameters.bias),
        "dim": source and source[1],
        "shapes": [list(op.tensor.shape) for op in outputs],
    }
    return Site(graph.fingerprint, tuple(op.name for op in ops), inputs, tuple(op.name for op in outputs), constants)
