"""fp32 attention with heads too wide for a tile's registers, as two products of two fp16 terms and a softmax.

The scores are written out, which costs little beside products this deep. In an artifact, the text of
`split_matmul` stands in for its import.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.kernels.split_matmul import matmul
from kernelopt.kernels.split_terms import _STATISTICS, _cdiv, _load_chunk, _Split, _store_split

_SOFTMAX_WIDTH = tl.constexpr(512)

_TILE = 4096  # scores of one program that holds whole rows
_BLOCK_K = 64  # as `matmul`'s default


@triton.jit
def _split_softmax(
    scores: tl.tensor, statistics: tl.tensor, terms: tl.tensor, rows: tl.tensor, count: tl.tensor,
    SCALE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """As `_softmax_rows`, for rows that fit in registers. It also stores their terms, which spares a pass."""
    x, row, exists, k = _load_chunk(scores, rows, count, 0, count, 1, ROWS, WIDTH)
    x = tl.where(k[None, :] < count, x, -math.inf)
    top = tl.max(x, 1, keep_dims=True)
    weights = tl.exp((x - tl.where(top == -math.inf, 0.0, top)) * SCALE)
    total = tl.sum(weights, 1, keep_dims=True)
    weights *= tl.where(total == 0, 0.0, 1 / total)
    tl.store(scores + row[:, None] * count + k[None, :], weights, exists[:, None] & (k[None, :] < count))
    _store_split(weights, row, exists, k, statistics, count, terms, rows, BLOCK_K, True)


@triton.jit
def _softmax_rows(scores: tl.tensor, count: tl.tensor, SCALE: tl.constexpr) -> None:
    """In place. A row of -inf gives zeros, as in the fused kernels."""
    row, lane = scores + tl.program_id(0).to(tl.int64) * count, tl.arange(0, _SOFTMAX_WIDTH)
    tops, totals = tl.full((_SOFTMAX_WIDTH,), -math.inf, tl.float32), tl.zeros((_SOFTMAX_WIDTH,), tl.float32)
    for start in range(0, count, _SOFTMAX_WIDTH):
        tops = tl.maximum(tops, tl.load(row + start + lane, start + lane < count, -math.inf))
    top = tl.max(tops)
    top = tl.where(top == -math.inf, 0.0, top)
    for start in range(0, count, _SOFTMAX_WIDTH):
        totals += tl.exp((tl.load(row + start + lane, start + lane < count, -math.inf) - top) * SCALE)
    total = tl.sum(totals)
    factor = tl.where(total == 0, 0.0, 1 / total)
    for start in range(0, count, _SOFTMAX_WIDTH):
        weights = tl.exp((tl.load(row + start + lane, start + lane < count, -math.inf) - top) * SCALE)
        tl.store(row + start + lane, weights * factor, start + lane < count)


_softmax_any_rows = triton.jit(_softmax_rows.fn, do_not_specialize=["count"])


def wide_attention(
    *tensors: torch.Tensor, operands: list[list[Any]], scale: float, causal: bool = False,
    biases: Sequence[list[Any]] = (), mask: list[Any] | None = None, fill: float | None = None,
    overwrites: bool = False, by_query: bool = False, result: Sequence[list[Any]] = (), varying: bool = False,
    **tiles: Any,
) -> torch.Tensor:  # fmt: skip
    """The arguments are those of `tiled_attention`, and `tiles` those of `matmul`."""
    query, key, value = (_taken(tensors[slot], views) for slot, *views in operands)
    (samples, heads, rows, size), (_, key_heads, count, value_size) = query.shape, value.shape
    tiles["varying"] = ("batches", "m", "n", "k", "a", "b") if varying else ()
    # The heads that share keys are further rows of one product.
    products = matmul(query.reshape(samples * key_heads, -1, size), key.flatten(0, 1).mT, **tiles)
    scores = products.view(samples, heads, rows, count)
    if biases or mask or causal:
        bare, fill = scores * scale, -math.inf if fill is None else fill
        seen = bare.new_ones((rows, count), dtype=torch.bool).tril(0 if causal else count)
        if mask:
            seen = seen & (tensors[mask[0]] == mask[1])
        shown = sum((tensors[slot] * factor for slot, factor in biases), bare)
        scores, scale = torch.where(seen, shown, fill if overwrites else bare + fill).contiguous(), 1.0
    scores = scores.view(products.shape)
    with torch.cuda.device_of(query):
        left = _softmax(scores, float(scale), varying, tiles.get("block_k", _BLOCK_K))
    out = matmul(scores, value.flatten(0, 1), **tiles, left=left)
    return _taken(out.view(samples, heads, rows, value_size), result)


def _softmax(scores: torch.Tensor, scale: float, varying: bool, block_k: int) -> _Split | None:
    """In place, on [batches, rows, keys]. It gives the rows' terms, if it could store them in the same pass."""
    rows, count = math.prod(scores.shape[:-1]), scores.shape[-1]
    if varying or count > _TILE:
        (_softmax_any_rows if varying else _softmax_rows)[(rows,)](scores, count, scale, num_warps=2)
        return None
    padded = _cdiv(count, block_k) * block_k
    width = 1 << (padded - 1).bit_length()
    terms = scores.new_empty((rows, 2 * padded), dtype=torch.float16)
    statistics = scores.new_empty((_STATISTICS, rows), dtype=torch.int32)
    _split_softmax[(_cdiv(rows, _TILE // width),)](
        scores, statistics, terms, rows, count, scale, _TILE // width, width, block_k
    )
    return _Split(terms, statistics, rows, scores.shape[1])


def _taken(tensor: Any, views: Sequence[list[Any]]) -> torch.Tensor:
    for name, *arguments in views:
        tensor = tensor[arguments[0]] if name == "getitem" else getattr(torch.ops.aten, name)(tensor, *arguments)
    return tensor
