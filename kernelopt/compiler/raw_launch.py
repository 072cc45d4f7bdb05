"""One recorded Triton launch, with slots in place of its tensors, and the barest call that repeats it."""

import copy
import ctypes
import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards

from kernelopt.compiler.internals import span_of

Call = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device, as Inductor's wrappers call it."""
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A tensor argument, as so many bytes past the start of a slot."""

    slot: int
    offset: int
    dtype: torch.dtype
    nbytes: int  # from its first element to its last

    @classmethod
    def to(cls, tensor: torch.Tensor, slot: int, offset: int) -> "Pointer":
        return cls(slot, offset, tensor.dtype, span_of(tensor) * tensor.element_size())


class _Address(NamedTuple):
    """All that Triton's launcher reads of a descriptor's tensor."""

    value: int

    def data_ptr(self) -> int:
        return self.value


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any
    compiled: Any  # None under Triton's interpreter
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]

    def detached(self, pointer: Callable[[torch.Tensor], Pointer]) -> "Launch":
        """The same launch, holding no tensor."""
        return dataclasses.replace(self, arguments=_mapped(self.arguments, torch.Tensor, pointer))

    def bound(self, addresses: Sequence[int], stream: int) -> Call:
        """For a detached launch whose slots start at these addresses."""

        def value(pointer: Pointer) -> Any:
            address = addresses[pointer.slot] + pointer.offset
            if self.compiled:
                return address
            return torch.frombuffer((ctypes.c_char * pointer.nbytes).from_address(address), dtype=pointer.dtype)

        arguments, compiled = _mapped(self.arguments, Pointer, value), self.compiled
        if not compiled:
            return self.kernel[self.grid], arguments
        hooks = None, None, None
        return _native(
            compiled.run, (*self.grid, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)
        )


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The argument with `change` applied to each `kind` in it, inside tuples and tensor descriptors too."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # a CPU build of torch may come without Triton

    if isinstance(value, kind):
        return change(value)
    if isinstance(value, TensorDescriptor):
        descriptor, base = copy.copy(value), change(value.base)
        descriptor.base = _Address(base) if isinstance(base, int) else base
        return descriptor
    if isinstance(value, tuple):
        items = [_mapped(item, kind, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def _native(launcher: Any, arguments: tuple[Any, ...]) -> Call:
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
