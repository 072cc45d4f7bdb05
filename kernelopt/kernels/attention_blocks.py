"""The first pass over attention's keys and values: each block's statistics, and in fp32 its two fp16 terms."""

import math

import triton
import triton.language as tl

from kernelopt.kernels.attention_layout import _BLOCK, _KEY, _SIZES, _VALUE, _group, _lines, _tile

# The statistics of a block of keys and values.
_KEY_NORM, _KEY_UNDO, _VALUE_UNDO, _VALUE_PEAK = map(tl.constexpr, range(4))
_STATISTICS = tl.constexpr(4)
# Two terms keep an absolute accuracy of 2^-39 of the largest element that shares their scale. This limit
# keeps that loss within a few of fp32's roundoffs.
_FAINTEST_COLUMN = tl.constexpr(2.0**-5)  # of a block of values, once its largest is scaled to 2^14 or more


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
def _has_faint_line(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Whether a row or a column is not zero, but too small beside the rest for two terms to hold it."""
    rows, columns = tl.max(tl.abs(x), 1), tl.max(tl.abs(x), 0)
    least = tl.minimum(tl.min(tl.where(rows > 0, rows, math.inf)), tl.min(tl.where(columns > 0, columns, math.inf)))
    return least * scale < _FAINTEST_COLUMN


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
    FIXED: tl.constexpr, coded: tl.tuple, HEAD: tl.constexpr, CHECKS_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The largest norm in a block of keys, and its largest value. In fp32, also their terms, padded with zeros.

    `HEAD` is the query heads for each key head, and the size and the padded size of a key and of a value.
    With `CHECKS_KEYS`, keys whose terms do not hold them have an infinite norm.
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
        if CHECKS_KEYS:
            keys = tl.where(_has_faint_line(keys, scale), math.inf, keys)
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
