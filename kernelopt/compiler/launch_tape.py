"""Replaying a function's allocations and Triton launches, without its Python or Triton's argument checks.

Unlike a CUDA graph, a tape is bound to no address, so nothing is copied in or out.
"""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelopt.compiler.configurations import ACTIVE

Tensors = list[torch.Tensor]
Function = Callable[..., Tensors]
_Fill = Callable[[Tensors], Any]  # an argument or a result, from the call's inputs and then its buffers

_aten = torch.ops.aten
_EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_ZEROS = (_aten.zeros, _aten.zeros_like, _aten.new_zeros)
_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that is no multiple of this
_RECORDING = threading.RLock()


class _Untapeable(Exception):
    """The function does something that a tape cannot repeat."""


class _Buffer(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    zeroed: bool


class _Launch(NamedTuple):
    start: Callable[..., Any]
    arguments: list[Any]
    holes: list[tuple[int, _Fill]]


@dataclasses.dataclass(frozen=True)
class _Tape:
    buffers: list[_Buffer]
    launches: list[_Launch]
    results: list[_Fill]

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        tensors = list(inputs)
        for shape, strides, dtype, device, zeroed in self.buffers:
            buffer = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            tensors.append(buffer.zero_() if zeroed else buffer)
        stream = torch._C._cuda_getCurrentRawStream(inputs[0].get_device()) if inputs[0].is_cuda else None
        for start, recorded, holes in self.launches:
            arguments = recorded.copy()
            for index, fill in holes:
                arguments[index] = fill(tensors)
            start(*arguments, stream=stream)
        return [fill(tensors) for fill in self.results]


def taped(function: Function) -> Function:
    """What `function` launches must follow from its inputs' shapes, strides and types alone.

    For each kind of inputs, the first call compiles and tunes, and the second is recorded. A function that
    does more than allocate, take views and launch goes on running as it is.
    """
    routes: dict[Any, Function | None] = {}

    def call(*inputs: torch.Tensor) -> Tensors:
        key = (
            ACTIVE.get(),
            torch._C._cuda_getDevice() if inputs[0].is_cuda else None,
            *[(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % _ALIGNMENT) for x in inputs],
        )
        if route := routes.get(key):
            return route(*inputs)
        if key in routes:
            results, routes[key] = _record(function, inputs)
            return results
        results, routes[key] = function(*inputs), None
        return results

    return call


def _record(function: Function, inputs: Sequence[torch.Tensor]) -> tuple[Tensors, Function | None]:
    """The results, and how to run later calls: None to record another."""
    if len({tensor.untyped_storage() for tensor in inputs}) < len(inputs):  # which of two is read cannot be told
        return function(*inputs), None
    recorder = _Recorder(inputs)
    with _launches_through(recorder.launch), recorder:
        results = function(*inputs)
    try:
        return results, recorder.tape(results)
    except _Untapeable:
        return results, function


@contextlib.contextmanager
def _launches_through(spy: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread makes each launch as `spy(run, kernel, *args, **kwargs)`."""
    import triton  # a CPU build of torch may come without it
    from triton.runtime.interpreter import InterpretedFunction

    thread = threading.get_ident()

    def watched(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            spy(run, *args, **kwargs) if threading.get_ident() == thread else run(*args, **kwargs)
        )

    with _RECORDING, contextlib.ExitStack() as undo:
        for kind in (triton.JITFunction, InterpretedFunction):
            undo.callback(setattr, kind, "run", kind.run)
            kind.run = watched(kind.run)
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.tensors, self.buffers = list(inputs), list[_Buffer]()
        self.launches: list[tuple[Callable[..., Any], list[Any]]] = []
        self.is_plain, self.is_launching = True, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.is_launching:  # the interpreter's own work
            return result
        if op.overloadpacket in (*_EMPTY, *_ZEROS):
            self.tensors.append(result)
            zeroed = op.overloadpacket in _ZEROS
            self.buffers.append(_Buffer(result.shape, result.stride(), result.dtype, result.device, zeroed))
        elif not op.is_view:
            self.is_plain = False
        return result

    def launch(self, run: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        self.is_launching = True
        try:
            compiled = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        finally:
            self.is_launching = False
        if not warmup:
            signature = inspect.signature(kernel.fn)
            bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters})
            bound.apply_defaults()
            grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
            start = compiled[grid] if compiled else lambda *arguments, stream: kernel[grid](*arguments)
            self.launches.append((start, list(bound.arguments.values())))
        return compiled

    def tape(self, results: Tensors) -> _Tape:
        first = self.tensors[0]
        if not self.is_plain or (first.is_cuda and first.get_device() != torch.cuda.current_device()):
            raise _Untapeable
        launches = []
        for start, arguments in self.launches:
            holes = {index: fill for index, value in enumerate(arguments) if (fill := self._argument(value))}
            constants = [None if index in holes else value for index, value in enumerate(arguments)]
            launches.append(_Launch(start, constants, list(holes.items())))
        return _Tape(self.buffers, launches, [self._result(result) for result in results])

    def _slot(self, view: torch.Tensor) -> int:
        """A kernel sees only the address and the type, so a view from a tensor's start is as good as the tensor."""
        for slot, tensor in enumerate(self.tensors):
            same_start = tensor.untyped_storage() is view.untyped_storage() and tensor.data_ptr() == view.data_ptr()
            if same_start and tensor.dtype == view.dtype:
                return slot
        raise _Untapeable

    def _argument(self, value: Any) -> _Fill | None:
        """None for a constant. What is returned holds no tensor of the recorded call."""
        from triton.tools.tensor_descriptor import TensorDescriptor

        if isinstance(value, torch.Tensor):
            slot = self._slot(value)
            return lambda tensors: tensors[slot]
        if isinstance(value, TensorDescriptor):
            slot, fields = self._slot(value.base), vars(value) | {"base": None}

            def descriptor(tensors: Tensors) -> Any:
                made = object.__new__(TensorDescriptor)  # its checks have passed on such a tensor
                vars(made).update(fields, base=tensors[slot])
                return made

            return descriptor
        if isinstance(value, tuple) and any(map(self._argument, value)):
            if type(value) is not tuple or not all(map(torch.is_tensor, value)):
                raise _Untapeable
            slots = [self._slot(tensor) for tensor in value]
            return lambda tensors: tuple([tensors[slot] for slot in slots])
        return None

    def _result(self, result: torch.Tensor) -> _Fill:
        slot, shape, strides = self._slot(result), result.shape, result.stride()
        if (shape, strides) == (self.tensors[slot].shape, self.tensors[slot].stride()):
            return lambda tensors: tensors[slot]
        return lambda tensors: tensors[slot].as_strided(shape, strides)
