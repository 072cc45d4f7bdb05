"""Calls of a delivered module that an outer `torch.compile` or `torch.export` is tracing.

An outer compile breaks its graph round the module, which then runs as ever, behind all of its guards. An exporter
is given the model's graph with the edits in it. Where neither is possible, the stock model is traced, with a warning.
"""

import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._guards import TracingContext
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from kernelopt.errors import KernelOptWarning, UnverifiedCall

if TYPE_CHECKING:
    from kernelopt.runtime.export_graph import EditedGraph
    from kernelopt.runtime.stock_forward import StockForward

_GRAPHS: "list[EditedGraph]" = []  # of strict exports: Dynamo's graph can hold only a place in this list
_UNBROKEN = (
    "an outer torch.compile allows no graph break here "
    '(drop fullgraph=True, or compile the model with backend="kernelopt")'
)


def is_traced() -> bool:
    """Whether this very call is being traced. `torch.compiler.is_compiling()` also holds while others compile."""
    return is_dynamo_compiling() or TracingContext.try_get() is not None


def traced_call(forward: "StockForward", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        graph = _graph_to_export(forward, args, kwargs)
        if graph is None:
            return _stock(forward)(*args, **kwargs)
        return pytree.tree_unflatten(graph.run(*_arguments(forward.model, args, kwargs)), graph.structure)
    route = "stock"
    comptime(_choose_route)
    if route == "break":
        return _untraced(forward, args, kwargs)
    if route == "export":
        place, structure = None, None
        leaves, spec = pytree.tree_flatten((args, kwargs))  # noqa: RUF059 (read by the next line)
        comptime(_prepare_graph)
        if place is not None:
            return pytree.tree_unflatten(_run_graph(place, *_arguments(forward.model, args, kwargs)), structure)
    return _stock(forward)(*args, **kwargs)


def traced_module_call(handle: Any, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `traced_call`, for Dynamo, with the module's hooks."""
    forward, route = handle._kernelopt_forward, "stock"
    comptime(_choose_route)
    if route == "break":
        return _untraced(handle._call_impl, args, kwargs)
    if route == "stock" and getattr(forward, "model", forward) is model:
        return model._call_impl(*args, **kwargs)
    return torch.nn.Module._call_impl(handle, *args, **kwargs)


def _stock(forward: "StockForward") -> Callable[..., Any]:
    own = forward.model.forward
    return own.__wrapped__ if isinstance(own, type(forward)) else own


def _arguments(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers(), *tensors_in((args, kwargs))]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those in lists, tuples and mappings, in order. Dynamo can trace this."""
    if isinstance(value, (list, tuple, Mapping)):
        return [each for item in (value.values() if isinstance(value, Mapping) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def report_miss(forward: Any, reason: str) -> None:
    """Each trace is told, where a running module warns only once."""
    if forward.on_miss == "error":
        raise UnverifiedCall(
            f'This call cannot take the edits: {reason}. To trace it anyway, load with on_miss="eager".'
        )
    warnings.warn(f"KernelOpt is tracing the stock model: {reason}.", KernelOptWarning, stacklevel=2)


@torch.compiler.disable
def _untraced(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(*args, **kwargs)


@torch.compiler.allow_in_graph
def _run_graph(place: int, *arguments: torch.Tensor) -> list[Any]:
    return _GRAPHS[place].run(*arguments)


def _graph_to_export(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "EditedGraph | None":
    """That module needs those that import this one."""
    return importlib.import_module("kernelopt.runtime.export_call").graph_to_export(forward, args, kwargs)


def _choose_route(context: Any) -> None:
    """Run by Dynamo itself, on the frame that it is tracing: reads the local `forward`, and sets `route`."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    forward: Any = getattr(frame.symbolic_locals["forward"].realize(), "value", None)
    output = frame.output
    recipe = getattr(forward, "recipe", None)
    if not (recipe and (recipe.edits or recipe.wants_cuda_graph or forward.on_miss == "error")):
        return  # a fallback has no gain to keep
    if output.export:
        _set(frame, route="export")
    elif output.root_tx.one_graph or output.root_tx.error_on_graph_break or output.current_tracer.parent:
        report_miss(forward, _UNBROKEN)
    else:
        _set(frame, route="break")


def _prepare_graph(context: Any) -> None:
    """Likewise: reads `forward` and the flattened call, and sets `place` and `structure` if there is a graph."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    forward, leaves, spec = (frame.symbolic_locals[name].realize() for name in ("forward", "leaves", "spec"))
    try:
        values = [
            leaf.as_proxy().node.meta["example_value"] if leaf.is_tensor() else leaf.as_python_constant()
            for leaf in leaves.items
        ]
        args, kwargs = pytree.tree_unflatten(values, spec.as_python_constant())
    except NotImplementedError:
        report_miss(forward.value, "a strict export cannot pass it these inputs (use strict=False)")
        return
    if graph := _graph_to_export(forward.value, args, kwargs):
        _GRAPHS.append(graph)
        _set(frame, place=len(_GRAPHS) - 1, structure=graph.structure)


def _set(frame: Any, **values: Any) -> None:
    frame.symbolic_locals.update({name: SourcelessBuilder.create(frame, value) for name, value in values.items()})
