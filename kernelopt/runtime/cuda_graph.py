"""Replaying a function of tensors as a CUDA graph, with live weights, from any thread or stream.

Only code with no Python of the model's in it is recorded: one of Dynamo's graphs, behind its guards, or one op.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from kernelopt.compiler import flags
from kernelopt.compiler.internals import is_capturing, version_of
from kernelopt.errors import describe
from kernelopt.ir.interface import MOST_RECORDED_SIZES
from kernelopt.runtime.results import copier

_STATELESS_NAMESPACES = ("aten", "prims", "higher_order")
# In a range each size has a recording, with copies of its inputs and results. A larger call seldom waits for the host.
_MOST_BYTES_A_SIZE = 8 * 2**20
_MOST_STATES = 512  # recordings for other written inputs; a caller may bring new ones every time


class Unrecordable(Exception):
    """The function does something that a replay would not repeat."""


class _Device:
    """What all recordings on one GPU share. They use one memory pool and one cuBLAS workspace, and so take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._aborted: list[torch.cuda.CUDAGraph] = []
        self._last_stream = torch.cuda.current_stream(device)
        # torch hands out streams from a pool for each priority, and other threads rarely use this one.
        self._recording_stream = torch.cuda.Stream(device, priority=-1)

    def take_turn(self) -> None:
        """Under the lock: the caller's stream waits for the last replay's."""
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._last_stream.cuda_stream:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    @contextlib.contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph, is_random: bool) -> Iterator[None]:
        generator = torch.cuda.default_generators[self.device.index]
        living = next(iter(self._graphs), None)  # a pool ends with its last graph
        pool = living.pool() if living else torch.cuda.graph_pool_handle()
        with self.lock, torch.cuda.device(self.device), torch.cuda.stream(self._recording_stream):
            with torch.inference_mode(False), contextlib.nullcontext() if is_random else _spare_state(generator):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:  # CUDA aborted the capture, as at a sync, and torch is left half inside it
                    with contextlib.suppress(RuntimeError):
                        torch._C._cuda_endAllocateToPool(self.device.index, pool)
                    generator.graphsafe_set_state(generator.clone_state())
                    self._graphs.clear()  # their pool takes no further recording
                    self._aborted.append(graph)  # the host's allocator goes on referring to it
                    raise
        self._graphs.add(graph)


_device = functools.cache(_Device)
_FIRST_USE = threading.Lock()


@contextlib.contextmanager
def _spare_state(generator: torch.Generator) -> Iterator[None]:
    """A capture claims the generator's state, and other threads could then draw no numbers until it ended."""
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


