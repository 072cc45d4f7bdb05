"""A sum over a matrix product, computed by summing the operands first."""

import math

import torch


def summed_product(
    a: torch.Tensor,
    b: torch.Tensor,
    *biases: torch.Tensor,
    rows: list[int],
    dims: list[int],
    scale: float,
    bias_scales: list[float],
    order: list[int],
    shape: list[int],
) -> torch.Tensor:
    """Sum `scale * (a @ b) + the scaled biases`, viewed as `[*rows, columns]`, over `dims`.

    The dimensions that remain are permuted by `order`, and then given `shape`.
    """
    dtype, columns = a.dtype, b.shape[1]
    wide = torch.promote_types(dtype, torch.float32)
    row_dims = [dim for dim in dims if dim < len(rows)]
    a = a.reshape(*rows, -1)
    if row_dims:
        a = a.sum(row_dims, dtype=wide)
    offsets = [bias.reshape(-1).expand(columns).to(wide) for bias in biases]
    if len(rows) in dims:
        total = (a.to(wide) * b.sum(1, dtype=wide)).sum(-1)
        offsets = [offset.sum() for offset in offsets]
    else:
        total = a @ b.to(wide)  # a sum of many rows can overflow half precision, though their mean does not
    total = total * scale
    # Summing first loses the `inf - inf` of the original, and a later op could make an infinity finite.
    total = torch.where(total.isinf(), math.nan, total)
    repeats = math.prod(rows[dim] for dim in row_dims)
    for offset, factor in zip(offsets, bias_scales, strict=True):
        total = total + offset * (factor * repeats)
    return total.to(dtype).permute(order).reshape(shape)
