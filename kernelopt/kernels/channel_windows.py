"""A depthwise convolution or a max pool in 2D, made for channels-last data.

A thread computes a patch of outputs for a few neighbouring channels, which it loads as one vector. Small windows share
their loads in both directions, and large ones along a line. The arithmetic is fp32.

Artifacts get this file whole, after those that it imports from.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.convolution_tiles import Window, _count, _remainder

_WINDOW_WARPS = 4
_MOST_UNROLLED_TAPS = 9  # Triton takes half a minute to compile a 7 x 7 window that is unrolled whole


@triton.jit
def _taps_kernel(
    weight: tl.tensor, packed: tl.tensor, F: tl.constexpr, C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To fp32 [tap, channel], from which a warp reads one tap in whole lines."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, live = index % C * F[0] + index // C // W.taps * F[2] + index // C % W.taps * F[3], index < C * H.taps * W.taps
    tl.store(packed + index, tl.load(weight + at, live), live)


@triton.jit
def _with_lines(
    sums: tl.tuple, x: tl.tensor, filters: tl.tensor, top: tl.tensor, left: tl.tensor,
    S: tl.constexpr, C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    LINES: tl.constexpr, PIXELS: tl.constexpr, UNROLLED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The patch's sums or maxima, with `UNROLLED` more lines of each window."""
    weights = ()
    if filters is not None:
        for tap in tl.static_range(UNROLLED * W.taps):
            weights += (tl.load(filters + tap * C),)  # type: ignore[assignment]
    for line in tl.static_range((LINES - 1) * H.stride + UNROLLED):
        values = ()
        for pixel in tl.static_range((PIXELS - 1) * W.stride + W.taps):
            live = ((top + line).to(tl.uint32) < H.size) & ((left + pixel).to(tl.uint32) < W.size)
            value = tl.load(x + (line * S[2] + pixel * S[3]), live, -math.inf if filters is None else 0.0)
            values += (value.to(tl.float32),)  # type: ignore[assignment]
        grown = ()
        for place in tl.static_range(LINES * PIXELS):
            y = sums[place]
            if line >= place // PIXELS * H.stride and line < place // PIXELS * H.stride + UNROLLED:
                for tap in tl.static_range(tl.constexpr(W.taps)):
                    value = values[place % PIXELS * W.stride + tap]
                    if filters is None:
                        y = tl.maximum(y, value, propagate_nan=tl.PropagateNan.ALL)
                    else:
                        y += value * weights[(line - place // PIXELS * H.stride) * W.taps + tap]
            grown += (y,)  # type: ignore[assignment]
        sums = grown
    return sums


@triton.jit(do_not_specialize=["batch"])
def _windows_kernel(
    x: tl.tensor, packed: tl.tensor, bias: tl.tensor, operands: tl.tuple, out: tl.tensor, batch: tl.tensor,
    epilogue: tl.constexpr, S: tl.constexpr, T: tl.constexpr, C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    LINES: tl.constexpr, PIXELS: tl.constexpr, UNROLLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`S` and `T` are the strides of the input and the output. Without `packed` filters it takes the maximum."""
    across: tl.constexpr = (W.outputs + PIXELS - 1) // PIXELS
    patches: tl.constexpr = (H.outputs + LINES - 1) // LINES * across  # of one image
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lane = _remainder(start, patches * C, BLOCK) + tl.arange(0, BLOCK)
    channel, patch = lane % C, lane // C
    # Lanes past the end repeat the last image, so that they need no masks.
    image = tl.minimum(start // (patches * C) + patch // patches, batch - 1)
    h, w = patch % patches // across * LINES, patch % across * PIXELS
    top, left = h * H.stride + H.table[0][0], w * W.stride + W.table[0][0]
    x += image * S[0] + (channel * S[1] + top * S[2] + left * S[3])
    out += image * T[0] + (channel * T[1] + h * T[2] + w * T[3])

    sums = ()
    for _ in tl.static_range(LINES * PIXELS):
        sums += (tl.full((BLOCK,), -math.inf if packed is None else 0.0, tl.float32),)  # type: ignore[assignment]
    for down in range(0, H.taps, UNROLLED):
        filters = None if packed is None else packed + (down * (W.taps * C) + channel)
        sums = _with_lines(sums, x + down * S[2], filters, top + down, left, S, C, H, W, LINES, PIXELS, UNROLLED)

    # Nothing is stored until all is computed: the epilogue's loads are not merged across a store.
    results = ()
    for place in tl.static_range(LINES * PIXELS):
        y = sums[place] if bias is None else sums[place] + tl.load(bias + channel).to(tl.float32)
        results += (epilogue(y, channel, operands),)  # type: ignore[assignment]
    for place in tl.static_range(LINES * PIXELS):
        live = (h + place // PIXELS < H.outputs) & (w + place % PIXELS < W.outputs)
        tl.store(out + (place // PIXELS * T[2] + place % PIXELS * T[3]), results[place], live)


def _patch(high: Window, wide: Window, channels: int) -> tuple[int, int, int, int]:
    """A thread's lines and pixels, the window's lines in one step, and the thread's channels."""
    if high.taps * wide.taps <= _MOST_UNROLLED_TAPS:
        lines, pixels, unrolled, vector = 4 // high.stride, 2 if high.outputs > 1 else 4, high.taps, 4
    else:
        lines, pixels, unrolled, vector = 2 // high.stride, 8 // wide.stride, 1, 2 if wide.taps < 16 else 1
    # As many patches, made no larger than they must be.
    lines, pixels = (_count(axis.outputs, _count(axis.outputs, most)) for axis, most in ((high, lines), (wide, pixels)))
    return lines, pixels, unrolled, math.gcd(vector, channels)


def channel_windows(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, out: torch.Tensor,
    windows: tuple[Window, ...], epilogue: Any, operands: tuple[torch.Tensor, ...],
) -> None:  # fmt: skip
    """Writes each channel's convolution with its own filter to `out`, or with no `weight`, each window's maximum.

    Windows are not dilated, and have strides up to 2. One image of any tensor must span under 2^31 elements.
    """
    (batch, channels), (high, wide), packed = x.shape[:2], windows, None
    if weight is not None:
        packed = x.new_empty(high.taps * wide.taps * channels, dtype=torch.float32)
        _taps_kernel[(_count(len(packed), 256),)](weight, packed, weight.stride(), channels, *windows, 256)
    lines, pixels, unrolled, vector = _patch(high, wide, channels)
    lanes, block = (
        batch * _count(high.outputs, lines) * _count(wide.outputs, pixels) * channels,
        32 * _WINDOW_WARPS * vector,
    )
    _windows_kernel[(_count(lanes, block),)](
        x, packed, bias, operands, out, batch, epilogue, x.stride(), out.stride(), channels, *windows,
        lines, pixels, unrolled, block, num_warps=_WINDOW_WARPS,
    )  # fmt: skip
