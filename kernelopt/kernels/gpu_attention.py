"""Attention on a GPU through PyTorch's fused kernels, with the results of the written-out form on any data.

The fused kernels can only add a mask, where the model may overwrite a score. That gives the same result while the
scores are finite and too small to make up for the fill, which the norms of the queries and keys show. A last kernel
checks each block of rows, and computes those that fail again as the model wrote them. The host reads nothing back.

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


@triton.jit
def _bias_kernel(
    masks: tl.tuple, bias: tl.tensor, filled: tl.tensor, rooms: tl.tensor, STEPS: tl.constexpr, STRIDES: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PITCH: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One row of all the masks together. Its *room* is how far its largest bias lies above any that was filled in.

    A step is whether it fills, and its value or factor. A row that the fused kernels cannot take has no room.
    """
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((WIDTH,), -math.inf, tl.float32)
    top_filled = top
    for start in range(0, KEYS, WIDTH):
        key = start + tl.arange(0, WIDTH)
        total, hidden = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.int1)
        for step in tl.static_range(len(STEPS)):
            at = row // (HEADS * ROWS) * STRIDES[step][0] + row // ROWS % HEADS * STRIDES[step][1]
            at += row % ROWS * STRIDES[step][2]
            mask = tl.load(masks[step] + at + key.to(tl.int64) * STRIDES[step][3], key < KEYS, 0)
            if STEPS[step][0]:
                total, hidden = tl.where(mask != 0, STEPS[step][1], total), hidden | (mask != 0)
            else:
                total += mask.to(tl.float32) * STEPS[step][1]
        tl.store(bias + row * PITCH + key, total, key < KEYS)
        tl.store(filled + row * PITCH + key, hidden.to(tl.int8), key < KEYS)
        total = tl.where(key < KEYS, tl.where(total == total, total, math.inf), -math.inf)
        top, top_filled = tl.maximum(top, total), tl.maximum(top_filled, tl.where(hidden, total, -math.inf))
    largest = tl.max(top)
    tl.store(rooms + row, tl.where(tl.abs(largest) < _LARGEST, largest - tl.max(top_filled), 0.0))


