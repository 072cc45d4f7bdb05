"""Where attention's kernels find their operands, and what a mask or a bias makes of a score.

The kernels take their sizes and strides in groups. For one shape these are the constants `FIXED`, and for a range
of shapes they are `coded` at run time. A hidden score is the *fill*, or has the fill added.
"""

import math

import triton
import triton.language as tl

# The groups of numbers. The first is heads, queries and keys, and the others are strides.
_SIZES, _QUERY, _KEY, _VALUE, _OUT, _MASK, _SPANS, _GAIN, _BIASES = map(tl.constexpr, range(9))
# The fields of `HIDING`. Here and above, the last is the first of one for each bias.
_CAUSAL, _SHOWN, _FILL, _OVERWRITES, _EMPTY_TOTAL, _IGNORES, _DIVIDES, _BIAS_FACTORS = map(tl.constexpr, range(8))
_BLOCK = tl.constexpr(64)  # keys that share a scale, or a word of a mask's bits; no tile has more
_SECTION = tl.constexpr(64)  # heads whose longest tiles all start before their shorter ones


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
def _shown(rows: tl.tensor, column: tl.tensor, inside: tl.tensor, HIDING: tl.constexpr) -> tl.tensor:
    """Whether the mask shows these keys. `rows` points to the starts of its rows."""
    entries = tl.load(rows + column, inside, 0) != 0
    return inside & (entries if HIDING[_SHOWN] else ~entries)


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
def _gains(
    gain: tl.tensor, sample: tl.tensor, head: tl.tensor, row: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, HIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The factor of each row's scores."""
    gains = tl.load(_lines(gain, sample, head, row, FIXED, coded, _GAIN)).to(tl.float32)
    return 1 / gains if HIDING[_DIVIDES] else gains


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
