"""A global average pool, or a group or instance norm, from the moments that a convolution took of its tiles.

Each tile has its squares about its own mean, so a large offset cancels nothing. There are no atomics, and every call
gives the same bits.

Artifacts get this file whole, after those that it imports from.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.convolution_tiles import _count
from kernelopt.kernels.implicit_gemm import _in_3d

_NORMALIZED_BLOCK, _POOLED_CHANNELS = 1024, 32


@triton.jit
def _moments_kernel(
    moments: tl.tensor, counts: tl.tensor, means: tl.tensor, scales: tl.tensor,
    ENTRIES: tl.constexpr, TILES: tl.constexpr, ELEMENTS: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one group of one image, which has so many `ENTRIES` in the table, and so many `ELEMENTS`."""
    moments += tl.program_id(0).to(tl.int64) * (2 * ENTRIES)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, ENTRIES, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        total += tl.load(moments + 2 * entry, entry < ENTRIES, 0.0)
    mean = tl.sum(total) / ELEMENTS
    tl.store(means + tl.program_id(0), mean)
    if scales is not None:
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, ENTRIES, BLOCK):
            entry = start + tl.arange(0, BLOCK)
            count = tl.load(counts + entry % TILES)  # 0 where a phase has no output in its box
            apart = tl.load(moments + 2 * entry, entry < ENTRIES, 0.0) / tl.maximum(count, 1.0) - mean
            squares = tl.load(moments + 2 * entry + 1, entry < ENTRIES, 0.0) + count * apart * apart
            total += tl.where(entry < ENTRIES, squares, 0.0)
        tl.store(scales + tl.program_id(0), tl.rsqrt(tl.sum(total) / ELEMENTS + EPS))


