"""A mean over a matrix product, computed by summing the operands first.

The tensors, `steps`, `geometry` and `view` are those of `folded_layers`. Each file stands alone, since an edit holds
the text of only one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

Parts = list[list[Any]]  # a dimension split into `[size, is_summed]`, from the outermost part
_LEAST_IN_BLOCK, _MOST_IN_BLOCK = 8, 64
_MOST_OCTAVES = 150  # from 1, as in float32


def summed_product(
    *tensors: torch.Tensor,
    steps: list[list[Any]],
    geometry: dict[str, Any],
    view: dict[str, list[int]],
    parts: list[Parts],
) -> torch.Tensor:
    """The mean of `scale * (x @ weight) + shift` over `parts` of its batch, its rows and its channels.

    The model never forms these sums and products. In a far wider type, none of them overflows or underflows.
    """
    dtype, (batch, rows, channels) = tensors[0].dtype, parts
    x, weight = (tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors[:2])
    if geometry["flipped"]:
        x, weight = x.mT, weight.mT
    scale, shift = _scale_and_shift(tensors, steps)
    if isinstance(scale, torch.Tensor):
        scale = scale - (scale - scale)  # NaN for an infinite one, whose result would turn on every term's sign
    if _count(channels) > 1 and _varies(scale):
        weight, scale = weight * scale, 1.0
    if _varies(shift):
        shift = _mean(shift, {0: channels})
    shared = weight.shape[0] == 1
    left = _means(x, {1: rows} | ({0: batch} if shared else {}))
    total = _product(left, _means(weight, {2: channels}))
    total = (total if shared else _mean(total, {0: batch})) * scale + shift
    return total.to(dtype).reshape(view["sizes"]).permute(view["order"]).reshape(view["shape"])


def summed_product_holds(*tensors: torch.Tensor, steps: list[list[Any]], **_: Any) -> list[Any]:
    """The factor is finite. A float64 model has no wider type, so its values must be far from their type's limits."""
    scale = _scale_and_shift(tensors, steps)[0]
    sizes = [tensor.abs() for tensor in tensors if tensor.dtype == torch.float64]
    moderate = [((each == 0) | ~each.isfinite() | (each.log2().abs() < _MOST_OCTAVES)).all() for each in sizes]
    return moderate + ([scale.isfinite().all()] if isinstance(scale, torch.Tensor) else [])


def _means(tensor: torch.Tensor, summed: dict[int, Parts]) -> list[torch.Tensor]:
    """The means along these dimensions and, if there are any, a twin with zeros where the terms differ in sign.

    An infinity that meets such terms gives `inf - inf` in the model. Against the twin it gives `inf * 0`.
    """
    mean = _mean(tensor, summed)
    if (count := math.prod(map(_count, summed.values()))) == 1:
        return [mean]
    signs = _sum(tensor.sign(), summed, torch.float32 if count <= 2**24 else torch.float64)
    return [mean, torch.where(signs.abs() == count, mean, 0)]


def _mean(tensor: torch.Tensor, summed: dict[int, Parts]) -> torch.Tensor:
    count = math.prod(map(_count, summed.values()))
    return _sum(tensor, summed, torch.float64) / count if count > 1 else tensor.double()


def _product(left: list[torch.Tensor], right: list[torch.Tensor]) -> torch.Tensor:
    """The product of the first of each, with NaN wherever a twin's product has one."""
    if right[0].shape[-1] == 1:  # a reduction does it, which Inductor can fuse
        return _with_nans(*(x * weight.mT for x in left for weight in right)).sum(-1, keepdim=True)
    x, weight = (torch.cat(side, dim) if side[1:] else side[0] for side, dim in ((left, 1), (right, 2)))
    whole = x @ (weight[0] if weight.shape[0] == 1 else weight)
    return _with_nans(*(block for rows in whole.chunk(len(left), 1) for block in rows.chunk(len(right), 2)))


def _with_nans(result: torch.Tensor, *twins: torch.Tensor) -> torch.Tensor:
    for twin in twins:
        result = torch.where(twin != twin, twin, result)  # on a CPU, Inductor's isnan is not vectorized
    return result


def _sum(tensor: torch.Tensor, summed: dict[int, Parts], dtype: torch.dtype) -> torch.Tensor:
    for dim, parts in summed.items():
        if _count(parts) > 1:
            dims = [dim + place for place, (_, is_summed) in enumerate(parts) if is_summed]
            split = _in_blocks(tensor.unflatten(dim, [size for size, _ in parts]), dims[-1], dtype)
            tensor = split.sum(dims, keepdim=True, dtype=dtype).flatten(dim, dim + len(parts) - 1)
    return tensor


def _in_blocks(tensor: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """Partial sums along an outer dimension. On a CPU, Inductor would walk its whole length for every few columns."""
    size, stride = tensor.shape[dim], tensor.stride(dim)
    if tensor.device.type != "cpu" or not (isinstance(size, int) and isinstance(stride, int)) or stride <= 1:
        return tensor
    block = math.gcd(size, _MOST_IN_BLOCK)
    if not _LEAST_IN_BLOCK <= block < size:
        return tensor
    # With this dimension first, the partial sums are laid out as the terms are, and eager's sum is vectorized.
    return tensor.movedim(dim, 0).unflatten(0, (-1, block)).sum(1, dtype=dtype).movedim(0, dim)


def _count(parts: Parts) -> int:
    return math.prod(size for size, is_summed in parts if is_summed)


def _varies(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _scale_and_shift(tensors: Sequence[torch.Tensor], steps: list[list[Any]]) -> tuple[Any, Any]:
    """Each stays a Python number until a tensor enters it."""
    scale: Any = 1.0
    shift: Any = 0.0
    for kind, slot, number in steps:
        value = number if slot is None else tensors[slot].double().reshape([-1] if tensors[slot].ndim else [])
        if kind == "add":
            shift = shift + (value if slot is None or number == 1 else number * value)
        elif kind == "mul":
            scale, shift = scale * value, shift * value
        else:
            divisor = value if kind == "div" else torch.sqrt(value + number)
            scale, shift = scale / divisor, shift / divisor
    return scale, shift
