"""A call of a delivered module under `torch.export`: whether all that its sizes stand for was verified."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelopt.compiler.capture import tensor_type
from kernelopt.compiler.symbols import example_of, name_of
from kernelopt.errors import KernelOptWarning
from kernelopt.ir.interface import Dimension, Interface, TensorInput
from kernelopt.runtime.examples import Call, is_mapping, is_scalar, is_strided, mapped
from kernelopt.runtime.export_graph import Calls, EditedGraph, apart_from_the_exporter, edited_graph, missing_edits
from kernelopt.runtime.module import Forward
from kernelopt.runtime.outer_trace import report_miss, tensors_in
from kernelopt.runtime.stock_forward import StockForward, own_forward
from kernelopt.runtime.verified_calls import Fit, VerifiedCalls

_SWITCHES = {"mkldnn.enabled": torch._C._set_mkldnn_enabled, "cudnn.enabled": torch._C._set_cudnn_enabled}


class _Unverified(Exception):
    pass


def graph_to_export(forward: StockForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EditedGraph | None:
    """None where the exporter is to trace the stock model. Warns of whatever is lost."""
    if not (isinstance(forward, Forward) and forward.recipe.edits):
        return None
    with _libraries_as_verified(forward):
        try:
            fit, calls = _verified(forward, (args, kwargs))
        except _Unverified as error:
            report_miss(forward, str(error))
            return None
        if forward.is_too_small({each.name: each.high for each in calls.reach}):
            return None
        if forward.is_too_small({each.name: each.low for each in calls.reach}):
            report_miss(
                forward,
                f"its edits were verified only where the inputs that vary have {forward.recipe.least_elements} "
                "elements or more (raise the least size of a Dim, or use kernelopt.export)",
            )
            return None
        graph, left_out = edited_graph(forward, calls, {}, alone=False)
    if missing := missing_edits(forward, fit, graph, left_out):
        reasons = "; ".join(f"{name} ({why})" for name, why in missing.items())
        warnings.warn(f"The exported program lacks these edits: {reasons}.", KernelOptWarning, stacklevel=2)
    return graph


def function_of_tensors(function: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """Makes the call, with other tensors in the place of its own."""

    def run(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = mapped(call, lambda _: next(given))
        return function(*args, **kwargs)

    return run


def nodes_of(fit: Fit, tensors: Sequence[torch.Tensor]) -> list[TensorInput]:
    """What was verified of each of a call's tensors, which must be distinct objects. Format 1 has only a signature."""
    nodes = {id(tensor): node for node, tensor in fit.tensors}
    return [nodes.get(id(tensor)) or TensorInput(tensor_type(tensor), 1.0) for tensor in tensors]


def _verified(forward: Forward, call: Call) -> tuple[Fit, Calls]:
    model, tensors = forward.model, tensors_in(call)
    if model.training:
        raise _Unverified("the model is in training mode (call .eval())")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (*model.parameters(), *tensors)):
        raise _Unverified("gradients are on (export it under torch.no_grad())")
    if odd := unusual_inputs(call):
        raise _Unverified(f"its graph cannot take a {odd[0]}")
    if any(example_of(size) is None for tensor in tensors for size in (*tensor.shape, *tensor.stride())):
        raise _Unverified("the size of an input depends on data")
    with apart_from_the_exporter(), FakeTensorMode():
        example = mapped(call, _at_example)
    verified = VerifiedCalls(forward.__wrapped__, forward.terms)
    fit = verified.fit(example)
    if isinstance(fit, str):
        raise _Unverified(fit)
    if other := verified.other_mode({each.device.type for each in (*model.parameters(), *tensors)}):
        raise _Unverified(other)
    nodes = nodes_of(fit, tensors_in(example))
    reach = _reach(forward.terms.interface or Interface(), list(zip(nodes, tensors, strict=True)))
    function = function_of_tensors(own_forward(model), call)
    return fit, Calls(function, nodes, [tensor.device for tensor in tensors], reach, fit.sizes)


def unusual_inputs(value: Any) -> list[str]:
    """The types of the inputs that are neither plain tensors nor constants."""
    if isinstance(value, list | tuple) or is_mapping(value):
        return [name for item in (value.values() if is_mapping(value) else value) for name in unusual_inputs(item)]
    return [] if is_strided(value) or is_scalar(value) else [type(value).__name__]


def _at_example(tensor: torch.Tensor) -> torch.Tensor:
    like = tensor_type(tensor)
    return torch.empty_strided(like.shape, like.strides, dtype=tensor.dtype, device=tensor.device)


def _reach(interface: Interface, tensors: Sequence[tuple[TensorInput, torch.Tensor]]) -> list[Dimension]:
    """The sizes that the exporter allows. It is told which of them must be equal."""
    verified = {each.name: each for each in interface.dimensions}
    reach: dict[str, Dimension] = {}
    equal: dict[str, list[Any]] = {}
    for node, tensor in tensors:
        if any(name_of(size) for dim, size in enumerate(tensor.shape) if dim not in {axis.dim for axis in node.axes}):
            raise _Unverified(f"a size is dynamic that was verified for one value only, in {node.like}")
        for axis in node.axes:
            each, size = verified[axis.name], tensor.shape[axis.dim]
            low, high = ((end - axis.offset) // axis.scale for end in _bounds(size))
            if low < each.low or high > each.high:
                raise _Unverified(
                    f"{each.name} may leave the verified range (use a Dim with min={each.low}, max={each.high})"
                )
            earlier = reach.get(each.name, each)
            reach[each.name] = Dimension(each.name, max(low, earlier.low), min(high, earlier.high))
            equal.setdefault(each.name, []).append((axis, size))
    for (first, size), *others in equal.values():
        for axis, other in others:
            if bool(name_of(size)) != bool(name_of(other)):
                raise _Unverified(f"{first.name} is dynamic in one input and fixed in another")
            torch._check((other - axis.offset) * first.scale == (size - first.offset) * axis.scale)
    return list(reach.values())


def _bounds(size: Any) -> tuple[int, int]:
    if not name_of(size):
        return int(size), int(size)
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return int(max(bounds.lower, 0)), int(min(bounds.upper, 2**63))


@contextlib.contextmanager
def _libraries_as_verified(forward: Forward) -> Iterator[None]:
    """The exporter turns oneDNN and cuDNN off while it traces, which would change the ops that patterns name."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    for name, switch in _SWITCHES.items():
        switch(name not in (forward.terms.flags or {}))
    try:
        yield
    finally:
        for switch, was_on in zip(_SWITCHES.values(), before, strict=True):
            switch(was_on)
