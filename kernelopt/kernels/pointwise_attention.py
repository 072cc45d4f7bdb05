"""Attention whose weights are a pointwise function of its scores, on tensor cores, with no scores stored.

The arithmetic is that of `tiled_attention`. No softmax bounds the weights, so in fp32 each row of each tile of them
has a scale of its own. A row for which two terms may have cost accuracy, or which met an infinity or a NaN, is left
as NaN, and computed again in plain fp32.

A tile of hidden keys is skipped only where their weight is zero and all values of their head are finite: the model
gets NaN from zero times any other. The host reads nothing back.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.attention_blocks import (
    _KEY_NORM,
    _KEY_UNDO,
    _STATISTICS,
    _VALUE_PEAK,
    _VALUE_UNDO,
    _finite,
    _has_faint_line,
    _largest,
    _norms,
    _of_head,
    _scales,
    _terms,
)
from kernelopt.kernels.attention_layout import (
    _BIAS_FACTORS,
    _BIASES,
    _BLOCK,
    _CAUSAL,
    _FILL,
    _KEY,
    _MASK,
    _OUT,
    _QUERY,
    _SIZES,
    _SPANS,
    _VALUE,
    _group,
    _lines,
    _number,
    _place,
    _seen,
    _tile,
)
from kernelopt.kernels.attention_masks import _seen_in_tile, _visible
from kernelopt.kernels.attention_repair import _CHECKED_ROWS, _REPAIR_BLOCK, _plain_scores
from kernelopt.kernels.tiled_attention import (
    _by_key,
    _Call,
    _cdiv,
    _folded,
    _in_four,
    _in_fp32,
    _operands,
    _product,
    _viewed,
    attention_inputs,
)

# Terms are cut off at 2^-39 of their largest, which is about 2^14. So products of weights and values are off by 2^-10
# of what undoes both scales. That is a few of fp32's roundoffs for a result this many times as large.
_LEAST_RESULT = tl.constexpr(2.0**13)
_LEAST_UNDO = tl.constexpr(2.0**-126)  # under it, the product of two may have been lost


@triton.jit
def _entries(
    tables: tl.tuple, sample: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each table at these scores. Its field of `HIDING` has a bit for differing by query, and one for by key."""
    entries: tl.tuple = ()
    if tables is not None:
        for index in tl.static_range(len(tables)):
            line = row if HIDING[_BIAS_FACTORS + index] & 2 else tl.zeros((1, 1), tl.int32)
            rows = _lines(tables[index], sample, head, line, FIXED, coded, _BIASES + index)
            if HIDING[_BIAS_FACTORS + index] & 1:
                steps = column.to(tl.int64) * _number(FIXED, coded, _BIASES + index, 3)
                entry = tl.load(rows + steps, column < _number(FIXED, coded, _SIZES, 2), 0)
            else:
                entry = tl.load(rows)
            entries += (entry.to(tl.float32),)
    return entries


