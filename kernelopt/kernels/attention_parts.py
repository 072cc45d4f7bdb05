"""Attention of a few queries over many keys, in plain fp32, with the keys shared out in parts."""

import math

import triton
import triton.language as tl

from kernelopt.kernels.attention_layout import (
    _IGNORES,
    _KEY,
    _OUT,
    _QUERY,
    _SIZES,
    _VALUE,
    _divisor,
    _finished,
    _group,
    _lines,
    _offset,
    _place,
    _seen,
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
