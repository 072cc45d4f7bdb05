"""sum(conv(x, W)) = the sum over taps k of W[k] * (the sum of x over the places that tap k reads).

This holds along each spatial dimension alone, for a transposed convolution too, and for a mean. A sum over
channels moves into W, and one over the batch into x. Reshapes, and scales and shifts of whole channels, eval
BatchNorm among them, may stand in between. A nonlinearity or a second reader blocks the rule.
"""

import math
from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import Chain, chains
from kernelopt.rules.matching.savings import KERNEL_MS, Match, offer, pass_ms
from kernelopt.rules.matching.views import same_dims
from kernelopt.rules.proposal import Proposal, RuleContext

_KERNELS = 4


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (_match(context, chain) for chain in chains(context) if chain.is_convolution)
    evidence = "the result of a convolution is only summed"
    return offer(context, "sum through convolution", "folded_layers.summed_convolution", "algebra", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    summed: list[int] = []
    share, sizes = 1.0, list(chain.shape)
    # Sums in a row, as in `.mean(3).mean(2)`, count as one.
    while (op := chain.graph.sole_user(chain.ops[-1])) and op.kind in ("sum", "mean"):
        value = chain.ops[-1].tensor
        if not value.shape or op.tensor.dtype != value.dtype:
            break
        dims = same_dims(value.shape, op.args.get("dim") or range(len(value.shape)), sizes)
        if dims is None:
            break
        share *= op.tensor.numel / value.numel if op.kind == "mean" else 1
        summed += dims
        sizes = [1 if dim in dims else size for dim, size in enumerate(sizes)]
        chain.ops.append(op)
    if not set(summed) - {0}:
        return None
    left = math.prod(sizes) / chain.layer.tensor.numel
    before = chain.layer_ms(context) + pass_ms(context, chain.layer)
    after = pass_ms(context, chain.x, chain.weight) + left * before + _KERNELS * KERNEL_MS
    site = chain.site(sizes=chain.shape, dims=sorted(summed), share=share, ieee=chain.needs_ieee(context))
    return site, before - after
