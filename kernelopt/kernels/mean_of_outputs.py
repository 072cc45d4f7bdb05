"""The mean of all of a linear layer's outputs, in two launches: the weights' mean, and its product with each row.

It computes what `summed_product` does. Inductor takes up to five launches for that, and tunes them unevenly.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_PROGRAMS = 120  # enough to draw a GPU's whole bandwidth
_SECTOR_BYTES, _WIDEST_BYTES = 32, 256  # of the weights' columns that one program reads
_TERMS = tl.constexpr(4096)  # of an offset, at once
_LIFT = tl.constexpr(2.0**64)  # for a mean under 2^-108, which would lose digits as a subnormal number
_ALIKE, _LIFTED = tl.constexpr(1), tl.constexpr(2)  # a column's marks: its terms have one sign; its mean is lifted


@triton.jit
def _mean(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    total = tl.zeros((_TERMS,), tl.float64)
    for start in range(0, COUNT, _TERMS):
        place = start + tl.arange(0, _TERMS)
        total += tl.load(values + place, place < COUNT, 0.0).to(tl.float32).to(tl.float64)
    return tl.sum(total) / COUNT


@triton.autotune(
    [
        triton.Config({"SHARERS": sharers, "TILE": tile, "STAGES": stages}, num_warps=tile // 512)
        for sharers, tile, stages in ((1, 4096, 4), (1, 8192, 3), (2, 4096, 4), (2, 8192, 1))
    ],
    key=["OUTPUTS", "DEPTH"],
)
@triton.jit
def _weights_kernel(
    weight: tl.tensor, first: tl.tensor, second: tl.tensor, means: tl.tensor, marks: tl.tensor, shift: tl.tensor,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, COUNTS: tl.constexpr, FACTORS: tl.constexpr,
    SHARERS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Sums are in float64, where they cannot overflow."""
    COLUMNS: tl.constexpr = WIDTH // SHARERS
    ROWS: tl.constexpr = TILE // COLUMNS
    if tl.program_id(0) == 0:
        offset = tl.zeros((), tl.float64)
        if first is not None:
            offset += _mean(first, COUNTS[0]) * FACTORS[0]
        if second is not None:
            offset += _mean(second, COUNTS[1]) * FACTORS[1]
        tl.store(shift, offset.to(tl.float32))
    else:
        column = (tl.program_id(0) - 1) * COLUMNS + tl.arange(0, COLUMNS)
        total, signs = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((ROWS, COLUMNS), tl.int32)
        for start in tl.range(0, OUTPUTS, ROWS, num_stages=STAGES):
            row = start + tl.arange(0, ROWS)[:, None]
            exists = (row < OUTPUTS) & (column[None, :] < DEPTH)
            terms = tl.load(weight + row.to(tl.int64) * DEPTH + column[None, :], exists, 0.0).to(tl.float32)
            total += terms.to(tl.float64)
            signs += (terms > 0).to(tl.int32) - (terms < 0).to(tl.int32)
        mean = tl.sum(total, 0) / OUTPUTS
        is_tiny = tl.abs(mean) < 2.0**-108
        tl.store(means + column, tl.where(is_tiny, mean * _LIFT, mean).to(tl.float32), column < DEPTH)
        is_alike = tl.abs(tl.sum(signs, 0)) == OUTPUTS
        tl.store(marks + column, (is_alike * _ALIKE + is_tiny * _LIFTED).to(tl.int8), column < DEPTH)


@triton.autotune(
    [triton.Config({"ROWS": rows, "TILE": tile}, num_warps=8) for rows, tile in ((2, 8192), (4, 4096), (8, 8192))],
    key=["COUNT", "DEPTH"],
)
@triton.jit
def _rows_kernel(
    x: tl.tensor, means: tl.tensor, marks: tl.tensor, shift: tl.tensor, out: tl.tensor,
    COUNT: tl.constexpr, DEPTH: tl.constexpr, PADDED: tl.constexpr, SCALE: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = PADDED if PADDED < TILE // ROWS else TILE // ROWS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        exists = (row[:, None] < COUNT) & (column < DEPTH)
        values = tl.load(x + row[:, None].to(tl.int64) * DEPTH + column, exists, 0.0).to(tl.float32)
        mean, mark = tl.load(means + column, column < DEPTH, 0.0), tl.load(marks + column, column < DEPTH, 0)
        values *= tl.where(mark & _LIFTED != 0, 1 / _LIFT, 1.0)
        # An infinity that meets weights of both signs gives `inf - inf` in the model.
        total += values * mean + tl.where(mark & _ALIKE != 0, 0.0, values * 0.0)
    tl.store(out + row, tl.sum(total, 1) * SCALE + (tl.load(shift) + OFFSET), row < COUNT)


def mean_of_outputs(
    *tensors: torch.Tensor, steps: list[list[Any]], view: dict[str, list[int]], **_: Any
) -> torch.Tensor:
    """For contiguous rows, the transpose of contiguous weights, factors that are numbers, and up to two offsets."""
    x, weight = tensors[:2]
    depth, outputs = weight.shape[-2:]
    scale, offset, factors = 1.0, 0.0, dict[int, float]()
    for kind, slot, number in steps:
        if kind == "mul":
            scale, offset = scale * number, offset * number
            factors = {at: each * number for at, each in factors.items()}
        elif slot is None:
            offset += number
        else:
            factors[slot] = float(number)
    offsets = [tensors[slot] for slot in factors]
    means, shift = (x.new_empty(size, dtype=torch.float32) for size in (depth, 1))
    marks, out, count = x.new_empty(depth, dtype=torch.int8), x.new_empty(view["shape"]), x.numel() // depth
    widest = 1 << max((depth // _PROGRAMS).bit_length() - 1, 0)
    width = min(max(widest, _SECTOR_BYTES // x.element_size()), _WIDEST_BYTES // x.element_size())
    _weights_kernel[lambda own: (1 + triton.cdiv(depth * own["SHARERS"], width),)](
        weight, *[*offsets, None, None][:2], means, marks, shift, outputs, depth, width,
        (*(each.numel() for each in offsets), 0), (*factors.values(), 0.0),
    )  # fmt: skip
    _rows_kernel[lambda own: (triton.cdiv(count, own["ROWS"]),)](
        x, means, marks, shift, out, count, depth, triton.next_power_of_2(depth), scale, offset
    )
    return out
