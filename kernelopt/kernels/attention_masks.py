"""Preparing attention's masks and biases: the keys that each row shows, and copies with a unit stride."""

import triton
import triton.language as tl

from kernelopt.kernels.attention_layout import _BLOCK, _CAUSAL, _MASK, _SIZES, _SPANS, _group, _lines, _number, _shown

_SURVEYED_ROWS = tl.constexpr(8)


@triton.jit
def _spans(
    rows: tl.tensor, bits: tl.tensor, count: tl.tensor, HIDING: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of a mask: the first key that it shows, the end of those, and how many between them it hides.

    `bits`, if given, gets a word for each block of each row.
    """
    shown = tl.zeros((rows.shape[0], WIDTH), tl.int32)
    first, end = shown + count, shown
    for start in range(0, count, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        seen = _shown(rows[:, None], column, column < count, HIDING)
        first, end = tl.minimum(first, tl.where(seen, column, count)), tl.where(seen, column + 1, end)
        shown += seen.to(tl.int32)
        if bits is not None:
            tl.store(bits + start // _BLOCK, tl.sum(seen.to(tl.int64) << column % _BLOCK, 1))
    least, most = tl.min(first, 1), tl.max(end, 1)
    return least, most, tl.maximum(most - least, 0) - tl.sum(shown, 1)


@triton.jit
def _visible(
    mask: tl.tensor, spans: tl.tensor, row: tl.tensor, count: tl.tensor, HIDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row sees keys from a first to an end, all of them unless there are holes.

    `spans` points to each row's own. Without it, `mask` points to one row for all queries, or is None too.
    """
    first, holes = tl.zeros(row.shape, tl.int32), tl.zeros((), tl.int32)
    end = first + count
    if spans is not None:
        first, end, holes = tl.load(spans).to(tl.int32), tl.load(spans + 1).to(tl.int32), tl.max(tl.load(spans + 2))
    elif mask is not None:
        found = _spans(mask, None, count, HIDING, 512)
        first, end, holes = first + tl.max(found[0]), first + tl.max(found[1]), tl.max(found[2])
    if HIDING[_CAUSAL]:
        end = tl.minimum(end, row + 1)
    return first, end, holes


@triton.jit
def _seen_in_tile(
    mask: tl.tensor, spans: tl.tensor, row: tl.tensor, start: tl.tensor, column: tl.tensor, count: tl.tensor,
    HIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Which keys of the tile from `start` each row sees. `mask` and `spans` are as for `_visible`."""
    seen = column <= row[:, None] if HIDING[_CAUSAL] else column >= 0
    if spans is not None:
        seen &= (tl.load(spans + 3 + start // _BLOCK)[:, None] >> column % _BLOCK) & 1 != 0
    elif mask is not None:
        seen &= _shown(mask[:, None], column, column < count, HIDING)
    return seen


@triton.jit
def _survey_kernel(
    mask: tl.tensor, spans: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr, BY_HEAD: tl.constexpr
) -> None:
    """A row of `spans` is the three numbers of `_spans`, and then its bits."""
    heads, rows, count = _group(FIXED, coded, _SIZES)
    blocks, mask_heads = tl.cdiv(rows, _SURVEYED_ROWS), heads if BY_HEAD else 1
    sample, head = tl.program_id(0) // blocks // mask_heads, tl.program_id(0) // blocks % mask_heads
    row = tl.minimum(tl.program_id(0) % blocks * _SURVEYED_ROWS + tl.arange(0, _SURVEYED_ROWS), rows - 1)
    own = _lines(spans, sample, head, row, FIXED, coded, _SPANS)
    found = _spans(_lines(mask, sample, head, row, FIXED, coded, _MASK), own + 3, count, HIDING, _BLOCK)
    for field in tl.static_range(3):
        tl.store(own + field, found[field])


@triton.jit
def _copy_kernel(source: tl.tensor, copy: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HEADS: tl.constexpr) -> None:
    """Puts each row's keys side by side. The groups are the sizes, and the strides of both."""
    heads, rows, count = _group(FIXED, coded, 0)
    blocks, head_blocks = tl.cdiv(count, 128), tl.cdiv(heads, HEADS)
    line, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * 128 + tl.arange(0, 128)[None, :]
    sample, head = line // rows // head_blocks, line // rows % head_blocks * HEADS + tl.arange(0, HEADS)[:, None]
    inside = (head < heads) & (column < count)
    read = _lines(source, sample, head, line % rows, FIXED, coded, 1) + column.to(tl.int64) * _number(
        FIXED, coded, 1, 3
    )
    tl.store(_lines(copy, sample, head, line % rows, FIXED, coded, 2) + column, tl.load(read, inside), inside)
