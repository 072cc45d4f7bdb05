"""Attention on a CPU through PyTorch's fused kernel, with the results of the written-out form on any data.

The fused kernel can only add a mask, where the model may overwrite a score. Rows for which that could matter, and
rows with a value that is not finite, are computed again as the model wrote them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

_LARGEST = 1e30  # of a score or a row's bias; the fused kernel could overflow above it
_NEGLIGIBLE = 1000.0  # a score this far under its row's largest gets a weight of zero, even in float64


def attention(
    *tensors: torch.Tensor, slots: list[int], batch: list[int], scale: float, masks: list[list[Any]], shape: list[int]
) -> torch.Tensor:
    """`slots` index Q, the transposed K, and V. A mask is `["add", slot, factor]` or `["fill", slot, value]`.

    A value of None is -inf.
    """
    query, keys, value = (tensors[slot] for slot in slots)
    query, key, value = (_rows(part.reshape(*batch, *part.shape[-2:])) for part in (query, keys.mT, value))
    bias = query.new_zeros(1, 1, 1, key.shape[-2])
    filled = torch.zeros_like(bias, dtype=torch.bool)
    for kind, slot, number in masks:
        if kind == "add":
            bias = bias + tensors[slot] * number
        else:
            bias = torch.where(tensors[slot], -math.inf if number is None else number, bias)
            filled = filled | tensors[slot]
    top = bias.amax(-1).double()
    room = torch.where(top.abs() < _LARGEST, top - torch.where(filled, bias, -math.inf).amax(-1), 0)
    wide = torch.promote_types(query.dtype, torch.float32)
    query_norms, key_norms = (torch.linalg.vector_norm(part, dim=-1, dtype=wide) for part in (query, key))
    bound = query_norms * key_norms.amax(-1, keepdim=True)
    safe = (bound * max(scale, 1) < _LARGEST) & (2 * scale * bound + _NEGLIGIBLE < room)
    return torch.ops.checked.attention(query, key, value, _rows(bias), filled, safe, scale).reshape(shape)


def _checked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, filled: torch.Tensor,
    safe: torch.Tensor, scale: float,
) -> torch.Tensor:  # fmt: skip
    result = _by_query(F.scaled_dot_product_attention(query, key, value, bias, scale=scale))
    doubtful = ~(safe & result.sum(-1).isfinite())
    bias, filled = (each.expand(*safe.shape, -1) for each in (bias, filled))
    for sample, head in doubtful.any(-1).nonzero().tolist():
        rows = sample, head, doubtful[sample, head]
        scores = torch.where(filled[rows], bias[rows], query[rows] @ key[sample, head].T * scale + bias[rows])
        result[rows] = scores.softmax(-1) @ value[sample, head]
    return result


def _by_query(result: torch.Tensor) -> torch.Tensor:
    """Laid out as the fused kernel leaves it, with each query's heads side by side."""
    return result.transpose(1, 2).contiguous().transpose(1, 2)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """The fused kernel needs a unit stride in the last dimension."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


# An op of its own, since traced code cannot branch on values. Each edit that holds this file runs these lines.
if not hasattr(torch.ops.checked, "attention"):
    torch.library.define(
        "checked::attention",
        "(Tensor query, Tensor key, Tensor value, Tensor bias, Tensor filled, Tensor safe, float scale) -> Tensor",
        tags=[torch.Tag.needs_exact_strides],
    )
    torch.library.impl("checked::attention", "default", _checked)
    torch.library.register_fake(
        "checked::attention",
        lambda query, _, value, *rest: _by_query(query.new_empty(*query.shape[:3], value.shape[3])),
    )
