"""Products in fp16 or bf16 that share an input, or form a gate, as one persistent launch with their epilogues.

Weights are read where they lie. Those in fp32, as under autocast, are first cast together in one more launch.
Sums and epilogues are in fp32, and each result is rounded once.
"""

from collections.abc import Sequence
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

_BLOCK_M = tl.constexpr(128)
_BLOCK_K = tl.constexpr(64)
_PIECE = tl.constexpr(64)
_CAST_BLOCK = tl.constexpr(2048)
_CACHED_WEIGHT = tl.constexpr(3 << 20)  # elements. Such a weight stays in L2, so tiles may run row by row.
_TMA_ALIGNMENT = 8  # elements

# COLUMNS counts both products of a gate. RESIDENT programs share a multiprocessor: with two, one's epilogue runs
# while the other multiplies, but each must fit in half of the shared memory.
_TILES: dict[str, dict[str, int]] = {
    "wide": {"COLUMNS": 256, "RESIDENT": 1, "num_warps": 8, "num_stages": 4},
    "paired": {"COLUMNS": 128, "RESIDENT": 2, "num_warps": 4, "num_stages": 3},
}


@triton.jit
def _cast_kernel(sources: tl.tuple, targets: tl.tuple, sizes: tl.tuple) -> None:
    start = tl.program_id(0).to(tl.int64) * _CAST_BLOCK
    for index in tl.static_range(len(sources)):
        if (start >= 0) & (start < sizes[index]):
            place = tl.multiple_of(start, _CAST_BLOCK) + tl.arange(0, _CAST_BLOCK)
            exists = place < sizes[index]
            tl.store(targets[index] + place, tl.load(sources[index] + place, mask=exists), mask=exists)
        start -= (sizes[index] + _CAST_BLOCK - 1) // _CAST_BLOCK * _CAST_BLOCK


