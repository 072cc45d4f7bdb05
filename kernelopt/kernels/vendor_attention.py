"""Attention through PyTorch's fused kernels, with a causal flag, grouped heads and a mask of one row as arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

_UNREACHABLE = -1e30  # a fill that only a score near the limit of fp32 could make up for


def attention(
    *tensors: torch.Tensor, operands: list[list[Any]], scale: float, causal: bool = False,
    mask: list[Any] | None = None, fill: float | None = None, overwrites: bool = False, by_query: bool = False,
    result: Sequence[list[Any]] = (), varying: bool = False,
) -> torch.Tensor:  # fmt: skip
    """The arguments are those of `tiled_attention`. A mask must be one row, without `causal` or `varying`."""
    query, key, value = (_viewed(tensors[slot], views) for slot, *views in operands)
    bias, fill = None, -math.inf if fill is None else fill
    if mask:
        row = tensors[mask[0]][(None,) * (4 - tensors[mask[0]].ndim)][:, :, -1:]
        bias = torch.where(row if mask[1] else ~row, 0.0, fill).to(query.dtype)
    elif causal and fill > _UNREACHABLE:
        # cuDNN is given -65504 for a hidden key. One that is not finite outweighs that, and spoils the whole head.
        value = torch.where(key.isfinite().all(3, keepdim=True).all(2, keepdim=True), value, math.nan)
    if varying and query.is_cuda:  # PyTorch may choose cuDNN, which builds a plan for each new shape
        out = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[0]
    else:
        is_grouped = bool(key.shape[1] != query.shape[1])
        out = F.scaled_dot_product_attention(query, key, value, bias, 0.0, causal, scale=scale, enable_gqa=is_grouped)
    return _viewed(out, result)


def _viewed(tensor: Any, views: Sequence[list[Any]]) -> torch.Tensor:
    for name, *arguments in views:
        tensor = tensor[arguments[0]] if name == "getitem" else getattr(torch.ops.aten, name)(tensor, *arguments)
    return tensor
