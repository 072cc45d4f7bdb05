"""Runs the calls of `nn.LSTM`, `nn.GRU` and `nn.RNN` with an edit in their place, or as CUDA graphs."""

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

_LAYER_TYPES = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
_MOST_LAYER_CALLS = 64  # each recording holds memory


class LayerEdit(NamedTuple):
    name: str
    launch: Callable[..., Sequence[torch.Tensor]]
    calls: Collection[str]  # as `layer_call_name` gives them


def layer_call_name(layer: Any, inputs: Sequence[torch.Tensor]) -> str:
    flags = (flag for flag in ("bias", "batch_first", "bidirectional") if getattr(layer, flag))
    sizes = f"hidden_size={layer.hidden_size}, proj_size={layer.proj_size}, num_layers={layer.num_layers}"
    kinds = ", ".join(f"{x.device.type} {str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in inputs)
    return f"{layer.mode}({', '.join([sizes, *flags])}) on {kinds}"


def _stock_layer(layer: Any, count: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    state = None if count == 1 else tensors[1:count] if layer.mode == "LSTM" else tensors[1]
    output, state = type(layer).forward(layer, tensors[0], state)
    return [output, *state] if isinstance(state, tuple) else [output, state]


def _edited_layer(edit: LayerEdit, layer: Any, count: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    return edit.launch(tensors[0], tensors[1:count], layer.all_weights, layer.mode, layer.batch_first)


def edit_layers(
    model: torch.nn.Module,
    ran: set[str],
    admits: Callable[[Sequence[torch.Tensor]], bool],
    edit: LayerEdit | None,
    graphed: Callable[..., Any] | None,
    graph_name: str | None,
) -> None:
    """`graphed` records the edit's calls, and with a `graph_name` all others too. What is used is added to `ran`."""
    calls: dict[Any, Callable[..., Any]] = {}

    def forward(layer: Any, input: Any, hx: Any = None) -> Any:
        inputs = (input,) if hx is None else (input, *hx) if isinstance(hx, tuple | list) else (input, hx)
        weights = tuple(layer._parameters.values())
        is_plain = (
            not torch.compiler.is_compiling()
            and all(type(x) is torch.Tensor and x.dtype == weights[0].dtype for x in inputs)
            and len(weights) == len(layer._flat_weights_names)
            and not (layer.training and layer.dropout)
            and admits((*inputs, *weights))
        )
        if not is_plain or len(calls) >= _MOST_LAYER_CALLS:
            return type(layer).forward(layer, input, hx)
        name = layer_call_name(layer, inputs)
        key = (layer, name, torch.backends.cudnn.rnn.fp32_precision, *[x.stride() for x in inputs])
        if key not in calls:
            run, is_recorded = functools.partial(_stock_layer, layer, len(inputs)), bool(graph_name)
            if edit and name in edit.calls:
                run, is_recorded = functools.partial(_edited_layer, edit, layer, len(inputs)), True
                ran.add(edit.name)
            calls[key] = run
            if graphed and is_recorded and input.is_cuda:
                calls[key] = graphed(run, len(inputs))
                ran.update([graph_name] if graph_name else [])
        output, *states = calls[key](*inputs, *weights)
        return output, states[0] if len(states) == 1 else tuple(states)

    for layer in model.modules():
        if type(layer) in _LAYER_TYPES and "forward" not in vars(layer):
            layer.forward = types.MethodType(forward, layer)