@triton.jit
def _lines(x: tl.tensor, head: tl.tensor, line: tl.tensor, S: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """Pointers to these queries, keys or rows of a head, which is counted across the batch."""
    return x + head // HEADS * S[0] + head % HEADS * S[1] + line.to(tl.int64) * S[2]


@triton.jit
def _block(lines: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, WIDTH)[None, :]
    return tl.load(lines[:, None] + column, column < SIZE, 0)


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
    key: tl.tensor, norms: tl.tensor, K: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """The largest norm in each block of keys."""
    blocks: tl.constexpr = (KEYS + _BLOCK - 1) // _BLOCK
    line = tl.minimum(tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK), KEYS - 1)
    lines = _lines(key, (tl.program_id(0) // blocks).to(tl.int64), line, K, HEADS)
    tl.store(norms + tl.program_id(0), tl.max(_norms(lines, SIZE)))


@triton.jit
def _scores(
    queries: tl.tensor, keys: tl.tensor, masks: tl.tuple, start: tl.tensor,
    SCALE: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scores = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for first in range(0, SIZE, _BLOCK):
        left, right = _block(queries, first, SIZE, _BLOCK), _block(keys, first, SIZE, _BLOCK)
        scores = tl.dot(left.to(tl.float32), right.to(tl.float32).T, scores, input_precision="ieee")
    scores *= SCALE
    if MASKED:
        bias = _block(masks[0], start, KEYS, _BLOCK).to(tl.float32)
        scores = tl.where(_block(masks[1], start, KEYS, _BLOCK) != 0, bias, scores + bias)
    return tl.where(start + tl.arange(0, _BLOCK)[None, :] < KEYS, scores, -math.inf)


@triton.jit
def _repair_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, key_norms: tl.tensor,
    bias: tl.tensor, filled: tl.tensor, rooms: tl.tensor,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr, B: tl.constexpr, R: tl.constexpr,
    SCALE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """`Q`, `K`, `V`, `T`, `B` and `R` are the strides of the operands, the output, the bias and the rooms."""
    blocks: tl.constexpr = (ROWS + _BLOCK - 1) // _BLOCK
    key_blocks: tl.constexpr = (KEYS + _BLOCK - 1) // _BLOCK
    head, lane = (tl.program_id(0) // blocks).to(tl.int64), tl.arange(0, _BLOCK)
    place = tl.program_id(0) % blocks * _BLOCK + lane
    row = tl.minimum(place, ROWS - 1)
    queries, results = _lines(query, head, row, Q, HEADS), _lines(out, head, row, T, HEADS)
    largest = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, key_blocks, _BLOCK):
        largest = tl.maximum(
            largest, tl.load(key_norms + head * key_blocks + start + lane, start + lane < key_blocks, 0)
        )
    bound = _norms(queries, SIZE) * tl.max(largest)
    safe = (bound < _LARGEST) & (bound * SCALE < _LARGEST) & (_norms(results, VALUE_SIZE) < math.inf)
    if bias is not None:
        safe &= 2 * SCALE * bound + _NEGLIGIBLE < tl.load(_lines(rooms, head, row, R, HEADS))
        masks = (_lines(bias, head, row, B, HEADS), _lines(filled, head, row, B, HEADS))
    else:
        masks = (queries, queries)
    if tl.min(safe.to(tl.int32)) == 0:
        top = tl.full((_BLOCK,), -math.inf, tl.float32)
        for start in range(0, KEYS, _BLOCK):
            keys = _lines(key, head, tl.minimum(start + lane, KEYS - 1), K, HEADS)
            top = tl.maximum(top, tl.max(_scores(queries, keys, masks, start, SCALE, KEYS, SIZE, bias is not None), 1))
        for first in range(0, VALUE_SIZE, 2 * _BLOCK):
            total, mixed = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK, 2 * _BLOCK), tl.float32)
            for start in range(0, KEYS, _BLOCK):
                line = tl.minimum(start + lane, KEYS - 1)
                keys = _lines(key, head, line, K, HEADS)
                weights = tl.exp(
                    _scores(queries, keys, masks, start, SCALE, KEYS, SIZE, bias is not None) - top[:, None]
                )
                values = _block(_lines(value, head, line, V, HEADS), first, VALUE_SIZE, 2 * _BLOCK).to(tl.float32)
                values = tl.where((start + lane < KEYS)[:, None], values, 0.0)
                # Summed by blocks, as one long chain errs more than a vendor's product does.
                mixed = tl.fma(tl.dot(weights, values, input_precision="ieee"), 1.0, mixed)
                total += tl.sum(weights, 1)
            column = first + tl.arange(0, 2 * _BLOCK)[None, :]
            tl.store(results[:, None] + column, mixed / total[:, None], (place < ROWS)[:, None] & (column < VALUE_SIZE))


def attention(
    *tensors: torch.Tensor, slots: list[int], batch: list[int], scale: float, masks: list[list[Any]], shape: list[int],
    order: list[int],
) -> torch.Tensor:  # fmt: skip
    """`slots` index Q, the transposed K, and V. A mask is `["add", slot, factor]` or `["fill", slot, value]`.

    A value of None is -inf. The result is given `shape`, and then permuted by `order`.
    """
    query, keys, value = (tensors[slot] for slot in slots)
    query, key, value = (_rows(part.reshape(*batch, *part.shape[-2:])) for part in (query, keys.mT, value))
    (samples, heads, rows, size), count = query.shape, key.shape[2]
    key_norms = query.new_empty(samples * heads * -(-count // _BLOCK.value), dtype=torch.float32)
    with torch.cuda.device_of(query):
        bias, filled, rooms = _bias(tensors, masks, query, count) if masks else (None, None, None)
        out = _rows(F.scaled_dot_product_attention(query, key, value, bias, scale=scale))
        _key_norm_kernel[(len(key_norms),)](key, key_norms, key.stride(), heads, count, size)
        _repair_kernel[(samples * heads * -(-rows // _BLOCK.value),)](
            query, key, value, out, key_norms, bias, filled, rooms,
            *map(_broadcast_strides, (query, key, value, out, bias, rooms)),
            float(scale), heads, rows, count, size, value.shape[3], num_stages=1, maxnreg=_REGISTERS,
        )  # fmt: skip
    return out.reshape(shape).permute(order)


def _bias(
    tensors: tuple[torch.Tensor, ...], masks: list[list[Any]], query: torch.Tensor, keys: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The masks as one bias, where it was filled in, and each row's room. Dimensions that no mask has stay 1."""
    parts = tuple(tensors[slot][(None,) * (4 - tensors[slot].ndim)] for _, slot, _ in masks)
    sizes = [max(part.shape[dim] for part in parts) for dim in range(3)]
    pitch = -(-keys // _ALIGNMENT) * _ALIGNMENT
    bias, filled = query.new_empty((*sizes, pitch)), query.new_empty((*sizes, pitch), dtype=torch.int8)
    rooms = query.new_empty(sizes, dtype=torch.float32)
    # Triton would take a number beyond fp32's range for fp64.
    lowest = torch.finfo(torch.float32).min
    steps = tuple((kind == "fill", -math.inf if n is None or n < lowest else float(n)) for kind, _, n in masks)
    _bias_kernel[(rooms.numel(),)](
        parts, bias, filled, rooms, steps, tuple(map(_broadcast_strides, parts)),
        *sizes[1:], keys, pitch, min(max(triton.next_power_of_2(keys), 128), 1024),
    )  # fmt: skip
    return bias[..., :keys], filled, rooms


def _broadcast_strides(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    return tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """The fused kernels need a unit stride in the last dimension, and so do ours."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
