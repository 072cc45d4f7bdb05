"""One step of attention over a cache: the query's and key's norms and rotations, the cache write, and the mix.

A program takes the queries that share a key head, and may read only the cache's filled part. No program reads the
place that is being written: the new key and value are in registers. A long cache is shared among programs, whose
results a second launch merges.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.dependent_launch import _overlapping, _power_of_two, _prefetch, _wait

# The fields of `SIZES`.
_KEY_HEADS, _GROUP, _COUNT, _SIZE, _WIDTH = map(tl.constexpr, range(5))
# Of `QUERY` and `KEY`, after the strides of a sample and a head. A rotary table's stride is 0 if samples share it.
_IS_NORMED, _EPS, _TABLE_STRIDE, _TABLE_WIDTH = map(tl.constexpr, range(2, 6))
# Of `HIDING`, after the mask's strides.
_SHOWN, _FILL, _OVERWRITES, _EMPTY_TOTAL, _SKIPS = map(tl.constexpr, range(2, 7))
_SCANNED = tl.constexpr(2048)  # places of a mask at once
_PREFETCHED = tl.constexpr(256)  # keys at the start of a cache, which are nearly always filled
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_TILE_BYTES = 32 << 10
_UNSHARED_TILES = 2  # that one program reads in the time which a merge would take
_MOST_PARTS = 32
_LOWEST = torch.finfo(torch.float32).min


@triton.jit
def _heads(
    x: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, sample: tl.tensor, head: tl.tensor,
    SIZES: tl.constexpr, OWN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A column of heads in fp32: as given, and with the gain and rotation. No sum holds up the loads that follow."""
    element = tl.arange(0, SIZES[_WIDTH])[None, :]
    exists, partner = element < SIZES[_SIZE], (element + SIZES[_SIZE] // 2) % SIZES[_SIZE]
    x += sample * OWN[0] + head * OWN[1]
    given = tl.load(x + element, exists, 0.0).to(tl.float32)
    own = given
    if gain is not None:
        own *= tl.load(gain + element, exists, 0.0).to(tl.float32)
    if cos is not None:
        other = tl.load(x + partner).to(tl.float32)
        if gain is not None:
            other *= tl.load(gain + partner).to(tl.float32)
        place = sample * OWN[_TABLE_STRIDE] + element % OWN[_TABLE_WIDTH]
        other = tl.where(element < SIZES[_SIZE] // 2, -other, other)
        own = own * tl.load(cos + place).to(tl.float32) + other * tl.load(sin + place).to(tl.float32)
    return given, tl.where(exists, own, 0.0)


@triton.jit
def _normed(heads: tl.tuple, SIZES: tl.constexpr, OWN: tl.constexpr) -> tl.tensor:
    given, own = heads
    if OWN[_IS_NORMED]:
        own *= tl.rsqrt(tl.sum(given * given, 1, keep_dims=True) / SIZES[_SIZE] + OWN[_EPS])
    return own


@triton.jit
def _visible(mask: tl.tensor, line: tl.tensor, SIZES: tl.constexpr, HIDING: tl.constexpr) -> tl.tensor:
    inside = line < SIZES[_COUNT]
    entries = tl.load(mask + line * HIDING[1], inside, 0) != 0
    return inside & (entries if HIDING[_SHOWN] else ~entries)


@triton.jit
def _shown_end(mask: tl.tensor, SIZES: tl.constexpr, HIDING: tl.constexpr) -> tl.tensor:
    """The end of the keys that the mask shows."""
    end = tl.zeros((_SCANNED,), tl.int32)
    for start in range(0, SIZES[_COUNT], _SCANNED):
        line = start + tl.arange(0, _SCANNED)
        end = tl.where(_visible(mask, line, SIZES, HIDING), line + 1, end)
    return tl.max(end)


@triton.jit
def _scored(scores: tl.tensor, shown: tl.tensor, counted: tl.tensor, HIDING: tl.constexpr) -> tl.tensor:
    scores = tl.where(shown, scores, (0.0 if HIDING[_OVERWRITES] else scores) + HIDING[_FILL])
    return tl.where(counted, scores, -math.inf)


@triton.jit
def _offset(top: tl.tensor) -> tl.tensor:
    """What a row's scores are lowered by. While all are -inf, their weights must be zero, and not NaN."""
    return tl.where(top == -math.inf, 0.0, top)


@triton.jit
def _require(condition: tl.tensor) -> None:
    """Fails the launch otherwise, as PyTorch's own indexing does. Compiled code has `assert` only in debug mode."""
    assert condition, "the position is outside the cache"
    if _IS_COMPILED:
        text: tl.constexpr = "{ .reg .pred fails; setp.eq.s32 fails, $1, 0; @fails trap; } // $0"
        tl.inline_asm_elementwise(text, "=r,r", [condition.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def _step_kernel(
    query: tl.tensor, query_gain: tl.tensor, query_cos: tl.tensor, query_sin: tl.tensor,
    key: tl.tensor, key_gain: tl.tensor, key_cos: tl.tensor, key_sin: tl.tensor, value: tl.tensor,
    keys: tl.tensor, values: tl.tensor, position: tl.tensor, mask: tl.tensor, out: tl.tensor,
    SIZES: tl.constexpr, QUERY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, CACHE: tl.constexpr,
    HIDING: tl.constexpr, SCALE: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """`CACHE` is the strides of both caches. With `PARTS`, a row of `out` is a mix, its top score and its total."""
    WIDTH: tl.constexpr = SIZES[_WIDTH]
    DTYPE: tl.constexpr = keys.dtype.element_ty
    sample, key_head = tl.program_id(0) // SIZES[_KEY_HEADS], tl.program_id(0) % SIZES[_KEY_HEADS]
    part = tl.program_id(1)
    start_of_head = sample.to(tl.int64) * CACHE[0] + key_head.to(tl.int64) * CACHE[1]
    keys, values, mask = keys + start_of_head, values + start_of_head, mask + sample * HIDING[0]
    if DEPENDENT:  # noqa: SIM102 (only the outer test is a constant)
        if part == 0:
            early = tl.minimum(tl.arange(0, _PREFETCHED), SIZES[_COUNT] - 1)[:, None] * CACHE[2]
            early += tl.minimum(32 * tl.arange(0, (WIDTH + 31) // 32), SIZES[_SIZE] - 1)[None, :]
            _prefetch(keys + early)
            _prefetch(values + early)
    _wait(DEPENDENT)

    element, member = tl.arange(0, WIDTH)[None, :], tl.arange(0, M)[:, None]
    exists, head = element < SIZES[_SIZE], key_head * SIZES[_GROUP] + tl.minimum(member, SIZES[_GROUP] - 1)
    at = tl.load(position)
    query_heads = _heads(query, query_gain, query_cos, query_sin, sample, head, SIZES, QUERY)
    key_heads = _heads(key, key_gain, key_cos, key_sin, sample, key_head, SIZES, KEY)
    new_value = tl.load(value + sample * VALUE[0] + key_head * VALUE[1] + element, exists, 0.0)
    end = _shown_end(mask, SIZES, HIDING)
    queries, new_key = _normed(query_heads, SIZES, QUERY).to(DTYPE), _normed(key_heads, SIZES, KEY).to(DTYPE)
    # Where a finite fill hides every key, all of them count.
    reads_all = (end == 0) & (HIDING[_FILL] != -math.inf) if HIDING[_SKIPS] else end >= 0

    at = tl.where(at < 0, at + SIZES[_COUNT], at)
    _require((at >= 0) & (at < SIZES[_COUNT]))
    at, writes = at.to(tl.int32), part == 0
    end = tl.where(reads_all, SIZES[_COUNT], tl.maximum(end, at))
    tl.store(keys + at * CACHE[2] + element, new_key, writes & exists)
    tl.store(values + at * CACHE[2] + element, new_value, writes & exists)
    is_shown = _visible(mask, at, SIZES, HIDING)
    top = _scored(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, is_shown, writes, HIDING)
    total = tl.exp(top - _offset(top))
    mixed = total[:, None] * tl.where(writes, new_value.to(tl.float32), 0.0)

    for start in range(part * N, end, PARTS * N):
        line = tl.multiple_of(start, N) + tl.arange(0, N)
        shown = _visible(mask, line, SIZES, HIDING)
        counted = (line < end) & (line != at)
        places, wanted = line[:, None] * CACHE[2] + element, counted[:, None] & exists
        scores = tl.dot(queries, tl.load(keys + places, wanted, 0.0).T, input_precision="ieee") * SCALE
        scores = _scored(scores, shown[None, :], counted[None, :], HIDING)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - _offset(new_top)[:, None]), tl.exp(top - _offset(new_top))
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        tile = tl.dot(weights.to(DTYPE), tl.load(values + places, wanted, 0.0), input_precision="ieee")
        mixed = tl.fma(mixed, shrink[:, None], tile)

    row, is_own = sample * (SIZES[_KEY_HEADS] * SIZES[_GROUP]) + head, member < SIZES[_GROUP]
    if PARTS == 1:
        divisor = tl.where(total == 0, HIDING[_EMPTY_TOTAL], total)
        tl.store(out + row * SIZES[_SIZE] + element, mixed / divisor[:, None], is_own & exists)
    else:
        own = out + (row * PARTS + part) * (WIDTH + 4)
        tl.store(own + element, mixed, is_own)
        tl.store(own + WIDTH, top[:, None], is_own)
        tl.store(own + WIDTH + 1, total[:, None], is_own)


@triton.jit
def _merge_kernel(
    partials: tl.tensor, out: tl.tensor, SIZES: tl.constexpr, HIDING: tl.constexpr, PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = SIZES[_WIDTH]
    _wait(DEPENDENT)
    own, element = partials + (tl.program_id(0) * PARTS + tl.arange(0, PARTS)) * (WIDTH + 4), tl.arange(0, WIDTH)
    top, totals, mixes = tl.load(own + WIDTH), tl.load(own + WIDTH + 1), tl.load(own[:, None] + element[None, :])
    shrink = tl.exp(top - _offset(tl.max(top)))
    total = tl.sum(totals * shrink)
    mixed = tl.sum(mixes * shrink[:, None], 0) / tl.where(total == 0, HIDING[_EMPTY_TOTAL], total)
    tl.store(out + tl.program_id(0) * SIZES[_SIZE] + element, mixed, element < SIZES[_SIZE])


def step_attention(
    *tensors: torch.Tensor, query: dict[str, Any], key: dict[str, Any], value: dict[str, Any], writes: Sequence[int],
    position: int, mask: int, shown: bool, fill: float | None, overwrites: bool, empty_is_nan: bool, scale: float,
    shape: Sequence[int], multiprocessors: int, dependent: bool, skips: bool,
) -> torch.Tensor:  # fmt: skip
    """Writes the new key and value into the caches at `position`, and gives the query's mix of all that it sees.

    `writes`, `position` and `mask` are slots among the tensors. The caches are [batch, heads, length, size], with equal
    strides. `query`, `key` and `value` have the slot `x`. The first two may have `eps` and the slot `gain` for an RMS
    norm, and the slots `cos` and `sin` for a rotation of each head's halves. A key is seen where the mask is `shown`.
    Elsewhere `fill` is added to the score, or `overwrites` it. None is -inf, and a sample that then sees no key gives
    zeros, unless `empty_is_nan`. With `skips`, the unfilled places are not read: those past the position and past every
    key that is seen.
    """
    keys, values = (tensors[slot] for slot in writes)
    samples, key_heads, count, size = keys.shape
    (queries, query_form), (new_keys, key_form), (new_values, value_form) = (
        _operand(tensors, samples, size, **each) for each in (query, key, value)
    )
    heads, width = queries[0].shape[1], max(_power_of_two(size), 16)
    sizes = key_heads, heads // key_heads, count, size, width
    shows = tensors[mask].expand(samples, 1, 1, count)
    fill = -math.inf if fill is None or fill < _LOWEST else float(fill)  # Triton would take such a number for fp64
    hiding = shows.stride(0), shows.stride(3), shown, fill, overwrites, float(not empty_is_nan), skips

    tile = min(max(_TILE_BYTES // (width * keys.element_size()), 16), 256)
    tiles, room = -(-count // tile), max(2 * multiprocessors // (samples * key_heads), 1)
    parts = 1 if tiles <= _UNSHARED_TILES else min(_power_of_two(tiles), _power_of_two(room + 1) // 2, _MOST_PARTS)
    out = keys.new_empty(shape)
    partials = keys.new_empty((samples * heads * parts, width + 4), dtype=torch.float32) if parts > 1 else out
    rows = max(_power_of_two(heads // key_heads), 16 if keys.element_size() == 2 else 1)
    _step_kernel[samples * key_heads, parts](
        *queries, *new_keys, new_values[0], keys, values, tensors[position], shows, partials,
        sizes, query_form, key_form, value_form, keys.stride()[:3], hiding, float(scale), parts, rows, tile,
        num_warps=8, num_stages=1, **_overlapping(dependent),
    )  # fmt: skip
    if parts > 1:
        _merge_kernel[(samples * heads,)](partials, out, sizes, hiding, parts, **_overlapping(dependent))
    return out


def _operand(
    tensors: Sequence[torch.Tensor], samples: int, size: int, x: int, eps: float | None = None,
    gain: int | None = None, cos: int | None = None, sin: int | None = None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:  # fmt: skip
    """Its tensors and its constants, for `_heads`."""
    heads = tensors[x].reshape(samples, -1, size)
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    gains, cosines, sines = (None if slot is None else tensors[slot].contiguous() for slot in (gain, cos, sin))
    width = size if cosines is None else cosines.shape[-1]
    stride = width if cosines is not None and cosines.numel() > width else 0
    return (heads, gains, cosines, sines), (*heads.stride()[:2], eps is not None, float(eps or 0), stride, width)
