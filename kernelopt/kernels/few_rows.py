"""Products of up to 16 rows, which are bound by reading their weights, with the norm before and the ops after them.

A program owns a few columns of one result, and normalizes the rows for itself. One row is multiplied in plain fp32.
More go through `tl.dot`, with the weight on the left, and with each warp on its own share of the depth.
Sums and epilogues are in fp32, and each result is rounded once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.dependent_launch import _overlapping, _power_of_two, _prefetch, _wait
from kernelopt.kernels.product_tiles import _as_lines, _blocks, _filled, _row_major, _shaped

# The fields of `SIZES`. The last is whether a weight's elements lie side by side along the depth.
_ROWS, _PADDED_ROWS, _DEPTH, _PADDED_DEPTH, _K_MAJOR = map(tl.constexpr, range(5))
_SHARES = tl.constexpr(4)  # of a block's depth, one for each warp of a `tl.dot`
_NORMED_AT_ONCE = tl.constexpr(16384)  # elements
_PREFETCHED, _PREFETCHED_DEPTH = tl.constexpr(16384), tl.constexpr(1024)  # all programs must fit theirs in L2
_PREFETCH_BITS = tl.constexpr(512)  # that one request is taken to bring in
_HELD = 32 << 10  # bytes of weights that four warps hold in registers


@triton.jit
def _weights(weight: tl.tensor, column: tl.tensor, k: tl.tensor, SIZES: tl.constexpr, PITCH: tl.constexpr) -> tl.tensor:
    """Pointers to these elements."""
    return weight + column.to(tl.int64) * PITCH + k if SIZES[_K_MAJOR] else weight + k.to(tl.int64) * PITCH + column


@triton.jit
def _weight_tile(
    weight: tl.tensor, column: tl.tensor, k: tl.tensor, N: tl.constexpr, SIZES: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    inside = (column < N) & (k < SIZES[_DEPTH])
    return tl.load(_weights(weight, column, k, SIZES, PITCH), inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _prefetch_weights(
    weight: tl.tensor, left: tl.tensor, N: tl.constexpr, SIZES: tl.constexpr, PITCH: tl.constexpr,
    START: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STEP: tl.constexpr = _PREFETCH_BITS // weight.dtype.element_ty.primitive_bitwidth
    DEPTH: tl.constexpr = min(_PREFETCHED // COLUMNS, _PREFETCHED_DEPTH)
    if SIZES[_DEPTH] > START:
        if SIZES[_K_MAJOR]:
            column, k = tl.arange(0, COLUMNS)[:, None], STEP * tl.arange(0, DEPTH // STEP)[None, :]
        else:
            column = STEP * tl.arange(0, (COLUMNS + STEP - 1) // STEP)[None, :]
            k = tl.arange(0, DEPTH)[:, None]
        column, k = tl.minimum(left + column, N - 1), tl.minimum(START + k, SIZES[_DEPTH] - 1)
        _prefetch(_weights(weight, column, k, SIZES, PITCH))


@triton.jit
def _row_tile(x: tl.tensor, row: tl.tensor, k: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return tl.load(x + row * SIZES[_DEPTH] + k, (row < SIZES[_ROWS]) & (k < SIZES[_DEPTH]), 0.0)


@triton.jit
def _moments(x: tl.tensor, SIZES: tl.constexpr, NORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the norm takes from each row, and then multiplies it by. `NORM` is epsilon, and whether it centres."""
    M: tl.constexpr = SIZES[_PADDED_ROWS]
    BLOCK: tl.constexpr = min(SIZES[_PADDED_DEPTH], _NORMED_AT_ONCE // M)
    row, lane = tl.arange(0, M)[:, None], tl.arange(0, BLOCK)[None, :]
    mean, squares = tl.zeros((M,), tl.float32), tl.zeros((M,), tl.float32)
    if NORM[1]:
        for _ in tl.static_range(2):  # the second mends the first's rounding, which a small epsilon magnifies
            total = tl.zeros((M,), tl.float32)
            for start in range(0, SIZES[_DEPTH], BLOCK):
                rest = _row_tile(x, row, start + lane, SIZES).to(tl.float32) - mean[:, None]
                total += tl.sum(tl.where(start + lane < SIZES[_DEPTH], rest, 0.0), 1)
            mean += total / SIZES[_DEPTH]
    for start in range(0, SIZES[_DEPTH], BLOCK):
        rows = _row_tile(x, row, start + lane, SIZES).to(tl.float32)
        if NORM[1]:
            rows = tl.where(start + lane < SIZES[_DEPTH], rows - mean[:, None], 0.0)
        squares += tl.sum(rows * rows, 1)
    return mean, tl.rsqrt(squares / SIZES[_DEPTH] + NORM[0])


@triton.jit
def _normed(
    rows: tl.tensor, k: tl.tensor, mean: tl.tensor, scale: tl.tensor, gain: tl.tensor, shift: tl.tensor,
    SIZES: tl.constexpr, NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows = rows.to(tl.float32)
    if NORM[1]:
        rows = tl.where(k < SIZES[_DEPTH], rows - mean, 0.0)
    rows *= scale
    if gain is not None:
        rows *= tl.load(gain + k, k < SIZES[_DEPTH], 0.0).to(tl.float32)
    if shift is not None:
        rows += tl.load(shift + k, k < SIZES[_DEPTH], 0.0).to(tl.float32)
    return rows


@triton.jit
def _one_row(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, weight: tl.tensor, second: tl.tensor, left: tl.tensor,
    N: tl.constexpr, PITCH: tl.constexpr, SIZES: tl.constexpr, NORM: tl.constexpr, EARLY: tl.constexpr,
    DEPENDENT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """If `EARLY`, the first block of weights is in registers by the end of the wait."""
    column, lane = left + tl.arange(0, COLUMNS)[:, None], tl.arange(0, BLOCK)[None, :]
    if DEPENDENT:
        _prefetch_weights(weight, left, N, SIZES, PITCH, BLOCK * EARLY, COLUMNS)
        if second is not None:
            _prefetch_weights(second, left, N, SIZES, PITCH, BLOCK * EARLY, COLUMNS)
    _wait(DEPENDENT and not EARLY)
    y, z = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for block in tl.static_range((SIZES[_DEPTH] + BLOCK - 1) // BLOCK):
        k = block * BLOCK + lane
        tile = _weight_tile(weight, column, k, N, SIZES, PITCH)
        if second is not None:
            second_tile = _weight_tile(second, column, k, N, SIZES, PITCH)
        if block == 0:
            _wait(DEPENDENT and EARLY, RELEASES_FIRST=True)
        row = _row_tile(x, tl.arange(0, 1)[:, None], k, SIZES).to(tl.float32)
        if NORM is not None:
            if block == 0:
                mean, scale = _moments(x, SIZES, NORM)
            row = _normed(row, k, mean[:, None], scale[:, None], gain, shift, SIZES, NORM)
        y += tl.sum(tile.to(tl.float32) * row, 1)
        if second is not None:
            z += tl.sum(second_tile.to(tl.float32) * row, 1)
    return y[:, None], z[:, None]


@triton.jit
def _more_rows(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, weight: tl.tensor, second: tl.tensor, left: tl.tensor,
    N: tl.constexpr, PITCH: tl.constexpr, SIZES: tl.constexpr, NORM: tl.constexpr, DTYPE: tl.constexpr,
    DEPENDENT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Tensors are [shares, columns, depth], [shares, depth, rows] and [shares, columns, rows]."""
    M: tl.constexpr = SIZES[_PADDED_ROWS]
    if DEPENDENT:
        _prefetch_weights(weight, left, N, SIZES, PITCH, 0, COLUMNS)
        if second is not None:
            _prefetch_weights(second, left, N, SIZES, PITCH, 0, COLUMNS)
    _wait(DEPENDENT)
    if NORM is not None:
        mean, scale = _moments(x, SIZES, NORM)
    column, row = left + tl.arange(0, COLUMNS)[None, :, None], tl.arange(0, M)[None, None, :]
    share, lane = tl.arange(0, _SHARES)[:, None, None] * (BLOCK // _SHARES), tl.arange(0, BLOCK // _SHARES)
    y, z = tl.zeros((_SHARES, COLUMNS, M), tl.float32), tl.zeros((_SHARES, COLUMNS, M), tl.float32)
    for start in range(0, SIZES[_DEPTH], BLOCK):
        across, down = start + share + lane[None, None, :], start + share + lane[None, :, None]
        rows = _row_tile(x, row, down, SIZES)
        if NORM is not None:
            rows = _normed(rows, down, mean[None, None, :], scale[None, None, :], gain, shift, SIZES, NORM)
        rows = rows.to(DTYPE)
        y = tl.dot(_weight_tile(weight, column, across, N, SIZES, PITCH).to(DTYPE), rows, y, input_precision="ieee")
        if second is not None:
            z = tl.dot(_weight_tile(second, column, across, N, SIZES, PITCH).to(DTYPE), rows, z, input_precision="ieee")
    return tl.sum(y, 0), tl.sum(z, 0)


@triton.jit
def _part(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, weight: tl.tensor, second: tl.tensor, out: tl.tensor,
    operands: tl.tuple, tile: tl.tensor, epilogue: tl.constexpr, N: tl.constexpr, PITCH: tl.constexpr,
    SIZES: tl.constexpr, NORM: tl.constexpr, EARLY: tl.constexpr, DEPENDENT: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one result. A gate has a `second`."""
    left = tile * COLUMNS
    if SIZES[_ROWS] == 1:
        y, z = _one_row(x, gain, shift, weight, second, left, N, PITCH, SIZES, NORM, EARLY, DEPENDENT, COLUMNS, BLOCK)
    else:
        y, z = _more_rows(
            x, gain, shift, weight, second, left, N, PITCH, SIZES, NORM, out.dtype.element_ty, DEPENDENT, COLUMNS, BLOCK
        )
    M: tl.constexpr = SIZES[_PADDED_ROWS]
    ROWS: tl.constexpr = SIZES[_ROWS]
    row, column = tl.arange(0, M)[None, :], left + tl.arange(0, COLUMNS)[:, None]
    result = epilogue(y, z, operands, (row, column, ROWS, N))
    tl.store(out + row * N + column, result, (row < ROWS) & (column < N))


@triton.jit
def _few_rows_kernel(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, weights: tl.tuple, second: tl.tensor, outs: tl.tuple,
    operands: tl.tuple, epilogue0: tl.constexpr, epilogue1: tl.constexpr, epilogue2: tl.constexpr, WIDTHS: tl.constexpr,
    PITCHES: tl.constexpr, SIZES: tl.constexpr, NORM: tl.constexpr, EARLY: tl.constexpr, DEPENDENT: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    for part in tl.static_range(len(outs)):
        tiles = (WIDTHS[part] + COLUMNS - 1) // COLUMNS
        if (tile >= 0) & (tile < tiles):
            _part(
                x, gain, shift, weights[part], second, outs[part], operands, tile,
                epilogue0 if part == 0 else epilogue1 if part == 1 else epilogue2,
                WIDTHS[part], PITCHES[part], SIZES, NORM, EARLY, DEPENDENT, COLUMNS, BLOCK,
            )  # fmt: skip
        tile -= tiles


def tiles_for(rows: int, depth: int, element_size: int, k_major: bool, gated: bool) -> tuple[tuple[int, ...], ...]:
    """The columns, depth of a block, warps and stages that are worth timing. The first suits any GPU."""
    padded, weights, held = _power_of_two(depth), 1 + gated, _HELD // element_size
    if rows > 1:
        # The second number is the bytes of a line in each block.
        tiles = ((16, 512 // weights, 5), (32, 512 // weights, 4), (64, 256 // weights, 4), (16, 1024 // weights, 4))
        least = 16 * _SHARES.value
        return tuple((n, max(min(line // element_size, padded), least), 4, stages) for n, line, stages in tiles)
    if k_major:
        block = min(padded, held // 2)
        return ((min(held // block // weights, 16), block, 4, 1),)
    widths = (size // element_size for size in (32, 16, 64))
    return tuple((n, min(padded, held // weights // n), 8, 1) for n in widths)


@functools.cache
def _tuned_for(tiles: tuple[tuple[int, ...], ...]) -> Any:
    configs = [triton.Config({"COLUMNS": n, "BLOCK": block}, warps, stages) for n, block, warps, stages in tiles]
    return triton.autotune(configs, key=["WIDTHS", "SIZES", "NORM"])(_few_rows_kernel)


def few_rows(
    x: torch.Tensor, *tensors: torch.Tensor, dtype: str, transposed: Sequence[bool], gated: bool,
    epilogues: Sequence[str], shapes: Sequence[Sequence[int]], orders: Sequence[Sequence[int]],
    operand_orders: Sequence[Sequence[int]], norm: Sequence[Any] | None, early: bool, dependent: bool,
    tile: int | None = None,
) -> list[torch.Tensor]:  # fmt: skip
    """`epilogue(norm(x) @ weight)` for up to three weights, or if `gated`, one result from two weights or one's halves.

    `tensors` are the weights, each [K, N] or if `transposed` [N, K], the epilogues' operands, and the norm's gain and
    shift. `norm` is epsilon, and whether it centres, has a gain and has a shift. `epilogues` names functions of this
    file. `early` promises that the kernel before this one does not write the weights. `tile` is a place in
    `tiles_for`, or None to time them all.
    """
    rest = list(tensors[len(transposed) :])
    shift, gain = (rest.pop().contiguous() if norm and norm[place] else None for place in (3, 2))
    weights = _as_lines(tensors[: len(transposed)], transposed)
    if gated and len(weights) == 1:
        weights = list(weights[0].chunk(2))
    second = weights.pop() if gated else None
    depth, k_major = weights[0].shape[1], weights[0].stride(1) == 1
    x = x.reshape(-1, depth).contiguous()
    rows, widths = x.shape[0], tuple(weight.shape[0] for weight in weights)
    outs = [x.new_empty((rows, width), dtype=getattr(torch, dtype)) for width in widths]
    sizes = rows, 1 if rows == 1 else max(_power_of_two(rows), 8), depth, _power_of_two(depth), k_major

    tiles = tiles_for(rows, depth, weights[0].element_size(), k_major, gated)
    kernel, settings = _tuned_for(tiles), _overlapping(dependent)
    if tile is not None or len(tiles) == 1 or not x.is_cuda:
        kernel = _few_rows_kernel
        settings |= zip(("COLUMNS", "BLOCK", "num_warps", "num_stages"), tiles[(tile or 0) % len(tiles)], strict=True)
    kernel[lambda meta: (sum(_blocks(width, meta["COLUMNS"]) for width in widths),)](
        x, gain, shift, tuple(weights), second, tuple(outs), _row_major(rest, operand_orders),
        *_filled([globals()[name] for name in epilogues]), widths,
        tuple(weight.stride(0 if k_major else 1) for weight in weights), sizes,
        (float(norm[0]), bool(norm[1])) if norm else None, early, **settings,
    )  # fmt: skip
    return _shaped(outs, shapes, orders)
