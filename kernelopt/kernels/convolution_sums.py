"""The sums of one tile of a convolution, as one tensor-core product for each tap. The rows come in one of three ways:

- *Gathered* from the input as it lies, for any stride. On channels-last data each load takes 16 bytes.
- *Shifted*, for stride 1. The tile is a box of images and cells, so a tap's rows are the same box a little further on.
  TMA loads that with no index arithmetic, and gives zeros for the padding. Where boxes fit the lines badly, the
  tile is a run of cells instead, in a copy that has the padding between its lines.
- *Folded*, for a few channels. In a channels-last copy a row runs on into the next pixels, and so holds a whole line
  of taps, which take one product together.

The last two are 16-bit. Where they were fp32, a tile whose sums show that fp16's range did not do is gathered again.

Where tiles are too few to fill the GPU, a first launch shares each one's depth among several programs, and a second
adds their parts in a fixed order.

Artifacts get this file whole, after those that it imports from.
"""

import math

import triton
import triton.language as tl

from kernelopt.kernels.convolution_operands import _FP16_GAIN, _tf32_terms
from kernelopt.kernels.implicit_gemm import (
    _COUNT,
    _FIRST,
    _SHIFT,
    _TF32_GAIN,
    _awaited,
    _of_phase,
    _rounded,
    _truncated,
)

# A sum under this times its filter's norm is what inputs at the foot of fp16's normal range would give.
_FAINT = tl.constexpr(2.0**-13)


