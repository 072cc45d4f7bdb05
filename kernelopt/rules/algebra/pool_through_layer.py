"""avg_pool(layer(x, W)) = layer'(x, pooled W), for a linear layer, a convolution or a transposed one.

A linear layer's columns are averaged. A convolution's taps are smeared over the window, and its stride grows;
a 1x1 convolution has its input pooled instead. A transposed convolution becomes a plain one, where the pool's
stride is a multiple of its own. Windows must be whole and unpadded. Scales and shifts of whole channels may
stand before and between the pools. A smeared filter may have no gaps, since a zero weight would let in a NaN that
the model never reads.
"""

import math
from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import Chain, chains
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (_match(context, chain) for chain in chains(context))
    evidence = "the result of a convolution or linear layer is only averaged"
    return offer(context, "pool through layer", "folded_layers.pooled_layer", "algebra", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    while chain.take_pool():
        chain.take_affine()
    left = math.prod(chain.shape) / chain.layer.tensor.numel
    if left == 1 or (taps := _taps(chain)) is None:
        return None
    channels = chain.x.tensor.shape[1] // chain.geometry.get("groups", 1)
    flops = 2 * math.prod(chain.shape) * channels * taps
    floor = max(
        arithmetic_ms(context, chain.layer, flops), pass_ms(context, chain.x) + left * pass_ms(context, chain.layer)
    )
    # The smaller layer is taken to stay as far from its floor as the original is.
    after = floor * chain.layer_ms(context) / chain.floor_ms(context) + pass_ms(context, chain.weight) + KERNEL_MS
    before = chain.layer_ms(context) + (1 - left) * pass_ms(context, chain.layer)
    return chain.site(sizes=chain.shape, windows=chain.windows, ieee=chain.needs_ieee(context)), before - after


def _taps(chain: Chain) -> int | None:
    """How many taps the new layer has, or None where no plain convolution can do its work."""
    geometry, kernel = chain.geometry, chain.weight.tensor.shape[2:]
    if not geometry or (set(kernel) == set(geometry["stride"]) == {1} and not any(geometry["padding"])):
        return 1
    taps = 1
    for size, stride, padding, dilation, (window, step) in zip(
        kernel, geometry["stride"], geometry["padding"], geometry["dilation"], chain.windows[2:], strict=True
    ):
        # The inputs that the first window reads, and those that the new filter would span.
        pairs = [(place, tap * dilation - padding) for place in range(window) for tap in range(size)]
        if not geometry["transposed"]:
            read = {place * stride + shift for place, shift in pairs}
            span = max(read) - min(read) + 1
        elif step % stride:
            return None
        else:
            read = {(place - shift) // stride for place, shift in pairs if (place - shift) % stride == 0}
            span = max(((size - 1) * dilation - padding) // stride + (padding + window - 1) // stride + 1, 1)
        if len(read) < span:
            return None
        taps *= span
    return taps
