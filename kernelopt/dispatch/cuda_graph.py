"""A whole call as one CUDA graph, with live weights, whose earlier results stay valid."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kernelopt.dispatch.internals import version_of
from kernelopt.dispatch.results import copied
from kernelopt.dispatch.splice import EditError


@contextlib.contextmanager
def _recording(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """A capture that CUDA itself aborts leaves torch half inside it, so a sync is made to raise first."""
    stream, mode = torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
    except Exception:
        torch.cuda.set_stream(stream)
        generator = torch.cuda.default_generators[stream.device.index]
        generator.graphsafe_set_state(generator.clone_state())  # a state that is not being captured
        raise


class GraphedCall:
    """One recording, for one input signature. Inputs are copied in, and results are copied out.

    `function` must have run on such inputs already: nothing can be compiled or tuned while recording.
    """

    def __init__(self, function: Callable[..., Any], module: torch.nn.Module, leaves: list[Any], spec: Any) -> None:
        self._slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if not all(leaves[index].is_cuda for index in self._slots):
            raise EditError("a CUDA graph needs every input on the GPU")
        static = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._inputs = [static[index] for index in self._slots]
        args, kwargs = pytree.tree_unflatten(static, spec)
        versions = list(map(version_of, self._inputs))
        self._watch(module)
        self._graph = torch.cuda.CUDAGraph()
        with _recording(self._graph):
            result = function(module, *args, **kwargs)
        self._outputs, self._output_spec = pytree.tree_flatten(result)
        if versions != list(map(version_of, self._inputs)):
            raise EditError("forward() writes to its inputs, of which a CUDA graph has only copies")
        if not self.is_current():
            raise EditError("forward() assigns to the model's attributes, which a CUDA graph would not repeat")

    def _watch(self, module: torch.nn.Module) -> None:
        self._tables = [
            table
            for child in module.modules()
            for table in (
                vars(child),
                child._parameters,
                child._buffers,
                child._modules,
                child._forward_hooks,
                child._forward_pre_hooks,
            )
        ]
        self._copies = [table.copy() for table in self._tables]
        self._tensors = [value for table in self._tables for value in table.values() if torch.is_tensor(value)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def is_current(self) -> bool:
        """False once a weight has moved, or an attribute has changed, since the recording."""
        try:
            same = self._tables == self._copies  # compares by identity first, so this is quick
        except (RuntimeError, ValueError):  # a replaced tensor, whose comparison has no truth value
            return False
        return same and self._addresses == list(map(torch.Tensor.data_ptr, self._tensors))

    def __call__(self, leaves: list[Any]) -> Any:
        for static, index in zip(self._inputs, self._slots, strict=True):
            static.copy_(leaves[index])
        self._graph.replay()
        return pytree.tree_unflatten(map(copied, self._outputs), self._output_spec)
