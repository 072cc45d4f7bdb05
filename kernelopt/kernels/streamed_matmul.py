"""The two-term matmul for an operand that meets few lines of the other, as a large weight meets a small batch.

Splitting that operand beforehand would move its bytes three or four times. Here it is read once, as fp32, and split in
registers. No pass has found its lines' peaks, so each block of K gets a scale of its own. The small operand is split
beforehand, by `split_terms`, whose terms and notion of a lossy line are used here.

Artifacts get this file whole, after the one that it imports from.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelopt.kernels.split_matmul import _LOSS_IN_ROUNDOFFS, _check_operands, _plain_product, _statistic
from kernelopt.kernels.split_terms import (
    _ENERGY,
    _EXPONENT,
    _FP16_MIN_NORMAL,
    _LO_GAIN,
    _LOSSY,
    _cdiv,
    _energy_unit,
    _power_of_two,
    _scale_exponent,
    _serving,
    _split,
)

_MOST_LIFT = tl.constexpr(100)  # of a block's exponent, so that its sums stay normal numbers once that is undone
_SIDE = 32  # of a tile of the result. Small, since one that is computed again runs over all of K.


@triton.jit
def _streamed_kernel(
    a_terms: tl.tensor, b: tl.tensor, sums: tl.tensor, ranges: tl.tensor, m: tl.tensor,
    N: tl.constexpr, DEPTH: tl.constexpr, STRIDE_K: tl.constexpr, STRIDE_N: tl.constexpr, PART_STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One part of K. `sums` keep the scale of `a`'s lines. `ranges` get each column's peak, and whether it is lossy.

    `b` is the left operand, the one that tensor cores can take from registers.
    """
    steps: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    tiles_m, part = tl.cdiv(m, BLOCK_M), tl.program_id(1)
    row = (tl.program_id(0) % tiles_m).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = (tl.program_id(0) // tiles_m).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    first, k = part * PART_STEPS, tl.arange(0, BLOCK_K)[None, :]
    # Rows past the edge repeat the last one, which spares the loop a mask.
    a_terms += (tl.minimum(row, m - 1)[:, None] * steps + first) * (2 * BLOCK_K) + k
    b += column[:, None] * STRIDE_N + (first * BLOCK_K + k).to(tl.int64) * STRIDE_K

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    peak, lossy = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.int32)
    for step in range(first, tl.minimum(first + PART_STEPS, steps)):
        if N % BLOCK_N or DEPTH % BLOCK_K:
            block = tl.load(b, (column[:, None] < N) & (step * BLOCK_K + k < DEPTH), 0.0)
        else:
            block = tl.load(b)
        a_hi, a_lo = tl.load(a_terms), tl.load(a_terms + BLOCK_K)
        size = tl.abs(block)
        largest = tl.max(size, 1)  # may drop a NaN, which the sums keep
        lift = tl.minimum(_scale_exponent(largest.to(tl.int32, bitcast=True) >> 23), _MOST_LIFT)
        scale = _power_of_two(lift)
        scaled = block * scale[:, None]
        hi = scaled.to(tl.float16)
        lo = ((scaled - hi.to(tl.float32)) * _LO_GAIN).to(tl.float16)
        cross = tl.dot(hi, a_lo.T, tl.dot(lo, a_hi.T))
        # Tensor cores truncate as they accumulate, so the blocks are summed outside.
        total += tl.dot(hi, a_hi.T, cross * (1.0 / _LO_GAIN)) * _power_of_two(-lift)[:, None]
        peak = tl.maximum(peak, largest)
        lossy |= (tl.min(tl.where(size == 0, float("inf"), size), 1) * scale < _FP16_MIN_NORMAL).to(tl.int32)
        a_terms += 2 * BLOCK_K
        b += BLOCK_K * STRIDE_K

    at = (part.to(tl.int64) * m + row[None, :]) * N + column[:, None]
    tl.store(sums + at, total, (column[:, None] < N) & (row[None, :] < m))
    if tl.program_id(0) % tiles_m == 0:
        tl.store(ranges + 2 * part * N + column, peak, column < N)
        tl.store(ranges + (2 * part + 1) * N + column, lossy.to(tl.float32), column < N)


@triton.jit
def _total_kernel(
    sums: tl.tensor, ranges: tl.tensor, a_statistics: tl.tensor, a_lines: tl.tensor,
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
    peak, b_lossy = tl.zeros((SIDE,), tl.float32), tl.zeros((SIDE,), tl.float32)
    for part in range(PARTS):
        total += tl.load(sums + (part * tl.cast(m, tl.int64) + row[:, None]) * N + column[None, :], exists, 0.0)
        peak = tl.maximum(peak, tl.load(ranges + 2 * part * N + column, column < N, 0.0))
        b_lossy = tl.maximum(b_lossy, tl.load(ranges + (2 * part + 1) * N + column, column < N, 0.0))

    # As in `split_matmul`, a line's loss is weighed by the other line's norm. A column's is bounded by its peak.
    table, depth = a_statistics + row, tl.full((), DEPTH, tl.int32)
    a_lossy = _statistic(table, a_lines, row < m, _LOSSY).to(tl.float32)
    a_norm = tl.sqrt(_statistic(table, a_lines, row < m, _ENERGY).to(tl.float32) * _energy_unit(depth))
    b_loss = b_lossy * tl.maximum(peak * _FP16_MIN_NORMAL, 2.0**-_MOST_LIFT)
    loss = a_lossy[:, None] * (peak * DEPTH**0.5)[None, :] + a_norm[:, None] * b_loss[None, :]
    is_sound = (tl.abs(total) >= loss * _LOSS_IN_ROUNDOFFS) & (tl.abs(total) < float("inf"))
    if tl.min((is_sound | ~exists).to(tl.int32)) == 0:
        a_rows, b_columns = a + row[:, None] * a_stride_m, b + column[None, :] * STRIDE_N
        total = _plain_product(a_rows, row < m, a_stride_k, b_columns, column < N, STRIDE_K, depth, SIDE)
    else:
        undo = -_scale_exponent(_statistic(table, a_lines, row < m, _EXPONENT))[:, None]
        total = total * _power_of_two(undo >> 1) * _power_of_two(undo - (undo >> 1))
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
    sums, ranges, layout = a.new_empty((parts, m, n)), a.new_empty((parts, 2, n)), (n, depth, *b.stride())
    with torch.cuda.device_of(a):
        small = _split(a[None], block_k, varying, "a", "m")
        _serving(_streamed_kernel, varying)[(_cdiv(m, block_m) * _cdiv(n, block_n), parts)](
            small.terms, b, sums, ranges, m, *layout, part_steps, block_m, block_n, block_k,
            num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        _serving(_total_kernel, varying)[(_cdiv(m, _SIDE) * _cdiv(n, _SIDE),)](
            sums, ranges, small.statistics, small.all_lines, a, *a.stride(), b,
            bias, *((0, 0) if bias is None else bias.stride()), out, m, *layout, parts, streams == "a", _SIDE,
        )  # fmt: skip
    return out
