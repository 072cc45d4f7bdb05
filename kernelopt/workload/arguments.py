"""Finding the tensors among a call's arguments, wherever they are kept. A NumPy array counts as one."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from kernelopt.compiler.internals import pytree


def as_tensor(value: Any) -> torch.Tensor | None:
    """A tensor itself, or one that shares a writable array's memory."""
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, numpy.ndarray) or not value.flags.writeable:
        return None
    try:
        return torch.from_numpy(value)
    except (TypeError, ValueError):  # text, objects, or strides that torch cannot express
        return None


def fields_of(value: Any) -> dict[str, Any]:
    """The attributes of an object that only holds data."""
    if callable(value) or isinstance(value, types.ModuleType | enum.Enum):
        return {}
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def _data_in(value: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor | numpy.ndarray):
            yield leaf
        elif id(leaf) not in outer and (inside := leaf if isinstance(leaf, Mapping) else fields_of(leaf)):
            yield from _data_in(list(inside.values()), (*outer, id(leaf)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [tensor for data in _data_in(value) if (tensor := as_tensor(data)) is not None]


def attributes_of(value: Any, path: str = "", outer: tuple[int, ...] = ()) -> dict[str, Any]:
    """By path, the plain values and the ids of the tensors inside those objects that hold tensors."""
    found: dict[str, Any] = {}
    for keys, leaf in pytree.tree_flatten_with_path(value)[0]:
        own = path + pytree.keystr(keys) if path else type(leaf).__name__
        if path and isinstance(leaf, torch.Tensor | bool | int | float | str | None):
            found[own] = id(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf)
        elif id(leaf) not in outer and not isinstance(leaf, torch.Tensor | Mapping) and tensors_in(leaf):
            for name, field in fields_of(leaf).items():
                found |= attributes_of(field, f"{own}.{name}", (*outer, id(leaf)))
    return found


def converted(value: Any, convert: Callable[[int, torch.Tensor], torch.Tensor]) -> Any:
    """The same structure round other tensors. `convert` is told each one's place in `tensors_in(value)`."""
    found = [(data, tensor) for data in _data_in(value) if (tensor := as_tensor(data)) is not None]
    new: dict[int, Any] = {}
    for index, (data, tensor) in enumerate(found):
        if id(data) not in new:
            result = convert(index, tensor)
            new[id(data)] = data if result is tensor else result if data is tensor else result.numpy()
    return _replaced(value, new)


def unshared(value: Any) -> Any:
    """With copies of the arrays, and of the tensors inside objects, which the user's code may hand out again."""
    new = {id(leaf): leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)}
    for data in _data_in(value):
        if id(data) not in new:
            new[id(data)] = data.detach().clone() if isinstance(data, torch.Tensor) else data.copy(order="K")
    return _replaced(value, new)


def _replaced(value: Any, new: dict[int, Any]) -> Any:
    def replace(leaf: Any) -> Any:
        if id(leaf) in new:
            return new[id(leaf)]
        if all(new.get(id(data), data) is data for data in _data_in(leaf)):
            return leaf
        if isinstance(leaf, types.MappingProxyType):  # which cannot be copied
            return types.MappingProxyType(_replaced(dict(leaf), new))
        return copy.deepcopy(leaf, dict(new))

    return pytree.tree_map(replace, value)
