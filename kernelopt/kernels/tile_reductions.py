"""Pools, norms of lines, and reductions and softmaxes across the channels, of a tile of [pixels, channels].

This file is copied whole into artifacts, so it imports only Triton.
"""

import math

import triton
import triton.language as tl


@triton.jit
def _row_maxima(y: tl.tensor) -> tl.tensor:
    """As a column. `tl.max` alone would drop NaNs."""
    nans = tl.sum(tl.where(y == y, 0.0, y), 1, keep_dims=True)
    return tl.max(y, 1, keep_dims=True) + nans


@triton.jit
def _halved(y: tl.tensor, STEP: tl.constexpr, POOLING: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = y.shape[0] // 2
    one, other = y.reshape(rows // STEP, 2, STEP, y.shape[1]).permute(0, 2, 3, 1).split()
    both = tl.maximum(one, other, propagate_nan=tl.PropagateNan.ALL) if POOLING == "max" else one * 0.5 + other * 0.5
    return both.reshape(rows, y.shape[1])


@triton.jit
def _merged(y: tl.tensor, STEP: tl.constexpr, COUNT: tl.constexpr, POOLING: tl.constexpr) -> tl.tensor:
    """The "max" or "mean" of each `COUNT` rows that lie `STEP` apart. Both are powers of two."""
    for level in tl.static_range(1, COUNT):
        if COUNT >> level:
            y = _halved(y, STEP, POOLING)
    return y


@triton.jit
def _normed_lines(y: tl.tensor, gain: tl.tensor, shift: tl.tensor, WIDE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """A layer norm of each channel of each `WIDE` rows."""
    lines, pixel = y.reshape(y.shape[0] // WIDE, WIDE, y.shape[1]), tl.arange(0, WIDE)[None, :, None]
    for _ in tl.static_range(2):  # the second takes off the first mean's rounding, which a small EPS magnifies
        lines -= tl.sum(lines, 1, keep_dims=True) / WIDE
    lines *= tl.rsqrt(tl.sum(lines * lines, 1, keep_dims=True) / WIDE + EPS)
    if gain is not None:
        lines *= tl.load(gain + pixel).to(tl.float32)
    if shift is not None:
        lines += tl.load(shift + pixel).to(tl.float32)
    return lines.reshape(y.shape)


@triton.jit
def _across_channels(y: tl.tensor, exists: tl.tensor, KIND: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """A softmax keeps the tile's shape, and a reduction gives one column. `COUNT` of the channels exist."""
    if KIND == "sum" or KIND == "mean":
        y = tl.sum(tl.where(exists, y, 0.0), 1, keep_dims=True) / (COUNT if KIND == "mean" else 1)
    elif KIND == "max":
        y = _row_maxima(tl.where(exists, y, -math.inf))
    elif KIND == "min":
        y = _row_maxima(tl.where(exists, y * -1.0, -math.inf)) * -1.0
    else:
        y = tl.where(exists, y, -math.inf)
        peak = tl.max(y, 1, keep_dims=True)
        if KIND == "logsumexp":  # it passes an infinity on, where a softmax gives NaN
            peak = tl.where(tl.abs(peak) < math.inf, peak, 0.0)
        powers = tl.exp(y - peak)
        total = tl.sum(powers, 1, keep_dims=True)
        if KIND == "softmax":
            y = powers * (1 / total)
        elif KIND == "log_softmax":
            y = y - peak - tl.log(total)
        else:
            y = peak + tl.log(total)
    return y
