"""One recorded Triton launch, with slots in place of its tensors."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelopt.compiler.internals import span_of

signature_of = functools.cache(inspect.signature)
_PLAIN = frozenset({int, bool, float, str, type(None)})


class Pointer(NamedTuple):
    """A tensor argument, as so many bytes past the start of a slot."""

    slot: int
    offset: int
    dtype: torch.dtype
    nbytes: int  # from its first element to its last

    @classmethod
    def to(cls, tensor: torch.Tensor, slot: int, offset: int) -> "Pointer":
        return cls(slot, offset, tensor.dtype, span_of(tensor) * tensor.element_size())


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any
    compiled: Any  # None under Triton's interpreter
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]

    @property
    def constants(self) -> tuple[Any, ...]:
        """The arguments whose values the kernel is compiled for."""
        pairs = zip(signature_of(self.kernel.fn).parameters.values(), self.arguments, strict=True)
        return tuple(value for parameter, value in pairs if "constexpr" in str(parameter.annotation))

    def detached(self, pointer: Callable[[torch.Tensor], Pointer]) -> "Launch":
        """The same launch, holding no tensor."""
        return dataclasses.replace(self, arguments=mapped(self.arguments, torch.Tensor, pointer))

    def interpret(self, grid: tuple[int, ...], *arguments: Any) -> None:
        self.kernel[grid](*arguments)


def is_descriptor(value: Any) -> bool:
    return type(value).__name__ == "TensorDescriptor"  # Triton may not be installed


def described(descriptor: Any, base: Any, shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The descriptor of another tensor, without the checks of its constructor."""
    other = object.__new__(type(descriptor))
    vars(other).update(vars(descriptor), base=base, shape=shape, strides=strides)
    return other


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The argument with `change` applied to each `kind` in it, inside tuples and tensor descriptors too."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        items = [item if type(item) in _PLAIN else mapped(item, kind, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if is_descriptor(value):
        return described(value, *mapped((value.base, tuple(value.shape), tuple(value.strides)), kind, change))
    return value
