"""What the kernels for groups of products share: the order of tiles, their pieces, and the tensors round a launch.

A *part* is one result of a group. An edit gets this file's text in place of the import that names it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

_MOST_PARTS = 3
_GROUP_M = tl.constexpr(8)


@triton.jit
def _tile_place(
    tile: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr, GROUP_M: tl.constexpr = _GROUP_M
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles run down a few rows before moving right, so that those in flight share operands in L2."""
    group = GROUP_M * TILES_N
    group_start = tile // group * GROUP_M
    height = tl.minimum(tiles_m - group_start, GROUP_M)
    in_group = tile % group
    return group_start + in_group % height, in_group // height


@triton.jit
def _first_tile(earlier_tiles: tl.tensor) -> tl.tensor:
    """This program's first tile of a part. Programs take turns across parts, so that only the last wave is short."""
    programs = tl.num_programs(0)
    return (tl.program_id(0) + programs - earlier_tiles % programs) % programs


@triton.jit
def _block(
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, pitch: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a row-major matrix, with zeros beyond its edges."""
    if TMA:
        block = matrix.load([top, left])
    else:
        row, column = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
        block = tl.load(matrix + row.to(tl.int64) * pitch + column, mask=(row < height) & (column < width), other=0.0)
    return block


@triton.jit
def _halved(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _pieces(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """1, 2 or 4 ranges of columns. An epilogue by pieces needs fewer registers, and less shared memory to store."""
    if COUNT == 1:
        pieces = (tile,)
    elif COUNT == 2:
        pieces = _halved(tile)
    else:
        left, right = _halved(tile)
        first, second = _halved(left)
        third, fourth = _halved(right)
        pieces = (first, second, third, fourth)  # type: ignore[assignment]
    return pieces


def _tuned(kernel: Any, tiles: Mapping[str, Mapping[str, int]], key: list[str]) -> Any:
    """Each tile has the kernel's constants, in capitals, and its warps and stages."""
    configs = []
    for tile in tiles.values():
        constants = {name: value for name, value in tile.items() if name.isupper()}
        configs.append(triton.Config(constants, num_warps=tile["num_warps"], num_stages=tile["num_stages"]))
    return triton.autotune(configs, key=key)(kernel)


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def _filled(values: Sequence[Any]) -> tuple[Any, ...]:
    """One argument for each part that a kernel can have."""
    return (*values, *[None] * (_MOST_PARTS - len(values)))


def _as_lines(weights: Sequence[torch.Tensor], transposed: Sequence[bool]) -> list[torch.Tensor]:
    """Each weight, which may be a batch of one, as an [N, K] view."""
    matrices = (weight.flatten(0, -2) for weight in weights)
    return [matrix if flag else matrix.T for matrix, flag in zip(matrices, transposed, strict=True)]


def _row_major(operands: Sequence[torch.Tensor], orders: Sequence[Sequence[int]]) -> tuple[torch.Tensor, ...] | None:
    return tuple(each.permute(order).contiguous() for each, order in zip(operands, orders, strict=True)) or None


def _shaped(
    outs: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], orders: Sequence[Sequence[int]]
) -> list[torch.Tensor]:
    """Each matrix as a tensor that `order` permutes into `shape`."""
    return [
        out.view(shape).permute([order.index(dim) for dim in range(len(order))])
        for out, shape, order in zip(outs, shapes, orders, strict=True)
    ]
