"""CUDA graphs and edits for `nn.LSTM`, `nn.GRU` and `nn.RNN`, which Dynamo does not trace.

Only one call of such a layer is recorded, whose inputs are all tensors. The Python round it runs on every call.
"""

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from kernelopt.compiler.backend import Backend, launcher
from kernelopt.compiler.capture import tensor_type
from kernelopt.ir.dispatch_map import RecurrentCall
from kernelopt.ir.recipe import KernelEdit

Tensors = Sequence[torch.Tensor]
_FORWARDS = {kind: kind.forward for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)}
_SETTINGS = operator.itemgetter(
    "mode", "input_size", "hidden_size", "proj_size", "num_layers", "bias", "batch_first", "bidirectional", "training"
)
_MOST_SHAPES = 64  # a length may follow from the data, and each recording holds memory
_ACTIVE: contextvars.ContextVar["_Interceptor | None"] = contextvars.ContextVar("recurrent layers", default=None)


def has_recurrent_layer(model: torch.nn.Module) -> bool:
    return any(isinstance(child, torch.nn.RNNBase) for child in model.modules())


class _Interceptor:
    """Takes over the inference calls of plain recurrent layers."""

    def __init__(self) -> None:
        _intercept_layers()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A model's forward, during which this thread's recurrent layers come here. The model may be one itself."""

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
        """The layer's result. Where the call is not a plain one, that is `otherwise(layer, *args, **kwargs)`."""
        x, state = _arguments(*args, **kwargs) if _is_plain(layer) else (None, None)
        inputs: Any = (x,) if state is None else (x, *state) if isinstance(state, tuple) else (x, state)
        weights = tuple(layer._parameters.values())
        if not all(type(each) is torch.Tensor for each in inputs) or not _is_inference(inputs, weights):
            return otherwise(layer, *args, **kwargs)
        output, *states = self._run(layer, isinstance(state, tuple), inputs, weights)
        return output, states[0] if len(states) == 1 else tuple(states)

    def _run(self, layer: Any, is_pair: bool, inputs: Tensors, weights: Tensors) -> Tensors:
        """The output, and then the final states."""
        raise NotImplementedError


set_code_exec_strategy(_Interceptor.call.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


class RecordedLayers(_Interceptor):
    """Runs one delivered module's recurrent layers: with the recipe's edit where it names the call, and as graphs."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._calls: dict[Any, Callable[..., Tensors]] = {}

    def _run(self, layer: Any, is_pair: bool, inputs: Tensors, weights: Tensors) -> Tensors:
        shapes = [(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
        key = (layer, _SETTINGS(vars(layer)), is_pair, weights[0].dtype, *shapes)
        if (run := self._calls.get(key)) is None:
            backend, edit = self._backend, self._backend.recipe.recurrent
            run = functools.partial(_flat_forward, layer, len(inputs), is_pair)
            places = range(len(inputs), len(inputs) + len(weights))
            if edit and _described(layer, inputs).name in edit.recurrent_calls and weights[0].dtype == inputs[0].dtype:
                edited = backend.cuda_graphs.around(functools.partial(_flat_edit, edit, layer, len(inputs)), places)
                run = self._calls[key] = functools.partial(backend.run_recurrent, edited, run)
            elif len(self._calls) < _MOST_SHAPES:
                run = backend.cuda_graphs.around(run, places) if backend.recipe.wants_cuda_graph else run
                self._calls[key] = run
        return run(*inputs, *weights)


class ProbedLayers(_Interceptor):
    """Makes each call that an edit could replace as `probe(description, function)`."""

    def __init__(self, probe: Callable[[RecurrentCall, Callable[[], Tensors]], Tensors]) -> None:
        super().__init__()
        self._probe = probe

    def run(self, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(type(model).__call__)(model, *args, **kwargs)

    def _run(self, layer: Any, is_pair: bool, inputs: Tensors, weights: Tensors) -> Tensors:
        return self._probe(_described(layer, inputs), lambda: _flat_forward(layer, len(inputs), is_pair, *inputs))


def _described(layer: Any, inputs: Tensors) -> RecurrentCall:
    sizes = (layer.hidden_size, layer.proj_size, layer.num_layers)
    flags = (bool(layer.bias), bool(layer.batch_first), bool(layer.bidirectional))
    return RecurrentCall(layer.mode, *sizes, *flags, tuple(map(tensor_type, inputs)))


def _flat_edit(edit: KernelEdit, layer: Any, count: int, *tensors: torch.Tensor) -> Tensors:
    """As `_flat_forward`, with the edit in the layer's place."""
    return launcher(edit)(tensors[0], tensors[1:count], layer.all_weights, layer.mode, layer.batch_first)


def _arguments(input: Any, hx: Any = None) -> tuple[Any, Any]:
    return input, hx


def _flat_forward(layer: Any, count: int, is_pair: bool, *tensors: torch.Tensor) -> Tensors:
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
        if not torch.compiler.is_dynamo_compiling() and (active := _ACTIVE.get()):
            return active.call(torch.nn.Module._call_impl, layer, *args, **kwargs)
        return torch.nn.Module._call_impl(layer, *args, **kwargs)

    skip_code(call_impl.__code__)
    torch.nn.RNNBase._call_impl = call_impl
