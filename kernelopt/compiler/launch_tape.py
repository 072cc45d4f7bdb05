"""Launch tapes: replaying a function's allocations and Triton launches, without its Python or Triton's argument checks.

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
from kernelopt.compiler.raw_launch import Call, Launch, Pointer, allocator

Tensors = list[torch.Tensor]
Function = Callable[..., Tensors]
Replay = Callable[[Sequence[torch.Tensor], list[int], int], Tensors]  # of the inputs, their addresses and the stream

_aten = torch.ops.aten
_EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_ZEROS = (_aten.zeros, _aten.zeros_like, _aten.new_zeros)
_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that is no multiple of this
_SCRATCH_ALIGNMENT = 512  # as the allocator's
_MOST_BINDINGS = 1024
_RECORDING = threading.RLock()


class _Untapeable(Exception):
    """The function does something that a tape cannot repeat."""


class _Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    zeroed: bool


@dataclasses.dataclass(frozen=True)
class _Tape:
    """The recorded allocations and launches. Pointers and results name a slot: the inputs, and then the buffers."""

    allocate: Callable[..., torch.Tensor]
    buffers: list[_Buffer]
    launches: list[Launch]
    results: list[int]
    # The allocator gives the same few addresses again and again, so the launches are kept ready for each set.
    bound: dict[tuple[int, ...], list[Call]] = dataclasses.field(default_factory=dict)

    def __call__(self, inputs: Sequence[torch.Tensor], addresses: list[int], stream: int) -> Tensors:
        tensors = list(inputs)
        for shape, strides, dtype, zeroed in self.buffers:
            buffer = self.allocate(shape, strides, dtype)
            tensors.append(buffer.zero_() if zeroed else buffer)
            addresses.append(buffer.data_ptr())
        if (calls := self.bound.get(key := (stream, *addresses))) is None:
            if len(self.bound) >= _MOST_BINDINGS:
                self.bound.clear()
            calls = self.bound[key] = [launch.bound(addresses, stream) for launch in self.launches]
        for function, arguments in calls:
            function(*arguments)
        return [tensors[slot] for slot in self.results]


def taped(function: Function) -> Function:
    """What `function` launches must follow from its inputs' shapes, strides and types alone.

    For each kind of inputs, the first call compiles and tunes, and the second is recorded. A function that
    does more than allocate, take views and launch goes on running as it is.
    """
    routes: dict[Any, Replay | None] = {}

    def call(*inputs: torch.Tensor) -> Tensors:
        addresses, device = [x.data_ptr() for x in inputs], inputs[0].get_device()
        key = (
            ACTIVE.get(),
            device,
            device < 0 or device == torch._C._cuda_getDevice(),
            *[(x.shape, x.stride(), x.dtype) for x in inputs],
            *[address % _ALIGNMENT for address in addresses],
        )
        if route := routes.get(key):
            return route(inputs, addresses, 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device))
        if key in routes:
            results, routes[key] = _record(function, inputs)
            return results
        results, routes[key] = function(*inputs), None
        return results

    return call


def _record(function: Function, inputs: Sequence[torch.Tensor]) -> tuple[Tensors, Replay | None]:
    """The results, and how to run later calls: None to record another."""
    if len({tensor.untyped_storage() for tensor in inputs}) < len(inputs):  # which of two is read cannot be told
        return function(*inputs), None
    recorder = _Recorder(inputs)
    with _launches_through(recorder.launch), recorder:
        results = function(*inputs)
    try:
        return results, recorder.tape(results)
    except _Untapeable:
        return results, lambda inputs, *_: function(*inputs)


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
        self.inputs = inputs
        self.made: dict[torch.UntypedStorage, tuple[torch.Tensor, bool]] = {}  # each, and whether it is zeroed
        self.launches: list[Launch] = []
        self.is_plain, self.is_launching = True, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.is_launching:  # the interpreter's own work
            return result
        if op.overloadpacket in (*_EMPTY, *_ZEROS) and result.device == self.inputs[0].device:
            self.made[result.untyped_storage()] = result, op.overloadpacket in _ZEROS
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
            self.launches.append(Launch(kernel, compiled, grid, tuple(bound.arguments.values())))
        return compiled

    def tape(self, results: Tensors) -> _Tape:
        """Results and zeroed tensors are buffers of their own. All others share the first buffer."""
        device = self.inputs[0].device
        if not self.is_plain or (device.type == "cuda" and device.index != torch.cuda.current_device()):
            raise _Untapeable
        starts = {x.untyped_storage(): (slot, x.data_ptr()) for slot, x in enumerate(self.inputs)}
        returned = {result.untyped_storage(): result for result in results}
        if len(returned) < len(results) or not returned.keys() <= self.made.keys():
            raise _Untapeable
        buffers, scratch = list[_Buffer](), 0
        shared = [storage for storage, (_, zeroed) in self.made.items() if not zeroed and storage not in returned]
        for storage in shared:
            starts[storage] = len(self.inputs), storage.data_ptr() - scratch
            scratch += -(-storage.nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        buffers += [_Buffer((scratch,), (1,), torch.uint8, False)] if shared else []
        for storage in (storage for storage in self.made if storage not in shared):
            whole, zeroed = self.made[storage]
            view = returned.get(storage, whole)
            if (view.data_ptr(), view.nbytes) != (whole.data_ptr(), storage.nbytes()) or 0 in view.stride():
                raise _Untapeable
            starts[storage] = len(self.inputs) + len(buffers), storage.data_ptr()
            buffers.append(_Buffer(tuple(view.shape), view.stride(), view.dtype, zeroed))

        def pointer(tensor: torch.Tensor) -> Pointer:
            if tensor.untyped_storage() not in starts:
                raise _Untapeable
            slot, start = starts[tensor.untyped_storage()]
            return Pointer.to(tensor, slot, tensor.data_ptr() - start)

        launches = [launch.detached(pointer) for launch in self.launches]
        return _Tape(allocator(device), buffers, launches, [starts[storage][0] for storage in returned])
