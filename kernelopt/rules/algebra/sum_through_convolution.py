"""sum(conv(x, W)) = the sum over taps k of W[k] * (the sum of x over the places that tap k reads).

This holds along each spatial dimension alone, for a transposed convolution too, and for a mean. A sum over
channels moves into W, and one over the batch into x. Scales and shifts of whole channels may stand in between.
A nonlinearity or a second reader blocks the rule.
"""

import math
from collections.abc import Iterator

from kernelopt.rules.matching.affine_chain import Chain
from kernelopt.rules.matching.layers import Layer
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, is_contiguous
from kernelopt.rules.matching.savings import KERNEL_MS, Match, best_first, disjoint, layer_ms, offer, pass_ms
from kernelopt.rules.proposal import Proposal, RuleContext

_KERNELS = 4
_MOST_KINDS = 9  # of sum, for taps that read different pixels; with more, the kernel is not bound by memory
_LEAST_AREA, _MOST_ELEMENTS = 1024, 2**30  # of a channel, which fills a program; offsets within one are 32-bit


def propose(context: RuleContext) -> Iterator[Proposal]:
    chains = (chain for canonical in context.canonical for chain in canonical.chains if not chain.layer.product)
    matched = [(stage, match) for chain in chains for stage in chain.stages() if (match := _match(context, stage))]
    matches = list(disjoint(best_first(match for _, match in matched)))
    stages = [next(stage for stage, own in matched if own == match) for match in matches]
    entry = "folded_layers.summed_convolution"
    # An edit has one source, so the kernels are used only where they can take every site.
    if all(_suits_kernels(context, stage) for stage in stages):
        sites = (stage.site(sizes=list(stage.layer.shape), reads=_reads(stage.layer)) for stage in stages)
        entry = "mean_of_pixels.mean_of_pixels"
        matches = [(site, saved) for site, (_, saved) in zip(sites, matches, strict=True)]
    evidence = "the result of a convolution is only summed"
    return offer(context, "sum through convolution", entry, "algebra", evidence, matches)


def _suits_kernels(context: RuleContext, chain: Chain) -> bool:
    """Whether it is a mean over all pixels on a GPU, after which no tensor is a factor."""
    layer, order = chain.layer, chain.arrangement.constants["order"]
    tensors = [op.tensor for op in (layer.x, layer.weight, *(step.operand for step in chain.steps)) if op]
    if context.has_range or not all(each.device == "cuda" and each.dtype in FLOAT_SIZES for each in tensors):
        return False
    unreduced = next(prefix for prefix in chain.prefixes() if not prefix.is_reduced)
    areas = [math.prod(shape[2:]) for shape in (layer.x.tensor.shape, layer.shape)]
    return (
        chain.reduced_sizes == [*layer.shape[:2], *[1] * (len(layer.shape) - 2)]
        and order == sorted(order)
        and all(step.kind == "add" for step in chain.steps[len(unreduced.steps) :] if step.operand)
        and all(map(is_contiguous, tensors))
        and areas[0] >= _LEAST_AREA
        and max(*areas, layer.weight.tensor.numel) < _MOST_ELEMENTS
        and math.prod(len(set(map(tuple, axis))) for axis in _reads(layer)) <= _MOST_KINDS
    )


def _reads(layer: Layer) -> list[list[list[int]]]:
    """By axis and tap, the start, stop and step of the inputs that it reads."""
    settings = (layer.geometry[name] for name in ("stride", "padding", "dilation"))
    shapes = (shape[2:] for shape in (layer.x.tensor.shape, layer.shape, layer.weight.tensor.shape))
    axes = []
    for size, outputs, taps, stride, padding, dilation in zip(*shapes, *settings, strict=True):
        reaches = [tap * dilation - padding for tap in range(taps)]
        if layer.geometry["transposed"]:
            spans = [(max(-(reach // stride), 0), -((reach - outputs) // stride), 1) for reach in reaches]
        else:
            spans = [(max(reach, reach % stride), reach + (outputs - 1) * stride + 1, stride) for reach in reaches]
        axes.append([[start, min(stop, size), step] for start, stop, step in spans])
    return axes


def _match(context: RuleContext, chain: Chain) -> Match | None:
    layer, dims = chain.layer, chain.whole_dims
    if not dims or dims == [0]:
        return None
    left = chain.result.tensor.numel / layer.op.tensor.numel
    before = layer_ms(context, layer) + pass_ms(context, layer.op)
    after = pass_ms(context, layer.x, layer.weight) + left * before + _KERNELS * KERNEL_MS
    ieee = context.forbids_tf32(chain.graph, layer.op)
    return chain.site(sizes=list(layer.shape), dims=dims, ieee=ieee), before - after
