"""A rotary embedding in one pass and in fp32, from tables that are in memory.

Inductor computes a sine and a cosine for every element of every layer's queries and keys.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelopt.kernels.dependent_launch import _overlapping, _power_of_two, _wait

_PAIRS = 1024  # of elements, for one program


@triton.jit
def _halves(
    tensor: tl.tensor, strides: tl.tuple, at: tl.tuple, exists: tl.tensor, SECOND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    outer, middle, inner, element = at
    first = tensor + outer * strides[0] + middle * strides[1] + inner * strides[2] + element
    return tl.load(first, exists).to(tl.float32), tl.load(first + SECOND, exists).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "middles", "inners"])
def _rotary_kernel(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    x_strides: tl.tuple, cos_strides: tl.tuple, sin_strides: tl.tuple,
    rows: tl.tensor, middles: tl.tensor, inners: tl.tensor,
    HALF: tl.constexpr, TABLE_SECOND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """`TABLE_SECOND` is where the tables' entries for a head's second half begin."""
    row, element = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    outer, middle, inner = row // inners // middles, row // inners % middles, row % inners
    at, exists = (outer.to(tl.int64), middle.to(tl.int64), inner.to(tl.int64), element), (row < rows) & (element < HALF)
    _wait(DEPENDENT)
    low, high = _halves(x, x_strides, at, exists, HALF)
    low_cos, high_cos = _halves(cos, cos_strides, at, exists, TABLE_SECOND)
    low_sin, high_sin = _halves(sin, sin_strides, at, exists, TABLE_SECOND)
    out += row.to(tl.int64) * (2 * HALF) + element
    tl.store(out, low * low_cos - high * low_sin, exists)
    tl.store(out + HALF, high * high_cos + low * high_sin, exists)


def rotary_embedding(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, order: Sequence[int], dtype: str, dependent: bool
) -> torch.Tensor:
    """`x * cos + cat([-high, low]) * sin`, for up to four dimensions, the last with a stride of one.

    The tables broadcast to `x`, or to each of its halves. `order` is that of the result's dimensions in memory.
    """

    def in_order(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand(*x.shape[:-1], -1).permute(order)[(None,) * (4 - x.ndim)]

    def strides(tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(0 if size == 1 else tensor.stride(dim) for dim, size in enumerate(tensor.shape[:3]))

    tensors, half = [in_order(each) for each in (x, cos, sin)], x.shape[-1] // 2
    out = x.new_empty([x.shape[dim] for dim in order], dtype=getattr(torch, dtype))
    rows, block = x.numel() // (2 * half), _power_of_two(half)
    tile_rows = max(_PAIRS // block, 1)
    _rotary_kernel[((rows + tile_rows - 1) // tile_rows,)](
        *tensors, out, *map(strides, tensors), rows, *tensors[0].shape[1:3],
        half, cos.shape[-1] - half, tile_rows, block, **_overlapping(dependent),
    )  # fmt: skip
    return out.permute([order.index(dim) for dim in range(x.ndim)])
