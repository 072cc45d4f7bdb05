"""The two-term matmul for an operand that meets few lines of the other, as a large weight meets a small batch.

Splitting that operand beforehand would move its bytes three or four times. Here it is read once, as fp32, and split in
registers. No pass has found its lines' peaks, so each line is scaled by a sample of it, with room for larger elements.
One that overflows all the same makes its sums infinite. The small operand is split beforehand, by `split_terms`, whose
terms and notion of a lossy line are used here.

Artifacts get this file whole, after those that it imports from.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelopt.kernels.split_matmul import _LOSS_IN_ROUNDOFFS, _check_operands, _plain_product, _statistic
from kernelopt.kernels.split_terms import (
    _ENERGY,
    _EXPONENT,
    _LO_GAIN,
    _LOSSY,
    _cdiv,
    _energy_unit,
    _power_of_two,
    _scale_exponent,
    _serving,
    _split,
)

_HEADROOM = tl.constexpr(8)  # octaves from a sample's peak to that of a line which is split beforehand
_RUNS, _RUN = tl.constexpr(4), tl.constexpr(32)  # of a sample, which are spread over K
_SCANNED = tl.constexpr(1024)  # of K at a time, where a sample has only zeros
_SAMPLED_LINES = 16
_FP16_LIMIT = tl.constexpr(2.0**16)
_SIDE = 32  # of a tile of the result. Small, since one that is computed again runs over all of K.


@triton.jit
def _peak_at(lines: tl.tensor, exists: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The bits of each line's largest magnitude at these places."""
    values = tl.load(lines[:, None] + k.to(tl.int64)[None, :] * STRIDE, exists[:, None] & (k < DEPTH)[None, :], 0.0)
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def _sample_kernel(
    b: tl.tensor, scales: tl.tensor,
    N: tl.constexpr, DEPTH: tl.constexpr, STRIDE_K: tl.constexpr, STRIDE_N: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """A power of two for each column, or 0 for one of zeros."""
    column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    lines, exists, place = b + column * STRIDE_N, column < N, tl.arange(0, _RUNS * _RUN)
    apart: tl.constexpr = (DEPTH + _RUNS * _RUN - 1) // (_RUNS * _RUN) * _RUN
    peak, start = _peak_at(lines, exists, place // _RUN * apart + place % _RUN, DEPTH, STRIDE_K), 0
    while (start < DEPTH) & (tl.min(tl.where(exists, peak, 1)) == 0):
        peak = tl.maximum(peak, _peak_at(lines, exists, tl.arange(0, _SCANNED) + start, DEPTH, STRIDE_K))
        start += _SCANNED
    scale = _power_of_two(_scale_exponent((peak >> 23) + _HEADROOM))
    tl.store(scales + column, tl.where(peak == 0, 0.0, scale), exists)


@triton.jit
def _streamed_kernel(
    a_terms: tl.tensor, b: tl.tensor, scales: tl.tensor, sums: tl.tensor, m: tl.tensor,
    N: tl.constexpr, DEPTH: tl.constexpr, STRIDE_K: tl.constexpr, STRIDE_N: tl.constexpr, PART_STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One part of K. `sums` keep the scales of both operands.

    `b` is the left operand, the one that tensor cores can take from registers. Triton splits it there only if all
    that goes into its terms is loaded, so the scales come from another kernel.
    """
    steps: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    tiles_m, part = tl.cdiv(m, BLOCK_M), tl.program_id(1)
    row = (tl.program_id(0) % tiles_m).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = ((tl.program_id(0) // tiles_m).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    first, k = part * PART_STEPS, tl.arange(0, BLOCK_K)[None, :]
    # Rows past the edge repeat the last one, which spares the loop a mask.
    a_terms += (tl.minimum(row, m - 1)[:, None] * steps + first) * (2 * BLOCK_K) + k
    b += column * STRIDE_N + (first * BLOCK_K + k).to(tl.int64) * STRIDE_K

    scale = tl.load(scales + column, column < N, 0.0)
    leading, cross = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first, tl.minimum(first + PART_STEPS, steps)):
        if N % BLOCK_N or DEPTH % BLOCK_K:
            block = tl.load(b, (column < N) & (step * BLOCK_K + k < DEPTH), 0.0)
        else:
            block = tl.load(b)
        a_hi, a_lo = tl.load(a_terms), tl.load(a_terms + BLOCK_K)
        scaled = block * scale
        hi = scaled.to(tl.float16)
        lo = ((scaled - hi.to(tl.float32)) * _LO_GAIN).to(tl.float16)
        cross = tl.dot(lo, a_hi.T, tl.dot(hi, a_lo.T, cross))
        # Tensor cores truncate as they accumulate, so the leading products are summed outside.
        leading = tl.fma(tl.dot(hi, a_hi.T), 1.0, leading)
        a_terms += 2 * BLOCK_K
        b += BLOCK_K * STRIDE_K

    at = (part.to(tl.int64) * m + row[None, :]) * N + column
    tl.store(sums + at, leading + cross * (1.0 / _LO_GAIN), (column < N) & (row[None, :] < m))


@triton.jit
def _is_outweighed(
    loss: tl.tensor, a_rows: tl.tensor, a_exists: tl.tensor, a_stride_k: tl.tensor, a_scale: tl.tensor,
    b_columns: tl.tensor, b_exists: tl.tensor, b_scale: tl.tensor, DEPTH: tl.constexpr, STRIDE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether each scaled `sum |a| |b|` is at least its loss. Where a sum only cancelled, a few terms show that."""
    start = 0
    while (start < DEPTH) & (tl.max(loss) > 0):
        k = (start + tl.arange(0, 16)).to(tl.int64)
        a = tl.load(a_rows + k[None, :] * a_stride_k, a_exists[:, None] & (k < DEPTH)[None, :], 0.0)
        b = tl.load(b_columns + k[:, None] * STRIDE_K, (k < DEPTH)[:, None] & b_exists[None, :], 0.0)
        loss -= tl.dot(tl.abs(a) * a_scale[:, None], tl.abs(b) * b_scale[None, :], input_precision="ieee")
        start += 16
    return tl.max(loss) <= 0


@triton.jit
def _total_kernel(
    sums: tl.tensor, scales: tl.tensor, a_statistics: tl.tensor, a_lines: tl.tensor,
    a: tl.tensor, a_stride_m: tl.tensor, a_stride_k: tl.tensor, b: tl.tensor,
    bias: tl.tensor, bias_stride_m: tl.tensor, bias_stride_n: tl.tensor, out: tl.tensor, m: tl.tensor,
    N: tl.constexpr, DEPTH: tl.constexpr, STRIDE_K: tl.constexpr, STRIDE_N: tl.constexpr, PARTS: tl.constexpr,
    FLIPPED: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the parts. A tile is computed again in IEEE fp32 if a sum is not finite, or underflow may matter."""
    row = (tl.program_id(0) // tl.cdiv(N, SIDE)).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    column = (tl.program_id(0) % tl.cdiv(N, SIDE)).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    exists = (row < m)[:, None] & (column < N)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for part in range(PARTS):
        total += tl.load(sums + (part * tl.cast(m, tl.int64) + row[:, None]) * N + column[None, :], exists, 0.0)

    # As in `split_matmul`, a line's loss is weighed by the other line's norm. Any column but one of zeros may be lossy.
    table, depth = a_statistics + row, tl.full((), DEPTH, tl.int32)
    a_lift = _scale_exponent(_statistic(table, a_lines, row < m, _EXPONENT))
    a_lossy = _statistic(table, a_lines, row < m, _LOSSY).to(tl.float32)
    a_norm = tl.sqrt(_statistic(table, a_lines, row < m, _ENERGY).to(tl.float32) * _energy_unit(depth))
    b_scale = tl.load(scales + column, column < N, 0.0)
    loss = ((a_norm + a_lossy * (_FP16_LIMIT * DEPTH**0.5)) * _LOSS_IN_ROUNDOFFS)[:, None] * (b_scale != 0)[None, :]
    a_rows, b_columns = a + row[:, None] * a_stride_m, b + column[None, :] * STRIDE_N
    is_sound = tl.min(((tl.abs(total) >= loss) & (tl.abs(total) < float("inf"))).to(tl.int32)) != 0
    if not is_sound:  # noqa: SIM102 (Triton would work out both sides of an `and`)
        if tl.sum(total * 0.0) == 0:
            is_sound = _is_outweighed(
                tl.where(tl.abs(total) < loss, loss, 0.0), a_rows, row < m, a_stride_k, _power_of_two(a_lift),
                b_columns, column < N, b_scale, DEPTH, STRIDE_K,
            )  # fmt: skip
    if is_sound:
        b_lift = tl.where(b_scale == 0, 0, (b_scale.to(tl.int32, bitcast=True) >> 23) - 127)
        undo = -a_lift[:, None] - b_lift[None, :]
        total = total * _power_of_two(undo >> 1) * _power_of_two(undo - (undo >> 1))
    else:
        total = _plain_product(a_rows, row < m, a_stride_k, b_columns, column < N, STRIDE_K, depth, SIDE)
    if bias is not None:
        total += tl.load(bias + row[:, None] * bias_stride_m + column[None, :] * bias_stride_n, exists, 0.0)
    at = column[None, :] * m + row[:, None] if FLIPPED else row[:, None] * N + column[None, :]
    tl.store(out + at, total, exists)


def streamed_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    streams: str = "b",
    parts: int = 1,
    varying: Sequence[str] = (),
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 64,
    num_warps: int = 8,
    num_stages: int = 3,
) -> torch.Tensor:
    """Return `a @ b + bias`, for fp32 matrices that are not empty, as a new contiguous tensor.

    `streams` names the operand that is read once. `block_n` counts its lines, and `block_m` the other's. K is shared
    among up to `parts` programs for each tile. Where `b` is streamed, `varying` takes "m", "a" and "bias", as in
    `split_matmul`.
    """
    _check_operands(a, b, bias)
    out, varying = a.new_empty((a.shape[0], b.shape[1])), tuple(varying)
    bias = None if bias is None else bias.expand(out.shape)
    if streams == "a":
        a, b, bias = b.T, a.T, None if bias is None else bias.T
    (m, depth), n = a.shape, b.shape[1]
    part_steps = _cdiv(_cdiv(depth, block_k), parts)
    parts = _cdiv(depth, part_steps * block_k)
    sums, scales, layout = a.new_empty((parts, m, n)), a.new_empty(n), (n, depth, *b.stride())
    with torch.cuda.device_of(a):
        _sample_kernel[(_cdiv(n, _SAMPLED_LINES),)](b, scales, *layout, _SAMPLED_LINES, num_warps=8)
        small = _split(a[None], block_k, varying, "a", "m")
        _serving(_streamed_kernel, varying)[(_cdiv(m, block_m) * _cdiv(n, block_n), parts)](
            small.terms, b, scales, sums, m, *layout, part_steps, block_m, block_n, block_k,
            num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        _serving(_total_kernel, varying)[(_cdiv(m, _SIDE) * _cdiv(n, _SIDE),)](
            sums, scales, small.statistics, small.all_lines, a, *a.stride(), b,
            bias, *((0, 0) if bias is None else bias.stride()), out, m, *layout, parts, streams == "a", _SIDE,
        )  # fmt: skip
    return out
