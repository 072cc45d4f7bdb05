"""avg_pool(layer(x, W)) = layer'(x, pooled W) or layer'(pooled x, W), for a linear layer or a convolution.

A linear layer's columns are averaged. A plain convolution keeps its filter, and reads means of its input at a larger
stride. A transposed one becomes a plain one with its taps smeared over the window, where the pool's stride is a
multiple of its own. Windows must be whole and unpadded. Scales and shifts of whole channels may stand before and
between the pools. A smeared filter may have no gaps, since a zero weight would let in a NaN that the model never
reads. Pooled weights have a twin, which keeps infinities as the model's. It doubles the new layer's arithmetic, though
a linear layer's runs in fp16 on a GPU.
"""

import math
from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import NO_WINDOW, Chain, Window
from kernelopt.rules.matching.layers import Layer
from kernelopt.rules.matching.savings import (
    KERNEL_MS,
    Match,
    arithmetic_ms,
    best_first,
    floor_ms,
    layer_ms,
    offer,
    pass_ms,
)
from kernelopt.rules.proposal import Proposal, RuleContext

_WIDEST = 64  # of a window over a plain convolution, each of whose places is an op
_FURTHEST = 3  # times its floor; up to there, the smaller layer is taken to stay as far from it as the original is


def propose(context: RuleContext) -> Iterator[Proposal]:
    chains = (chain for canonical in context.canonical for chain in canonical.chains)
    matches = best_first(_match(context, stage) for chain in chains for stage in chain.stages())
    evidence = "the result of a convolution or linear layer is only averaged"
    return offer(context, "pool through layer", "folded_layers.pooled_layer", "algebra", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    layer, windows = chain.layer, chain.windows
    # Means over whole dimensions, and over a product's rows, are for the rules that move sums.
    if not windows or chain.whole_dims is not None or set(windows[:2]) != {NO_WINDOW}:
        return None
    if (taps := _taps(layer, windows)) is None:
        return None
    is_pointwise = _is_pointwise(layer)
    pools_input = is_pointwise or not (layer.product or layer.geometry["transposed"])
    # Scaled or averaged weights would underflow fp16, at sizes that real checkpoints have.
    if layer.op.tensor.dtype == "float16" and not (pools_input and all(step.kind == "add" for step in chain.steps)):
        return None
    count = chain.result.tensor.numel * (1 if pools_input else 2)
    left, old_ms = count / layer.op.tensor.numel, layer_ms(context, layer)
    arithmetic = arithmetic_ms(context, layer.op, 2 * count * layer.depth * taps)
    floor = max(arithmetic, pass_ms(context, layer.x) + left * pass_ms(context, layer.op))
    after = floor * min(old_ms / floor_ms(context, layer), _FURTHEST) + pass_ms(context, layer.weight) + KERNEL_MS
    after += 2 * pass_ms(context, layer.x) * (pools_input and not is_pointwise)
    before = old_ms + (1 - left) * pass_ms(context, layer.op)
    ieee = not layer.product and context.forbids_tf32(chain.graph, layer.op)
    return chain.site(sizes=chain.reduced_sizes, windows=list(map(list, windows)), ieee=ieee), before - after


def _is_pointwise(layer: Layer) -> bool:
    geometry, kernel = layer.geometry, layer.weight.tensor.shape[2:]
    return not layer.product and set(kernel) == set(geometry["stride"]) == {1} and not any(geometry["padding"])


def _taps(layer: Layer, windows: list[Window]) -> int | None:
    """How many taps the new layer has, or None where no plain convolution can do its work."""
    geometry, kernel = layer.geometry, layer.weight.tensor.shape[2:]
    if layer.product or _is_pointwise(layer):
        return 1
    if not geometry["transposed"]:
        return math.prod(kernel) if all(window <= _WIDEST for window, _ in windows) else None
    taps = 1
    for size, stride, padding, dilation, (window, step) in zip(
        kernel, geometry["stride"], geometry["padding"], geometry["dilation"], windows[2:], strict=True
    ):
        if step % stride:
            return None
        # The inputs that the first window reads, and those that the new filter would span.
        pairs = [(place, tap * dilation - padding) for place in range(window) for tap in range(size)]
        read = {(place - shift) // stride for place, shift in pairs if (place - shift) % stride == 0}
        span = max(((size - 1) * dilation - padding) // stride + (padding + window - 1) // stride + 1, 1)
        if len(read) < span:
            return None
        taps *= span
    return taps
