"""A mean over a matrix product, computed by summing the operands first.

The tensors, `steps`, `geometry` and `view` are those of `folded_layers`. Each file stands alone, since an edit holds
the text of only one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

Parts = list[list[Any]]  # a dimension split into `[size, is_summed]`, from the outermost part


def summed_product(
    *tensors: torch.Tensor,
    steps: list[list[Any]],
    geometry: dict[str, Any],
    view: dict[str, list[int]],
    parts: list[Parts],
) -> torch.Tensor:
    """The mean of `scale * (x @ weight) + shift` over `parts` of its batch, its rows and its channels."""
    dtype, (batch, rows, channels) = tensors[0].dtype, parts
    wide = torch.promote_types(dtype, torch.float32)  # a sum can overflow half precision, though the mean does not
    x, weight = (tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors[:2])
    if geometry["flipped"]:
        x, weight = x.mT, weight.mT
    scale, shift = _scale_and_shift(tensors, steps, wide)
    if _count(channels) > 1 and _varies(scale):
        weight, scale = weight * scale, 1.0
    if _varies(shift):
        shift = _sum(shift, 0, channels, wide) / _count(channels)
    x, weight = _sum(x, 1, rows, wide), _sum(weight, 2, channels, wide).to(wide)
    if len(weight) == 1:
        total = _product(_sum(x, 0, batch, wide).to(wide), weight[0])
    else:
        total = _sum(_product(x.to(wide), weight), 0, batch, wide)
    total = total * (scale / _count([*batch, *rows, *channels]))
    # Summing first loses the `inf - inf` of the original, and a later op could make an infinity finite.
    total = torch.where(total.isinf(), math.nan, total) + shift
    return total.to(dtype).reshape(view["sizes"]).permute(view["order"]).reshape(view["shape"])


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With one channel left, a reduction does it, which Inductor can fuse."""
    return (x * weight.mT).sum(-1, keepdim=True) if weight.shape[-1] == 1 else x @ weight


def _sum(tensor: torch.Tensor, dim: int, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    if _count(parts) == 1:
        return tensor
    dims = [dim + place for place, (_, is_summed) in enumerate(parts) if is_summed]
    split = tensor.unflatten(dim, [size for size, _ in parts])
    return split.sum(dims, keepdim=True, dtype=dtype).flatten(dim, dim + len(parts) - 1)


def _count(parts: Parts) -> int:
    return math.prod(size for size, is_summed in parts if is_summed)


def _varies(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _scale_and_shift(tensors: Sequence[torch.Tensor], steps: list[list[Any]], dtype: torch.dtype) -> tuple[Any, Any]:
    """Each stays a Python number until a tensor enters it."""
    scale: Any = 1.0
    shift: Any = 0.0
    for kind, slot, number in steps:
        value = number if slot is None else tensors[slot].to(dtype).reshape([-1] if tensors[slot].ndim else [])
        if kind == "add":
            shift = shift + (value if slot is None or number == 1 else number * value)
        elif kind == "mul":
            scale, shift = scale * value, shift * value
        else:
            divisor = value if kind == "div" else torch.sqrt(value + number)
            scale, shift = scale / divisor, shift / divisor
    return scale, shift
