"""Computing again, in plain fp32, the rows of attention that a faster kernel may have got wrong."""

import math

import triton
import triton.language as tl

from kernelopt.kernels.attention_blocks import _KEY_NORM, _is_finite, _largest, _norms, _of_head
from kernelopt.kernels.attention_layout import (
    _IGNORES,
    _KEY,
    _OUT,
    _QUERY,
    _SIZES,
    _VALUE,
    _divisor,
    _finished,
    _gains,
    _group,
    _lines,
    _offset,
    _place,
    _seen,
    _tile,
)

_CHECKED_ROWS, _REPAIR_BLOCK = tl.constexpr(128), tl.constexpr(32)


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
def _plain_scores(
    queries: tl.tensor, keys: tl.tensor, row: tl.tensor, line: tl.tensor, count: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The products of a block of queries and one of keys, which are given as pointers to their starts."""
    scores = tl.zeros((_REPAIR_BLOCK, _REPAIR_BLOCK), tl.float32)
    for part in range(0, SIZE, 16):
        left, right = _tile(queries, row >= 0, part, SIZE, 16), _tile(keys, line < count, part, SIZE, 16)
        scores = tl.dot(left, right.T, scores, input_precision="ieee")
    return scores


@triton.jit
def _repair_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, biases: tl.tuple, mask: tl.tensor,
    gain: tl.tensor, statistics: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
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
                scores = _plain_scores(queries, keys, row, line, count, HEAD[1])
                if gain is not None:
                    scores *= _gains(gain, sample, head, row, FIXED, coded, HIDING)[:, None]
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
