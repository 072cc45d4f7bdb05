"""Attention on tensor cores that stores no scores, and skips the tiles of keys that a mask hides.

In fp32, each operand is scaled by a power of two and becomes two fp16 terms, and a product is three fp16 products.
Each tile of queries, keys or values has its own scale. A row for which that may have cost
accuracy, or which met an infinity or a NaN, is left as NaN, and a last kernel computes it again in plain fp32.
A few queries over many keys need no tensor cores: they are computed in plain fp32, with the keys shared out in parts.

A hidden score is the *fill*, or has the fill added. Tiles are skipped only where the norms of the queries and keys
show that no score can make up for a finite fill, and all is finite: the model gets NaN from a hidden NaN or infinity.
The host reads nothing back.

The kernels take their sizes and strides in groups. For one shape these are the constants `FIXED`, and for a range
of shapes they are `coded` at run time.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

# The groups of numbers. The first is heads, queries and keys, and the others are strides.
_SIZES, _QUERY, _KEY, _VALUE, _OUT, _MASK, _SPANS, _BIASES = map(tl.constexpr, range(8))
# The fields of `HIDING`. Here and above, the last is the first of one for each bias.
_CAUSAL, _SHOWN, _FILL, _OVERWRITES, _EMPTY_TOTAL, _IGNORES, _BIAS_FACTORS = map(tl.constexpr, range(7))
# The statistics of a block of keys and values.
_KEY_NORM, _KEY_UNDO, _VALUE_UNDO, _VALUE_PEAK = map(tl.constexpr, range(4))
_STATISTICS = tl.constexpr(4)

_BLOCK = tl.constexpr(64)  # keys that share a scale, or a word of a mask's bits; no tile has more
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = torch.finfo(torch.float32).min
_NEGLIGIBLE = tl.constexpr(256.0)  # a score this far under its row's largest gets a weight of zero, in either base
_WEIGHT_GAIN = tl.constexpr(2.0**14)  # lifts the weights, which are at most 1, to the top of fp16's range
# Two terms keep an absolute accuracy of 2^-39 of the largest element that shares their scale. Each limit below
# keeps that loss within a few of fp32's roundoffs.
_FAINTEST_COLUMN = tl.constexpr(2.0**-5)  # of a block of values, once its largest is scaled to 2^14 or more
_WIDEST_SCORES = tl.constexpr(2.0**15)  # the bound on a row's scores, over its largest score or 1
_WIDEST_VALUES = tl.constexpr(2.0**13)  # a head's largest value, over a row's largest result
_SECTION = tl.constexpr(64)  # heads whose longest tiles all start before their shorter ones
_CHECKED_ROWS, _REPAIR_BLOCK = tl.constexpr(128), tl.constexpr(32)
_SURVEYED_ROWS = tl.constexpr(8)
_FEW_ROWS = 4  # queries that a program takes at once without tensor cores

# Queries and keys of a tile, warps and stages, by the bytes of an element and the widest head that they suit.
# A range of shapes takes the first.
TILES = {
    (4, 64): [(64, 32, 4, 3), (128, 32, 8, 3), (64, 64, 4, 2)],
    (4, 128): [(64, 32, 4, 2), (128, 32, 8, 2), (128, 64, 8, 2)],
    (2, 64): [(64, 64, 4, 3), (128, 64, 8, 3), (128, 64, 4, 3)],
    (2, 128): [(64, 64, 4, 2), (128, 64, 8, 3), (128, 32, 8, 3)],
}


@triton.jit
def _number(FIXED: tl.constexpr, coded: tl.tuple, GROUP: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.constexpr(FIXED[4 * GROUP + INDEX]) if coded is None else coded[4 * GROUP + INDEX] >> 1


@triton.jit
def _group(FIXED: tl.constexpr, coded: tl.tuple, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return _number(FIXED, coded, GROUP, 0), _number(FIXED, coded, GROUP, 1), _number(FIXED, coded, GROUP, 2)


@triton.jit
def _lines(
    x: tl.tensor, sample: tl.tensor, head: tl.tensor, line: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to the starts of these queries, keys or rows."""
    strides = _group(FIXED, coded, GROUP)
    return x + sample.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + line.to(tl.int64) * strides[2]


