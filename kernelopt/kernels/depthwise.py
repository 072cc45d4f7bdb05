"""A depthwise convolution in 1 to 3 dimensions, in fp32 arithmetic, on the strides that it is given.

A thread computes a strip of outputs, one above another. Their windows overlap, and the compiler merges loads of
one address, so a 3 x 3 filter on 8 rows takes 30 loads and not 72. Neighbouring threads are neighbours in memory.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import statically_known_true

# An unrolled filter lives in registers, beside as many inputs.
_MAX_UNROLLED_TAPS = 64
# Products in one strip: bounds the size of the code, and so the time to compile it.
_MAX_PRODUCTS = 256
_LEAST_TUNED = 2**16  # elements of input; under it the launch is most of the time
_MOST_INT32_OUTPUTS = 2**31 - 2**12  # leaves room for the last block's tail


class _Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    outputs: int


class _Layer(NamedTuple):
    batch: int
    channels: int  # of the output
    multiplier: int
    channels_last: bool
    unrolled: bool


@triton.jit
def _unchanged(y: tl.tensor, channel: tl.tensor, operands: tl.tuple) -> tl.tensor:
    return y


@triton.jit
def _either(FIXED: tl.constexpr, coded: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """A constant of the code, unless `_coded` gave this number at run time."""
    return FIXED if coded is None else tl.where(coded[INDEX] == 1, FIXED, coded[INDEX] >> 1)


@triton.jit
def _strides(S: tl.constexpr, coded: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    strides = ()
    for dim in tl.static_range(5):
        strides += (_either(S[dim], coded, FIRST + dim),)  # type: ignore[assignment]
    return strides


@triton.jit
def _input(
    x: tl.tensor, corner: tl.tuple, d: tl.tensor, h: tl.tensor, w: tl.tensor, sizes: tl.tuple, s: tl.tuple,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, SHORT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input at (d, h, w) from the strip's corner, to which `x` points."""
    live = tl.full(x.shape, True, tl.int1)
    if D.padding > 0:
        live &= (corner[0] + d).to(tl.uint32) < sizes[0]
    if H.padding > 0 or SHORT:
        live &= (corner[1] + h).to(tl.uint32) < sizes[1]
    if W.padding > 0:
        live &= (corner[2] + w).to(tl.uint32) < sizes[2]
    offset = tl.cast(d, tl.int64) * s[2] + tl.cast(h, tl.int64) * s[3] + tl.cast(w, tl.int64) * s[4]
    return tl.load(x + offset, live, 0.0).to(tl.float32)


