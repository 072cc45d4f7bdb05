"""The mean of a convolution over its pixels, in two launches: the sums of what each tap reads, and their products.

It computes what `folded_layers.summed_convolution` does, but in float64 and with no weight summed or scaled first.
So the host has no values to check. A channel with a weight or a factor that is not finite, whose result turns on the
sign of every pixel, is computed as the model does. The device decides, and such a channel is slow.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

_PROGRAMS = 8192  # for the sums: enough that the last wave is a small part
_MOST_CHUNKS = 16  # of a channel's pixels, since each product reads them all
_SUMMED = 4096
_TERMS = tl.constexpr(1024)


class _Axis(NamedTuple):
    """Input `i` meets output `o` in tap `t` where `i = o * stride + t * dilation - padding`, or the other way round."""

    size: int
    outputs: int
    stride: int
    padding: int
    dilation: int
    ranges: tuple[tuple[int, ...], ...]  # of the inputs that a tap reads: start, stop and step, each listed once
    range_of: tuple[int, ...]  # by tap


class _Layer(NamedTuple):
    channels: int  # of the input
    inputs: int  # channels of one group
    outputs: int
    strides: tuple[int, ...]  # of the weight: for a group, and for its output and input channels
    transposed: bool
    kinds: int  # of sum: one for each choice of a range along every axis
    chunks: int
    steps: tuple[tuple[Any, ...], ...]  # a kind, an operand's index or -1, a number, and the operand's stride


@triton.jit
def _is_read(position: tl.tensor, A: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    start: tl.constexpr = A.ranges[INDEX][0]
    stop: tl.constexpr = A.ranges[INDEX][1]
    step: tl.constexpr = A.ranges[INDEX][2]
    return (position >= start) & (position < stop) & (position % step == start % step)


@triton.jit
def _sums_kernel(
    x: tl.tensor, sums: tl.tensor, L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To [image, channel, chunk, kind]."""
    area: tl.constexpr = D.size * H.size * W.size
    high: tl.constexpr = len(H.ranges)
    wide: tl.constexpr = len(W.ranges)
    program = tl.program_id(0).to(tl.int64)
    x += program // L.chunks * area
    slot, totals = tl.arange(0, SLOTS), tl.zeros((SLOTS,), tl.float64)
    for start in range(tl.program_id(0) % L.chunks * BLOCK, area, L.chunks * BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + at, at < area, 0.0).to(tl.float32).to(tl.float64)
        d, h, w = at // (H.size * W.size), at // W.size % H.size, at % W.size
        for kind in tl.static_range(tl.constexpr(L.kinds)):
            is_read = _is_read(d, D, kind // (high * wide)) & _is_read(h, H, kind // wide % high)
            total = tl.sum(tl.where(is_read & _is_read(w, W, kind % wide), values, 0.0))
            totals += tl.where(slot == kind, total, 0.0)
    tl.store(sums + program * L.kinds + slot, totals, slot < L.kinds)


@triton.jit
def _range_of(tap: tl.tensor, A: tl.constexpr) -> tl.tensor:
    index = tl.zeros_like(tap)
    for each in tl.static_range(len(A.range_of)):
        index = tl.where(tap % len(A.range_of) == each, A.range_of[each], index)
    return index


@triton.jit
def _stepped(y: tl.tensor, operands: tl.tuple, channel: tl.tensor, L: tl.constexpr, SHIFTS: tl.constexpr) -> tl.tensor:
    for index in tl.static_range(len(L.steps)):
        value = L.steps[index][2]
        if L.steps[index][1] >= 0:
            value = tl.load(operands[L.steps[index][1]] + channel * L.steps[index][3]).to(tl.float32).to(y.dtype)
        if L.steps[index][0] == "mul":
            y *= value
        elif L.steps[index][0] == "div":
            y /= value
        elif L.steps[index][0] == "standardize":
            y /= tl.sqrt(value + L.steps[index][2])
        elif SHIFTS:
            y += value * L.steps[index][2] if L.steps[index][1] >= 0 else value
    return y


@triton.jit
def _source(output: tl.tensor, tap: tl.tensor, A: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """The input that an output reads in a tap, and whether there is one."""
    reach = tap % len(A.range_of) * A.dilation - A.padding
    if TRANSPOSED:
        position = (output - reach) // A.stride
        exists = position * A.stride == output - reach
    else:
        position, exists = output * A.stride + reach, output >= 0
    return position, exists & (position >= 0) & (position < A.size)


@triton.jit
def _as_written(
    x: tl.tensor, weight: tl.tensor, operands: tl.tuple, channel: tl.tensor,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean of one channel of one image, pixel by pixel. A plain convolution multiplies its padding too."""
    area: tl.constexpr = D.outputs * H.outputs * W.outputs
    plane: tl.constexpr = len(H.range_of) * len(W.range_of)
    transposed: tl.constexpr = L.transposed
    total = tl.zeros((), tl.float64)
    for start in range(0, area, _TERMS):
        pixel, y = start + tl.arange(0, _TERMS), tl.zeros((_TERMS,), tl.float64)
        for tap in range(len(D.range_of) * plane):
            d, has_d = _source(pixel // (H.outputs * W.outputs), tap // plane, D, transposed)
            h, has_h = _source(pixel // W.outputs % H.outputs, tap // len(W.range_of), H, transposed)
            w, has_w = _source(pixel % W.outputs, tap, W, transposed)
            at, exists = x + (d * H.size + h) * W.size + w, has_d & has_h & has_w
            for own in range(tl.constexpr(L.inputs)):
                values = tl.load(at + tl.cast(own, tl.int64) * (D.size * H.size * W.size), exists, 0.0).to(tl.float32)
                terms = values.to(tl.float64) * tl.load(weight + own * L.strides[2] + tap).to(tl.float32)
                y += tl.where(exists, terms, 0.0) if transposed else terms
        total += tl.sum(tl.where(pixel < area, _stepped(y, operands, channel, L, True), 0.0))
    return total / area


@triton.jit
def _products_kernel(
    x: tl.tensor, weight: tl.tensor, sums: tl.tensor, operands: tl.tuple, out: tl.tensor,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one channel of one image."""
    line: tl.constexpr = len(W.range_of)
    taps: tl.constexpr = len(D.range_of) * len(H.range_of) * line
    channels: tl.constexpr = L.channels // L.inputs * L.outputs
    image, channel = (tl.program_id(0) // channels).to(tl.int64), tl.program_id(0) % channels
    first = image * L.channels + channel // L.outputs * L.inputs
    weight += channel // L.outputs * L.strides[0] + channel % L.outputs * L.strides[1]
    total, spoiled = tl.zeros((_TERMS,), tl.float64), tl.zeros((_TERMS,), tl.float32)
    for start in range(0, L.inputs * taps, _TERMS):
        term = start + tl.arange(0, _TERMS)
        own, tap, exists = term // taps, term % taps, term < L.inputs * taps
        kind = _range_of(tap // (len(H.range_of) * line), D) * len(H.ranges) + _range_of(tap // line, H)
        at = sums + (first + own) * (L.chunks * L.kinds) + (kind * len(W.ranges) + _range_of(tap, W))
        read = tl.zeros((_TERMS,), tl.float64)
        for chunk in tl.static_range(tl.constexpr(L.chunks)):
            read += tl.load(at + chunk * L.kinds, exists, 0.0)
        weights = tl.load(weight + own * L.strides[2] + tap, exists, 0.0).to(tl.float32)
        total += read * weights.to(tl.float64)
        spoiled += weights * 0.0
    scale = _stepped(tl.full((), 1.0, tl.float64), operands, channel, L, False)
    if tl.sum(spoiled) + scale * 0.0 == 0.0:
        mean = _stepped(tl.sum(total) / (D.outputs * H.outputs * W.outputs), operands, channel, L, True)
    else:
        mean = _as_written(x + first * (D.size * H.size * W.size), weight, operands, channel, L, D, H, W)
    tl.store(out + tl.program_id(0), mean.to(tl.float32))


def _axis(size: int, outputs: int, stride: int, padding: int, dilation: int, reads: list[list[int]]) -> _Axis:
    ranges = tuple(dict.fromkeys(map(tuple, reads)))
    return _Axis(size, outputs, stride, padding, dilation, ranges, tuple(ranges.index(tuple(each)) for each in reads))


def mean_of_pixels(
    x: torch.Tensor, weight: torch.Tensor, *operands: torch.Tensor, steps: list[list[Any]], geometry: dict[str, Any],
    view: dict[str, list[int]], sizes: list[int], reads: list[list[list[int]]],
) -> torch.Tensor:  # fmt: skip
    """For contiguous tensors. `steps`, `geometry` and `view` are those of `folded_layers`.

    The convolution's own shape is `sizes`. `reads` has, by axis and tap, the start, stop and step of its inputs.
    """
    settings = (geometry[name] for name in ("stride", "padding", "dilation"))
    axes = [_axis(1, 1, 1, 0, 1, [[0, 1, 1]])] * 2 + list(map(_axis, x.shape[2:], sizes[2:], *settings, reads))
    axes, tensors, planes = axes[-3:], (x, weight, *operands), x.shape[0] * x.shape[1]
    inputs, outputs = (channels // geometry["groups"] for channels in (x.shape[1], sizes[1]))
    taps = math.prod(weight.shape[2:])
    within = (taps, outputs * taps) if geometry["transposed"] else (inputs * taps, taps)
    area, kinds = math.prod(x.shape[2:]), math.prod(len(axis.ranges) for axis in axes)
    block = min(_SUMMED, triton.next_power_of_2(area))
    chunks = max(1, min(_PROGRAMS // planes, area // block, _MOST_CHUNKS))
    own_steps = tuple(
        (kind, -1, number, 0) if slot is None else (kind, slot, number, int(tensors[slot].numel() > 1))
        for kind, slot, number in steps
    )
    strides = (inputs * outputs * taps, *within)
    layer = _Layer(x.shape[1], inputs, outputs, strides, geometry["transposed"], kinds, chunks, own_steps)
    sums, out = x.new_empty((planes, chunks, kinds), dtype=torch.float64), x.new_empty(view["shape"])
    _sums_kernel[(planes * chunks,)](x, sums, layer, *axes, triton.next_power_of_2(kinds), block)
    _products_kernel[(out.numel(),)](x, weight, sums, tensors, out, layer, *axes)
    return out
