"""Attention through PyTorch's fused kernels, with a causal flag, grouped heads and a mask of one row as arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kernelopt.kernels.tiled_attention import _viewed, attention_inputs, mend_causal


def vendor_attention(
    *tensors: torch.Tensor, operands: list[list[Any]], scale: float, causal: bool = False,
    mask: list[Any] | None = None, fill: float | None = None, overwrites: bool = False, by_query: bool = False,
    result: Sequence[list[Any]] = (), varying: bool = False,
) -> torch.Tensor:  # fmt: skip
    """The arguments are those of `tiled_attention`. A mask must be one row, without `causal` or `varying`."""
    query, key, value = (_viewed(tensors[slot], views) for slot, *views in operands)
    bias = None
    if mask:
        row = tensors[mask[0]][(None,) * (4 - tensors[mask[0]].ndim)][:, :, -1:]
        bias = torch.where(row if mask[1] else ~row, 0.0, -math.inf if fill is None else fill).to(query.dtype)
    if varying and query.is_cuda:  # PyTorch may choose cuDNN, which builds a plan for each new shape
        out = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[0]
    else:
        is_grouped = bool(key.shape[1] != query.shape[1])
        out = F.scaled_dot_product_attention(query, key, value, bias, 0.0, causal, scale=scale, enable_gqa=is_grouped)
    if causal and not overwrites:  # the flag stands for a mask, under which the model reads the hidden keys
        out = mend_causal(query, key, value, out, scale, fill, varying)
    return _viewed(out, result)


vendor_attention_inputs = attention_inputs
