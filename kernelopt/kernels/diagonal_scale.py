"""A product with a diagonal matrix, as a scale."""

import torch


def diagonal_scale(diagonal: torch.Tensor, matrix: torch.Tensor, *, left: bool) -> torch.Tensor:
    return diagonal.reshape(*matrix.shape[:-2], -1).unsqueeze(-1 if left else -2) * matrix
