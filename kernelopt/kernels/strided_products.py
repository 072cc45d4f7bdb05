"""A batch of small matrix products, whose operands and result may have any layout.

The batch, the rows and the columns of a tensor each run through any number of its axes. A program computes one tile
of one matrix. fp32 operands become two TF32 terms, as in the implicit GEMM, unless the depth is so small that plain
multiplications cost less.

Artifacts get this file whole, after those that it imports from.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kernelopt.kernels.convolution_operands import _tf32_terms
from kernelopt.kernels.implicit_gemm import _LEAST_TUNED, _TF32_GAIN, _awaited, _truncated
from kernelopt.kernels.implicit_gemm_tiles import _MAX_CHAINED

_BATCH, _ROW, _COLUMN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class _Matrices(NamedTuple):
    """Where a tensor holds a batch of matrices. Each field has an entry for the batch, the rows and the columns."""

    sizes: tuple[int, ...]
    axes: tuple[tuple[tuple[int, int, int], ...], ...]  # each adds `index // inner % count * stride` to the offset
    ranks: tuple[int, ...]  # how many axes there are; broadcast ones are left out


@triton.jit
def _place(index: tl.tensor, X: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    offset = tl.zeros_like(index).to(tl.int64)
    for axis in tl.static_range(tl.constexpr(X.ranks[DIM])):
        digit = index // X.axes[DIM][axis][0]
        if X.axes[DIM][axis][0] * X.axes[DIM][axis][1] < X.sizes[DIM]:
            digit %= X.axes[DIM][axis][1]
        offset += digit.to(tl.int64) * X.axes[DIM][axis][2]
    return offset


@triton.jit
def _loaded(x: tl.tensor, batch: tl.tensor, row: tl.tensor, column: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """With zeros past the ends. What is the same for all rows, or for all columns, is loaded once."""
    x += _place(batch, X, _BATCH) + tl.zeros((1, 1), tl.int64)
    live = tl.full((1, 1), True, tl.int1)
    if X.ranks[_ROW] > 0:
        x, live = x + _place(row, X, _ROW), live & (row < X.sizes[_ROW])
    if X.ranks[_COLUMN] > 0:
        x, live = x + _place(column, X, _COLUMN), live & (column < X.sizes[_COLUMN])
    return tl.load(x, live, 0.0)


@triton.jit
def _operand(
    x: tl.tensor, factor: tl.tensor, batch: tl.tensor, row: tl.tensor, column: tl.tensor,
    X: tl.constexpr, F: tl.constexpr, GAIN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile with zeros past the ends, whatever the factor. It is rounded to its type, as the model's is."""
    tile = _loaded(x, batch, row, column, X)
    if factor is not None:
        tile = (tile.to(tl.float32) * _loaded(factor, batch, row, column, F).to(tl.float32)).to(tile.dtype)
    if GAIN != 1:
        tile = (tile.to(tl.float32) * GAIN).to(tile.dtype)
    if factor is not None or X.ranks[_ROW] == 0 or X.ranks[_COLUMN] == 0:
        tile = tl.where((row < X.sizes[_ROW]) & (column < X.sizes[_COLUMN]), tile, tl.zeros_like(tile))
    return tile


