"""sum(conv(x, W)) = the sum over taps k of W[k] * (the sum of x over the places that tap k reads).

This holds along each spatial dimension alone, for a transposed convolution too, and for a mean. A sum over
channels moves into W, and one over the batch into x. Scales and shifts of whole channels may stand in between.
A nonlinearity or a second reader blocks the rule.
"""

from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import Chain
from kernelopt.rules.matching.savings import KERNEL_MS, Match, best_first, layer_ms, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext

_KERNELS = 4


def propose(context: RuleContext) -> Iterator[Proposal]:
    chains = (chain for canonical in context.canonical for chain in canonical.chains if not chain.layer.product)
    matches = best_first(_match(context, stage) for chain in chains for stage in chain.stages())
    evidence = "the result of a convolution is only summed"
    return offer(context, "sum through convolution", "folded_layers.summed_convolution", "algebra", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    layer, dims = chain.layer, chain.whole_dims
    if not dims or dims == [0]:
        return None
    left = chain.result.tensor.numel / layer.op.tensor.numel
    before = layer_ms(context, layer) + pass_ms(context, layer.op)
    after = pass_ms(context, layer.x, layer.weight) + left * before + _KERNELS * KERNEL_MS
    ieee = context.forbids_tf32(chain.graph, layer.op)
    return chain.site(sizes=list(layer.shape), dims=dims, ieee=ieee), before - after
