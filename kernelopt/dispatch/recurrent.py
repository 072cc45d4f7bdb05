"""CUDA graphs for `nn.LSTM`, `nn.GRU` and `nn.RNN`, which Dynamo does not trace.

Only the one op that such a layer ends in is recorded. The Python round it runs on every call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.overrides import TorchFunctionMode

from kernelopt.dispatch.cuda_graph import CudaGraphs

_OPS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_MOST_SHAPES = 64  # a length may follow from the data, and each recording holds memory


def has_recurrent_layer(model: torch.nn.Module) -> bool:
    return any(isinstance(child, torch.nn.RNNBase) for child in model.modules())


class RecordedLayers(TorchFunctionMode):
    """While this is entered, the thread's recurrent ops are replayed from CUDA graphs."""

    def __init__(self, graphs: CudaGraphs) -> None:
        super().__init__()
        self.graphs = graphs
        self.calls: dict[Any, Callable[..., Any]] = {}

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _OPS and not kwargs:
            return _replay(self, op, *args)
        return op(*args, **(kwargs or {}))


skip_code(RecordedLayers.__torch_function__.__code__)  # called from untraced code, it would be compiled for each op


@torch.compiler.disable
def _replay(mode: RecordedLayers, op: Any, x: torch.Tensor, state: Any, weights: Sequence[Any], *rest: Any) -> Any:
    is_pair = isinstance(state, tuple | list)
    inputs = (x, *state) if is_pair else (x, state)
    is_packed = not isinstance(rest[0], bool)  # its arguments come in another order
    if is_packed or not _is_inference(*inputs, *weights) or (rest[2] and rest[3]):  # dropout, and training
        return op(x, state, weights, *rest)
    count = len(inputs)

    def layer(*tensors: torch.Tensor) -> Any:
        return op(tensors[0], tensors[1:count] if is_pair else tensors[1], tensors[count:], *rest)

    key = (op, rest, *[(each.shape, each.stride(), each.dtype, each.device) for each in (*inputs, *weights)])
    if key not in mode.calls:
        if len(mode.calls) >= _MOST_SHAPES:
            return layer(*inputs, *weights)
        mode.calls[key] = mode.graphs.around(layer, range(count, count + len(weights)))
    return tuple(mode.calls[key](*inputs, *weights))


def _is_inference(*tensors: torch.Tensor) -> bool:
    wants_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not wants_gradients and not torch._C._is_any_autocast_enabled()