@triton.jit
def _strided_product_kernel(
    a: tl.tensor, a_factor: tl.tensor, b: tl.tensor, b_factor: tl.tensor, out: tl.tensor,
    A: tl.constexpr, AF: tl.constexpr, A_GAIN: tl.constexpr, B: tl.constexpr, BF: tl.constexpr, B_GAIN: tl.constexpr,
    OUT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that read the same matrix are neighbours, and so share it in the L2 cache.
    across: tl.constexpr = (OUT.sizes[_COLUMN] + BLOCK_N - 1) // BLOCK_N
    down: tl.constexpr = (OUT.sizes[_ROW] + BLOCK_M - 1) // BLOCK_M
    program = tl.program_id(0)
    batch = program // (across * down)
    row = (program // across % down * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (program % across * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    cross = tl.zeros_like(total)
    depth: tl.constexpr = A.sizes[_COLUMN]
    for start in tl.range(0, depth, BLOCK_K, loop_unroll_factor=depth if BLOCK_K == 1 else 1):
        k = start + tl.arange(0, BLOCK_K)
        left = _operand(a, a_factor, batch, row, k[None, :], A, AF, A_GAIN)
        right = _operand(b, b_factor, batch, k[:, None], column, B, BF, B_GAIN)
        if BLOCK_K == 1:
            total += left.to(tl.float32) * right.to(tl.float32)
        elif left.dtype != tl.float32:
            total = tl.dot(left, right, total)
        else:
            left_high = _truncated(left)
            right_high, right_low = _tf32_terms(right)
            cross = tl.dot(left_high, right_low, cross, input_precision="tf32")
            cross = tl.dot(_truncated((left - left_high) * _TF32_GAIN), right_high, cross, input_precision="tf32")
            if depth <= _MAX_CHAINED:
                total = tl.dot(left_high, right_high, total, input_precision="tf32")
            else:  # Triton would fold a plain `+` back into the dot
                total = tl.fma(tl.dot(left_high, right_high, input_precision="tf32"), 1.0, total)
        total = _awaited(total)
    if BLOCK_K > 1 and a.dtype.element_ty == tl.float32:  # an infinity's low term is NaN, and `total` has the answer
        total += tl.where(tl.abs(cross) < math.inf, cross, 0.0) * (1 / _TF32_GAIN)
    out += _place(batch, OUT, _BATCH) + _place(row, OUT, _ROW) + _place(column, OUT, _COLUMN)
    tl.store(out, total, (row < OUT.sizes[_ROW]) & (column < OUT.sizes[_COLUMN]))


def _in_memory(x: torch.Tensor, axes: Sequence[Sequence[int]]) -> tuple[tuple[int, int, int], ...]:
    """Axes that continue each other are joined, so that Triton sees whole runs."""
    joined, inner = list[tuple[int, int, int]](), 1
    for dim, count, step in reversed(axes):
        stride = step and x.stride(dim) * step
        if joined and stride == joined[-1][1] * joined[-1][2]:
            joined[-1] = (joined[-1][0], joined[-1][1] * count, joined[-1][2])
        else:
            joined.append((inner, count, stride))
        inner *= count
    return tuple(axis for axis in joined if axis[2])


def _matrices(x: torch.Tensor, axes: Sequence[Sequence[Sequence[int]]]) -> _Matrices:
    """`axes` has, for the batch, the rows and the columns, each axis's dimension of `x`, its size and its step."""
    sizes, found = tuple(math.prod(axis[1] for axis in own) for own in axes), tuple(_in_memory(x, own) for own in axes)
    return _Matrices(sizes, found, tuple(map(len, found)))


@functools.cache
def _tuned_product(rows: int, columns: int, depth: int, is_tuned: bool) -> Any:
    warps = min(max(rows * max(columns, depth) // 512, 1), 4)
    shapes = [(rows, warps, 2), (rows, warps, 1)]  # rows, warps and stages
    shapes += [(rows, 2 * warps, 3), (rows // 2, warps, 3)] if rows >= 128 else [(rows, warps, 3)]
    configs = [
        triton.Config({"BLOCK_M": block, "BLOCK_N": columns, "BLOCK_K": depth}, num_warps=count, num_stages=stages)
        for block, count, stages in (shapes if is_tuned else shapes[:1])
    ]
    return triton.autotune(configs, key=["A", "AF", "B", "BF", "OUT"])(_strided_product_kernel)


def strided_product(
    *tensors: torch.Tensor, operands: Sequence[dict[str, Any]], result: dict[str, Any], tile: Sequence[int]
) -> torch.Tensor:
    """Each of the two operands is its `gain` times one or two `parts`: a place among the tensors, and axes of that.

    The `result` has a `shape`, `strides` and `axes`. `tile` is rows, columns and depth: at 1, no tensor cores.
    """
    out = tensors[0].new_empty_strided(result["shape"], result["strides"])
    pointers, layouts = list[Any](), list[Any]()
    for operand in operands:
        parts = [(tensors[place], _matrices(tensors[place], axes)) for place, axes in operand["parts"]]
        (x, layout), (factor, factor_layout) = (*parts, (None, None))[:2]
        pointers += [x, factor]
        layouts += [layout, factor_layout, operand["gain"]]
    written = _matrices(out, result["axes"])
    batches, rows, columns = written.sizes
    kernel = _tuned_product(*tile, out.is_cuda and max(x.numel() for x in (out, *tensors)) >= _LEAST_TUNED)
    with torch.cuda.device_of(out):
        kernel[lambda meta: (batches * triton.cdiv(rows, meta["BLOCK_M"]) * triton.cdiv(columns, meta["BLOCK_N"]),)](
            *pointers, out, *layouts, written
        )
    return out