@triton.jit
def _depthwise_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, operands: tl.tuple, out: tl.tensor, coded: tl.tuple,
    epilogue: tl.constexpr, S: tl.constexpr, F: tl.constexpr, T: tl.constexpr, WIDE: tl.constexpr, SHORT: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`S`, `F` and `T` are the strides of the input, of the filters (channel, tap) and of the output.

    `coded` has the batch, the input's and output's sizes, `S` and `T`. A `SHORT` output may be lower than a strip.
    """
    batch, s, t = _either(L.batch, coded, 0), _strides(S, coded, 7), _strides(T, coded, 12)
    sizes = _either(D.size, coded, 1), _either(H.size, coded, 2), _either(W.size, coded, 3)
    depth, height, width = _either(D.outputs, coded, 4), _either(H.outputs, coded, 5), _either(W.outputs, coded, 6)
    strips = tl.cdiv(height, ROWS)
    program = tl.program_id(0)
    if WIDE or L.batch * L.channels * D.outputs * ((H.outputs + ROWS - 1) // ROWS) * W.outputs + BLOCK >= 2**31:
        program, batch = program.to(tl.int64), tl.cast(batch, tl.int64)
    lanes = batch * L.channels * depth * strips * width
    # Lanes past the end repeat the last one, and the last strip overlaps its neighbour, so tails need no masks.
    index = tl.minimum(program * BLOCK + tl.arange(0, BLOCK), lanes - 1)
    if L.channels_last:
        channel, index = index % L.channels, index // L.channels
    w, index = index % width, index // width
    h, index = tl.minimum(index % strips * ROWS, tl.maximum(height - ROWS, 0)), index // strips
    d, index = index % depth, index // depth
    if not L.channels_last:
        channel, index = index % L.channels, index // L.channels
    corner = (d * D.stride - D.padding, h * H.stride - H.padding, w * W.stride - W.padding)
    x += index.to(tl.int64) * s[0] + (channel // L.multiplier).to(tl.int64) * s[1]
    x += corner[0].to(tl.int64) * s[2] + corner[1].to(tl.int64) * s[3] + corner[2].to(tl.int64) * s[4]
    weight += channel * F[0]

    # Nothing is stored until every row is summed: loads are not merged across a store.
    results = ()
    for row in tl.static_range(ROWS):
        y = tl.zeros((BLOCK,), tl.float32)
        if L.unrolled:
            for tap in tl.static_range(D.taps * H.taps * W.taps):
                value = _input(
                    x, corner, tap // (H.taps * W.taps) * D.dilation,
                    row * H.stride + tap // W.taps % H.taps * H.dilation, tap % W.taps * W.dilation,
                    sizes, s, D, H, W, SHORT,
                )  # fmt: skip
                y += value * tl.load(weight + tap * F[1]).to(tl.float32)
        else:
            for line in range(D.taps * H.taps):
                deep, high = line // H.taps * D.dilation, row * H.stride + line % H.taps * H.dilation
                part = tl.zeros((BLOCK,), tl.float32)
                for column in tl.range(W.taps, loop_unroll_factor=4):
                    value = _input(x, corner, deep, high, column * W.dilation, sizes, s, D, H, W, SHORT)
                    part += value * tl.load(weight + (line * W.taps + column) * F[1]).to(tl.float32)
                y += part
        if bias is not None:
            y += tl.load(bias + channel).to(tl.float32)
        results += (epilogue(y, channel, operands),)  # type: ignore[assignment]

    out += index.to(tl.int64) * t[0] + channel.to(tl.int64) * t[1]
    out += d.to(tl.int64) * t[2] + h.to(tl.int64) * t[3] + w.to(tl.int64) * t[4]
    for row in tl.static_range(ROWS):
        tl.store(out + tl.cast(row, tl.int64) * t[3], results[row], h + row < height if SHORT else None)


def _strips(height: int, taps: int) -> list[triton.Config]:
    """Tall strips save loads and short ones save registers. A thread with a short strip takes several."""
    tallest = min(height, _MAX_PRODUCTS // taps) if taps <= _MAX_UNROLLED_TAPS else 1
    shapes = []
    for most, warps in ((8, 4), (16, 4), (4, 8), (8, 16)):
        strips = -(-height // min(most, tallest))
        rows = -(-height // strips)
        shapes.append((rows, 32 * warps * (4 if rows == 1 and taps <= 16 else 1), warps))
    return [
        triton.Config({"BLOCK": block, "ROWS": rows}, num_warps=warps, num_stages=1)
        for rows, block, warps in dict.fromkeys(shapes)
        if warps < 16 or taps <= 16  # 16 warps have only 128 registers a thread
    ]


def _axes(shape: Sequence[int], filters: Sequence[int], settings: Sequence[Sequence[int]]) -> list[_Axis]:
    axes = [_Axis(1, 1, 1, 0, 1, 1)] * (5 - len(shape))
    for size, taps, stride, padding, dilation in zip(shape[2:], filters[2:], *settings, strict=True):
        outputs = (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        axes.append(_Axis(size, taps, stride, padding, dilation, outputs))
    return axes


@functools.cache
def _plan(
    shape: tuple[int, ...], filters: tuple[int, ...], settings: tuple[tuple[int, ...], ...],
    channels_last: bool, tuned: bool,
) -> tuple[_Layer, list[_Axis], Any]:  # fmt: skip
    axes, taps = _axes(shape, filters, settings), math.prod(filters[2:])
    layer = _Layer(shape[0], filters[0], filters[0] // shape[1], channels_last, taps <= _MAX_UNROLLED_TAPS)
    configs = _strips(axes[1].outputs, taps)
    tune = triton.autotune(configs if tuned else configs[:1], key=["coded", "epilogue", "S"])
    return layer, axes, tune(_depthwise_kernel)


def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def _in_3d(strides: Sequence[int]) -> tuple[int, ...]:
    return (*strides[:2], *[0] * (5 - len(strides)), *strides[2:])


def _coded(numbers: Iterable[int | None]) -> tuple[int, ...]:
    """As odd numbers, since Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16.

    None, for a number that is fixed, becomes 1, and so a constant.
    """
    return tuple(1 if number is None else 2 * number + 1 for number in numbers)


def convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], channels_last: bool = False,
    epilogue: Any = _unchanged, operands: Sequence[torch.Tensor] = (), typical: Sequence[int | None] = (),
) -> torch.Tensor:  # fmt: skip
    """Each filter reads one channel. `epilogue(y, channel, operands)` maps fp32 results before they are stored.

    `typical` has a size for each dimension that varies, and None for the others. One compiled kernel then serves
    all sizes, provided that the channels are fixed, and the strides too where only the batch varies.
    """
    settings = tuple(map(tuple, (stride, padding, dilation)))
    shape = tuple(usual or size for usual, size in zip(typical, x.shape, strict=True)) if typical else x.shape
    tuned = x.is_cuda and math.prod(shape) >= _LEAST_TUNED
    layer, planned, kernel = _plan(shape, weight.shape, settings, channels_last, tuned)
    batch, axes = x.shape[0], _axes(x.shape, weight.shape, settings) if typical else planned
    sizes, filters = [axis.outputs for axis in axes[2 - x.ndim :]], weight.reshape(layer.channels, -1)
    if channels_last:
        out = x.new_empty((batch, *sizes, layer.channels)).movedim(-1, 1)
        filters = filters.T.contiguous().T  # a warp then reads one tap of 32 channels from one line
    else:
        out = x.new_empty((batch, layer.channels, *sizes))
    height, columns = axes[1].outputs, batch * layer.channels * axes[0].outputs * axes[2].outputs
    strides, coded, wide, short = (*_in_3d(x.stride()), *_in_3d(out.stride())), None, False, False
    if typical:
        spatial = [None] * (5 - x.ndim) + list(typical[2:])
        live = [stride if any(spatial) and not statically_known_true(stride <= 1) else None for stride in strides]
        strides = tuple(stride if given is None else 0 for stride, given in zip(strides, live, strict=True))
        extents = [usual and axis[field] for field in (0, -1) for usual, axis in zip(spatial, axes, strict=True)]
        coded = _coded([typical[0] and batch, *extents, *live])
        wide, short = not statically_known_true(out.numel() <= _MOST_INT32_OUTPUTS), bool(spatial[1])
    with torch.cuda.device_of(x):
        kernel[lambda meta: (_cdiv(columns * _cdiv(height, meta["ROWS"]), meta["BLOCK"]),)](
            x, filters, bias if bias is None else bias.contiguous(), tuple(operands) or (x,), out, coded,
            epilogue, strides[:5], filters.stride(), strides[5:], wide, short, layer, *planned,
        )  # fmt: skip
    return out
