"""Average and max pools over the last two or three dimensions. ATen has a 1-d pool as a 2-d one.

A program makes a tile of rows and columns of one output plane, so it divides only to find its tile, and a
tile whose windows all lie inside the input loads without masks. Where windows slide by one column, the rate
of loads limits the speed before memory does. There a thread makes a *quad* of four neighbouring outputs from
aligned 16-byte loads, which they share.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import math
from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl

# Columns. The quad path is unrolled over a window's whole width.
_WIDEST_QUAD_WINDOW = 32
# Loads for each output that are unrolled. More would cost registers and compile time.
_UNROLLED = 32
# A size and its padding must fit in int32. Offsets need not.
_MAX_SIZE = 2**30

# An axis is a tuple of constants, with these fields.
_SIZE = tl.constexpr(0)
_OUTPUTS = tl.constexpr(1)
_TAPS = tl.constexpr(2)
_STRIDE = tl.constexpr(3)
_PADDING = tl.constexpr(4)
_DILATION = tl.constexpr(5)
_UNROLL = tl.constexpr(6)


@triton.jit
def _either(FIXED: tl.constexpr, coded: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """A constant of the code, unless `_coded` gave this number at run time."""
    return FIXED if coded is None else tl.where(coded[INDEX] == 1, FIXED, coded[INDEX] >> 1)


@triton.jit
def _combine(total: tl.tensor, value: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    return tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL) if MAX else total + value


@triton.jit
def _start(output: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return output * AXIS[_STRIDE] - AXIS[_PADDING]


@triton.jit
def _within(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (position >= 0) & (position < size)


@triton.jit
def _is_interior(first: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Whether these outputs all have whole windows inside the input, which implies that they exist."""
    end = _start(first + (COUNT - 1), AXIS) + (AXIS[_TAPS] - 1) * AXIS[_DILATION]
    return (_start(first, AXIS) >= 0) & (end < size)


@triton.jit
def _count(output: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, COUNT_PADDING: tl.constexpr) -> tl.tensor:
    """The part of a window that `ceil_mode` lets hang beyond the padding never counts."""
    margin: tl.constexpr = AXIS[_PADDING] if COUNT_PADDING else 0
    start = _start(output, AXIS)
    count = tl.minimum(start + AXIS[_TAPS], size + margin) - tl.maximum(start, -margin)
    return tl.maximum(count, 1).to(tl.float32)