@triton.jit
def _no_sums(ROWS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = P.block_n
    return tl.zeros((columns, ROWS) if P.flipped else (ROWS, columns), tl.float32)


@triton.jit
def _times(rows: tl.tensor, filters: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.flipped:
        total = tl.dot(filters, rows.T, total, input_precision="tf32")
    else:
        total = tl.dot(rows, filters.T, total, input_precision="tf32")
    return total


@triton.jit
def _of_phases(column: tl.constexpr, phase: tl.tuple, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    return _of_phase(D, column, phase[0]), _of_phase(H, column, phase[1]), _of_phase(W, column, phase[2])


@triton.jit
def _own_steps(steps: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The first and the end of those that this program takes."""
    part = tl.program_id(1) if PARTS > 1 else 0
    return steps * part // PARTS, steps * (part + 1) // PARTS


@triton.jit
def _tap_of(
    step: tl.tensor, counts: tl.tuple, BLOCKS: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """Along each axis. A plain 0 tells Triton that the strides of a lone tap do not spoil the alignment."""
    line = step // (BLOCKS * counts[2])
    down = (line % counts[1] if D.taps > 1 else line) if H.taps > 1 else 0
    return line // counts[1] if D.taps > 1 else 0, down, step // BLOCKS % counts[2] if W.taps > 1 else 0


@triton.jit
def _in_filter(
    tap: tl.tuple, phase: tl.tuple, F: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """The offset of a phase's tap."""
    first = _of_phases(_FIRST, phase, D, H, W)
    lines = (first[0] + tap[0] * D.skip) * F[2] + (first[1] + tap[1] * H.skip) * F[3]
    return lines + (first[2] + tap[2] * W.skip) * F[4]


@triton.jit
def _gathered(
    x: tl.tensor, weight: tl.tensor, place: tl.tuple, phase: tl.tuple, live: tl.tensor, channel: tl.tensor,
    S: tl.constexpr, F: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    BLOCK_K: tl.constexpr, PACKED: tl.constexpr, STAGES: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile's sums. fp32 is multiplied as one TF32 term or two, and `weight` holds those if it is `PACKED`."""
    blocks: tl.constexpr = P.pitch // BLOCK_K
    shifts, counts = _of_phases(_SHIFT, phase, D, H, W), _of_phases(_COUNT, phase, D, H, W)
    d, h, w = place[1] * D.stride + shifts[0], place[2] * H.stride + shifts[1], place[3] * W.stride + shifts[2]
    x += (place[0].to(tl.int64) * S[0] + (d * S[2] + h * S[3] + w * S[4]))[:, None]
    weight += channel[:, None] * F[0]
    total = _no_sums(live.shape[0], P)
    start, end = _own_steps(counts[0] * counts[1] * counts[2] * blocks, PARTS)
    for step in tl.range(start, end, num_stages=STAGES):
        tap = _tap_of(step, counts, blocks, D, H, W)
        k = (step % blocks * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        exists = k < P.inputs if P.inputs < P.pitch else tl.full(k.shape, True, tl.int1)
        inside = live
        if D.masked:
            inside &= (d + tap[0] * D.hop).to(tl.uint32) < D.size
        if H.masked:
            inside &= (h + tap[1] * H.hop).to(tl.uint32) < H.size
        if W.masked:
            inside &= (w + tap[2] * W.hop).to(tl.uint32) < W.size
        further = tap[0] * (D.hop * S[2]) + tap[1] * (H.hop * S[3]) + tap[2] * (W.hop * S[4])
        rows = tl.load(x + (further + k * S[1]), inside[:, None] & exists, 0.0)
        at = weight + (_in_filter(tap, phase, F, D, H, W) + k * F[1])
        filters = tl.load(at) if PACKED else tl.load(at, exists, 0.0)
        if P.terms == 1:
            total = _times(_rounded(rows), filters if PACKED else _rounded(filters), total, P)
            if rows.dtype == tl.float32:
                total = _awaited(total)
        else:
            if PACKED:
                low_filters = tl.load(at + D.taps * H.taps * W.taps * P.pitch)
            else:
                filters, low_filters = _tf32_terms(filters)
            high = _truncated(rows)
            cross = _times(high, low_filters, tl.zeros_like(total), P)
            cross = _times(_truncated((rows - high) * _TF32_GAIN), filters, cross, P)
            # An infinity's low term is NaN, and the leading product has the answer.
            cross = tl.where(tl.abs(cross) < math.inf, cross * (1 / _TF32_GAIN), 0.0)
            # Tensor cores truncate as they accumulate. Triton would fold a plain `+` back into the dot.
            total = tl.fma(_times(high, filters, cross, P), 1.0, total)
    return total


@triton.jit
def _box_of_rows(boxes: tl.tensor, corner: tl.tuple, k: tl.tensor, P: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    if P.wide:
        rows = boxes.load([corner[0], (corner[1] * P.high + corner[2]) * P.wide + corner[3], k])
    elif P.volume:
        rows = boxes.load([corner[0], corner[1], corner[2], corner[3], k])
    else:
        rows = boxes.load([corner[0], corner[2], corner[3], k])
    return rows.reshape(ROWS, tl.constexpr(P.block_k))


@triton.jit
def _shifted(
    boxes: tl.tensor, packed: tl.tensor, corner: tl.tuple, phase: tl.tuple, first: tl.tensor,
    P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    blocks: tl.constexpr = P.pitch // P.block_k
    pitches: tl.constexpr = (0, 1, H.taps * W.taps * P.pitch, W.taps * P.pitch, P.pitch)
    shifts, counts = _of_phases(_SHIFT, phase, D, H, W), _of_phases(_COUNT, phase, D, H, W)
    total, cross = _no_sums(ROWS, P), _no_sums(ROWS, P)
    start, end = _own_steps(counts[0] * counts[1] * counts[2] * blocks, P.parts)
    for step in range(start, end):
        tap, k = _tap_of(step, counts, blocks, D, H, W), step % blocks * P.block_k
        d, h = corner[1] + shifts[0] + tap[0] * D.hop, corner[2] + shifts[1] + tap[1] * H.hop
        moved = (corner[0], d, h, corner[3] + shifts[2] + tap[2] * W.hop)
        at = step * P.block_k if D.phases * H.phases * W.phases == 1 else _in_filter(tap, phase, pitches, D, H, W) + k
        rows, filters = _box_of_rows(boxes, moved, k, P, ROWS), packed.load([first, at])
        if P.terms == 1:
            total = _times(rows, filters, total, P)
        else:
            low_rows = _box_of_rows(boxes, moved, k + P.pitch, P, ROWS)
            low_filters = packed.load([first, at + D.taps * H.taps * W.taps * P.pitch])
            leading = _times(rows, filters, tl.zeros_like(total), P)
            cross = _times(rows, low_filters, _times(low_rows, filters, cross, P), P)
            total = tl.fma(leading, 1.0, total)
        if not P.flipped:  # reshaped rows on the left go through registers
            total, cross = _awaited(total), _awaited(cross)
    return total if P.terms == 1 else total + cross * (1 / _FP16_GAIN)


@triton.jit
def _folded(
    lines: tl.tensor, packed: tl.tensor, place: tl.tuple, live: tl.tensor, channel: tl.tensor,
    P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pitch: tl.constexpr = ((W.cells - 1) * W.stride + P.run) * P.folded
    d, h = place[1] * D.stride + D.table[0][_SHIFT], place[2] * H.stride + H.table[0][_SHIFT]
    k = tl.arange(0, P.block_k)[None, :]
    within = (d * H.size + h) * pitch + place[3] * (W.stride * P.folded)
    lines += (place[0].to(tl.int64) * (D.size * H.size * pitch) + within)[:, None] + k
    packed += channel[:, None] * (P.terms * P.depth) + k
    total, cross = _no_sums(live.shape[0], P), _no_sums(live.shape[0], P)
    for line in range(D.taps * H.taps):
        deeper, down, inside = line // H.taps * D.hop, line % H.taps * H.hop, live
        if D.masked:
            inside &= (d + deeper).to(tl.uint32) < D.size
        if H.masked:
            inside &= (h + down).to(tl.uint32) < H.size
        rows = tl.load(lines + (deeper * H.size + down) * pitch, inside[:, None] & (k < P.run * P.folded), 0.0)
        filters = tl.load(packed + line * P.block_k)
        if P.terms == 1:
            total = _times(rows, filters, total, P)
        else:
            cross = _times(rows, tl.load(packed + (line * P.block_k + P.depth)), cross, P)
            total = tl.fma(_times(rows, filters, tl.zeros_like(total), P), 1.0, total)
    return total if P.terms == 1 else total + cross * (1 / _FP16_GAIN)


@triton.jit
def _is_doubtful(sums: tl.tensor, norms: tl.tensor, live: tl.tensor, channels: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Whether a scaled tile has a sum that is not finite, or as many faint ones as half of its shortest line.

    A few are faint by chance, where terms cancel. Most tiles have none, which takes a third as long to find out.
    """
    exists = tl.expand_dims(tl.arange(0, P.block_n) < channels, 1 if P.flipped else 0)
    sizes = tl.abs(sums) * (0.5 / _FAINT / norms) + tl.where(exists, 0.0, 1.0)
    # With one added to its exponent, what is not finite wraps round to be the least.
    doubtful = tl.min(sizes.to(tl.int32, bitcast=True) + 0x800000) < 0x40000000
    if doubtful:
        faint = (tl.abs(sums) < norms * _FAINT) & (sums != 0)
        line = tl.minimum(tl.maximum(tl.sum(live.to(tl.int32)), 1), tl.minimum(channels, P.block_n))
        doubtful = ~(2 * tl.sum(tl.where(faint, 1.0, sums * 0.0)) < line)
    return doubtful


@triton.jit
def _multiplied(
    x: tl.tensor, packed: tl.tensor, boxes: tl.tensor, corner: tl.tuple, place: tl.tuple, phase: tl.tuple,
    live: tl.tensor, first: tl.tensor, channel: tl.tensor,
    S: tl.constexpr, F: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's part of the sums, still scaled and flipped."""
    if P.folded:
        y = _folded(boxes, packed, place, live, channel, P, D, H, W)
    elif P.shifted:
        y = _shifted(boxes, packed, corner, phase, first, P, D, H, W, live.shape[0])
    else:
        y = _gathered(x, packed, place, phase, live, channel, S, F, P, D, H, W, P.block_k, P.packed, None, P.parts)
    return y


@triton.jit
def _at_part(parts: tl.tensor, part: tl.tensor, like: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Where a part of this tile's sums lies."""
    at = tl.arange(0, like.shape[0])[:, None] * like.shape[1] + tl.arange(0, like.shape[1])[None, :]
    return parts + (tl.program_id(0) * P.parts + part) * (like.shape[0] * like.shape[1]) + at


@triton.jit
def _sums(
    x: tl.tensor, weight: tl.tensor, packed: tl.tensor, boxes: tl.tensor, scales: tl.tensor, parts: tl.tensor,
    corner: tl.tuple, place: tl.tuple, phase: tl.tuple, live: tl.tensor, first: tl.tensor, channel: tl.tensor,
    S: tl.constexpr, F: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[cells, channels] for one phase. Channels start at `first`."""
    if parts is None:
        y = _multiplied(x, packed, boxes, corner, place, phase, live, first, channel, S, F, P, D, H, W)
    else:
        y = _no_sums(live.shape[0], P)
        for part in tl.static_range(tl.constexpr(P.parts)):
            y += tl.load(_at_part(parts, part, y, P))
    if P.scaled:
        own = scales + 2 * (channel[:, None] if P.flipped else channel[None, :])
        if _is_doubtful(y, tl.load(own + 1), live, -first + P.outputs, P):
            y = _gathered(x, weight, place, phase, live, channel, S, F, P, D, H, W, 16, False, 1, 1)
        else:
            y = y * tl.load(own) * tl.load(scales + 2 * P.outputs)
    return y.T if P.flipped else y