@triton.jit
def _pointwise_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, tables: tl.tuple, mask: tl.tensor,
    spans: tl.tensor, statistics: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr,
    HIDING: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """In fp32, `key` and `value` are terms. A mask without `spans` has one row for all queries."""
    TWO_TERMS: tl.constexpr = query.dtype.element_ty == tl.float32
    HIDES: tl.constexpr = mask is not None or HIDING[_CAUSAL]
    WIDTH: tl.constexpr = HEAD[2]
    VALUE_WIDTH: tl.constexpr = HEAD[4]
    heads, rows, count = _group(FIXED, coded, _SIZES)
    sample, head, tile = _place(heads, tl.cdiv(rows, M), HIDING[_CAUSAL] or spans is not None)
    place = tile * M + tl.arange(0, M)
    row = tl.minimum(place, rows - 1)
    queries = _tile(_lines(query, sample, head, row, FIXED, coded, _QUERY), row >= 0, 0, HEAD[1], WIDTH)
    if statistics is not None:
        statistics, blocks = _of_head(statistics, sample, head, FIXED, coded, HEAD)
        is_usual = _largest(statistics + _VALUE_PEAK, blocks) < math.inf
    if TWO_TERMS:
        scale, undo = _scales(tl.max(_finite(tl.abs(queries))))
        high, low = _terms(queries * scale)
        bound = tl.max(_norms(queries)) * _largest(statistics + _KEY_NORM, blocks)
        is_usual &= (bound < math.inf) & ~_has_faint_line(queries, scale)

    begin, stop, plain_begin, plain_stop = 0, count, 0, count
    if HIDES:
        if spans is not None:
            spans = _lines(spans, sample, head, row, FIXED, coded, _SPANS)
        elif mask is not None:
            mask = _lines(mask, sample, head, tl.zeros((1,), tl.int32), FIXED, coded, _MASK)
        first, end, holes = _visible(mask, spans, row, count, HIDING)
        may_skip = is_usual & (AFTER(tl.full((), HIDING[_FILL], tl.float32), (), 0) == 0)
        begin, stop = tl.where(may_skip, tl.min(first) // N * N, 0), tl.where(may_skip, tl.max(end), count)
        plain_begin, plain_stop = tl.max(first), tl.where(holes == 0, tl.min(end), 0)

    lane = tl.arange(0, N)
    keys = _lines(key, sample, head // HEAD[0], lane, FIXED, coded, _KEY)
    values = _lines(value, sample, head // HEAD[0], lane, FIXED, coded, _VALUE)
    mixed, coarsest = tl.zeros((M, VALUE_WIDTH), tl.float32), tl.zeros((M,), tl.float32)
    for step in range(0, tl.cdiv(stop - begin, N)):
        start = tl.multiple_of(begin + step * N, N)
        column = start + lane[None, :]
        these_keys = keys + tl.cast(start, tl.int64) * _number(FIXED, coded, _KEY, 2)
        these_values = values + tl.cast(start, tl.int64) * _number(FIXED, coded, _VALUE, 2)
        if TWO_TERMS:
            block = statistics + start // _BLOCK * _STATISTICS
            key_undo, value_undo = tl.load(block + _KEY_UNDO), tl.load(block + _VALUE_UNDO)
            terms = these_keys[:, None] + tl.arange(0, WIDTH)[None, :]
            scores = _product(high, low, tl.load(terms).T, tl.load(terms + WIDTH).T) * (undo * key_undo)
        else:
            scores = tl.dot(queries, _tile(these_keys, start + lane < count, 0, HEAD[1], WIDTH).T)
        entries = _entries(tables, sample, head, row[:, None], column, FIXED, coded, HIDING)
        scores = BEFORE(scores, entries, column - row[:, None])
        if HIDES:  # noqa: SIM102 (Triton takes this branch when it compiles, and the next when it runs)
            if (start < plain_begin) | (start + N > plain_stop):
                scores = tl.where(_seen_in_tile(mask, spans, row, start, column, count, HIDING), scores, HIDING[_FILL])
        weights = AFTER(scores, (), 0)
        if coded is not None or count % N != 0:
            weights = tl.where(column < count, weights, 0.0)
        if TWO_TERMS:
            peak = tl.max(tl.abs(weights), 1)
            weight_scale, both_undo = _scales(peak)
            both_undo *= value_undo
            coarsest = tl.maximum(coarsest, tl.where(peak > 0, tl.maximum(both_undo, _LEAST_UNDO), 0.0))
            weights_high, weights_low = _terms(weights * weight_scale[:, None])
            value_terms = these_values[:, None] + tl.arange(0, VALUE_WIDTH)[None, :]
            part = _product(weights_high, weights_low, tl.load(value_terms), tl.load(value_terms + VALUE_WIDTH))
            mixed += part * both_undo[:, None]
        else:
            tile_values = _tile(these_values, start + lane < count, 0, HEAD[3], VALUE_WIDTH)
            mixed = tl.dot(weights.to(tile_values.dtype), tile_values, mixed)

    if TWO_TERMS:
        size = tl.max(_finite(tl.abs(mixed)), 1)
        safe = is_usual & (size < math.inf) & (coarsest * _LEAST_RESULT <= size)
        mixed = tl.where(safe[:, None], mixed, math.nan)
    element = tl.arange(0, VALUE_WIDTH)[None, :]
    results = _lines(out, sample, head, row, FIXED, coded, _OUT)[:, None] + element
    tl.store(results, mixed, (place < rows)[:, None] & (element < HEAD[3]))


@triton.jit
def _pointwise_repair_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, tables: tl.tuple, mask: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr, HIDING: tl.constexpr,
    BEFORE: tl.constexpr, AFTER: tl.constexpr,
) -> None:  # fmt: skip
    """Computes again, in plain fp32, each block of rows in which one was left as NaN."""
    VALUE_WIDTH: tl.constexpr = HEAD[4]
    heads, rows, count = _group(FIXED, coded, _SIZES)
    sample, head, tile = _place(heads, tl.cdiv(rows, _CHECKED_ROWS), False)
    checked = tile * _CHECKED_ROWS + tl.arange(0, _CHECKED_ROWS)
    marks = tl.load(_lines(out, sample, head, checked, FIXED, coded, _OUT), checked < rows, 0)
    begin, stop = tl.min(tl.where(marks != marks, checked, rows)), tl.max(tl.where(marks != marks, checked + 1, 0))
    lane, element = tl.arange(0, _REPAIR_BLOCK), tl.arange(0, VALUE_WIDTH)[None, :]
    for top_row in range(begin, stop, _REPAIR_BLOCK):
        row = tl.minimum(top_row + lane, rows - 1)
        queries = _lines(query, sample, head, row, FIXED, coded, _QUERY)
        mixed = tl.zeros((_REPAIR_BLOCK, VALUE_WIDTH), tl.float32)
        for start in range(0, count, _REPAIR_BLOCK):
            line = start + lane
            at, column, inside = row[:, None], line[None, :], line[None, :] < count
            keys = _lines(key, sample, head // HEAD[0], line, FIXED, coded, _KEY)
            scores = _plain_scores(queries, keys, row, line, count, HEAD[1])
            scores = BEFORE(scores, _entries(tables, sample, head, at, column, FIXED, coded, HIDING), column - at)
            seen = _seen(mask, sample, head, at, column, inside, FIXED, coded, HIDING)
            weights = tl.where(inside, AFTER(tl.where(seen, scores, HIDING[_FILL]), (), 0), 0.0)
            starts = _lines(value, sample, head // HEAD[0], line, FIXED, coded, _VALUE)
            values = _tile(starts, line < count, 0, HEAD[3], VALUE_WIDTH)
            # Summed by blocks, as one long chain errs more than a vendor's product does.
            mixed = tl.fma(tl.dot(weights, values, input_precision="ieee"), 1.0, mixed)
        results = _lines(out, sample, head, row, FIXED, coded, _OUT)[:, None] + element
        tl.store(results, mixed, (top_row + lane < stop)[:, None] & (element < HEAD[3]))


def pointwise_attention(
    *tensors: torch.Tensor, operands: list[list[Any]], functions: Sequence[Any], biases: Sequence[list[Any]] = (),
    causal: bool = False, mask: list[Any] | None = None, fill: float | str = 0.0, folds: Sequence[list[Any]] = (),
    by_query: bool = False, result: Sequence[list[Any]] = (), varying: bool = False, tile: Sequence[int] | None = None,
) -> torch.Tensor:  # fmt: skip
    """`after(where(seen, before(Q @ K', tables), fill)) @ V`, with the other arguments of `tiled_attention`.

    `functions` are `before` and `after`, or their names in this file. Each takes a tile of scores, the entries of the
    tables, and each key's distance to the right of its query. `after` may read only the first. The tables are the
    tensors that `biases` has the slots of.
    """
    query, key, value, out = _operands(tensors, operands, by_query)
    folded, functions = _folded(tensors, folds), [globals().get(each, each) for each in functions]
    tables = tuple(_in_four(folded[slot]) for slot, *_ in biases)
    along = (2 * bool(table.shape[2] != 1) + bool(table.shape[3] != 1) for table in tables)
    hiding = causal, not mask or bool(mask[1]), _in_fp32(float(fill)), True, 0.0, False, False, *along
    with torch.cuda.device_of(query):
        shown = _by_key(folded[mask[0]], key.shape[2], mask[2], varying) if mask else None
        call = _Call(query, key, value, out, tables or None, shown, hiding, 1.0, varying)
        spans, settings, two_terms = call.spans(), (call.head, hiding, *functions), query.dtype == torch.float32
        if two_terms:
            keys, values, statistics = call.terms(checks_keys=True)
        else:
            keys, values, statistics = key, value, call.block_statistics(None, None) if mask or causal else None
        arguments = query, keys, values, *call.tensors[3:], spans, statistics, *call.numbers(keys, values, spans)
        call.launch(_pointwise_kernel, (*arguments, *settings), tile)
        if two_terms:
            _pointwise_repair_kernel[(call.samples * call.heads * _cdiv(call.rows, _CHECKED_ROWS.value),)](
                *call.tensors, *call.numbers(key, value), *settings, num_stages=1, maxnreg=128
            )
    return _viewed(out, result)


pointwise_attention_inputs = attention_inputs
