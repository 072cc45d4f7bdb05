"""Capture: tracing Dynamo's graph to functional ATen before decomposition, and describing that as plain data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from kernelopt.compiler import module_marks
from kernelopt.compiler.symbols import example_of, is_size, is_symbolic, name_of, root_sizes
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.record import digest


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    """Trace to functional ATen. Norms and softmax are still whole, and nothing runs on a device."""
    mode = detect_fake_mode(inputs) or FakeTensorMode()
    fakes = [_fake(mode, value, is_symbolic(inputs)) for value in inputs]
    with mode, torch.no_grad():
        with module_marks.carried_from(function):
            traced = _functional(function, fakes)
        # Composite ops unfold after functionalization, and some write in place: matmul ends in squeeze_.
        if any(_writes(node) and node.args[0].op != "placeholder" for node in traced.graph.nodes):
            with module_marks.carried_from(traced):
                traced = _functional(traced, fakes)
    root_sizes(traced)
    traced.graph.eliminate_dead_code(has_effect)
    traced.recompile()
    return traced


def _fake(mode: FakeTensorMode, value: Any, symbolic: bool) -> Any:
    if not isinstance(value, torch.Tensor) or mode.is_our_fake(value):
        return value
    context = TracingContext.try_get()
    if symbolic and context and (sizes := context.tensor_to_context.get(value)):
        return mode.from_tensor(value, static_shapes=False, symbolic_context=sizes, source=sizes.tensor_source)
    return mode.from_tensor(value, static_shapes=True)


def _functional(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    if not any(name_of(size) for x in fakes for size in (x.shape if torch.is_tensor(x) else [x])):
        functional = torch.func.functionalize(lambda *values: function(*values))
        return make_fx(functional, _allow_non_fake_inputs=True)(*fakes)

    # ATen's own functionalization, and many of its composite ops, would take a size that varies as a constant.
    def with_inputs(*values: Any) -> Any:
        results = function(*values)
        is_written = (
            isinstance(x, FunctionalTensor) and torch._functionalize_has_data_mutation(x.elem) for x in values
        )
        return results, {place: values[place] for place, written in enumerate(is_written) if written}

    def writing_back(*values: Any) -> Any:
        results, written = dispatch_functionalize(with_inputs, FunctionalTensorMode())(*values)
        for place, content in written.items():
            values[place].copy_(content)
        return results

    with enable_python_dispatcher():
        return make_fx(writing_back, _allow_non_fake_inputs=True)(*fakes)


def _writes(node: Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable and isinstance(node.args[0], Node)


def trace_captured(captured: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """Trace Dynamo's graph, and name its inputs by position: Dynamo's names follow the caller's code."""
    traced = trace(captured, inputs)
    placeholders = zip(
        *(module.graph.find_nodes(op="placeholder") for module in (traced, captured)), inputs, strict=True
    )
    for index, (node, original, value) in enumerate(placeholders):
        node.meta["weight"] = is_weight(value)
        node.meta["tensor_dict"] = original.meta.get("tensor_dict", {})
        node.name = node.target = f"arg{index}"
    traced.recompile()
    return traced


def is_weight(value: Any) -> bool:
    """Whether an input of Dynamo's graph is a tensor that the model holds."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def written_inputs(aten: GraphModule) -> list[int]:
    written = {node.args[0] for node in aten.graph.nodes if _writes(node)}
    return [index for index, node in enumerate(aten.graph.find_nodes(op="placeholder")) if node in written]


def records_gradients(captured: GraphModule) -> bool:
    """Whether a result of Dynamo's graph is to be differentiated. A view of a weight only seems so."""
    results = [node.meta.get("example_value") for node in captured.graph.output_node().all_input_nodes]
    return any(getattr(result, "grad_fn", None) is not None for result in results)


def is_random(node: Node) -> bool:
    """Attention ops carry the random tag too, but draw nothing without dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return _named_arguments(node).get("dropout_p") != 0


def has_effect(node: Node) -> bool:
    """Like `Node.is_impure`, which takes every op with the random tag for random."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return is_random(node)
    return bool(node.is_impure())


def describe(module: GraphModule, fingerprint: str | None = None) -> Graph:
    nodes = [node for node in module.graph.nodes if not is_size(node)]
    ops = tuple(map(_describe, nodes))
    # Whether an input is a weight changes no result, and so is no part of the fingerprint.
    content = [(op.name, op.target.replace("weight", "input"), op.args, op.type) for op in ops]
    ops = tuple(_with_values(module, node, op) for node, op in zip(nodes, ops, strict=True))
    return Graph(fingerprint or digest(content), ops)


def tensor_type(tensor: torch.Tensor) -> TensorType:
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape, strides = (tuple(map(example_of, sizes)) for sizes in (tensor.shape, tensor.stride()))
    symbols = tuple(map(name_of, tensor.shape))
    return TensorType(shape, strides, dtype, tensor.device.type, symbols if any(symbols) else ())


def _describe(node: Node) -> Op:
    value = node.meta.get("val")
    concrete = isinstance(value, torch.Tensor) and None not in map(example_of, value.shape)
    if node.op == "placeholder":
        target = "weight" if node.meta.get("weight") else "input"
    elif node.op == "call_function":
        target = str(node.target) if hasattr(node.target, "_schema") else node.target.__name__
    else:
        target = "constant" if node.op == "get_attr" else node.op
    arguments = {name: _plain(argument) for name, argument in _named_arguments(node).items()}
    return Op(node.name, target, arguments, tensor_type(value) if concrete else None)


def _with_values(module: GraphModule, node: Node, op: Op) -> Op:
    """A constant gets a hash of its values, so that a pattern can tell one index or mask from another."""
    value: Any = getattr(module, node.target, None) if node.op == "get_attr" else None
    if type(value) is not torch.Tensor or value.is_meta:
        return op
    with unset_fake_temporarily():
        return replace(op, args={"values": digest(str(value.tolist()))})


def _named_arguments(node: Node) -> dict[str, Any]:
    if not hasattr(node.target, "_schema"):
        return {str(index): value for index, value in enumerate(node.args)} | dict(node.kwargs)
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(node.target._schema.arguments)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Node) and is_size(value):
        name, example = name_of(value.meta["val"]), example_of(value.meta["val"])
        return {"size": name, "example": example} if name else example
    if isinstance(value, Node):
        return {"ref": value.name}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinities
    return value if isinstance(value, bool | int | float | str | None) else str(value)
