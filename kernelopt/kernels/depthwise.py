"""A depthwise convolution in 1 to 3 dimensions, in fp32 arithmetic, on the strides that it is given.

A thread computes a strip of outputs, one above another. Their windows overlap, and the compiler merges loads of
one address, so a 3 x 3 filter on 8 rows takes 30 loads and not 72. Neighbouring threads are neighbours in memory.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

# An unrolled filter lives in registers, beside as many inputs.
_MAX_UNROLLED_TAPS = 64
# Products in one strip: bounds the size of the code, and so the time to compile it.
_MAX_PRODUCTS = 256
_LEAST_TUNED = 2**16  # elements of input; under it the launch is most of the time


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
def _input(
    x: tl.tensor, corner: tl.tuple, d: tl.tensor, h: tl.tensor, w: tl.tensor,
    S: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input at (d, h, w) from the strip's corner, to which `x` points."""
    live = tl.full(x.shape, True, tl.int1)
    if D.padding > 0:
        live &= (corner[0] + d).to(tl.uint32) < D.size
    if H.padding > 0:
        live &= (corner[1] + h).to(tl.uint32) < H.size
    if W.padding > 0:
        live &= (corner[2] + w).to(tl.uint32) < W.size
    offset = tl.cast(d, tl.int64) * S[2] + tl.cast(h, tl.int64) * S[3] + tl.cast(w, tl.int64) * S[4]
    return tl.load(x + offset, live, 0.0).to(tl.float32)


@triton.jit
def _depthwise_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, operands: tl.tuple, out: tl.tensor,
    epilogue: tl.constexpr, S: tl.constexpr, F: tl.constexpr, T: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`S`, `F` and `T` are the strides of the input, of the filters (channel, tap) and of the output."""
    strips: tl.constexpr = (H.outputs + ROWS - 1) // ROWS
    lanes: tl.constexpr = L.batch * L.channels * D.outputs * strips * W.outputs
    program = tl.program_id(0)
    if lanes + BLOCK >= 2**31:
        program = program.to(tl.int64)
    # Lanes past the end repeat the last one, and the last strip overlaps its neighbour, so tails need no masks.
    index = tl.minimum(program * BLOCK + tl.arange(0, BLOCK), lanes - 1)
    if L.channels_last:
        channel, index = index % L.channels, index // L.channels
    w, index = index % W.outputs, index // W.outputs
    h, index = tl.minimum(index % strips * ROWS, H.outputs - ROWS), index // strips
    d, index = index % D.outputs, index // D.outputs
    if not L.channels_last:
        channel, index = index % L.channels, index // L.channels
    corner = (d * D.stride - D.padding, h * H.stride - H.padding, w * W.stride - W.padding)
    x += index.to(tl.int64) * S[0] + (channel // L.multiplier).to(tl.int64) * S[1]
    x += corner[0].to(tl.int64) * S[2] + corner[1].to(tl.int64) * S[3] + corner[2].to(tl.int64) * S[4]
    weight += channel * F[0]

    # Nothing is stored until every row is summed: loads are not merged across a store.
    results = ()
    for row in tl.static_range(ROWS):
        y = tl.zeros((BLOCK,), tl.float32)
        if L.unrolled:
            for tap in tl.static_range(D.taps * H.taps * W.taps):
                value = _input(
                    x, corner, tap // (H.taps * W.taps) * D.dilation,
                    row * H.stride + tap // W.taps % H.taps * H.dilation, tap % W.taps * W.dilation, S, D, H, W,
                )  # fmt: skip
                y += value * tl.load(weight + tap * F[1]).to(tl.float32)
        else:
            for line in range(D.taps * H.taps):
                deep, high = line // H.taps * D.dilation, row * H.stride + line % H.taps * H.dilation
                part = tl.zeros((BLOCK,), tl.float32)
                for column in tl.range(W.taps, loop_unroll_factor=4):
                    value = _input(x, corner, deep, high, column * W.dilation, S, D, H, W)
                    part += value * tl.load(weight + (line * W.taps + column) * F[1]).to(tl.float32)
                y += part
        if bias is not None:
            y += tl.load(bias + channel).to(tl.float32)
        results += (epilogue(y, channel, operands),)  # type: ignore[assignment]

    out += index.to(tl.int64) * T[0] + channel.to(tl.int64) * T[1]
    out += d.to(tl.int64) * T[2] + h.to(tl.int64) * T[3] + w.to(tl.int64) * T[4]
    for row in tl.static_range(ROWS):
        tl.store(out + row * T[3], results[row])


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


@functools.cache
def _plan(
    shape: tuple[int, ...], filters: tuple[int, ...], settings: tuple[tuple[int, ...], ...],
    channels_last: bool, tuned: bool,
) -> tuple[_Layer, list[_Axis], Any]:  # fmt: skip
    axes = [_Axis(1, 1, 1, 0, 1, 1)] * (5 - len(shape))
    for size, taps, stride, padding, dilation in zip(shape[2:], filters[2:], *settings, strict=True):
        outputs = (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        axes.append(_Axis(size, taps, stride, padding, dilation, outputs))
    taps = math.prod(filters[2:])
    layer = _Layer(shape[0], filters[0], filters[0] // shape[1], channels_last, taps <= _MAX_UNROLLED_TAPS)
    configs = _strips(axes[1].outputs, taps)
    tune = triton.autotune(configs if tuned else configs[:1], key=["epilogue", "S"])
    return layer, axes, tune(_depthwise_kernel)


def _in_3d(strides: Sequence[int]) -> tuple[int, ...]:
    return (*strides[:2], *[0] * (5 - len(strides)), *strides[2:])


def convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], channels_last: bool = False,
    epilogue: Any = _unchanged, operands: Sequence[torch.Tensor] = (),
) -> torch.Tensor:  # fmt: skip
    """Each filter reads one channel. `epilogue(y, channel, operands)` maps fp32 results before they are stored."""
    settings = tuple(map(tuple, (stride, padding, dilation)))
    layer, axes, kernel = _plan(x.shape, weight.shape, settings, channels_last, x.is_cuda and x.numel() >= _LEAST_TUNED)
    sizes, filters = [axis.outputs for axis in axes[2 - x.ndim :]], weight.reshape(layer.channels, -1)
    if channels_last:
        out = x.new_empty((layer.batch, *sizes, layer.channels)).movedim(-1, 1)
        filters = filters.T.contiguous().T  # a warp then reads one tap of 32 channels from one line
    else:
        out = x.new_empty((layer.batch, layer.channels, *sizes))
    height = axes[1].outputs
    columns = out.numel() // height
    with torch.cuda.device_of(x):
        kernel[lambda meta: (-(-columns * -(-height // meta["ROWS"]) // meta["BLOCK"]),)](
            x, filters, bias if bias is None else bias.contiguous(), tuple(operands) or (x,), out,
            epilogue, _in_3d(x.stride()), filters.stride(), _in_3d(out.stride()), layer, *axes,
        )  # fmt: skip
    return out
