"""Attention on tensor cores that stores no scores, and skips the tiles of keys that a mask hides.

In fp32, each operand is scaled by a power of two and becomes two fp16 terms, and a product is three fp16 products.
Each tile of queries, keys or values has its own scale. A row for which that may have cost accuracy, or which met an
infinity or a NaN, is left as NaN for `attention_repair`. A few queries over many keys go to `attention_parts`.

Tiles are skipped only where the norms of the queries and keys show that no score can make up for a finite fill, and
all is finite: the model gets NaN from a hidden NaN or infinity. The host reads nothing back.

An edit gets the text of the files that this one imports from, in place of the imports.
"""

import functools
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
    _block_kernel,
    _finite,
    _is_finite,
    _largest,
    _norms,
    _of_head,
    _scales,
    _terms,
)
from kernelopt.kernels.attention_layout import (
    _BLOCK,
    _CAUSAL,
    _FILL,
    _IGNORES,
    _KEY,
    _MASK,
    _OUT,
    _QUERY,
    _SIZES,
    _SPANS,
    _VALUE,
    _biased,
    _divisor,
    _gains,
    _group,
    _hidden,
    _lines,
    _number,
    _offset,
    _place,
    _tile,
)
from kernelopt.kernels.attention_masks import _SURVEYED_ROWS, _copy_kernel, _seen_in_tile, _survey_kernel, _visible
from kernelopt.kernels.attention_parts import _few_queries_kernel, _merge_kernel
from kernelopt.kernels.attention_repair import _CHECKED_ROWS, _repair_kernel

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = torch.finfo(torch.float32).min
_NEGLIGIBLE = tl.constexpr(256.0)  # a score this far under its row's largest gets a weight of zero, in either base
_WEIGHT_GAIN = tl.constexpr(2.0**14)  # lifts the weights, which are at most 1, to the top of fp16's range
# Two terms keep an absolute accuracy of 2^-39 of the largest element that shares their scale. Each limit below
# keeps that loss within a few of fp32's roundoffs.
_WIDEST_SCORES = tl.constexpr(2.0**15)  # the bound on a row's scores, over its largest score or 1
_WIDEST_VALUES = tl.constexpr(2.0**13)  # a head's largest value, over a row's largest result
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
def _product(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """The small terms come first, since tensor cores truncate as they accumulate."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _attention_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, biases: tl.tuple, mask: tl.tensor,
    gain: tl.tensor, spans: tl.tensor, statistics: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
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
    if gain is not None:
        gains = _gains(gain, sample, head, row, FIXED, coded, HIDING)
        if statistics is not None:
            bound *= tl.max(_finite(tl.abs(gains)))

    if spans is not None:
        spans = _lines(spans, sample, head, row, FIXED, coded, _SPANS)
    elif mask is not None:
        mask = _lines(mask, sample, head, tl.zeros((1,), tl.int32), FIXED, coded, _MASK)
    first, end, holes = _visible(mask, spans, row, count, HIDING)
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
        if gain is not None:
            bare *= gains[:, None]
        scores = bare
        if biases is not None:
            scores = _biased(bare, biases, sample, head, row[:, None], start + lane[None, :], FIXED, coded, HIDING)
        if (start < plain_begin) | (start + N > plain_stop):
            # With a branch or a whole tile's load in here, Triton computes the softmax once for each layout.
            column = start + lane[None, :]
            if mask is not None or HIDING[_CAUSAL]:
                seen = _seen_in_tile(mask, spans, row, start, column, count, HIDING)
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


def attention(
    *tensors: torch.Tensor, operands: list[list[Any]], scale: float, causal: bool = False,
    biases: Sequence[list[Any]] = (), mask: list[Any] | None = None, fill: float | None = None,
    overwrites: bool = False, empty_is_nan: bool = False, ignores_hidden: bool = False, by_query: bool = False,
    result: Sequence[list[Any]] = (), parts: int = 0, varying: bool = False, tile: Sequence[int] | None = None,
    gain: list[Any] | None = None, divides: bool = False, folds: Sequence[list[Any]] = (),
) -> torch.Tensor:  # fmt: skip
    """`softmax(scale * Q @ K' + biases) @ V`, for [batch, heads, length, size] operands with heads of up to 128.

    Each of `operands` is the slot of Q, K or V among the tensors, and then views to take of it. K and V may have
    fewer heads. A bias is a slot and a factor. `mask` is a slot, the truth value that shows a key, and whether its
    last row serves for all. Where it or `causal` hides a key, `fill` takes the place of the biases, or of the whole
    score if it `overwrites`. None is -inf. A row whose scores are all -inf gives zeros, unless `empty_is_nan`.
    A hidden value that is not finite gives `0 * NaN`, unless `ignores_hidden`, which is for PyTorch's own causal flag.

    `gain` has the slot of a tensor that is the same for all keys. It multiplies the products, or `divides` them, and
    does not go with `parts`. `folds` bring it, biases and a mask of other dimensions into four: see `_folded`.

    With `by_query`, each query's heads lie side by side in the result, of which the views `result` are taken.
    `parts`, a power of two, is for few queries, and shares each head's keys among that many programs. With `varying`,
    one compiled kernel serves every batch and length. For one shape, `tile` is otherwise chosen by timing `TILES`.
    """
    query, key, value, out = _operands(tensors, operands, by_query)
    tables, count = _folded(tensors, folds), value.shape[2]
    factors = (float(factor) for _, factor in biases)
    shows = not mask or bool(mask[1])
    hiding = causal, shows, _in_fp32(fill), overwrites, float(not empty_is_nan), ignores_hidden, divides, *factors
    with torch.cuda.device_of(query):
        added = tuple(_by_key(tables[slot], count, False, varying) for slot, _ in biases)
        shown = _by_key(tables[mask[0]], count, mask[2], varying) if mask else None
        call = _Call(query, key, value, out, added or None, shown, hiding, float(scale), varying)
        call.gain = _in_four(tables[gain[0]]) if gain else None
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
    hiding = True, True, _in_fp32(fill), False, 1.0, False, False
    query, key, value, out = map(_rows, (query, key, value, out))
    with torch.cuda.device_of(query):
        call = _Call(query, key, value, out, None, None, hiding, float(scale), varying)
        call.repair(call.block_statistics(None, None))
    return out


def attention_inputs(*tensors: torch.Tensor, operands: list[list[Any]], **settings: Any) -> list[torch.Tensor]:
    """As much of each tensor as `attention` reads, so that a graph need not write out the rest of a mask."""
    biases, mask = settings.get("biases", ()), settings.get("mask")
    read = {each[0] for each in (*operands, *biases, mask, settings.get("gain")) if each}
    needed = [tensor if slot in read else tensors[0].new_empty(1) for slot, tensor in enumerate(tensors)]
    if mask and mask[2] and needed[mask[0]].ndim > 1:
        needed[mask[0]] = needed[mask[0]][..., -1:, :].clone(memory_format=torch.contiguous_format)
    # The graph makes the copy that a fold may need, since no tape serves an edit that runs a torch op.
    folds = settings.get("folds", ())
    folded = _folded(tensors, folds)
    for slot, shape, order, _ in folds:
        needed[slot] = folded[slot].view([shape[dim] for dim in order]).permute([*map(order.index, range(len(order)))])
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
        self.gain: torch.Tensor | None = None
        (self.samples, self.heads, self.rows, _), (_, self.key_heads, self.count, _) = query.shape, key.shape
        size, value_size = int(query.shape[3]), int(value.shape[3])
        self.head = int(self.heads // self.key_heads), size, _padded(size), value_size, _padded(value_size)

    def numbers(self, key: torch.Tensor, value: torch.Tensor, spans: torch.Tensor | None = None) -> tuple[Any, Any]:
        query, _, _, out, biases, mask = self.tensors
        tensors = query, key, value, out, mask, spans, self.gain, *(biases or ())
        groups = (self.heads, self.rows, self.count), *map(_broadcast_strides, tensors)
        return _passed(groups, self.varying, aligned=range(_QUERY.value, _OUT.value + 1))

    def block_statistics(
        self, key_terms: torch.Tensor | None, value_terms: torch.Tensor | None, checks_keys: bool = False
    ) -> torch.Tensor:
        _, key, value, *_ = self.tensors
        blocks = self.samples * self.key_heads * _cdiv(self.count, _BLOCK.value)
        statistics = key.new_empty(blocks * _STATISTICS.value, dtype=torch.float32)
        _block_kernel[(blocks,)](
            key, value, key_terms, value_terms, statistics, *self.numbers(key, value), self.head, checks_keys,
            num_warps=max(4, self.head[2] // 16, self.head[4] // 16),
        )  # fmt: skip
        return statistics

    def terms(self, checks_keys: bool = False) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Those of the keys and of the values, and their statistics."""
        lines = self.samples, self.key_heads, _cdiv(self.count, _BLOCK.value) * _BLOCK.value
        key, value = (self.tensors[0].new_empty((*lines, 2 * self.head[at]), dtype=torch.float16) for at in (2, 4))
        return key, value, self.block_statistics(key, value, checks_keys)

    def spans(self) -> torch.Tensor | None:
        """Those of a mask that differs from one query to the next."""
        query, key, value, _, _, mask = self.tensors
        if mask is None or mask.shape[2] == 1:
            return None
        spans = query.new_empty((*mask.shape[:3], 3 + _cdiv(self.count, _BLOCK.value)), dtype=torch.int64)
        grid = (mask.shape[0] * mask.shape[1] * _cdiv(self.rows, _SURVEYED_ROWS.value),)
        _survey_kernel[grid](mask, spans, *self.numbers(key, value, spans), self.hiding, bool(mask.shape[1] != 1))
        return spans

    def launch(self, kernel: Any, arguments: Sequence[Any], tile: Sequence[int] | None) -> None:
        """A program for each tile of queries. The kernel's last parameters are the tile's queries and keys."""
        query = self.tensors[0]
        kind = query.element_size(), 64 if max(self.head[2], self.head[4]) <= 64 else 128

        def tiles(meta: dict[str, Any]) -> tuple[int]:
            return (self.samples * self.heads * _cdiv(self.rows, meta["M"]),)

        if tile or self.varying or not query.is_cuda:
            m, n, warps, stages = tile or TILES[kind][0]
            kernel[tiles({"M": m})](*arguments, m, n, num_warps=warps, num_stages=stages)
        else:
            _tuned(kernel, kind)[tiles](*arguments)

    def repair(self, statistics: torch.Tensor | None) -> None:
        _repair_kernel[(self.samples * self.heads * _cdiv(self.rows, _CHECKED_ROWS.value),)](
            *self.tensors, self.gain, statistics, *self.numbers(*self.tensors[1:3]), self.head, self.hiding,
            self.scale, num_stages=1, maxnreg=128,
        )  # fmt: skip

    def in_tiles(self, tile: Sequence[int] | None) -> None:
        query, key, value, out, biases, mask = self.tensors
        two_terms, fill, spans, statistics = query.dtype == torch.float32, self.hiding[_FILL.value], self.spans(), None
        if two_terms:
            key, value, statistics = self.terms()
        elif (mask is not None or self.hiding[_CAUSAL.value]) and (fill == -math.inf or biases is None):
            statistics = self.block_statistics(None, None)

        unit = _LOG2_E.value if biases is None else 1.0
        fill = fill if fill == -math.inf else max(fill * unit, _LOWEST)
        tensors = query, key, value, out, biases, mask, self.gain, spans
        arguments = (
            *tensors,
            statistics,
            *self.numbers(key, value, spans),
            self.head,
            self.hiding,
            self.scale * unit,
            fill,
        )
        self.launch(_attention_kernel, arguments, tile)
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
def _tuned(kernel: Any, kind: tuple[int, int]) -> Any:
    configs = [triton.Config({"M": m, "N": n}, warps, stages) for m, n, warps, stages in TILES[kind]]
    return triton.autotune(configs, key=["FIXED", "HEAD", "HIDING"])(kernel)


def _operands(tensors: Sequence[torch.Tensor], operands: list[list[Any]], by_query: bool) -> tuple[torch.Tensor, ...]:
    """Q, K and V, and a tensor for the result."""
    query, key, value = (_rows(_viewed(tensors[slot], views)) for slot, *views in operands)
    (samples, heads, rows, _), value_size = query.shape, int(value.shape[3])
    out = query.new_empty((samples, rows, heads, value_size) if by_query else (samples, heads, rows, value_size))
    return query, key, value, out.transpose(1, 2) if by_query else out


def _folded(tensors: Sequence[torch.Tensor], folds: Sequence[list[Any]]) -> list[torch.Tensor]:
    """A fold is a slot, the shape to which that tensor is broadcast, an order of dimensions, and its final shape."""
    folded = list(tensors)
    for slot, shape, order, final in folds:
        folded[slot] = tensors[slot].expand(shape).permute(order).reshape(final)
    return folded


def _in_four(table: torch.Tensor) -> torch.Tensor:
    return table[(None,) * (4 - table.ndim)]


def _by_key(table: torch.Tensor, count: int, only_last_row: bool, varying: bool) -> torch.Tensor:
    """A bias or mask in four dimensions, with a unit stride along the keys. A position bias has its heads innermost."""
    table = _in_four(table).expand(-1, -1, -1, count)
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
