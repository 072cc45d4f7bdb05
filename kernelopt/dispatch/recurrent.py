"""CUDA graphs for `nn.LSTM`, `nn.GRU` and `nn.RNN`, which Dynamo does not trace.

Only one call of such a layer is recorded, whose inputs are all tensors. The Python round it runs on every call.
"""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from kernelopt.dispatch.cuda_graph import CudaGraphs

_FORWARDS = {kind: kind.forward for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)}
_SETTINGS = operator.itemgetter(
    "mode", "input_size", "hidden_size", "proj_size", "num_layers", "bias", "batch_first", "bidirectional", "training"
)
_MOST_SHAPES = 64  # a length may follow from the data, and each recording holds memory
_ACTIVE: contextvars.ContextVar["RecordedLayers | None"] = contextvars.ContextVar("recorded layers", default=None)


def has_recurrent_layer(model: torch.nn.Module) -> bool:
    return any(isinstance(child, torch.nn.RNNBase) for child in model.modules())


class RecordedLayers:
    """The recordings of one delivered module's recurrent layers."""

    def __init__(self, graphs: CudaGraphs) -> None:
        self._graphs = graphs
        self._calls: dict[Any, Callable[..., Any]] = {}
        _intercept_layers()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A model's forward, during which this thread's recurrent layers are replayed. The model may be one itself."""

        def call(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if type(model) in _FORWARDS:
                return self.call(forward, model, *args, **kwargs)
            token = _ACTIVE.set(self)
            try:
                return forward(model, *args, **kwargs)
            finally:
                _ACTIVE.reset(token)

        return call

    def call(self, otherwise: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        """The layer's result. Where it cannot be replayed, that is `otherwise(layer, *args, **kwargs)`."""
        x, state = _arguments(*args, **kwargs) if _is_plain(layer) else (None, None)
        inputs: Any = (x,) if state is None else (x, *state) if isinstance(state, tuple) else (x, state)
        weights = tuple(layer._parameters.values())
        if not all(type(each) is torch.Tensor for each in inputs) or not _is_inference(inputs, weights):
            return otherwise(layer, *args, **kwargs)
        shapes = [(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
        key = (layer, _SETTINGS(vars(layer)), type(state), weights[0].dtype, *shapes)
        if (recorded := self._calls.get(key)) is None:
            if len(self._calls) >= _MOST_SHAPES:
                return layer.forward(x, state)
            count = len(inputs)
            forward = functools.partial(_flat_forward, layer, count, isinstance(state, tuple))
            recorded = self._calls[key] = self._graphs.around(forward, range(count, count + len(weights)))
        output, *states = recorded(*inputs, *weights)
        return output, states[0] if len(states) == 1 else tuple(states)


set_code_exec_strategy(RecordedLayers.call.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _arguments(input: Any, hx: Any = None) -> tuple[Any, Any]:
    return input, hx


def _flat_forward(layer: Any, count: int, is_pair: bool, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """The first `count` tensors are the input and the state. The layer reads the others, its weights, itself."""
    output, state = layer.forward(tensors[0], tensors[1:count] if is_pair else tensors[1] if count > 1 else None)
    return [output, *state] if isinstance(state, tuple) else [output, state]


def _is_plain(layer: Any) -> bool:
    """Whether a call runs only torch's own code, on the layer's own parameters."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    is_stock = getattr(layer.forward, "__func__", None) is _FORWARDS.get(type(layer), False)
    is_random = layer.training and layer.dropout
    return is_stock and not hooks and not is_random and len(layer._parameters) == len(layer._flat_weights_names)


def _is_inference(*groups: tuple[Any, ...]) -> bool:
    wants_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for group in groups for tensor in group)
    return not wants_gradients and not torch._C._is_any_autocast_enabled()


@functools.cache
def _intercept_layers() -> None:
    """For the life of the process. Outside a delivered module's call, a layer runs as ever.

    A function mode would need no patch, but makes every op of the model wait for the host.
    """

    def call_impl(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (active := _ACTIVE.get()):
            return active.call(torch.nn.Module._call_impl, layer, *args, **kwargs)
        return torch.nn.Module._call_impl(layer, *args, **kwargs)

    skip_code(call_impl.__code__)
    torch.nn.RNNBase._call_impl = call_impl
