"""A product with a diagonal matrix, as a scale."""

import math

import torch


def diagonal_scale(diagonal: torch.Tensor, matrix: torch.Tensor, *, left: bool) -> torch.Tensor:
    scaled = diagonal.reshape(*matrix.shape[:-2], -1).unsqueeze(-1 if left else -2) * matrix
    # The product's zeros turn an infinity or a NaN into NaN for the rest of its column, or row.
    odd = (~matrix.isfinite()).int()
    return torch.where(odd.sum(-2 if left else -1, keepdim=True, dtype=torch.int32) > odd, math.nan, scaled)
