"""Attention on a GPU through PyTorch's fused kernels, with the results of the written-out form on any data.

The fused kernels can only add a mask, where the model may overwrite a score. That gives the same result while the
scores are finite and too small to make up for the fill, which the norms of the queries and keys show. A last kernel
checks each block of rows, and computes those that fail again as the model wrote them. The host reads nothing back.

The kernels take their sizes and strides in groups. For one shape these are the constants `FIXED`, and for a range
of shapes they are `coded` at run time.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

_LARGEST = tl.constexpr(1e30)  # of a score or a row's bias; the fused kernels could overflow above it
_NEGLIGIBLE = tl.constexpr(128.0)  # a score this far under its row's largest gets a weight of zero in fp32
_BLOCK = tl.constexpr(32)  # queries, keys, or elements of a head
_REGISTERS = 96  # a thread. The rare repair spills, so that more of the usual checks run at once.
_ALIGNMENT = 16  # elements; the fused kernels copy a bias whose rows do not start at multiples of this
_VARYING_WIDTH = 512  # keys at a time, where a row of the bias may be of any length


@triton.jit
def _number(FIXED: tl.constexpr, coded: tl.tuple, GROUP: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.constexpr(FIXED[4 * GROUP + INDEX]) if coded is None else coded[4 * GROUP + INDEX] >> 1


@triton.jit
def _group(FIXED: tl.constexpr, coded: tl.tuple, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return _number(FIXED, coded, GROUP, 0), _number(FIXED, coded, GROUP, 1), _number(FIXED, coded, GROUP, 2)


@triton.jit
def _bias_kernel(
    masks: tl.tuple, bias: tl.tensor, filled: tl.tensor, rooms: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr,
) -> None:  # fmt: skip
    """One row of all the masks together. Its *room* is how far its largest bias lies above any that was filled in.

    A step is whether it fills, and its value or factor. A row that the fused kernels cannot take has no room.
    The groups are the bias's sizes, and then each mask's strides.
    """
    heads, rows, count = _group(FIXED, coded, 0)
    pitch = tl.cdiv(count, ALIGNMENT) * ALIGNMENT
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((WIDTH,), -math.inf, tl.float32)
    top_filled = top
    for start in range(0, count, WIDTH):
        key = start + tl.arange(0, WIDTH)
        total, hidden = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.int1)
        for step in tl.static_range(len(STEPS)):
            strides = _group(FIXED, coded, step + 1)
            at = row // (heads * rows) * strides[0] + row // rows % heads * strides[1]
            at += row % rows * strides[2]
            mask = tl.load(masks[step] + at + key.to(tl.int64) * _number(FIXED, coded, step + 1, 3), key < count, 0)
            if STEPS[step][0]:
                total, hidden = tl.where(mask != 0, STEPS[step][1], total), hidden | (mask != 0)
            else:
                total += mask.to(tl.float32) * STEPS[step][1]
        tl.store(bias + row * pitch + key, total, key < count)
        tl.store(filled + row * pitch + key, hidden.to(tl.int8), key < count)
        total = tl.where(key < count, tl.where(total == total, total, math.inf), -math.inf)
        top, top_filled = tl.maximum(top, total), tl.maximum(top_filled, tl.where(hidden, total, -math.inf))
    largest = tl.max(top)
    tl.store(rooms + row, tl.where(tl.abs(largest) < _LARGEST, largest - tl.max(top_filled), 0.0))


@triton.jit
def _lines(x: tl.tensor, head: tl.tensor, line: tl.tensor, strides: tl.tuple, heads: tl.tensor) -> tl.tensor:
    """Pointers to these queries, keys or rows of a head, which is counted across the batch."""
    return x + head // heads * strides[0] + head % heads * strides[1] + line.to(tl.int64) * strides[2]


@triton.jit
def _block(lines: tl.tensor, start: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, WIDTH)[None, :]
    return tl.load(lines[:, None] + column, column < size, 0)


@triton.jit
def _norms(lines: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Infinite in place of NaN, which a maximum would drop."""
    squares = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for start in tl.range(0, SIZE, _BLOCK, loop_unroll_factor=4):
        x = _block(lines, start, SIZE, _BLOCK).to(tl.float32)
        squares += x * x
    norms = tl.sqrt(tl.sum(squares, 1))
    return tl.where(norms == norms, norms, math.inf)