@triton.jit
def _weight_block(
    weight: tl.tensor, k: tl.tensor, left: tl.tensor, N: tl.constexpr, DEPTH: tl.constexpr, PITCH: tl.constexpr,
    BLOCK_N: tl.constexpr, K_MAJOR: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if K_MAJOR:
        block = _block(weight, left, k, N, DEPTH, PITCH, BLOCK_N, _BLOCK_K, TMA).T
    else:
        block = _block(weight, k, left, DEPTH, N, PITCH, _BLOCK_K, BLOCK_N, TMA)
    return block


@triton.jit
def _part(
    x: tl.tensor, weight: tl.tensor, second: tl.tensor, out: tl.tensor, operands: tl.tuple, m: tl.tensor,
    earlier_tiles: tl.tensor, epilogue: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, PITCH: tl.constexpr,
    BLOCK_N: tl.constexpr, K_MAJOR: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes this program's tiles of one result, and gives the number of tiles so far. A gate has a `second`."""
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    GROUP_M: tl.constexpr = 1 if N * DEPTH <= _CACHED_WEIGHT else _GROUP_M
    tiles_m = tl.cdiv(m, _BLOCK_M)
    first = _first_tile(earlier_tiles)
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    finished = first
    # With two accumulators in a flattened loop, ptxas waits after every wgmma.
    for tile in tl.range(first, tiles_m * TILES_N, tl.num_programs(0), flatten=TMA and second is None):
        tile_m, tile_n = _tile_place(tile, tiles_m, TILES_N, GROUP_M)
        y = tl.zeros((_BLOCK_M, BLOCK_N), tl.float32)
        z = tl.zeros((_BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, DEPTH, _BLOCK_K):
            rows = _block(x, tile_m * _BLOCK_M, k, m, DEPTH, DEPTH, _BLOCK_M, _BLOCK_K, TMA)
            y = tl.dot(rows, _weight_block(weight, k, tile_n * BLOCK_N, N, DEPTH, PITCH, BLOCK_N, K_MAJOR, TMA), y)
            if second is not None:
                z = tl.dot(rows, _weight_block(second, k, tile_n * BLOCK_N, N, DEPTH, PITCH, BLOCK_N, K_MAJOR, TMA), z)

        tile_m, tile_n = _tile_place(finished, tiles_m, TILES_N, GROUP_M)
        finished += tl.num_programs(0)
        row = (tile_m * _BLOCK_M + tl.arange(0, _BLOCK_M)).to(tl.int64)[:, None]
        ys, zs = _pieces(y, BLOCK_N // _PIECE), _pieces(z, BLOCK_N // _PIECE)
        for piece in tl.static_range(BLOCK_N // _PIECE):
            left = tile_n * BLOCK_N + piece * _PIECE
            column = (left + tl.arange(0, _PIECE))[None, :]
            result = epilogue(ys[piece], zs[piece], operands, (row, column, m, N))
            if TMA:
                out.store([tile_m * _BLOCK_M, left], result.to(out.dtype))
            else:
                tl.store(out + row * N + column, result, mask=(row < m) & (column < N))
    return earlier_tiles + tiles_m * TILES_N


@triton.jit(do_not_specialize=["m"])
def _products_kernel(
    x: tl.tensor, weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    wide0: tl.tensor, wide1: tl.tensor, wide2: tl.tensor, out0: tl.tensor, out1: tl.tensor, out2: tl.tensor,
    operands: tl.tuple, m: tl.tensor, epilogue0: tl.constexpr, epilogue1: tl.constexpr, epilogue2: tl.constexpr,
    WIDTHS: tl.constexpr, PITCHES: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, K_MAJOR: tl.constexpr,
    TMA: tl.constexpr, COLUMNS: tl.constexpr, RESIDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A descriptor holds its block's shape, so the weights come once for each number of COLUMNS."""
    if COLUMNS == 256:
        a, b, c = wide0, wide1, wide2
    else:
        a, b, c = weight0, weight1, weight2
    if GATED:
        _part(x, a, b, out0, operands, m, 0, epilogue0, WIDTHS[0], DEPTH, PITCHES[0], COLUMNS // 2, K_MAJOR, TMA)
    else:
        done = _part(x, a, None, out0, operands, m, 0, epilogue0, WIDTHS[0], DEPTH, PITCHES[0], COLUMNS, K_MAJOR, TMA)
        if out1 is not None:
            done = _part(
                x, b, None, out1, operands, m, done, epilogue1, WIDTHS[1], DEPTH, PITCHES[1], COLUMNS, K_MAJOR, TMA
            )
        if out2 is not None:
            _part(x, c, None, out2, operands, m, done, epilogue2, WIDTHS[2], DEPTH, PITCHES[2], COLUMNS, K_MAJOR, TMA)


_tuned_kernel = _tuned(_products_kernel, _TILES, ["m", "WIDTHS", "DEPTH", "GATED", "K_MAJOR"])


def cast(*tensors: torch.Tensor, dtype: str) -> list[torch.Tensor]:
    """The tensors as contiguous ones of this type. One launch casts all that have another."""
    wanted, sources = getattr(torch, dtype), [tensor.contiguous() for tensor in tensors]
    results = [each if each.dtype == wanted else torch.empty_like(each, dtype=wanted) for each in sources]
    if pairs := [(source, result) for source, result in zip(sources, results, strict=True) if source is not result]:
        sizes = tuple(source.numel() for source, _ in pairs)
        _cast_kernel[(sum(_blocks(size, _CAST_BLOCK.value) for size in sizes),)](*zip(*pairs, strict=True), sizes)
    return results


def products(
    x: torch.Tensor, *tensors: torch.Tensor, dtype: str, transposed: Sequence[bool], gated: bool,
    epilogues: Sequence[str], shapes: Sequence[Sequence[int]], orders: Sequence[Sequence[int]],
    operand_orders: Sequence[Sequence[int]], multiprocessors: int, tma: bool, tile: str | None,
) -> list[torch.Tensor]:  # fmt: skip
    """`epilogue(x @ weight)` for up to three weights, or if `gated`, one result from two weights or one's halves.

    `tensors` are the weights, each [K, N] or if `transposed` [N, K], and then the epilogues' operands. `epilogues`
    names functions of this file. `tile` is one of `_TILES`, or None to time them all. `tma` needs compute capability
    9.0, and is not used on tensors that are not aligned to 16 bytes.
    """
    weights = _as_lines(tensors[: len(transposed)], transposed)
    depth, k_major = weights[0].shape[1], weights[0].stride(1) == 1
    x, *weights = cast(x.reshape(-1, depth), *(each if k_major else each.T for each in weights), dtype=dtype)
    if gated and len(weights) == 1:
        weights = list(weights[0].chunk(2, 0 if k_major else 1))
    widths = tuple(weight.shape[0 if k_major else 1] for weight in weights)
    outs = [x.new_empty((x.shape[0], width)) for width in widths[: len(epilogues)]]
    numbers = (depth, *widths, *(each.storage_offset() for each in (x, *weights)))
    tma = tma and all(number % _TMA_ALIGNMENT == 0 for number in numbers)

    def described(matrices: Sequence[torch.Tensor], *block: int) -> tuple[Any, ...]:
        return _filled([TensorDescriptor.from_tensor(each, list(block)) if tma else each for each in matrices])

    def weights_for(columns: int) -> tuple[Any, ...]:
        block = (columns // 2 if gated else columns, _BLOCK_K.value)
        is_used = tile is None or _TILES[tile]["COLUMNS"] == columns
        return described(weights if is_used else (), *(block if k_major else block[::-1]))

    kernel = _products_kernel if tile else _tuned_kernel
    kernel[lambda meta: (multiprocessors * meta["RESIDENT"],)](
        described([x], _BLOCK_M.value, _BLOCK_K.value)[0], *weights_for(128), *weights_for(256),
        *described(outs, _BLOCK_M.value, _PIECE.value), _row_major(tensors[len(transposed) :], operand_orders),
        x.shape[0], *_filled([globals()[name] for name in epilogues]),
        widths, tuple(weight.stride(0) for weight in weights), depth, gated, k_major, tma,
        **(_TILES[tile] if tile else {}),
    )  # fmt: skip
    return _shaped(outs, shapes, orders)


def products_or_cast(*tensors: torch.Tensor, **settings: Any) -> list[torch.Tensor]:
    """The entry of an edit, which has sites of both kinds."""
    return (products if "epilogues" in settings else cast)(*tensors, **settings)
