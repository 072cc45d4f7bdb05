"""sum(s * (x @ W) + t) = x @ sum(s * W) + sum(t), and likewise over rows, and for a mean.

The sum may run over any part of the rows or of the channels, and the scale s and the shift t hold one number, or one
for each channel. Anything else in between, such as a nonlinearity or a second reader, blocks the rule.
"""

import math
from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import Chain
from kernelopt.rules.matching.arrangement import in_order
from kernelopt.rules.matching.savings import Match, best_first, offer
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    chains = (chain for canonical in context.canonical for chain in canonical.chains if chain.layer.product)
    matches = best_first(_match(context, stage) for chain in chains for stage in chain.stages())
    evidence = "the result of a matrix product is only summed"
    return offer(context, "sum through linear", "summed_product.summed_product", "algebra", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    # A sum over a batch can only move into x if every product has the same weight.
    terms = math.prod(axis.size for axis in chain.averaged if axis.dim or chain.layer.has_one_weight)
    if terms == 1 or chain.sliding or chain.is_channel_pool:  # those are for `pool_through_layer`
        return None
    axes = sorted((*chain.averaged, *in_order(chain.arrangement.axes)), key=lambda axis: -axis.step)
    parts = [[[axis.size, axis in chain.averaged] for axis in axes if axis.dim == dim] for dim in range(3)]
    return chain.site(parts=parts), (1 - 1 / terms) * chain.layer.flops / context.hardware.flops_per_ms["float32"]
