"""A sum of two tensors and the layer norm or RMS norm of its rows, in one pass and in fp32.

Inductor stores few of a network's residual sums, and adds up to five terms again for each norm. This stores each.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelopt.kernels.dependent_launch import _overlapping, _power_of_two, _wait

_TILE = 2048  # elements of a program, unless a row is longer
_A_WARP = 512  # elements


@triton.jit(do_not_specialize=["rows"])
def _residual_norm_kernel(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, shift: tl.tensor, normed: tl.tensor, total: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The last rows come first: a product has just left those in L2, and the next one starts with the first."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * ROWS
    row, column = first + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    place, exists = row * WIDTH + column, (row < rows) & (column < WIDTH)
    _wait(DEPENDENT)
    y = tl.load(x + place, exists, 0.0, eviction_policy="evict_first").to(tl.float32)
    y += tl.load(residual + place, exists, 0.0, eviction_policy="evict_first").to(tl.float32)
    if total is not None:
        tl.store(total + place, y, exists, eviction_policy="evict_first")
    if CENTERED:
        for _ in tl.static_range(2):  # the second takes off the first mean's rounding, which a small EPS magnifies
            y = tl.where(exists, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + EPS)
    if gain is not None:
        y *= tl.load(gain + column, column < WIDTH).to(tl.float32)
    if shift is not None:
        y += tl.load(shift + column, column < WIDTH).to(tl.float32)
    tl.store(normed + place, y, exists)


def residual_norm(
    x: torch.Tensor, residual: torch.Tensor, *vectors: torch.Tensor, reads: Sequence[str], eps: float, centered: bool,
    dtypes: Sequence[str], dependent: bool,
) -> list[torch.Tensor]:  # fmt: skip
    """`norm(x + residual) * gain + shift`, and with a second of `dtypes` the sum. `reads` names the vectors."""
    named = {name: vector.contiguous() for name, vector in zip(reads, vectors, strict=True)}
    results = [x.new_empty(x.shape, dtype=getattr(torch, dtype)) for dtype in dtypes]
    width = x.shape[-1]
    rows, block = x.numel() // width, _power_of_two(width)
    tile_rows = max(_TILE // block, 1)
    _residual_norm_kernel[((rows + tile_rows - 1) // tile_rows,)](
        x.contiguous(), residual.contiguous(), named.get("gain"), named.get("shift"), *(*results, None)[:2],
        rows, width, eps, centered, tile_rows, block, num_warps=tile_rows * block // _A_WARP, **_overlapping(dependent),
    )  # fmt: skip
    return results
