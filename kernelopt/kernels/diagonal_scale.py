"""A product with a diagonal matrix, as a scale."""

import math

import torch


def diagonal_scale(
    diagonal: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None, *, left: bool
) -> torch.Tensor:
    """`diagonal` holds one diagonal, or one for each matrix."""
    size = diagonal.shape[-1]
    batch = matrix.shape[:-2] if diagonal.numel() > size else ()
    scaled = diagonal.reshape(*batch, size).unsqueeze(-1 if left else -2) * matrix
    # The product's zeros turn an infinity or a NaN into NaN for the rest of its column, or row.
    odd = (~matrix.isfinite()).int()
    product = torch.where(odd.sum(-2 if left else -1, keepdim=True, dtype=torch.int32) > odd, math.nan, scaled)
    return product if bias is None else product + bias
