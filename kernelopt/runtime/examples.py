"""Between a call's arguments and an `Example` of them: describing a call, making one, and giving it other sizes."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import reduce
from typing import Any

import torch

from kernelopt.compiler.capture import tensor_type
from kernelopt.errors import InputError
from kernelopt.ir.interface import Constant, Container, Example, Input, Opaque, Sizes, TensorInput

Call = tuple[tuple[Any, ...], dict[str, Any]]


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and all(type(key) in (int, str) for key in value)


def mapped(value: Any, change: Callable[[torch.Tensor], Any] = lambda tensor: tensor) -> Any:
    """New lists, tuples and mappings of the same types, round what `change` makes of each tensor."""
    if is_strided(value):
        return change(value)
    if isinstance(value, list | tuple):
        items = [mapped(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if not is_mapping(value):
        return value
    entries = {key: mapped(item, change) for key, item in value.items()}
    if not isinstance(value, MutableMapping):
        return type(value)(entries)
    own = copy.copy(value)
    for key, item in entries.items():
        own[key] = item
    return own


def example_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
    return Example(tuple(map(_described, args)), {name: _described(value) for name, value in kwargs.items()})


def _described(value: Any) -> Input:
    kind = f"{type(value).__module__}:{type(value).__qualname__}"
    if is_strided(value):
        first = value[(0,) * value.ndim].item() if value.numel() and not value.is_floating_point() else 1
        return TensorInput(tensor_type(value), first.real)
    if isinstance(value, list | tuple):
        return Container(kind, tuple(map(_described, value)))
    if is_mapping(value):
        return Container(kind, tuple(map(_described, value.values())), tuple(value))
    if isinstance(value, float) and not math.isfinite(value):  # which JSON cannot hold
        return Opaque(repr(float(value)))
    plain = next((base(value) for base in (bool, int, float) if isinstance(value, base)), value)
    return Constant(str.__str__(plain) if isinstance(plain, str) else plain) if is_scalar(plain) else Opaque(kind)


def is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None)


def pairs(node: Input, value: Any) -> Iterator[tuple[Input, Any]]:
    """The leaves of an example's argument, each with what stands in its place. Containers that differ are leaves."""
    if isinstance(node, Container):
        if node.keys is None and isinstance(value, list | tuple) and len(value) == len(node.items):
            items = list(value)
        elif node.keys is not None and isinstance(value, Mapping) and set(value) == set(node.keys):
            items = [value[key] for key in node.keys]
        else:
            yield node, value
            return
        for inner, item in zip(node.items, items, strict=True):
            yield from pairs(inner, item)
    else:
        yield node, value


def is_like(node: Input, value: Any) -> bool:
    """For a leaf that is no tensor."""
    own = _described(value)
    return own == node and type(getattr(own, "value", None)) is type(getattr(node, "value", None))


def tensors_of(example: Example, call: Call) -> list[tuple[TensorInput, torch.Tensor]]:
    """The tensors of a call that is spelt as the example is."""
    arguments = [*zip(example.args, call[0], strict=True), *((node, call[1][n]) for n, node in example.kwargs.items())]
    return [pair for argument in arguments for pair in pairs(*argument) if isinstance(pair[0], TensorInput)]  # type: ignore[misc]


def strides_at(tensor: TensorInput, shape: Sequence[int]) -> tuple[int, ...]:
    """The example's own. Where sizes vary, those of a packed tensor with its dimensions in the example's order."""
    like = tensor.like
    if not tensor.axes:
        return like.strides
    has_order = 0 not in like.strides and sum(size > 1 for size in like.shape) > 1
    order = sorted(range(len(shape)), key=lambda dim: -like.strides[dim] * has_order)
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def laid_out(values: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with these strides. Along a stride of 0 it holds the first values."""
    own = tuple(slice(None if stride else 1) for stride in strides)
    tensor = values.new_empty_strided(values.shape, strides)
    tensor[own].copy_(values[own])
    return tensor


def plain_alias(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The same memory as a tensor that is no view and no inference tensor, unless that would lose something of it."""
    has_more = vars(tensor) or tensor.requires_grad or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized
    if has_more or type(tensor) is not torch.Tensor:
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, strides)


def resized(tensor: TensorInput, values: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    """The values, cut or repeated to these sizes."""
    shape = tensor.shape_at(sizes)
    for dim in (axis.dim for axis in tensor.axes):
        values = values.index_select(dim, torch.arange(shape[dim], device=values.device) % values.shape[dim])
    return laid_out(values, strides_at(tensor, shape))


def inputs_like(example: Example, sizes: Sizes, device: torch.device | str) -> Call:
    """Arguments that the model can take, each filled with one value. `device` is for tensors of its kind."""
    device = torch.device(device)

    def made(node: Input) -> Any:
        if isinstance(node, TensorInput):
            like, shape = node.like, node.shape_at(sizes)
            place = device if device.type == like.device else like.device
            values = torch.full((), node.fill, dtype=getattr(torch, like.dtype), device=place)
            return laid_out(values.expand(shape), strides_at(node, shape))
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Opaque):
            raise InputError(f"An input of the type {node.kind} cannot be made up. Pass the arguments of one call too.")
        module, _, name = node.kind.partition(":")
        items = [made(item) for item in node.items]
        kind: Any = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
        if node.keys is None:
            return kind._make(items) if hasattr(kind, "_make") else list(items) if kind is list else tuple(items)
        is_known = isinstance(kind, type) and issubclass(kind, Mapping)
        return (kind if is_known else dict)(dict(zip(node.keys, items, strict=True)))

    return tuple(map(made, example.args)), {name: made(node) for name, node in example.kwargs.items()}
