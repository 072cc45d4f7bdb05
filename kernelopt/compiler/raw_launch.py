"""One recorded Triton launch, with slots in place of its tensors, and the barest call that repeats it."""

import copy
import ctypes
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards

from kernelopt.compiler.internals import span_of

Call = tuple[Callable[..., Any], Sequence[Any]]  # a function and its arguments
signature_of = functools.cache(inspect.signature)
_PLAIN = frozenset({int, bool, float, str, type(None)})


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device, as Inductor's wrappers call it."""
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu


class Pointer(NamedTuple):
    """A tensor argument, as so many bytes past the start of a slot."""

    slot: int
    offset: int
    dtype: torch.dtype
    nbytes: int  # from its first element to its last

    @classmethod
    def to(cls, tensor: torch.Tensor, slot: int, offset: int) -> "Pointer":
        return cls(slot, offset, tensor.dtype, span_of(tensor) * tensor.element_size())


class _Address(int):
    """Triton's launcher takes an integer for a pointer, but asks a descriptor's tensor for its address."""

    def data_ptr(self) -> int:
        return int(self)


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

    @functools.cached_property
    def _places(self) -> tuple[list[tuple[int, int, int]], list[int]]:
        """Of the pointers, with their slots and offsets, and of the arguments that may hold some."""
        numbered = list(enumerate(self.arguments))
        pointers = [(place, each.slot, each.offset) for place, each in numbered if type(each) is Pointer]
        return pointers, [place for place, each in numbered if type(each) is not Pointer and _holds_others(each)]

    def bound(self, addresses: Sequence[int], stream: int) -> Call:
        """For a detached launch whose slots start at these addresses."""
        if not (compiled := self.compiled):
            return self.kernel[self.grid], mapped(self.arguments, Pointer, functools.partial(_tensor, addresses))
        arguments, (pointers, nested) = list(self.arguments), self._places
        for place, slot, offset in pointers:
            arguments[place] = addresses[slot] + offset
        for place in nested:
            arguments[place] = mapped(
                arguments[place], Pointer, lambda each: _Address(addresses[each.slot] + each.offset)
            )
        hooks = None, None, None
        return compiled.run, (*self.grid, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)


def _tensor(addresses: Sequence[int], pointer: Pointer) -> torch.Tensor:
    memory = (ctypes.c_char * pointer.nbytes).from_address(addresses[pointer.slot] + pointer.offset)
    return torch.frombuffer(memory, dtype=pointer.dtype)


def _holds_others(value: Any) -> bool:
    return isinstance(value, tuple) or type(value).__name__ == "TensorDescriptor"  # Triton may not be installed


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The argument with `change` applied to each `kind` in it, inside tuples and tensor descriptors too."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        items = [item if type(item) in _PLAIN else mapped(item, kind, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if not _holds_others(value):
        return value
    descriptor = object.__new__(type(value))
    base, shape, strides = mapped((value.base, tuple(value.shape), tuple(value.strides)), kind, change)
    vars(descriptor).update(vars(value), base=base, shape=shape, strides=strides)
    return descriptor


def native(launcher: Any, arguments: Sequence[Any]) -> Call:
    """The call of C in which `launcher(*arguments)` would end, with its TMA descriptors encoded.

    Triton's Python before it costs several times as much. That stays where it also allocates scratch memory.
    """
    needs_scratch = any(getattr(launcher, f"{kind}_scratch_size", 1) for kind in ("global", "profile"))
    if needs_scratch or not hasattr(launcher, "launch"):
        return launcher, arguments
    reached: list[tuple[Any, ...]] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *final: reached.append(final)
    spy(*arguments)
    function = launcher.launch
    if isinstance(function, types.FunctionType) and "launcher" in (names := function.__code__.co_freevars):
        cells = dict(zip(names, function.__closure__ or (), strict=True))
        spied = cells | {"launcher": types.CellType(spy.launch)}
        types.FunctionType(function.__code__, function.__globals__, closure=tuple(spied.values()))(*reached[0])
        function = cells["launcher"].cell_contents
    return function, reached[-1]