@triton.jit
def _fold(
    corners: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, sizes: tl.tuple,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, TAPS: tl.constexpr, MAX: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reduce the first TAPS columns of the windows that start at `corners`, which is position (z, y, x)."""
    identity: tl.constexpr = float("-inf") if MAX else -0.0
    total = tl.full(corners.shape, identity, tl.float32)
    for line in tl.range(D[_TAPS] * H[_TAPS], loop_unroll_factor=H[_UNROLL]):
        dz = line // H[_TAPS] * D[_DILATION]
        dy = line % H[_TAPS] * H[_DILATION]
        pointers = corners + (tl.cast(dz, tl.int64) * sizes[1] + dy) * sizes[2]
        for tap in tl.range(TAPS, loop_unroll_factor=W[_UNROLL]):
            dx = tap * W[_DILATION]
            if MASKED:
                mask = _within(z + dz, sizes[0]) & _within(y + dy, sizes[1]) & _within(x + dx, sizes[2])
                value = tl.load(pointers + dx, mask=mask, other=identity)
            else:
                value = tl.load(pointers + dx)
            total = _combine(total, value.to(tl.float32), MAX)
    return total


@triton.jit
def _take(total: tl.tensor, lanes: tl.tuple, FIRST: tl.constexpr, W: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """Fold in those of four columns that are taps. The first is column FIRST of the window."""
    for lane in tl.static_range(4):
        if FIRST + lane >= 0 and FIRST + lane < W[_TAPS] * W[_DILATION] and (FIRST + lane) % W[_DILATION] == 0:
            total = _combine(total, lanes[lane], MAX)
    return total


@triton.jit
def _windows(
    plane: tl.tensor, z: tl.tensor, row: tl.tensor, column: tl.tensor, sizes: tl.tuple,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, TILE: tl.constexpr,
    BEFORE: tl.constexpr, QUADS: tl.constexpr, MAX: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    y = _start(row, H)
    lines = plane + (z.to(tl.int64) * sizes[1] + y) * sizes[2]
    if QUADS:
        first = tl.full((TILE // 4,), float("-inf") if MAX else -0.0, tl.float32)
        second, third, fourth = first, first, first
        x = column - BEFORE
        for shift in tl.static_range(0, 4 * QUADS, 4):
            quads = _fold(lines + x + shift, z, y, x + shift, sizes, D, H, W, 1, MAX, MASKED)
            even, odd = tl.split(tl.reshape(quads, (TILE // 4, 2, 2)))
            lane0, lane2 = tl.split(even)
            lane1, lane3 = tl.split(odd)
            lanes = (lane0, lane1, lane2, lane3)
            first = _take(first, lanes, shift - BEFORE + W[_PADDING], W, MAX)
            second = _take(second, lanes, shift - BEFORE + W[_PADDING] - 1, W, MAX)
            third = _take(third, lanes, shift - BEFORE + W[_PADDING] - 2, W, MAX)
            fourth = _take(fourth, lanes, shift - BEFORE + W[_PADDING] - 3, W, MAX)
        total = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (TILE,))
    else:
        x = _start(column, W)
        total = _fold(lines + x, z, y, x, sizes, D, H, W, W[_TAPS], MAX, MASKED)
    return total


@triton.jit
def _pool_kernel(
    source: tl.tensor, out: tl.tensor, coded: tl.tuple,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    BEFORE: tl.constexpr, QUADS: tl.constexpr, MAX: tl.constexpr, COUNT_PADDING: tl.constexpr, DIVISOR: tl.constexpr,
) -> None:  # fmt: skip
    """`coded` has the input's sizes, and then the output's."""
    sizes = _either(D[_SIZE], coded, 0), _either(H[_SIZE], coded, 1), _either(W[_SIZE], coded, 2)
    depth = _either(D[_OUTPUTS], coded, 3)
    height, width = _either(H[_OUTPUTS], coded, 4), _either(W[_OUTPUTS], coded, 5)
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    left = tl.program_id(0) % across * COLUMNS
    top = tl.program_id(0) // across % down * ROWS
    sheet = tl.program_id(0) // (across * down)
    layer = sheet % depth
    plane = source + (sheet // depth).to(tl.int64) * sizes[0] * sizes[1] * sizes[2]
    z = _start(layer, D)
    # Flat, since Triton would spread a warp down the rows of a 2-d tile whose loads are strided.
    row = top + tl.arange(0, ROWS * COLUMNS) // COLUMNS
    column = left + tl.arange(0, ROWS * COLUMNS) % COLUMNS
    results = out + (sheet.to(tl.int64) * height + row) * width + column
    if not QUADS:
        # A vector store would give each thread adjacent outputs, and so spread each load over more cache lines.
        results = tl.max_contiguous(results, 1)

    # Quads reach past the windows only as far as a multiple of four columns, which the width is too.
    inside = _is_interior(layer, sizes[0], 1, D) & _is_interior(top, sizes[1], ROWS, H)
    if inside & _is_interior(left, sizes[2], COLUMNS, W):
        total = _windows(plane, z, row, column, sizes, D, H, W, ROWS * COLUMNS, BEFORE, QUADS, MAX, False)
        if not MAX:
            total /= DIVISOR if DIVISOR else D[_TAPS] * H[_TAPS] * W[_TAPS]
        tl.store(results, total)
    else:
        total = _windows(plane, z, row, column, sizes, D, H, W, ROWS * COLUMNS, BEFORE, QUADS, MAX, True)
        if DIVISOR:
            total /= DIVISOR
        elif not MAX:
            lines = _count(layer, sizes[0], D, COUNT_PADDING) * _count(row, sizes[1], H, COUNT_PADDING)
            total /= lines * _count(column, sizes[2], W, COUNT_PADDING)
        tl.store(results, total, mask=(row < height) & (column < width))


def _outputs(ceil_mode: bool, size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    count = (size + 2 * padding - (taps - 1) * dilation - 1 + (stride - 1) * ceil_mode) // stride + 1
    # No window may start in the far padding.
    return count - (ceil_mode and (count - 1) * stride >= size + padding)


def _axes(sizes: Sequence[int], windows: Sequence[tuple[int, ...]], ceil_mode: bool) -> list[tuple[int, ...]]:
    return [(size, _outputs(ceil_mode, size, *window), *window) for size, window in zip(sizes, windows, strict=True)]


def _block(size: int, most: int, least: int) -> int:
    """The largest power of two up to `most` that wastes at most an eighth on the tail, or else `least`."""
    block = min(most, 1 << (size - 1).bit_length())
    while block > least and -size % block * 8 > size:
        block //= 2
    return block


def _coded(numbers: Iterable[int | None]) -> tuple[int, ...]:
    """As odd numbers, since Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16.

    None, for a number that is fixed, becomes 1, and so a constant.
    """
    return tuple(1 if number is None else 2 * number + 1 for number in numbers)


def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def _in_3d(planes: int, axes: list[tuple[int, ...]], spanning: bool) -> tuple[int, list[tuple[int, ...]]]:
    if spanning:
        rows = planes * axes[0][0]
        planes, axes = 1, [(rows, rows, 1, 1, 0, 1), axes[1]]
    return planes, [(1, 1, 1, 1, 0, 1), *axes][-3:]


def pool(
    x: torch.Tensor,
    *,
    maximum: bool,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    typical: Sequence[int | None] = (),
) -> torch.Tensor:
    """Pool a float32 or 16-bit tensor as torch does. Each list has an entry for each pooled dimension.

    `typical` has a size for each dimension that varies, and None for the others. One compiled kernel then serves all.
    """
    dims, typical = len(kernel_size), typical or [None] * x.ndim
    shape = [usual or size for usual, size in zip(typical, x.shape, strict=True)]
    windows = list(zip(kernel_size, stride, padding, dilation, strict=True))
    axes, planned = _axes(x.shape[-dims:], windows, ceil_mode), _axes(shape[-dims:], windows, ceil_mode)
    out = x.new_empty((*x.shape[:-dims], *(axis[1] for axis in axes)))
    if out.numel() == 0:
        return out
    spanning = dims == 2 and axes[0][2:5] == (1, 1, 0)  # rows are pooled apart, so a tile may span planes
    planes, axes = _in_3d(math.prod(x.shape[:-dims]), axes, spanning)
    if any(axis[0] > _MAX_SIZE for axis in axes):
        raise ValueError(f"cannot pool {list(x.shape)}: over {_MAX_SIZE} rows or columns")
    _, (depth, height, width) = _in_3d(math.prod(shape[:-dims]), planned, spanning)
    varying = [dims == 3 and typical[-3], any(typical[:-1]) if spanning else typical[-2], typical[-1]]
    extents = (axis[field] if varies else None for field in (0, 1) for varies, axis in zip(varying, axes, strict=True))

    size, outputs, taps, step, margin, gap = width
    span, lines = (taps - 1) * gap + 1, depth[2] * height[2]
    sliding = step == 1 and taps > 1 and span <= _WIDEST_QUAD_WINDOW and size % 4 == 0 and outputs >= 4
    sliding &= not varying[2]
    before = -(-margin // 4) * 4 if sliding else 0
    quads = (before - margin + span + 2) // 4 + 1 if sliding else 0
    loads = lines * (quads or taps)
    unroll_lines = lines if loads <= _UNROLLED else 1
    unroll_taps = 1 if sliding else min(taps, _UNROLLED)

    # Outputs a thread: few windows need many, to keep enough bytes in flight.
    each = (8 if loads <= 8 else 4) if sliding else (8 if loads <= 4 else 4 if loads <= 16 else 2)
    tile = 128 * each
    # Where windows share rows, a taller tile finds more of them in L1.
    columns = _block(outputs, 128 if height[2] > height[3] else tile, 32)
    rows = _block(height[1], tile // columns, 1)
    programs = planes * axes[0][1] * _cdiv(axes[1][1], rows) * _cdiv(axes[2][1], columns)
    with torch.cuda.device_of(x):
        _pool_kernel[(programs,)](
            x.contiguous(),
            out,
            _coded(extents) if any(varying) else None,
            depth,
            (*height, unroll_lines),
            (*width, unroll_taps),
            rows,
            columns,
            before,
            quads,
            maximum,
            count_include_pad,
            0 if maximum else divisor_override or 0,
            num_warps=max(rows * columns // (32 * each), 1),
            num_stages=1,
        )
    return out