@triton.jit
def _normalized(
    y: tl.tensor, image: tl.tensor, channel: tl.tensor, norm: tl.tuple, epilogue: tl.constexpr, operands: tl.tuple,
    C: tl.constexpr, GROUPS: tl.constexpr, OWN_GAINS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With `OWN_GAINS`, each image has gains and shifts of its own."""
    means, scales, gain, shift = norm[0], norm[1], norm[2], norm[3]
    group, own = image * GROUPS + channel // (C // GROUPS), image * C + channel if OWN_GAINS else channel
    y = (y.to(tl.float32) - tl.load(means + group)) * tl.load(scales + group)
    if gain is not None:
        factor = tl.load(gain + own).to(tl.float32)
        y = y * factor + factor * 0.0  # ATen scales the mean apart, so an infinite gain gives NaN
    if shift is not None:
        y += tl.load(shift + own).to(tl.float32)
    return epilogue(y, channel, operands)


@triton.jit
def _normalize_kernel(
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, gain: tl.tensor, shift: tl.tensor, epilogue: tl.constexpr,
    operands: tl.tuple, C: tl.constexpr, GROUPS: tl.constexpr, OWN_GAINS: tl.constexpr,
    AREA: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """In place. `STEP` is the channels' stride."""
    blocks: tl.constexpr = (C * AREA + BLOCK - 1) // BLOCK
    image, index = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    out += image * (C * AREA) + index
    y, norm = tl.load(out, index < C * AREA), (means, scales, gain, shift)
    y = _normalized(y, image, index // STEP % C, norm, epilogue, operands, C, GROUPS, OWN_GAINS)
    tl.store(out, y, index < C * AREA)


@triton.jit
def _pooled_norm_kernel(
    values: tl.tensor, means: tl.tensor, scales: tl.tensor, gain: tl.tensor, shift: tl.tensor, epilogue: tl.constexpr,
    operands: tl.tuple, C: tl.constexpr, GROUPS: tl.constexpr, OWN_GAINS: tl.constexpr,
    out: tl.tensor, pooled: tl.constexpr, pooled_operands: tl.tuple, POOLING: tl.constexpr, WINDOW: tl.constexpr,
    SIZES: tl.constexpr, S: tl.constexpr, T: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`S` and `T` are the strides of `values` and of `out`, which has these `SIZES`."""
    area: tl.constexpr = SIZES[0] * SIZES[1] * SIZES[2]
    count: tl.constexpr = WINDOW[0] * WINDOW[1] * WINDOW[2]
    blocks: tl.constexpr = (area + PIXELS - 1) // PIXELS
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = (tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    column = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    channel, live, norm = tl.minimum(column, C - 1), (pixel < area) & (column < C), (means, scales, gain, shift)
    d, h, w = pixel // (SIZES[1] * SIZES[2]), pixel // SIZES[2] % SIZES[1], pixel % SIZES[2]
    values += image * S[0] + (d * WINDOW[0] * S[2] + h * WINDOW[1] * S[3] + w * WINDOW[2] * S[4] + column * S[1])
    result = tl.full((PIXELS, CHANNELS), -math.inf if POOLING == "max" else 0.0, tl.float32)
    for place in tl.static_range(count):
        lines = place // (WINDOW[1] * WINDOW[2]) * S[2] + place // WINDOW[2] % WINDOW[1] * S[3]
        y = tl.load(values + (lines + place % WINDOW[2] * S[4]), live, 0.0)
        y = _normalized(y, image, channel, norm, epilogue, operands, C, GROUPS, OWN_GAINS)
        result = tl.maximum(result, y, tl.PropagateNan.ALL) if POOLING == "max" else result + y * (1 / count)
    tl.store(out + image * T[0] + (pixel * T[4] + column * T[1]), pooled(result, channel, pooled_operands), live)


def _combine(
    moments: torch.Tensor, counts: Any, means: torch.Tensor, scales: Any, groups: int, area: int, eps: float
) -> None:
    batch, channels, tiles, _ = moments.shape
    entries = channels // groups * tiles
    block = min(1024, triton.next_power_of_2(entries))
    _moments_kernel[(batch * groups,)](
        moments, counts, means, scales, entries, tiles, float(channels // groups * area), eps, block,
        num_warps=max(1, block // 256),
    )  # fmt: skip


def average(moments: torch.Tensor, out: torch.Tensor, area: int) -> None:
    """Writes each channel's mean to a contiguous [image, channel]."""
    _combine(moments, None, out, None, moments.shape[1], area, 0.0)


def normalize(
    values: torch.Tensor, out: torch.Tensor, moments: torch.Tensor, counts: torch.Tensor, gain: torch.Tensor | None,
    shift: torch.Tensor | None, normalized: tuple[Any, ...], pooled: tuple[Any, ...], *, groups: int, eps: float,
    own_gains: bool, pooling: str = "", window: Sequence[int] = (),
) -> None:  # fmt: skip
    """Dense tensors whose channels are first or last. They are the same, unless a `pooling` follows the norm.

    `normalized` and `pooled` are the epilogues of the two, each with its operands.
    """
    batch, channels, area = values.shape[0], values.shape[1], math.prod(values.shape[2:])
    means, scales = moments.new_empty((batch, groups)), moments.new_empty((batch, groups))
    _combine(moments, counts, means, scales, groups, area, eps)
    norm = (values, means, scales, gain, shift, *normalized, channels, groups, own_gains)
    if not pooling:
        grid = batch * _count(channels * area, _NORMALIZED_BLOCK)
        _normalize_kernel[(grid,)](*norm, area, out.stride(1), _NORMALIZED_BLOCK)
        return
    sides, strides = [(1, *each)[-3:] for each in (window, out.shape[2:])], map(_in_3d, (values.stride(), out.stride()))
    across = min(triton.next_power_of_2(channels), _POOLED_CHANNELS)
    pixels = _NORMALIZED_BLOCK // across
    _pooled_norm_kernel[(batch * _count(math.prod(sides[1]), pixels), _count(channels, across))](
        *norm, out, *pooled, pooling, *sides, *strides, pixels, across, num_warps=8
    )