@triton.jit
def _tile(lines: tl.tensor, exists: tl.tensor, start: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, WIDTH)[None, :]
    return tl.load(lines[:, None] + column, exists[:, None] & (column < size), 0)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Infinite in place of NaN, which a maximum would drop."""
    return tl.where(x == x, x, math.inf)


@triton.jit
def _norms(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return _finite(tl.sqrt(tl.sum(wide * wide, 1)))


@triton.jit
def _scales(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that takes `peak` into [2^14, 2^15), and its inverse."""
    shift = tl.minimum(127 + 14 - (peak.to(tl.int32, bitcast=True) >> 23), 110)
    return ((127 + shift) << 23).to(tl.float32, bitcast=True), ((127 - shift) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _product(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """The small terms come first, since tensor cores truncate as they accumulate."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _store_terms(x: tl.tensor, terms: tl.tensor, WIDTH: tl.constexpr) -> None:
    high, low = _terms(x)
    line = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    pointers = terms + line[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    tl.store(pointers, high)
    tl.store(pointers + WIDTH, low)


@triton.jit
def _block_kernel(
    key: tl.tensor, value: tl.tensor, key_terms: tl.tensor, value_terms: tl.tensor, statistics: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """The largest norm in a block of keys, and its largest value. In fp32, also their terms, padded with zeros.

    `HEAD` is the query heads for each key head, and the size and the padded size of a key and of a value.
    """
    heads, _, count = _group(FIXED, coded, _SIZES)
    blocks, key_heads = tl.cdiv(count, _BLOCK), heads // HEAD[0]
    head, line = tl.program_id(0) // blocks, tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)
    sample, own = head // key_heads, statistics + tl.program_id(0).to(tl.int64) * _STATISTICS
    keys = _tile(_lines(key, sample, head % key_heads, line, FIXED, coded, _KEY), line < count, 0, HEAD[1], HEAD[2])
    lines = _lines(value, sample, head % key_heads, line, FIXED, coded, _VALUE)
    values = _tile(lines, line < count, 0, HEAD[3], HEAD[4])
    if key_terms is None:
        tl.store(own + _VALUE_PEAK, tl.max(_finite(tl.abs(values.to(tl.float32)))))
    else:
        scale, undo = _scales(tl.max(_finite(tl.abs(keys))))
        _store_terms(keys * scale, key_terms, HEAD[2])
        tl.store(own + _KEY_UNDO, undo)
        columns = tl.max(_finite(tl.abs(values)), 0)
        peak = tl.max(columns)
        scale, undo = _scales(peak)
        _store_terms(values * scale, value_terms, HEAD[4])
        tl.store(own + _VALUE_UNDO, undo)
        is_faint = (columns > 0) & (columns * scale < _FAINTEST_COLUMN)
        tl.store(own + _VALUE_PEAK, tl.max(tl.where(is_faint, math.inf, columns)))
    tl.store(own + _KEY_NORM, tl.max(_norms(keys)))


@triton.jit
def _largest(statistics: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    largest = tl.zeros((64,), tl.float32)
    for start in range(0, blocks, 64):
        block = start + tl.arange(0, 64)
        largest = tl.maximum(largest, tl.load(statistics + block * _STATISTICS, block < blocks, 0))
    return tl.max(largest)


@triton.jit
def _of_head(
    statistics: tl.tensor, sample: tl.tensor, head: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The statistics of the keys that this query head reads, and how many blocks they have."""
    heads, _, count = _group(FIXED, coded, _SIZES)
    blocks = tl.cdiv(count, _BLOCK)
    return statistics + (sample.to(tl.int64) * (heads // HEAD[0]) + head // HEAD[0]) * blocks * _STATISTICS, blocks


@triton.jit
def _is_finite(bound: tl.tensor, statistics: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Whether a head's values are, and the scores that have this bound."""
    return (bound < math.inf) & (_largest(statistics + _VALUE_PEAK, blocks) < math.inf)


@triton.jit
def _shown(rows: tl.tensor, column: tl.tensor, inside: tl.tensor, HIDING: tl.constexpr) -> tl.tensor:
    """Whether the mask shows these keys. `rows` points to the starts of its rows."""
    entries = tl.load(rows + column, inside, 0) != 0
    return inside & (entries if HIDING[_SHOWN] else ~entries)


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


@triton.jit
def _biased(
    scores: tl.tensor, biases: tl.tuple, sample: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for index in tl.static_range(len(biases)):
        rows = _lines(biases[index], sample, head, row, FIXED, coded, _BIASES + index)
        entries = tl.load(rows + column, column < _number(FIXED, coded, _SIZES, 2), 0)
        scores += entries.to(tl.float32) * HIDING[_BIAS_FACTORS + index]
    return scores


@triton.jit
def _hidden(scores: tl.tensor, FILL: tl.constexpr, HIDING: tl.constexpr) -> tl.tensor:
    return tl.full(scores.shape, FILL, tl.float32) if HIDING[_OVERWRITES] else scores + FILL


@triton.jit
def _offset(top: tl.tensor) -> tl.tensor:
    """What a row's scores are lowered by. While all are -inf, their weights must be zero, and not NaN."""
    return tl.where(top == -math.inf, 0.0, top)


@triton.jit
def _divisor(total: tl.tensor, HIDING: tl.constexpr) -> tl.tensor:
    return tl.where(total == 0, HIDING[_EMPTY_TOTAL], total)


@triton.jit
def _place(heads: tl.tensor, tiles: tl.tensor, LONGEST_FIRST: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sample, head and tile of queries."""
    if LONGEST_FIRST:
        first, place = tl.program_id(0) // (tiles * _SECTION) * _SECTION, tl.program_id(0) % (tiles * _SECTION)
        width = tl.minimum(tl.num_programs(0) // tiles - first, _SECTION)
        head, tile = first + place % width, tiles - 1 - place // width
    else:
        head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return head // heads, head % heads, tile


@triton.jit
def _attention_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, biases: tl.tuple, mask: tl.tensor,
    spans: tl.tensor, statistics: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
    HEAD: tl.constexpr, HIDING: tl.constexpr, SCALE: tl.constexpr, FILL: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """In fp32, `key` and `value` are terms. A mask without `spans` has one row for all queries.

    Without a bias, `SCALE` and `FILL` give scores in base 2. A bias could overflow there, so it keeps base e.
    """
    TWO_TERMS: tl.constexpr = query.dtype.element_ty == tl.float32
    TO_BASE_2: tl.constexpr = 1.0 if biases is None else _LOG2_E
    WIDTH: tl.constexpr = HEAD[2]
    VALUE_WIDTH: tl.constexpr = HEAD[4]
    heads, rows, count = _group(FIXED, coded, _SIZES)
    sample, head, tile = _place(heads, tl.cdiv(rows, M), HIDING[_CAUSAL] or spans is not None)
    place = tile * M + tl.arange(0, M)
    row = tl.minimum(place, rows - 1)
    queries = _tile(_lines(query, sample, head, row, FIXED, coded, _QUERY), row >= 0, 0, HEAD[1], WIDTH)
    if statistics is not None:
        statistics, blocks = _of_head(statistics, sample, head, FIXED, coded, HEAD)
        bound = tl.max(_norms(queries)) * _largest(statistics + _KEY_NORM, blocks) * SCALE
    if TWO_TERMS:
        scale, undo = _scales(tl.max(_finite(tl.abs(queries))))
        high, low = _terms(queries * scale)
        undo *= SCALE

    # Each row sees keys from `first` to `end`, all of them unless it has holes.
    first, holes = tl.zeros((M,), tl.int32), tl.zeros((), tl.int32)
    end = first + count
    if spans is not None:
        own = _lines(spans, sample, head, row, FIXED, coded, _SPANS)
        first, end, holes = tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32), tl.max(tl.load(own + 2))
    elif mask is not None:
        mask_rows = _lines(mask, sample, head, tl.zeros((1,), tl.int32), FIXED, coded, _MASK)
        found = _spans(mask_rows, None, count, HIDING, 512)
        first, end, holes = first + tl.max(found[0]), first + tl.max(found[1]), tl.max(found[2])
    if HIDING[_CAUSAL]:
        end = tl.minimum(end, row + 1)
    if mask is not None or HIDING[_CAUSAL]:
        begin, stop = tl.min(first) // N * N, tl.max(end)
        plain_begin, plain_stop = tl.max(first), tl.where(holes == 0, tl.min(end), 0)
        if statistics is None:
            begin, stop = 0, count
        elif not TWO_TERMS or -math.inf != FILL:
            may_skip = True if TWO_TERMS else _is_finite(bound, statistics, blocks)  # in fp32 such a row is repaired
            if -math.inf != FILL:
                may_skip = (tl.min(end - first) > 0) & (2 * bound + _NEGLIGIBLE < -FILL) & may_skip
            begin, stop = tl.where(may_skip, begin, 0), tl.where(may_skip, stop, count)
    else:
        begin, stop, plain_begin, plain_stop = 0, count, 0, count

    lane = tl.arange(0, N)
    keys = _lines(key, sample, head // HEAD[0], lane, FIXED, coded, _KEY)
    values = _lines(value, sample, head // HEAD[0], lane, FIXED, coded, _VALUE)
    top, total = tl.full((M,), -math.inf, tl.float32), tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, VALUE_WIDTH), tl.float32)
    for step in range(0, tl.cdiv(stop - begin, N)):
        start = tl.multiple_of(begin + step * N, N)
        these_keys = keys + tl.cast(start, tl.int64) * _number(FIXED, coded, _KEY, 2)
        these_values = values + tl.cast(start, tl.int64) * _number(FIXED, coded, _VALUE, 2)
        if TWO_TERMS:
            block = statistics + start // _BLOCK * _STATISTICS
            key_undo, value_undo = tl.load(block + _KEY_UNDO), tl.load(block + _VALUE_UNDO)
            terms = these_keys[:, None] + tl.arange(0, WIDTH)[None, :]
            bare = _product(high, low, tl.load(terms).T, tl.load(terms + WIDTH).T) * (undo * key_undo)
        else:
            bare = tl.dot(queries, _tile(these_keys, start + lane < count, 0, HEAD[1], WIDTH).T) * SCALE
        scores = bare
        if biases is not None:
            scores = _biased(bare, biases, sample, head, row[:, None], start + lane[None, :], FIXED, coded, HIDING)
        if (start < plain_begin) | (start + N > plain_stop):
            # With a branch or a whole tile's load in here, Triton computes the softmax once for each layout.
            column = start + lane[None, :]
            if mask is not None or HIDING[_CAUSAL]:
                seen = column <= row[:, None] if HIDING[_CAUSAL] else column >= 0
                if spans is not None:
                    seen &= (tl.load(own + 3 + start // _BLOCK)[:, None] >> column % _BLOCK) & 1 != 0
                elif mask is not None:
                    seen &= _shown(mask_rows[:, None], column, column < count, HIDING)
                scores = tl.where(seen, scores, _hidden(bare, FILL, HIDING))
            scores = tl.where(column < count, scores, -math.inf)
        new_top = tl.maximum(top, tl.max(scores, 1))
        offset = _offset(new_top)
        weights, shrink = tl.exp2((scores - offset[:, None]) * TO_BASE_2), tl.exp2((top - offset) * TO_BASE_2)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        mixed *= shrink[:, None]
        if TWO_TERMS:
            weights_high, weights_low = _terms(weights * _WEIGHT_GAIN)
            value_terms = these_values[:, None] + tl.arange(0, VALUE_WIDTH)[None, :]
            part = _product(weights_high, weights_low, tl.load(value_terms), tl.load(value_terms + VALUE_WIDTH))
            mixed += part * (value_undo * (1 / _WEIGHT_GAIN))
        else:
            tile_values = _tile(these_values, start + lane < count, 0, HEAD[3], VALUE_WIDTH)
            mixed = tl.dot(weights.to(tile_values.dtype), tile_values, mixed)
    mixed *= (1 / _divisor(total, HIDING))[:, None]

    if TWO_TERMS:
        size, peak = tl.max(_finite(tl.abs(mixed)), 1), _largest(statistics + _VALUE_PEAK, blocks)
        safe = (bound < tl.maximum(tl.abs(top), 1.0) * _WIDEST_SCORES) & (tl.maximum(size, peak) < math.inf)
        safe &= (peak <= size * _WIDEST_VALUES) | (total == 0)
        if biases is not None and -math.inf != FILL:  # a bias may have lowered all that the row sees as far
            safe &= ~may_skip | (bound + FILL + _NEGLIGIBLE < top)
        mixed = tl.where(safe[:, None], mixed, math.nan)
    element = tl.arange(0, VALUE_WIDTH)[None, :]
    results = _lines(out, sample, head, row, FIXED, coded, _OUT)[:, None] + element
    tl.store(results, mixed, (place < rows)[:, None] & (element < HEAD[3]))


@triton.jit
def _finished(
    scores: tl.tensor, biases: tl.tuple, seen: tl.tensor, sample: tl.tensor, head: tl.tensor, row: tl.tensor,
    column: tl.tensor, inside: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scaled products in base e, with the bias and the fill."""
    hidden = _hidden(scores, HIDING[_FILL], HIDING)
    if biases is not None:
        scores = _biased(scores, biases, sample, head, row, column, FIXED, coded, HIDING)
    return tl.where(inside, tl.where(seen, scores, hidden), -math.inf)


@triton.jit
def _seen(
    mask: tl.tensor, sample: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    seen = inside & (column <= row if HIDING[_CAUSAL] else row >= 0)
    if mask is not None:
        seen &= _shown(_lines(mask, sample, head, row, FIXED, coded, _MASK), column, inside, HIDING)
    return seen


@triton.jit
def _mix_of_seen(weights: tl.tensor, values: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """A product in which a value that is not finite reaches only the rows that see it."""
    is_finite = tl.abs(values) < math.inf
    product = tl.dot(weights, tl.where(is_finite, values, 0.0), input_precision="ieee")
    if tl.min(is_finite.to(tl.int32)) == 0:
        shown, vanishing = seen.to(tl.float16), (seen & (weights == 0)).to(tl.float16)
        nans = tl.dot(shown, (values != values).to(tl.float16), tl.dot(vanishing, (~is_finite).to(tl.float16)))
        product += tl.where(tl.dot(shown, (values == math.inf).to(tl.float16), nans) > 0, math.inf, 0.0)
        product -= tl.where(tl.dot(shown, (values == -math.inf).to(tl.float16), nans) > 0, math.inf, 0.0)
    return product


@triton.jit
def _repair_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, biases: tl.tuple, mask: tl.tensor,
    statistics: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
    HEAD: tl.constexpr, HIDING: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes again, in plain fp32, each block of rows in which one was left as NaN.

    Given `statistics`, it is those in which one meets a query, key or value that is not finite.
    """
    VALUE_WIDTH: tl.constexpr = HEAD[4]
    heads, rows, count = _group(FIXED, coded, _SIZES)
    sample, head, tile = _place(heads, tl.cdiv(rows, _CHECKED_ROWS), False)
    checked = tile * _CHECKED_ROWS + tl.arange(0, _CHECKED_ROWS)
    if statistics is None:
        marks = tl.load(_lines(out, sample, head, checked, FIXED, coded, _OUT), checked < rows, 0)
        is_due = marks != marks
    else:
        statistics, blocks = _of_head(statistics, sample, head, FIXED, coded, HEAD)
        lines = _lines(query, sample, head, checked, FIXED, coded, _QUERY)
        bounds = _norms(_tile(lines, checked < rows, 0, HEAD[1], HEAD[2])) * _largest(statistics + _KEY_NORM, blocks)
        is_due = (checked < rows) & ~_is_finite(bounds * SCALE, statistics, blocks)
    begin = tl.min(tl.where(is_due, checked, rows))
    if begin < rows:
        lane, element = tl.arange(0, _REPAIR_BLOCK), tl.arange(0, HEAD[4])[None, :]
        stop = tl.max(tl.where(is_due, checked + 1, 0))
        for top_row in range(begin, stop, _REPAIR_BLOCK):
            row = tl.minimum(top_row + lane, rows - 1)
            queries = _lines(query, sample, head, row, FIXED, coded, _QUERY)
            top, total = tl.full((_REPAIR_BLOCK,), -math.inf, tl.float32), tl.zeros((_REPAIR_BLOCK,), tl.float32)
            mixed = tl.zeros((_REPAIR_BLOCK, VALUE_WIDTH), tl.float32)
            for start in range(0, count, _REPAIR_BLOCK):
                line = start + lane
                keys = _lines(key, sample, head // HEAD[0], line, FIXED, coded, _KEY)
                scores = tl.zeros((_REPAIR_BLOCK, _REPAIR_BLOCK), tl.float32)
                for part in range(0, HEAD[1], 16):
                    left, right = (
                        _tile(queries, row >= 0, part, HEAD[1], 16),
                        _tile(keys, line < count, part, HEAD[1], 16),
                    )
                    scores = tl.dot(left, right.T, scores, input_precision="ieee")
                at, inside = row[:, None], line[None, :] < count
                seen = _seen(mask, sample, head, at, line[None, :], inside, FIXED, coded, HIDING)
                scores = _finished(
                    scores * SCALE, biases, seen, sample, head, at, line[None, :], inside, FIXED, coded, HIDING
                )
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, shrink = tl.exp(scores - _offset(new_top)[:, None]), tl.exp(top - _offset(new_top))
                starts = _lines(value, sample, head // HEAD[0], line, FIXED, coded, _VALUE)
                values = _tile(starts, line < count, 0, HEAD[3], HEAD[4]).to(tl.float32)
                if HIDING[_IGNORES]:
                    product = _mix_of_seen(weights, values, seen)
                else:
                    product = tl.dot(weights, values, input_precision="ieee")
                # Summed by blocks, as one long chain errs more than a vendor's product does.
                mixed = tl.fma(mixed, shrink[:, None], product)
                top, total = new_top, total * shrink + tl.sum(weights, 1)
            results = _lines(out, sample, head, row, FIXED, coded, _OUT)[:, None] + element
            tl.store(
                results,
                mixed / _divisor(total, HIDING)[:, None],
                (top_row + lane < stop)[:, None] & (element < HEAD[3]),
            )


@triton.jit
def _few_queries_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, biases: tl.tuple, mask: tl.tensor,
    partials: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr, HIDING: tl.constexpr,
    SCALE: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """`M` of the queries that share a key head, over every `PARTS`th tile of its keys.

    Tensors are [queries, keys, elements]. Each of a tile's places has a running softmax of its own, so that the
    loop needs no sum across warps. A row of `partials` is the unscaled result, the largest score and the total.
    """
    VALUE_WIDTH: tl.constexpr = HEAD[4]
    heads, rows, count = _group(FIXED, coded, _SIZES)
    sample, key_head, tile = _place(heads // HEAD[0], tl.cdiv(HEAD[0] * rows, M), False)
    place = tile * M + tl.arange(0, M)[:, None, None]
    exists, place = place < HEAD[0] * rows, tl.minimum(place, HEAD[0] * rows - 1)
    head, row = key_head * HEAD[0] + place // rows, place % rows
    key_element, element = tl.arange(0, HEAD[2])[None, None, :], tl.arange(0, HEAD[4])[None, None, :]
    queries = tl.load(_lines(query, sample, head, row, FIXED, coded, _QUERY) + key_element, key_element < HEAD[1], 0)
    top, total = tl.full((M, N, 1), -math.inf, tl.float32), tl.zeros((M, N, 1), tl.float32)
    mixed = tl.zeros((M, N, VALUE_WIDTH), tl.float32)
    for start in range(tl.program_id(1) * N, count, PARTS * N):
        line = start + tl.arange(0, N)[None, :, None]
        inside = line < count
        seen = _seen(mask, sample, head, row, line, inside, FIXED, coded, HIDING)
        keys = _lines(key, sample, key_head, line, FIXED, coded, _KEY) + key_element
        values = _lines(value, sample, key_head, line, FIXED, coded, _VALUE) + element
        keys, values = (
            tl.load(keys, inside & (key_element < HEAD[1]), 0),
            tl.load(values, inside & (element < HEAD[3]), 0),
        )
        scores = tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 2, keep_dims=True) * SCALE
        scores = _finished(scores, biases, seen, sample, head, row, line, inside, FIXED, coded, HIDING)
        new_top = tl.maximum(top, scores)
        weights, shrink = tl.exp(scores - _offset(new_top)), tl.exp(top - _offset(new_top))
        terms = weights * values.to(tl.float32)
        if HIDING[_IGNORES]:
            terms = tl.where(seen, terms, 0.0)
        top, total, mixed = new_top, total * shrink + weights, mixed * shrink + terms
    new_top = tl.max(top, 1, keep_dims=True)
    shrink = tl.exp(top - _offset(new_top))
    total, mixed = tl.sum(total * shrink, 1, keep_dims=True), tl.sum(mixed * shrink, 1, keep_dims=True)
    if partials is None:
        results = _lines(out, sample, head, row, FIXED, coded, _OUT) + element
        tl.store(results, mixed / _divisor(total, HIDING), exists & (element < HEAD[3]))
    else:
        own = partials + (((sample.to(tl.int64) * heads + head) * rows + row) * PARTS + tl.program_id(1)) * (
            HEAD[4] + 4
        )
        tl.store(own + element, mixed, exists)
        tl.store(own + HEAD[4], new_top, exists)
        tl.store(own + HEAD[4] + 1, total, exists)


@triton.jit
def _merge_kernel(
    partials: tl.tensor, out: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
    HEAD: tl.constexpr, HIDING: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    heads, rows, _ = _group(FIXED, coded, _SIZES)
    sample, head, row = _place(heads, rows, False)
    own = partials + (tl.program_id(0).to(tl.int64) * PARTS + tl.arange(0, PARTS)) * (HEAD[4] + 4)
    top, element = tl.load(own + HEAD[4]), tl.arange(0, HEAD[4])
    shrink = tl.exp(top - _offset(tl.max(top)))
    total = tl.sum(tl.load(own + HEAD[4] + 1) * shrink)
    mixed = tl.sum(tl.load(own[:, None] + element[None, :]) * shrink[:, None], 0)
    results = _lines(out, sample, head, row, FIXED, coded, _OUT) + element
    tl.store(results, mixed / _divisor(total, HIDING), element < HEAD[3])


def attention(
    *tensors: torch.Tensor, operands: list[list[Any]], scale: float, causal: bool = False,
    biases: Sequence[list[Any]] = (), mask: list[Any] | None = None, fill: float | None = None,
    overwrites: bool = False, empty_is_nan: bool = False, ignores_hidden: bool = False, by_query: bool = False,
    result: Sequence[list[Any]] = (), parts: int = 0, varying: bool = False, tile: Sequence[int] | None = None,
) -> torch.Tensor:  # fmt: skip
    """`softmax(scale * Q @ K' + biases) @ V`, for [batch, heads, length, size] operands with heads of up to 128.

    Each of `operands` is the slot of Q, K or V among the tensors, and then views to take of it. K and V may have
    fewer heads. A bias is a slot and a factor. `mask` is a slot, the truth value that shows a key, and whether its
    last row serves for all. Where it or `causal` hides a key, `fill` takes the place of the biases, or of the whole
    score if it `overwrites`. None is -inf. A row whose scores are all -inf gives zeros, unless `empty_is_nan`.
    A hidden value that is not finite gives `0 * NaN`, unless `ignores_hidden`, which is for PyTorch's own causal flag.

    With `by_query`, each query's heads lie side by side in the result, of which the views `result` are taken.
    `parts`, a power of two, is for few queries, and shares each head's keys among that many programs. With `varying`,
    one compiled kernel serves every batch and length. For one shape, `tile` is otherwise chosen by timing `TILES`.
    """
    query, key, value = (_rows(_viewed(tensors[slot], views)) for slot, *views in operands)
    (samples, heads, rows, _), count, value_size = query.shape, value.shape[2], int(value.shape[3])
    factors = (float(factor) for _, factor in biases)
    shows = not mask or bool(mask[1])
    hiding = causal, shows, _in_fp32(fill), overwrites, float(not empty_is_nan), ignores_hidden, *factors
    out = query.new_empty((samples, rows, heads, value_size) if by_query else (samples, heads, rows, value_size))
    out = out.transpose(1, 2) if by_query else out
    with torch.cuda.device_of(query):
        added = tuple(_by_key(tensors[slot], count, False, varying) for slot, _ in biases)
        shown = _by_key(tensors[mask[0]], count, mask[2], varying) if mask else None
        call = _Call(query, key, value, out, added or None, shown, hiding, float(scale), varying)
        if parts:
            call.with_few_queries(parts)
        else:
            call.in_tiles(tile)
    return _viewed(out, result)


def mend_causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scale: float, fill: float | None,
    varying: bool,
) -> torch.Tensor:  # fmt: skip
    """`out`, from a kernel that skipped the hidden keys, as it is where `fill` is added to their scores instead."""
    hiding = True, True, _in_fp32(fill), False, 1.0, False
    query, key, value, out = map(_rows, (query, key, value, out))
    with torch.cuda.device_of(query):
        call = _Call(query, key, value, out, None, None, hiding, float(scale), varying)
        call.repair(call.block_statistics(None, None))
    return out


def attention_inputs(*tensors: torch.Tensor, operands: list[list[Any]], **settings: Any) -> list[torch.Tensor]:
    """As much of each tensor as `attention` reads, so that a graph need not write out the rest of a mask."""
    biases, mask = settings.get("biases", ()), settings.get("mask")
    read = {each[0] for each in (*operands, *biases, mask) if each}
    needed = [tensor if slot in read else tensors[0].new_empty(1) for slot, tensor in enumerate(tensors)]
    if mask and mask[2] and needed[mask[0]].ndim > 1:
        needed[mask[0]] = needed[mask[0]][..., -1:, :].clone(memory_format=torch.contiguous_format)
    return needed


class _Call:
    """The launches of one call."""

    def __init__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor,
        biases: tuple[torch.Tensor, ...] | None, mask: torch.Tensor | None, hiding: tuple[Any, ...], scale: float,
        varying: bool,
    ) -> None:  # fmt: skip
        self.tensors: tuple[Any, ...] = query, key, value, out, biases, mask
        self.hiding, self.scale, self.varying = hiding, scale, varying
        (self.samples, self.heads, self.rows, _), (_, self.key_heads, self.count, _) = query.shape, key.shape
        size, value_size = int(query.shape[3]), int(value.shape[3])
        self.head = int(self.heads // self.key_heads), size, _padded(size), value_size, _padded(value_size)

    def numbers(self, key: torch.Tensor, value: torch.Tensor, spans: torch.Tensor | None = None) -> tuple[Any, Any]:
        query, _, _, out, biases, mask = self.tensors
        tensors = query, key, value, out, mask, spans, *(biases or ())
        groups = (self.heads, self.rows, self.count), *map(_broadcast_strides, tensors)
        return _passed(groups, self.varying, aligned=range(_QUERY.value, _OUT.value + 1))

    def block_statistics(self, key_terms: torch.Tensor | None, value_terms: torch.Tensor | None) -> torch.Tensor:
        _, key, value, *_ = self.tensors
        blocks = self.samples * self.key_heads * _cdiv(self.count, _BLOCK.value)
        statistics = key.new_empty(blocks * _STATISTICS.value, dtype=torch.float32)
        _block_kernel[(blocks,)](
            key, value, key_terms, value_terms, statistics, *self.numbers(key, value), self.head,
            num_warps=max(4, self.head[2] // 16, self.head[4] // 16),
        )  # fmt: skip
        return statistics

    def repair(self, statistics: torch.Tensor | None) -> None:
        _repair_kernel[(self.samples * self.heads * _cdiv(self.rows, _CHECKED_ROWS.value),)](
            *self.tensors, statistics, *self.numbers(*self.tensors[1:3]), self.head, self.hiding, self.scale,
            num_stages=1, maxnreg=128,
        )  # fmt: skip

    def in_tiles(self, tile: Sequence[int] | None) -> None:
        query, key, value, out, biases, mask = self.tensors
        two_terms, fill, spans, statistics = query.dtype == torch.float32, self.hiding[_FILL.value], None, None
        blocks = _cdiv(self.count, _BLOCK.value)
        if mask is not None and mask.shape[2] != 1:
            spans = query.new_empty((*mask.shape[:3], 3 + blocks), dtype=torch.int64)
            grid = (mask.shape[0] * mask.shape[1] * _cdiv(self.rows, _SURVEYED_ROWS.value),)
            _survey_kernel[grid](mask, spans, *self.numbers(key, value, spans), self.hiding, bool(mask.shape[1] != 1))
        if two_terms:
            lines = self.samples, self.key_heads, blocks * _BLOCK.value
            key, value = (query.new_empty((*lines, 2 * self.head[at]), dtype=torch.float16) for at in (2, 4))
            statistics = self.block_statistics(key, value)
        elif (mask is not None or self.hiding[_CAUSAL.value]) and (fill == -math.inf or biases is None):
            statistics = self.block_statistics(None, None)

        unit = _LOG2_E.value if biases is None else 1.0
        fill = fill if fill == -math.inf else max(fill * unit, _LOWEST)
        tensors = query, key, value, out, biases, mask, spans
        arguments = (
            *tensors,
            statistics,
            *self.numbers(key, value, spans),
            self.head,
            self.hiding,
            self.scale * unit,
            fill,
        )
        kind = query.element_size(), 64 if max(self.head[2], self.head[4]) <= 64 else 128

        def tiles(meta: dict[str, Any]) -> tuple[int]:
            return (self.samples * self.heads * _cdiv(self.rows, meta["M"]),)

        if tile or self.varying or not query.is_cuda:
            m, n, warps, stages = tile or TILES[kind][0]
            _attention_kernel[tiles({"M": m})](*arguments, m, n, num_warps=warps, num_stages=stages)
        else:
            _tuned(kind)[tiles](*arguments)
        if two_terms:
            self.repair(None)
        elif self.hiding[_IGNORES.value]:
            self.repair(statistics)

    def with_few_queries(self, parts: int) -> None:
        query, key, value, out, _, _ = self.tensors
        sharing, width = self.head[0] * self.rows, max(self.head[2], self.head[4])
        m = 1 if sharing == 1 else _FEW_ROWS
        lines, numbers = self.samples * self.heads * self.rows, self.numbers(key, value)
        partials = query.new_empty((lines * parts, self.head[4] + 4), dtype=torch.float32) if parts > 1 else None
        _few_queries_kernel[self.samples * self.key_heads * _cdiv(sharing, m), parts](
            *self.tensors, partials, *numbers, self.head, self.hiding, self.scale, parts, m, 2048 // width,
            num_warps=4 if m == 1 else 8,
        )  # fmt: skip
        if partials is not None:
            _merge_kernel[(lines,)](partials, out, *numbers, self.head, self.hiding, parts)


@functools.cache
def _tuned(kind: tuple[int, int]) -> Any:
    configs = [triton.Config({"M": m, "N": n}, warps, stages) for m, n, warps, stages in TILES[kind]]
    return triton.autotune(configs, key=["FIXED", "HEAD", "HIDING"])(_attention_kernel)


def _by_key(table: torch.Tensor, count: int, only_last_row: bool, varying: bool) -> torch.Tensor:
    """A bias or mask in four dimensions, with a unit stride along the keys. A position bias has its heads innermost."""
    table = table[(None,) * (4 - table.ndim)].expand(-1, -1, -1, count)
    for dim, stride in enumerate(table.stride()[:3]):
        if stride == 0 or (dim == 2 and only_last_row):
            table = table.narrow(dim, table.shape[dim] - 1, 1)
    if table.stride(3) == 1:
        return table
    samples, heads, rows, _ = table.shape
    copy = table.new_empty((samples, heads, rows, _cdiv(count, 16) * 16))
    numbers = _passed(((heads, rows, count), _broadcast_strides(table), _broadcast_strides(copy)), varying, aligned=[2])
    _copy_kernel[(samples * _cdiv(heads, 16) * rows * _cdiv(count, 128),)](table, copy, *numbers, 16)
    return copy


def _passed(groups: tuple[tuple[int, ...], ...], varying: bool, aligned: Sequence[int]) -> tuple[Any, Any]:
    """`FIXED` and `coded`, with four places for each group.

    Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, whatever it is told. So a coded
    number is doubled and made odd, and only 0 stands out. The `aligned` groups stay even, which shows a factor of 8.
    """
    filled = [(*group, 0, 0, 0, 0)[:4] for group in groups]
    if not varying:
        return sum(filled, ()), None
    return None, tuple(2 * number + int(at not in aligned) for at, group in enumerate(filled) for number in group)


def _viewed(tensor: Any, views: Sequence[list[Any]]) -> torch.Tensor:
    """A view is the name of an ATen op and its arguments, or "getitem" and an index."""
    for name, *arguments in views:
        tensor = tensor[arguments[0]] if name == "getitem" else getattr(torch.ops.aten, name)(tensor, *arguments)
    return tensor


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _broadcast_strides(tensor: Any) -> tuple[int, ...]:
    if tensor is None:
        return ()
    return tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _in_fp32(fill: float | None) -> float:
    """Triton would take a number below fp32's range for fp64."""
    return -math.inf if fill is None or fill < _LOWEST else float(fill)


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