@triton.jit
def _key_norm_kernel(
    key: tl.tensor, norms: tl.tensor, FIXED: tl.constexpr, coded: tl.tuple, SIZE: tl.constexpr
) -> None:
    """The largest norm in each block of keys. The groups are the scores' sizes, and the keys' strides."""
    heads, _, count = _group(FIXED, coded, 0)
    blocks = tl.cdiv(count, _BLOCK)
    line = tl.minimum(tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK), count - 1)
    lines = _lines(key, (tl.program_id(0) // blocks).to(tl.int64), line, _group(FIXED, coded, 1), heads)
    tl.store(norms + tl.program_id(0), tl.max(_norms(lines, SIZE)))


@triton.jit
def _scores(
    queries: tl.tensor, keys: tl.tensor, masks: tl.tuple, start: tl.tensor,
    SCALE: tl.constexpr, count: tl.tensor, SIZE: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scores = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for first in range(0, SIZE, _BLOCK):
        left, right = _block(queries, first, SIZE, _BLOCK), _block(keys, first, SIZE, _BLOCK)
        scores = tl.dot(left.to(tl.float32), right.to(tl.float32).T, scores, input_precision="ieee")
    scores *= SCALE
    if MASKED:
        bias = _block(masks[0], start, count, _BLOCK).to(tl.float32)
        scores = tl.where(_block(masks[1], start, count, _BLOCK) != 0, bias, scores + bias)
    return tl.where(start + tl.arange(0, _BLOCK)[None, :] < count, scores, -math.inf)


@triton.jit
def _repair_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, key_norms: tl.tensor,
    bias: tl.tensor, filled: tl.tensor, rooms: tl.tensor,
    FIXED: tl.constexpr, coded: tl.tuple, SCALE: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """The groups are the scores' sizes, and the strides of the operands, the output, the bias and the rooms."""
    heads, rows, count = _group(FIXED, coded, 0)
    q, k, v, t = _group(FIXED, coded, 1), _group(FIXED, coded, 2), _group(FIXED, coded, 3), _group(FIXED, coded, 4)
    blocks, key_blocks = tl.cdiv(rows, _BLOCK), tl.cdiv(count, _BLOCK)
    head, lane = (tl.program_id(0) // blocks).to(tl.int64), tl.arange(0, _BLOCK)
    place = tl.program_id(0) % blocks * _BLOCK + lane
    row = tl.minimum(place, rows - 1)
    queries, results = _lines(query, head, row, q, heads), _lines(out, head, row, t, heads)
    largest = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, key_blocks, _BLOCK):
        largest = tl.maximum(
            largest, tl.load(key_norms + head * key_blocks + start + lane, start + lane < key_blocks, 0)
        )
    bound = _norms(queries, SIZE) * tl.max(largest)
    safe = (bound < _LARGEST) & (bound * SCALE < _LARGEST) & (_norms(results, VALUE_SIZE) < math.inf)
    if bias is not None:
        b, r = _group(FIXED, coded, 5), _group(FIXED, coded, 6)
        safe &= 2 * SCALE * bound + _NEGLIGIBLE < tl.load(_lines(rooms, head, row, r, heads))
        masks = (_lines(bias, head, row, b, heads), _lines(filled, head, row, b, heads))
    else:
        masks = (queries, queries)
    if tl.min(safe.to(tl.int32)) == 0:
        top = tl.full((_BLOCK,), -math.inf, tl.float32)
        for start in range(0, count, _BLOCK):
            keys = _lines(key, head, tl.minimum(start + lane, count - 1), k, heads)
            top = tl.maximum(top, tl.max(_scores(queries, keys, masks, start, SCALE, count, SIZE, bias is not None), 1))
        for first in range(0, VALUE_SIZE, 2 * _BLOCK):
            total, mixed = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK, 2 * _BLOCK), tl.float32)
            for start in range(0, count, _BLOCK):
                line = tl.minimum(start + lane, count - 1)
                keys = _lines(key, head, line, k, heads)
                weights = tl.exp(
                    _scores(queries, keys, masks, start, SCALE, count, SIZE, bias is not None) - top[:, None]
                )
                values = _block(_lines(value, head, line, v, heads), first, VALUE_SIZE, 2 * _BLOCK).to(tl.float32)
                values = tl.where((start + lane < count)[:, None], values, 0.0)
                # Summed by blocks, as one long chain errs more than a vendor's product does.
                mixed = tl.fma(tl.dot(weights, values, input_precision="ieee"), 1.0, mixed)
                total += tl.sum(weights, 1)
            column = first + tl.arange(0, 2 * _BLOCK)[None, :]
            tl.store(results[:, None] + column, mixed / total[:, None], (place < rows)[:, None] & (column < VALUE_SIZE))


def attention(
    *tensors: torch.Tensor, slots: list[int], batch: list[int], scale: float, masks: list[list[Any]], shape: list[int],
    order: list[int], varying: bool = False,
) -> torch.Tensor:  # fmt: skip
    """`slots` index Q, the transposed K, and V. A mask is `["add", slot, factor]` or `["fill", slot, value]`.

    A value of None is -inf. The result is given `shape`, and then permuted by `order`. With `varying`, one
    compiled kernel serves every batch, and every number of heads, rows and keys.
    """
    query, keys, value = (tensors[slot] for slot in slots)
    query, key, value = (_rows(part.reshape(*batch, *part.shape[-2:])) for part in (query, keys.mT, value))
    (samples, heads, rows, size), count = query.shape, key.shape[2]
    key_norms = query.new_empty(samples * heads * _cdiv(count, _BLOCK.value), dtype=torch.float32)
    with torch.cuda.device_of(query):
        bias, filled, rooms = _bias(tensors, masks, query, count, varying) if masks else (None, None, None)
        out = _rows(_fused(query, key, value, bias, scale, varying))
        laid = (query, key, value, out) if bias is None else (query, key, value, out, bias, rooms)
        groups = (heads, rows, count), *map(_broadcast_strides, laid)
        if varying:  # the strides of heads and of the bias are multiples of 8 at every size, or at none
            groups = tuple(_coded(group, aligned=0 < index < 6) for index, group in enumerate(groups))
        _key_norm_kernel[key_norms.shape](key, key_norms, *_passed((groups[0], groups[2]), varying), size)
        _repair_kernel[(samples * heads * _cdiv(rows, _BLOCK.value),)](
            query, key, value, out, key_norms, bias, filled, rooms, *_passed(groups, varying),
            float(scale), size, value.shape[3], num_stages=1, maxnreg=_REGISTERS,
        )  # fmt: skip
    return out.reshape(shape).permute(order)


def _fused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, scale: float, varying: bool
) -> torch.Tensor:
    if not (varying and query.is_cuda and query.element_size() == 2):
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    # For 16-bit types PyTorch may choose cuDNN, which builds a plan for each new shape.
    bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, scale=scale)[0]