class _Recording:
    """One CUDA graph, for one set of weights. Other inputs are copied in, and results are copied out."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[torch.Tensor], weights: Sequence[int], is_random: bool
    ) -> None:
        with _FIRST_USE:
            self._device = _device(next(filter(torch.is_tensor, arguments)).device)
        self._weights = [StorageWeakRef(arguments[index].untyped_storage()) for index in weights]
        static = list(arguments)
        self._inputs = []
        with torch.inference_mode(False):  # or writes to them would not be counted
            for index in {index for index, x in enumerate(arguments) if torch.is_tensor(x)}.difference(weights):
                like = arguments[index]
                static[index] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
                distinct = tuple(slice(None if stride else 1) for stride in like.stride())
                self._inputs.append((index, static[index][distinct], distinct if 0 in like.stride() else None))
        versions = [version_of(tensor) for _, tensor, _ in self._inputs]
        self._graph = torch.cuda.CUDAGraph()
        with self._device.recording(self._graph, is_random):
            results = function(*static)
        if versions != [version_of(tensor) for _, tensor, _ in self._inputs]:
            raise Unrecordable("forward() writes to its inputs, of which a CUDA graph has only copies")
        held = {tensor.untyped_storage() for tensor in static if torch.is_tensor(tensor)}
        if any(torch.is_tensor(result) and result.untyped_storage() in held for result in results):
            raise Unrecordable("a result is a view of an input, of which a CUDA graph has only copies")
        self._copy_out = copier(results)

    @property
    def is_stale(self) -> bool:
        return any(weight.expired() for weight in self._weights)

    def __call__(self, arguments: Sequence[torch.Tensor]) -> Any:
        with self._device.lock:
            self._device.take_turn()
            for index, static, distinct in self._inputs:
                static.copy_(arguments[index] if distinct is None else arguments[index][distinct])
            self._graph.replay()
            return self._copy_out()


class CudaGraphs:
    """The recordings of one delivered module."""

    def __init__(self, allows_sizes: bool = True) -> None:
        self._allows_sizes = allows_sizes  # whether a function may be recorded once for each size
        self.any_recorded = self.paused = False
        self.failure = ""  # why the last function that was not recorded could not be

    def around_graph(
        self, function: Callable[..., Any], captured: GraphModule, weights: Sequence[int], written: Sequence[int],
        compiled_for: Collection[str] = (),
    ) -> Callable[..., Any]:  # fmt: skip
        """As `around`, for what was compiled from one of Dynamo's graphs.

        `compiled_for` are the kinds of device that Inductor's code uses. It folds constants that a model makes on the
        host into its kernels, so those need not stand in the way.
        """
        for node in captured.graph.nodes:
            namespace = getattr(node.target, "namespace", None)
            if isinstance(node.target, torch._ops.OpOverloadPacket):
                namespace = node.target._qualified_op_name.partition("::")[0]
            if namespace not in (None, *_STATELESS_NAMESPACES):
                self.failure = f"the custom op {node.target} may keep state on the host"
                return function
        values = pytree.tree_leaves([node.meta.get("example_value") for node in captured.graph.nodes])
        if set(compiled_for) != {"cuda"} and not all(value.is_cuda for value in values if torch.is_tensor(value)):
            self.failure = "a CUDA graph needs every tensor on the GPU"
            return function
        return self.around(function, weights, written)

    @staticmethod
    def around_check(function: Callable[..., Any], count: int) -> Callable[..., Any]:
        """As `around`, for a guard that reads `count` weights. It is no part of the recipe, and so is not noted."""
        return CudaGraphs().around(function, range(count))

    def around(
        self, function: Callable[..., Any], weights: Sequence[int], written: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """`function` returns a sequence, and gets tensors whose layouts follow from the integers beside them.

        Those at the positions `weights` are read where they lie. One that moves causes a new recording.
        So are those that it writes to, such as a cache.
        """
        state, weights = set(written).difference(weights), sorted({*weights, *written})
        made = itertools.count()
        recordings: dict[Any, _Recording | None] = {}
        recordable, sizes = True, list[int]()

        def call(*arguments: Any) -> Any:
            nonlocal recordings, recordable, sizes
            if not recordable or self.paused or is_capturing():  # the caller may be recording round us
                return function(*arguments)
            if not recordings:
                sizes = [index for index, x in enumerate(arguments) if type(x) is int]
            key = (flags.numerical(), *[arguments[at] for at in sizes], *[arguments[at].data_ptr() for at in weights])
            if recording := recordings.get(key):
                if written:
                    torch.autograd.graph.increment_version([arguments[at] for at in written])
                return recording(arguments)
            if state and next(made) >= _MOST_STATES:
                return function(*arguments)
            if key in recordings or (sizes and len(recordings) >= 2 * MOST_RECORDED_SIZES):
                return function(*arguments)
            if sizes and not self._allows_sizes:
                recordable, self.failure = False, "the range has too many sizes for a CUDA graph of each"
                return function(*arguments)
            tensors = [x for x in arguments if type(x) is not int]
            if not tensors or not all(torch.is_tensor(x) and x.is_cuda for x in tensors):
                recordable, self.failure = False, "a CUDA graph needs every input to be a tensor on the GPU"
                return function(*arguments)
            generator = torch.cuda.default_generators[tensors[0].device.index]
            offset, settings = generator.get_offset(), flags.current()
            results = function(*arguments)  # first, since nothing can be compiled while recording
            copied = (*(x for at, x in enumerate(arguments) if at not in weights), *results) if sizes else ()
            if sum(x.nbytes for x in copied if torch.is_tensor(x)) > _MOST_BYTES_A_SIZE:
                recordings[key] = None
                return results
            try:
                if flags.current() != settings:
                    raise Unrecordable("forward() leaves one of torch's settings changed")
                if len({x.device for x in (*arguments, *results) if torch.is_tensor(x)}) > 1:
                    raise Unrecordable("a CUDA graph needs every tensor on one GPU")
                recording = _Recording(function, arguments, weights, generator.get_offset() != offset)
            except Exception as error:
                recordable, self.failure = False, describe(error, 300)
            else:
                recordings = {old: kept for old, kept in recordings.items() if not (kept and kept.is_stale)} | {
                    key: recording
                }
                self.any_recorded = True
            return results

        return call
