"""A global average pool, or a group or instance norm, from the moments that a convolution took of its tiles.

Each tile has its squares about its own mean, so a large offset cancels nothing. There are no atomics, and every call
gives the same bits.

Artifacts get this file whole, after those that it imports from.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.convolution_tiles import _count

_NORMALIZED_BLOCK = 1024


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
def _normalize_kernel(
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, gain: tl.tensor, shift: tl.tensor, operands: tl.tuple,
    epilogue: tl.constexpr, C: tl.constexpr, AREA: tl.constexpr, STEP: tl.constexpr, GROUPS: tl.constexpr,
    OWN_GAINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """In place. `STEP` is the channels' stride. With `OWN_GAINS`, each image has gains and shifts of its own."""
    blocks: tl.constexpr = (C * AREA + BLOCK - 1) // BLOCK
    image, index = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    out += image * (C * AREA) + index
    channel = index // STEP % C
    group, own = image * GROUPS + channel // (C // GROUPS), image * C + channel if OWN_GAINS else channel
    y = (tl.load(out, index < C * AREA).to(tl.float32) - tl.load(means + group)) * tl.load(scales + group)
    if gain is not None:
        factor = tl.load(gain + own).to(tl.float32)
        y = y * factor + factor * 0.0  # ATen scales the mean apart, so an infinite gain gives NaN
    if shift is not None:
        y += tl.load(shift + own).to(tl.float32)
    tl.store(out, epilogue(y, channel, operands), index < C * AREA)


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
    out: torch.Tensor, moments: torch.Tensor, counts: torch.Tensor, gain: torch.Tensor | None,
    shift: torch.Tensor | None, epilogue: Any, operands: tuple[torch.Tensor, ...], *, groups: int, eps: float,
    own_gains: bool,
) -> None:  # fmt: skip
    """In place, on a dense tensor whose channels are first or last."""
    batch, channels, area = out.shape[0], out.shape[1], math.prod(out.shape[2:])
    means, scales = moments.new_empty((batch, groups)), moments.new_empty((batch, groups))
    _combine(moments, counts, means, scales, groups, area, eps)
    _normalize_kernel[(batch * _count(channels * area, _NORMALIZED_BLOCK),)](
        out, means, scales, gain, shift, operands, epilogue, channels, area, out.stride(1), groups, own_gains,
        _NORMALIZED_BLOCK,
    )  # fmt: skip