def _coded(group: tuple[int, ...], aligned: bool = False) -> tuple[int, ...]:
    """Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, whatever it is told.

    So a number is doubled and made odd, and only 0 stands out. An `aligned` one stays even, which shows a factor of 8.
    """
    return tuple(2 * number + int(not aligned) for number in group)


def _passed(groups: tuple[tuple[int, ...], ...], varying: bool) -> tuple[Any, Any]:
    """`FIXED` and `coded`, with four places for each group."""
    numbers = sum([(*group, 0)[:4] for group in groups], ())
    return (None, numbers) if varying else (numbers, None)


def _bias(
    tensors: tuple[torch.Tensor, ...], masks: list[list[Any]], query: torch.Tensor, keys: int, varying: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The masks as one bias, where it was filled in, and each row's room. Dimensions that no mask has stay 1."""
    parts = tuple(tensors[slot][(None,) * (4 - tensors[slot].ndim)] for _, slot, _ in masks)
    sizes = [max(part.shape[dim] for part in parts) for dim in range(3)]
    pitch = _cdiv(keys, _ALIGNMENT) * _ALIGNMENT
    bias, filled = query.new_empty((*sizes, pitch)), query.new_empty((*sizes, pitch), dtype=torch.int8)
    rooms = query.new_empty(sizes, dtype=torch.float32)
    # Triton would take a number beyond fp32's range for fp64.
    lowest = torch.finfo(torch.float32).min
    steps = tuple((kind == "fill", -math.inf if n is None or n < lowest else float(n)) for kind, _, n in masks)
    groups = (*sizes[1:], keys), *map(_broadcast_strides, parts)
    if varying:
        groups, width = tuple(map(_coded, groups)), _VARYING_WIDTH
    else:
        width = min(max(triton.next_power_of_2(keys), 128), 1024)
    _bias_kernel[(rooms.numel(),)](parts, bias, filled, rooms, *_passed(groups, varying), steps, width, _ALIGNMENT)
    return bias[..., :keys], filled, rooms


def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def _broadcast_strides(tensor: Any) -> tuple[int, ...]:
    return tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """The fused kernels need a unit stride in the last dimension, and so do ours."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
