"""Attention through PyTorch's fused kernels, with the written-out form's results on fully masked rows."""

import math
from typing import Any

import torch
import torch.nn.functional as F

_ABSORBING = -1e30  # adding a score to this changes nothing, even in float64


def attention(
    *tensors: torch.Tensor, slots: list[int], batch: list[int], scale: float, masks: list[list[Any]], shape: list[int]
) -> torch.Tensor:
    """`slots` index Q, the transposed K, and V. A mask is `["add", slot, factor]` or `["fill", slot, value]`.

    A value of None is -inf.
    """
    query, keys, value = (tensors[slot] for slot in slots)
    query, key, value = (_rows(part.reshape(*batch, *part.shape[-2:])) for part in (query, keys.mT, value))
    if not masks:
        return F.scaled_dot_product_attention(query, key, value, scale=scale).reshape(shape)
    bias = query.new_zeros(1, 1, 1, key.shape[-2])
    for kind, slot, number in masks:
        if kind == "add":
            bias = bias + tensors[slot] * number
        else:
            bias = torch.where(tensors[slot], -math.inf if number is None else number, bias)
    top = bias.amax(-1, keepdim=True)
    if any(number is not None for _, _, number in masks):
        # Where the mask absorbs a whole row's scores, it alone decides. Left so low, it would overflow in the kernel.
        absorbed = (top.float() <= _ABSORBING) & (top > -math.inf)
        query, bias = _rows(torch.where(absorbed, 0, query)), torch.where(absorbed, bias - top, bias)
    result = F.scaled_dot_product_attention(query, key, value, _rows(bias), scale=scale)
    # A softmax over nothing but -inf is NaN, where the fused kernels give zeros.
    return torch.where(top == -math.inf, math.nan, result).reshape(shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """The fused kernels need a unit stride in the last dimension."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
