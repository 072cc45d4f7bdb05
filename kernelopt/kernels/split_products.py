"""fp32 products that share an input, or form a gate, by the two-term arithmetic of `split_matmul`, in three launches.

1. The input and all weights are split. The input may first be summed with a residual, and normed.
2. A persistent kernel multiplies, and applies the epilogues. It only notes each row's smallest product in each tile.
3. From those notes and the lines' statistics, tiles that the split may have harmed are computed again in IEEE fp32.

An edit gets the text of the files that this one imports from, in place of the imports.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.kernels.product_tiles import (
    _GROUP_M,
    _as_lines,
    _block,
    _blocks,
    _filled,
    _first_tile,
    _pieces,
    _row_major,
    _shaped,
    _tile_place,
    _tuned,
)
from kernelopt.kernels.split_matmul import _LOSS_IN_ROUNDOFFS, matmul
from kernelopt.kernels.split_terms import _FP16_MIN_NORMAL, _LARGE, _LO_GAIN, _power_of_two

# Rows of a table of lines.
_UNSCALE = tl.constexpr(0)
_STATE = tl.constexpr(1)  # 0 where the terms hold the line, 1 where it is lossy, or _UNUSABLE
_LENGTH = tl.constexpr(2)  # the scaled 2-norm
_SMALL = tl.constexpr(3)  # how many elements are not large; 0 for a line of zeros, which loses nothing
_TABLE_ROWS = 4
_UNUSABLE = tl.constexpr(2.0)
# Within this, the two scales can be undone one after the other with no overflow or underflow in between.
_MOST_SCALING = tl.constexpr(60)

_LINES_A_TILE = tl.constexpr(128)  # of the weights; those of a gate alternate, so that a thread holds both factors
_STORED_COLUMNS = tl.constexpr(32)
_SIDE = tl.constexpr(64)  # of a block that is repaired
_BLOCKS_A_PROGRAM = tl.constexpr(8)  # at most, in a column of such blocks
_SPLIT_ELEMENTS = 4096  # that a program holds at a time, and so the longest line that can be normed
_STRIDED_LINES = 16  # where K is the slow axis, a program needs neighbouring lines for its reads to coalesce
# For a K of one block. A program takes one tile, and four share a multiprocessor.
_SHALLOW_TILE = {"BLOCK_M": 64, "RESIDENT": 0, "num_warps": 4, "num_stages": 1, "maxnreg": 128}


@triton.jit
def _peak_bits(x: tl.tensor) -> tl.tensor:
    # On the bits, because a floating-point max drops NaNs.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)


@triton.jit
def _scaling(peak_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The exponent of each line's scale, and whether the line is too large, too small or not finite."""
    wanted = tl.where(peak_bits == 0, 0, 127 + 14 - (peak_bits >> 23))
    exponent = tl.minimum(tl.maximum(wanted, -_MOST_SCALING), _MOST_SCALING)
    return exponent, exponent != wanted


