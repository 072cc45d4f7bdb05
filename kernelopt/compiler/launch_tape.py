"""Launch tapes: a function's allocations and Triton launches, to be repeated without its Python or Triton's checks.

Unlike a CUDA graph, a tape is bound to no address, so nothing is copied in or out.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode

from kernelopt.compiler.raw_launch import Launch, Pointer, mapped, signature_of

Tensors = list[torch.Tensor]

_aten = torch.ops.aten
_EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_ZEROS = (_aten.zeros, _aten.zeros_like, _aten.new_zeros)
_QUESTIONS = (torch.ops.prim.device.default,)  # which only a fake tensor asks the dispatcher
_SCRATCH_ALIGNMENT = 512  # as the allocator's
_RECORDING = threading.RLock()


class Untapeable(Exception):
    """The function does something that a tape cannot repeat."""


class _Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    zeroed: bool


@dataclasses.dataclass(frozen=True)
class Tape:
    """The recorded allocations and launches. Pointers and results name a slot: the inputs, and then the buffers."""

    buffers: list[_Buffer]
    launches: list[Launch]
    results: list[int]

    def with_numbers(self, kind: type, change: Callable[[Any], Any]) -> "Tape":
        """With `change` applied to each size, offset and argument of this kind."""
        launches = [
            Launch(each.kernel, each.compiled, *mapped((each.grid, each.arguments), kind, change))
            for each in self.launches
        ]
        return Tape(list(mapped(tuple(self.buffers), kind, change)), launches, self.results)


def record_unrun(call: Callable[[], Tensors], fakes: Sequence[torch.Tensor]) -> Tape:
    """The tape of a call on fake tensors. Its launches have no compiled kernels."""
    recorder = _Recorder(fakes)
    with _launches_through(lambda _, *args, **kwargs: recorder.launch(_no_launch, *args, **kwargs)), recorder:
        results = call()
    return recorder.tape(results)


def _no_launch(*args: Any, **kwargs: Any) -> None:
    return None


def record(call: Callable[[], Tensors], inputs: Sequence[torch.Tensor]) -> tuple[Tensors, Tape | None]:
    """The results of a call on these tensors, and its tape if it can have one."""
    recorder = _Recorder(inputs)
    with _launches_through(recorder.launch), recorder:
        results = call()
    try:
        return results, recorder.tape(results)
    except Untapeable:
        return results, None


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
        allocates = op.overloadpacket in (*_EMPTY, *_ZEROS) and not op._schema.is_mutable
        if allocates and result.device == self.inputs[0].device:
            self.made[result.untyped_storage()] = result, op.overloadpacket in _ZEROS
        elif not (op.is_view or op in _QUESTIONS):
            self.is_plain = False
        return result

    def launch(self, run: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        self.is_launching = True
        try:
            compiled = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        finally:
            self.is_launching = False
        if not warmup:
            signature = signature_of(kernel.fn)
            bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters})
            bound.apply_defaults()
            grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
            self.launches.append(Launch(kernel, compiled, grid, tuple(bound.arguments.values())))
        return compiled

    def tape(self, results: Tensors) -> Tape:
        """Results and zeroed tensors are buffers of their own. All others share the first buffer."""
        device = self.inputs[0].device
        if not self.is_plain or (device.type == "cuda" and device.index != torch.cuda.current_device()):
            raise Untapeable
        starts = {x.untyped_storage(): (slot, _start(x)) for slot, x in enumerate(self.inputs)}
        returned = {result.untyped_storage(): result for result in results}
        if len(returned) < len(results) or not returned.keys() <= self.made.keys():
            raise Untapeable
        buffers, scratch = list[_Buffer](), 0
        shared = [storage for storage, (_, zeroed) in self.made.items() if not zeroed and storage not in returned]
        for storage in shared:
            starts[storage] = len(self.inputs), -scratch
            scratch += -(-storage.nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        buffers += [_Buffer((scratch,), (1,), torch.uint8, False)] if shared else []
        for storage in (storage for storage in self.made if storage not in shared):
            whole, zeroed = self.made[storage]
            view = returned.get(storage, whole)
            if _start(view) != 0 or view.numel() * view.element_size() != storage.nbytes() or 0 in view.stride():
                raise Untapeable
            starts[storage] = len(self.inputs) + len(buffers), 0
            buffers.append(_Buffer(tuple(view.shape), view.stride(), view.dtype, zeroed))

        def pointer(tensor: torch.Tensor) -> Pointer:
            if tensor.untyped_storage() not in starts or statically_known_true(tensor.numel() == 0):
                raise Untapeable
            slot, start = starts[tensor.untyped_storage()]
            return Pointer.to(tensor, slot, _start(tensor) - start)

        launches = [launch.detached(pointer) for launch in self.launches]
        return Tape(buffers, launches, [starts[storage][0] for storage in returned])


def _start(tensor: torch.Tensor) -> int:
    """In bytes from the start of its storage."""
    return tensor.storage_offset() * tensor.element_size()