@triton.jit
def _term_places(line: tl.tensor, k: tl.tensor, PADDED: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Of `hi`. A line has BLOCK_K of `hi`, then as many of `lo`, and so on."""
    return line[:, None] * (2 * PADDED) + (k + k // BLOCK_K * BLOCK_K)[None, :]


@triton.jit
def _store_terms(
    x: tl.tensor, exponent: tl.tensor, terms: tl.tensor, line: tl.tensor, exists: tl.tensor, k: tl.tensor,
    PADDED: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Gives for each line whether it is lossy, the sum of its scaled squares, and how many elements are large."""
    scaled = x * _power_of_two(exponent)[:, None]
    hi = scaled.to(tl.float16)
    pointers, mask = terms + _term_places(line, k, PADDED, BLOCK_K), exists[:, None] & (k < PADDED)[None, :]
    tl.store(pointers, hi, mask=mask)
    tl.store(pointers + BLOCK_K, ((scaled - hi.to(tl.float32)) * _LO_GAIN).to(tl.float16), mask=mask)
    # Zero is tested before scaling, which can itself underflow. One sum counts both kinds, 16 bits each.
    tiny = (tl.abs(scaled) < _FP16_MIN_NORMAL) & (x != 0.0)
    counts = tl.sum(tl.where(tiny, 1 << 16, (tl.abs(scaled) >= _LARGE).to(tl.int32)), axis=1)
    return counts >> 16 != 0, tl.sum(scaled * scaled, axis=1), counts & 0xFFFF


@triton.jit
def _store_table(
    table: tl.tensor, pitch: tl.tensor, exists: tl.tensor, exponent: tl.tensor, unusable: tl.tensor,
    lossy: tl.tensor, squares: tl.tensor, small: tl.tensor,
) -> None:  # fmt: skip
    pitch = tl.cast(pitch, tl.int64)
    tl.store(table + pitch * _UNSCALE, _power_of_two(-exponent), mask=exists)
    tl.store(table + pitch * _STATE, tl.where(unusable, _UNUSABLE, lossy.to(tl.float32)), mask=exists)
    tl.store(table + pitch * _LENGTH, tl.where(unusable, 0.0, tl.sqrt(squares)), mask=exists)
    tl.store(table + pitch * _SMALL, tl.where(squares == 0, 0, small).to(tl.float32), mask=exists)


@triton.jit
def _split_lines(
    source: tl.tensor, block: tl.tensor, lines: tl.tensor, terms: tl.tensor, table: tl.tensor, pitch: tl.tensor,
    STEP: tl.constexpr, STRIDE_LINE: tl.constexpr, STRIDE_K: tl.constexpr, DEPTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_K: tl.constexpr, LINES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Lines go to every STEP-th row of `terms`. Those of one chunk are loaded once, and longer ones twice."""
    line = block.to(tl.int64) * LINES + tl.arange(0, LINES)
    exists, starts = line < lines, source + line[:, None] * STRIDE_LINE
    k = tl.arange(0, CHUNK).to(tl.int64)
    head = tl.load(starts + k[None, :] * STRIDE_K, mask=exists[:, None] & (k < DEPTH)[None, :], other=0.0)
    peak = _peak_bits(head)
    for start in range(CHUNK, DEPTH, CHUNK):
        mask = exists[:, None] & (start + k < DEPTH)[None, :]
        peak = tl.maximum(peak, _peak_bits(tl.load(starts + (start + k)[None, :] * STRIDE_K, mask=mask, other=0.0)))
    exponent, unusable = _scaling(peak)
    lossy, squares, large = _store_terms(head, exponent, terms, line * STEP, exists, k, PADDED, BLOCK_K)
    for start in range(CHUNK, PADDED, CHUNK):
        mask = exists[:, None] & (start + k < DEPTH)[None, :]
        x = tl.load(starts + (start + k)[None, :] * STRIDE_K, mask=mask, other=0.0)
        more = _store_terms(x, exponent, terms, line * STEP, exists, start + k, PADDED, BLOCK_K)
        lossy, squares, large = lossy | more[0], squares + more[1], large + more[2]
    _store_table(table + line, pitch, exists, exponent, unusable, lossy, squares, DEPTH - large)


@triton.jit
def _split_normed(
    source: tl.tensor, residual: tl.tensor, gain: tl.tensor, shift: tl.tensor, total: tl.tensor, normed: tl.tensor,
    block: tl.tensor, lines: tl.tensor, terms: tl.tensor, table: tl.tensor,
    EPS: tl.constexpr, CENTERED: tl.constexpr, KEEP: tl.constexpr, DEPTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_K: tl.constexpr, LINES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Unless KEEP, `normed` gets only the lines that their terms do not hold, for repairs."""
    line, k = block.to(tl.int64) * LINES + tl.arange(0, LINES), tl.arange(0, CHUNK)
    exists = line < lines
    places, mask = line[:, None] * DEPTH + k[None, :], exists[:, None] & (k < DEPTH)[None, :]
    x = tl.load(source + places, mask=mask, other=0.0)
    if residual is not None:
        x += tl.load(residual + places, mask=mask, other=0.0)
    if total is not None:
        tl.store(total + places, x, mask=mask)
    if CENTERED:
        for _ in tl.static_range(2):  # the second takes off the first mean's rounding, which a small EPS magnifies
            x = tl.where(mask, x - tl.sum(x, axis=1)[:, None] / DEPTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, axis=1) / DEPTH + EPS)[:, None]
    if gain is not None:
        x *= tl.load(gain + k, mask=k < DEPTH)[None, :]
    if shift is not None:
        x += tl.load(shift + k, mask=k < DEPTH)[None, :]
    x = tl.where(mask, x, 0.0)
    exponent, unusable = _scaling(_peak_bits(x))
    lossy, squares, large = _store_terms(x, exponent, terms, line, exists, k, PADDED, BLOCK_K)
    tl.store(normed + places, x, mask=mask if KEEP else mask & (lossy | unusable)[:, None])
    _store_table(table + line, lines, exists, exponent, unusable, lossy, squares, DEPTH - large)


@triton.jit(do_not_specialize=["m"])
def _split_all_kernel(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, shift: tl.tensor, total: tl.tensor, normed: tl.tensor,
    weights: tl.tuple, x_terms: tl.tensor, x_table: tl.tensor, terms: tl.tensor, table: tl.tensor, m: tl.tensor,
    EPS: tl.constexpr, CENTERED: tl.constexpr, KEEP: tl.constexpr,
    STARTS: tl.constexpr, STRIDES: tl.constexpr, GATED: tl.constexpr,
    DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr, ROW_CHUNK: tl.constexpr, LINES: tl.constexpr, LINE_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Weights come first, since their programs may take longest. STARTS ends with the number of all their lines."""
    block = tl.program_id(0)
    for index in tl.static_range(len(weights)):
        width = STARTS[index + 1] - STARTS[index]
        if (block >= 0) & (block * LINES < width):
            _split_lines(
                weights[index], block, width, terms + (index if GATED else STARTS[index]) * (2 * PADDED),
                table + STARTS[index], STARTS[len(weights)], 2 if GATED else 1, STRIDES[2 * index],
                STRIDES[2 * index + 1], DEPTH, PADDED, BLOCK_K, LINES, LINE_CHUNK,
            )  # fmt: skip
        block -= (width + LINES - 1) // LINES
    if block >= 0:
        # Backwards: the rows that were written last are still in L2, and the product starts with the first.
        block = tl.num_programs(0) - 1 - tl.program_id(0)
        if normed is None:
            _split_lines(x, block, m, x_terms, x_table, m, 1, DEPTH, 1, DEPTH, PADDED, BLOCK_K, ROWS, ROW_CHUNK)
        else:
            _split_normed(
                x, residual, gain, shift, total, normed, block, m, x_terms, x_table,
                EPS, CENTERED, KEEP, DEPTH, PADDED, BLOCK_K, ROWS, ROW_CHUNK,
            )  # fmt: skip


@triton.jit
def _multiply_part(
    x_terms: tl.tensor, x_table: tl.tensor, terms: tl.tensor, table: tl.tensor, out: tl.tensor, smallest: tl.tensor,
    operands: tl.tuple, m: tl.tensor, earlier_tiles: tl.tensor, epilogue: tl.constexpr,
    START: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes this program's tiles of one result, and gives the number of tiles so far."""
    LINES: tl.constexpr = 2 * N if GATED else N
    BLOCK_N: tl.constexpr = _LINES_A_TILE // 2 if GATED else _LINES_A_TILE
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PITCH: tl.constexpr = 2 * PADDED
    FLAT: tl.constexpr = TMA and BLOCK_M == 64
    SHALLOW: tl.constexpr = PADDED == BLOCK_K
    # A shallow product is bound by its stores, which are fastest in long runs of a row.
    GROUP_M: tl.constexpr = 1 if SHALLOW else _GROUP_M
    STORED: tl.constexpr = 2 * _STORED_COLUMNS if SHALLOW else _STORED_COLUMNS
    tiles_m = tl.cdiv(m, BLOCK_M)
    first = _first_tile(earlier_tiles)
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    finished = first
    for tile in tl.range(first, tiles_m * TILES_N, tl.num_programs(0), flatten=FLAT):
        tile_m, tile_n = _tile_place(tile, tiles_m, TILES_N, GROUP_M)
        top, line = tile_m * BLOCK_M, START + tile_n * _LINES_A_TILE
        leading = tl.zeros((BLOCK_M, _LINES_A_TILE), tl.float32)
        cross = tl.zeros((BLOCK_M, _LINES_A_TILE), tl.float32)
        for k in range(0, PITCH, 2 * BLOCK_K):
            a_hi = _block(x_terms, top, k, m, PITCH, PITCH, BLOCK_M, BLOCK_K, TMA)
            b_hi = _block(terms, line, k, START + LINES, PITCH, PITCH, _LINES_A_TILE, BLOCK_K, TMA)
            a_lo = _block(x_terms, top, k + BLOCK_K, m, PITCH, PITCH, BLOCK_M, BLOCK_K, TMA)
            b_lo = _block(terms, line, k + BLOCK_K, START + LINES, PITCH, PITCH, _LINES_A_TILE, BLOCK_K, TMA)
            # As in `split_matmul`, the leading term is summed outside the tensor cores, which truncate.
            # The last dot runs on while it is added. In a flattened loop that would make ptxas wait after every wgmma.
            if not (FLAT or SHALLOW):
                partial = tl.dot(a_hi, b_hi.T)
            cross = tl.dot(a_lo, b_hi.T, cross)
            cross = tl.dot(a_hi, b_lo.T, cross)
            if SHALLOW:  # one accumulator, which leaves registers for more programs
                leading = tl.dot(a_hi, b_hi.T, cross * (1.0 / _LO_GAIN))
            else:
                if FLAT:
                    partial = tl.dot(a_hi, b_hi.T)
                leading = tl.fma(partial, 1.0, leading)
        product = leading if SHALLOW else leading + cross * (1.0 / _LO_GAIN)

        tile_m, tile_n = _tile_place(finished, tiles_m, TILES_N, GROUP_M)
        finished += tl.num_programs(0)
        row = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        sizes = tl.abs(product)
        if TILES_N * BLOCK_N != N:
            sizes = tl.where((tile_n * _LINES_A_TILE + tl.arange(0, _LINES_A_TILE) < LINES)[None, :], sizes, 2.0**127)
        tl.store(smallest + tile_n.to(tl.int64) * m + row, tl.min(sizes, axis=1), mask=row < m)

        y = product * tl.load(x_table + row, mask=row < m)[:, None]
        z = y
        if GATED:
            y, z = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N, 2)))
        ys, zs = _pieces(y, BLOCK_N // STORED), _pieces(z, BLOCK_N // STORED)
        for piece in tl.static_range(BLOCK_N // STORED):
            column = (tile_n * BLOCK_N + piece * STORED + tl.arange(0, STORED))[None, :]
            y_piece = ys[piece] * tl.load(table + START + column, mask=column < N)
            z_piece = zs[piece] * tl.load(table + N + column, mask=column < N) if GATED else y_piece
            result = epilogue(y_piece, z_piece, operands, (row[:, None], column, m, N))
            tl.store(out + row[:, None] * N + column, result, mask=(row < m)[:, None] & (column < N))
    return earlier_tiles + tiles_m * TILES_N


@triton.jit(do_not_specialize=["m"])
def _multiply_kernel(
    short_terms: tl.tensor, tall_terms: tl.tensor, x_table: tl.tensor, terms: tl.tensor, table: tl.tensor,
    outs: tl.tuple, smallest: tl.tuple, operands: tl.tuple, m: tl.tensor,
    epilogue0: tl.constexpr, epilogue1: tl.constexpr, epilogue2: tl.constexpr,
    STARTS: tl.constexpr, GATED: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    BLOCK_M: tl.constexpr, RESIDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A descriptor holds its block's shape, so the input's terms come once for each BLOCK_M."""
    x_terms = tall_terms if BLOCK_M == 128 else short_terms
    done = 0
    for index in tl.static_range(len(outs)):
        done = _multiply_part(
            x_terms, x_table, terms, table, outs[index], smallest[index], operands, m, done,
            epilogue0 if index == 0 else epilogue1 if index == 1 else epilogue2,
            STARTS[index], STARTS[index + 1] - STARTS[index], GATED, PADDED, BLOCK_M, BLOCK_K, TMA,
        )  # fmt: skip


@triton.jit
def _entries(table: tl.tensor, pitch: tl.tensor, line: tl.tensor, lines: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(table + tl.cast(pitch, tl.int64) * ROW + line, mask=line < lines, other=0.0)


@triton.jit
def _is_doubtful(
    smallest: tl.tensor, x_table: tl.tensor, row: tl.tensor, m: tl.tensor,
    table: tl.tensor, column: tl.tensor, N: tl.constexpr, PITCH: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The test of `split_matmul._needs_repair`, for each row against the worst of these columns."""
    a_state, b_state = _entries(x_table, m, row, m, _STATE), tl.max(_entries(table, PITCH, column, N, _STATE))
    a_length, b_length = _entries(x_table, m, row, m, _LENGTH), tl.max(_entries(table, PITCH, column, N, _LENGTH))
    large = DEPTH - _entries(x_table, m, row, m, _SMALL) - tl.max(_entries(table, PITCH, column, N, _SMALL))
    loss = (a_state * b_length + a_length * b_state) * _LOSS_IN_ROUNDOFFS
    doubtful = ((smallest < loss) & (large * (_LARGE * _LARGE) < loss)) | (a_state == _UNUSABLE)
    return (tl.max(doubtful.to(tl.int32)) != 0) | (b_state == _UNUSABLE)


@triton.jit
def _exact_block(
    x: tl.tensor, x_terms: tl.tensor, x_table: tl.tensor, row: tl.tensor, m: tl.tensor,
    weight: tl.tensor, column: tl.tensor, N: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row is taken from its terms where they hold it, since a norm may have stored nothing else."""
    is_stored = (_entries(x_table, m, row, m, _STATE) != 0)[:, None]
    unscale = _entries(x_table, m, row, m, _UNSCALE)[:, None]
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    for start in range(0, DEPTH, 16):
        k = (start + tl.arange(0, 16)).to(tl.int64)
        mask, places = (row < m)[:, None] & (k < DEPTH)[None, :], _term_places(row, k, PADDED, BLOCK_K)
        hi = tl.load(x_terms + places, mask=mask, other=0.0).to(tl.float32)
        lo = tl.load(x_terms + places + BLOCK_K, mask=mask, other=0.0).to(tl.float32)
        stored = tl.load(x + row[:, None] * DEPTH + k[None, :], mask=mask & is_stored, other=0.0)
        a = tl.where(is_stored, stored, (hi + lo * (1.0 / _LO_GAIN)) * unscale)
        b_mask = (k < DEPTH)[:, None] & (column < N)[None, :]
        b = tl.load(weight + k[:, None] * STRIDE_K + column[None, :] * STRIDE_N, mask=b_mask, other=0.0)
        # Summed by blocks, as one chain of K additions errs more than a vendor's split-K does.
        total = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)
    return total


@triton.jit
def _repair_part(
    x: tl.tensor, x_terms: tl.tensor, x_table: tl.tensor, weight: tl.tensor, second: tl.tensor, table: tl.tensor,
    out: tl.tensor, smallest: tl.tensor, operands: tl.tuple, m: tl.tensor, span: tl.tensor, epilogue: tl.constexpr,
    N: tl.constexpr, PITCH: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    SECOND_N: tl.constexpr, SECOND_K: tl.constexpr,
    DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    first, step = tl.program_id(0).to(tl.int64) * _SIDE, tl.num_programs(0).to(tl.int64) * _SIDE
    own = tl.arange(0, _BLOCKS_A_PROGRAM * _SIDE)
    rows, columns = first + own // _SIDE * step + own % _SIDE, span * SPAN + tl.arange(0, SPAN)
    # Nearly always, the statistics alone clear the whole span.
    suspect = _is_doubtful(0.0, x_table, rows, m, table, columns, N, PITCH, DEPTH)
    if second is not None:
        suspect |= _is_doubtful(0.0, x_table, rows, m, table + N, columns, N, PITCH, DEPTH)
    if suspect:
        for top in range(first, m, step):
            row = (top + tl.arange(0, _SIDE)).to(tl.int64)
            for left in range(span * SPAN, tl.minimum(span * SPAN + SPAN, N), _SIDE):
                column = (left + tl.arange(0, _SIDE)).to(tl.int64)
                tile_n = tl.cast(left if second is None else 2 * left, tl.int64) // _LINES_A_TILE
                least = tl.load(smallest + tile_n * m + row, mask=row < m, other=0.0)
                doubtful = _is_doubtful(least, x_table, row, m, table, column, N, PITCH, DEPTH)
                if second is not None:
                    doubtful |= _is_doubtful(least, x_table, row, m, table + N, column, N, PITCH, DEPTH)
                if doubtful:
                    y = _exact_block(
                        x, x_terms, x_table, row, m, weight, column, N, STRIDE_N, STRIDE_K, DEPTH, PADDED, BLOCK_K
                    )
                    z = y
                    if second is not None:
                        z = _exact_block(
                            x, x_terms, x_table, row, m, second, column, N, SECOND_N, SECOND_K, DEPTH, PADDED, BLOCK_K
                        )
                    result = epilogue(y, z, operands, (row[:, None], column[None, :], m, N))
                    mask = (row < m)[:, None] & (column < N)[None, :]
                    tl.store(out + row[:, None] * N + column[None, :], result, mask=mask)


@triton.jit(do_not_specialize=["m"])
def _repair_all_kernel(
    x: tl.tensor, x_terms: tl.tensor, x_table: tl.tensor, weights: tl.tuple, table: tl.tensor,
    outs: tl.tuple, smallest: tl.tuple, operands: tl.tuple, m: tl.tensor,
    epilogue0: tl.constexpr, epilogue1: tl.constexpr, epilogue2: tl.constexpr,
    STARTS: tl.constexpr, STRIDES: tl.constexpr, GATED: tl.constexpr,
    DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program looks after SPAN columns of one result. Programs take turns over its blocks of rows."""
    span = tl.program_id(1)
    for index in tl.static_range(len(outs)):
        if (span >= 0) & (span * SPAN < STARTS[index + 1] - STARTS[index]):
            _repair_part(
                x, x_terms, x_table, weights[index], weights[1] if GATED else None, table + STARTS[index],
                outs[index], smallest[index], operands, m, span,
                epilogue0 if index == 0 else epilogue1 if index == 1 else epilogue2,
                STARTS[index + 1] - STARTS[index], STARTS[len(weights)], STRIDES[2 * index], STRIDES[2 * index + 1],
                STRIDES[2 * len(weights) - 2], STRIDES[2 * len(weights) - 1], DEPTH, PADDED, BLOCK_K, SPAN,
            )  # fmt: skip
        span -= (STARTS[index + 1] - STARTS[index] + SPAN - 1) // SPAN


def _split_tiles(block_k: int) -> dict[str, dict[str, int]]:
    """RESIDENT programs share a multiprocessor: with two, one's epilogue runs while the other multiplies."""
    return {
        "tall": {"BLOCK_M": 128, "RESIDENT": 1, "num_warps": 8, "num_stages": 192 // block_k},
        "paired": {"BLOCK_M": 64, "RESIDENT": 2, "num_warps": 4, "num_stages": 128 // block_k},
    }


@functools.cache
def _tuned_multiply(block_k: int) -> Any:
    return _tuned(_multiply_kernel, _split_tiles(block_k), ["m", "STARTS", "GATED", "PADDED"])


def _split_shape(padded: int, k_major: bool) -> tuple[int, int]:
    """The lines, and the part of K, that a program splits at a time."""
    chunk = min(1 << (padded - 1).bit_length(), _SPLIT_ELEMENTS // (1 if k_major else _STRIDED_LINES))
    return _SPLIT_ELEMENTS // chunk, chunk


def split_products(
    x: torch.Tensor, *tensors: torch.Tensor, transposed: Sequence[bool], gated: bool, epilogues: Sequence[str],
    shapes: Sequence[Sequence[int]], orders: Sequence[Sequence[int]], operand_orders: Sequence[Sequence[int]],
    multiprocessors: int, tma: bool, tile: str | None, block_k: int, norm: Mapping[str, Any] | None = None,
) -> list[torch.Tensor]:  # fmt: skip
    """`epilogue(x @ weight)` for up to three weights, or if `gated`, one result from two weights or one's halves.

    `tensors` are the weights, each [K, N] or if `transposed` [N, K], then the epilogues' operands, and then those of
    the norm. `epilogues` names functions of this file. `tile` is one of `_split_tiles`, None to time them all,
    or "shallow".

    `norm` has `eps`, whether it is `centered`, which of "residual", "gain" and "shift" it `reads`, and which of
    "total" and "normed" it `gives` after the products' results.
    """
    count, norm = len(transposed), norm or {}
    weights = _as_lines(tensors[:count], transposed)
    operands = _row_major(tensors[count : count + len(operand_orders)], operand_orders)
    reads = dict(zip(norm.get("reads", ()), tensors[count + len(operand_orders) :], strict=True))
    if gated and count == 1:
        weights = list(weights[0].chunk(2))
    x, depth = x.contiguous(), weights[0].shape[1]
    m, padded = x.numel() // depth, _blocks(depth, block_k) * block_k
    if norm and padded > _SPLIT_ELEMENTS:
        raise ValueError(f"a norm's rows must have at most {_SPLIT_ELEMENTS} elements, got {depth}")
    widths = [weight.shape[0] for weight in weights]
    starts, strides = (0, *itertools.accumulate(widths)), tuple(step for each in weights for step in each.stride())
    made = {name: torch.empty_like(x) for name in ("normed", *norm["gives"])} if norm else {}
    x_terms, terms = (x.new_empty((lines, 2 * padded), dtype=torch.float16) for lines in (m, starts[-1]))
    x_table, table = (x.new_empty((_TABLE_ROWS, lines)) for lines in (m, starts[-1]))

    rows, lines = _split_shape(padded, True), _split_shape(padded, weights[0].stride(1) == 1)
    _split_all_kernel[(sum(_blocks(width, lines[0]) for width in widths) + _blocks(m, rows[0]),)](
        x, *(reads[name].contiguous() if name in reads else None for name in ("residual", "gain", "shift")),
        made.get("total"), made.get("normed"), tuple(weights), x_terms, x_table, terms, table, m,
        norm.get("eps"), norm.get("centered"), "normed" in norm.get("gives", ()),
        starts, strides, gated, depth, padded, block_k, *rows, *lines, num_warps=4,
    )  # fmt: skip

    def described(matrix: torch.Tensor, height: int) -> Any:
        return TensorDescriptor.from_tensor(matrix, [height, block_k]) if tma else matrix

    widths = widths[: len(epilogues)]
    chosen = (_split_tiles(block_k) | {"shallow": _SHALLOW_TILE})[tile] if tile else {}
    outs = tuple(x.new_empty((m, width)) for width in widths)
    smallest = tuple(x.new_empty((_blocks(width * (1 + gated), _LINES_A_TILE.value), m)) for width in widths)
    results = (outs, smallest, operands, m, *_filled([globals()[name] for name in epilogues]), starts)
    kernel = _multiply_kernel if tile else _tuned_multiply(block_k)
    across = sum(each.shape[0] for each in smallest)
    kernel[lambda meta: (multiprocessors * meta["RESIDENT"] or _blocks(m, meta["BLOCK_M"]) * across,)](
        *(described(x_terms, height) if chosen.get("BLOCK_M", height) == height else None for height in (64, 128)),
        x_table, described(terms, _LINES_A_TILE.value), table, *results, gated, padded, block_k, tma, **chosen,
    )  # fmt: skip
    span = 1024 if max(widths) <= 8192 else 4096  # or very wide results would take long to be found sound
    # Few programs are soonest done where nothing needs repair, but enough must remain to fill the GPU where all does.
    programs = _blocks(m, _SIDE.value * _BLOCKS_A_PROGRAM.value) + multiprocessors
    programs = torch.sym_min(programs, _blocks(m, _SIDE.value))
    _repair_all_kernel[(programs, sum(_blocks(width, span) for width in widths))](
        made.get("normed", x), x_terms, x_table, tuple(weights), table, *results,
        strides, gated, depth, padded, block_k, span, num_warps=4,
    )  # fmt: skip
    return [*_shaped(outs, shapes, orders), *(made[name] for name in norm.get("gives", ()))]


def products_or_matmul(*tensors: torch.Tensor, **settings: Any) -> Any:
    """The entry of an edit. Products that no group takes, such as batched ones, go to `split_matmul`."""
    return split_products(*tensors, **settings) if "epilogues" in settings else matmul(*tensors, **settings)
