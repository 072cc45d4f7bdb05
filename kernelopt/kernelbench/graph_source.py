"""An ATen graph as the text of a Python function, and Python values as literals."""

import keyword
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kernelopt.kernelbench.bundle import fresh_name
from kernelopt.kernelbench.whole_graph import EditedGraph, NotOneGraph

_MOST_CONSTANT_ELEMENTS = 4096
_WIDTH = 120


class Code(str):
    """Text that `literal` leaves as it is."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, bool | int | float | str | None | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    raise NotOneGraph(f"the graph holds a {type(value).__name__}, which cannot be written as text")


def call_text(function: str, arguments: list[str], lead: str = "", indent: str = "") -> str:
    """`lead` and the call, on one line if they fit."""
    if len(line := f"{indent}{lead}{function}({', '.join(arguments)})") <= _WIDTH:
        return line
    lines = [""]
    for argument in arguments:
        if lines[-1] and len(indent) + len(lines[-1]) + len(argument) + 6 > _WIDTH:
            lines.append("")
        lines[-1] += f" {argument},"
    return "\n".join([f"{indent}{lead}{function}(", *(f"{indent}   {line}" for line in lines), f"{indent})"])


def function_source(name: str, graph: EditedGraph, aten: str, ops: Mapping[str, str], frees: bool) -> str:
    """A function of the call's tensors and then the weights.

    `aten` and `ops` are the file's names for `torch.ops.aten` and for the opaque ops. With `frees`, the function
    lets go of each value after its last use, as it must where no compiler plans its memory.
    """
    whole, nodes = graph.whole, list(graph.aten.graph.nodes)
    taken = {aten, *ops.values(), "torch", "float", "complex", *keyword.kwlist}
    parameters: dict[int | str, str] = {place: fresh_name(x, taken) for place, x in enumerate(whole.input_names)}
    parameters |= {path: fresh_name(path, taken) for path in whole.weights}
    placeholders = [node for node in nodes if node.op == "placeholder"]
    names = {node: parameters[origin] for node, origin in zip(placeholders, whole.origins, strict=True)}
    on_gpu = next((names[node] for node in placeholders if node.meta["val"].is_cuda), None)
    last_use = {read: node for node in nodes for read in node.all_input_nodes if read.op != "placeholder"}

    def text(value: Any) -> str:
        def plain(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return Code(f"{on_gpu}.device") if leaf.type == "cuda" and on_gpu else leaf.type
            return Code(names[leaf]) if isinstance(leaf, Node) else leaf

        return literal(torch.fx.node.map_aggregate(value, plain))

    lines = [call_text(name, list(parameters.values()), "def ") + ":"]
    for node in (node for node in nodes if node.op not in ("placeholder", "output")):
        if node.target is operator.getitem:
            names[node] = fresh_name(f"{names[node.all_input_nodes[0]]}_{node.args[1]}", taken)
            line = f"    {names[node]} = {text(node.args[0])}[{node.args[1]}]"
        else:
            function, args, kwargs = _call(graph, node, aten, ops)
            stem = function.split(".")[-2] if function.endswith(_overload(node)) else "result"
            names[node] = fresh_name(stem.strip("_"), taken)
            arguments = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
            line = call_text(function, arguments, f"{names[node]} = " if node.users else "", "    ")
        value = node.meta.get("val")
        lines.append(f"{line}  # {list(value.shape)}" if torch.is_tensor(value) and node.users else line)
        if frees and (dead := [names[read] for read in node.all_input_nodes if last_use.get(read) is node]):
            lines.append(f"    del {', '.join(dead)}")
    return "\n".join([*lines, f"    return {text(nodes[-1].args[0][whole.result])}"])


def opaque_name(node: Node) -> str:
    """As `EditedGraph.opaque` has it."""
    return str(getattr(node.target, "overloadpacket", ""))


def _overload(node: Node) -> str:
    return f".{getattr(node.target, '_overloadname', '?')}"


def _call(graph: EditedGraph, node: Node, aten: str, ops: Mapping[str, str]) -> tuple[str, Any, Mapping[str, Any]]:
    if node.op == "get_attr":
        value = operator.attrgetter(str(node.target))(graph.aten)
        if type(value) is not torch.Tensor or value.numel() > _MOST_CONSTANT_ELEMENTS:
            raise NotOneGraph("the graph holds a constant that is too large to write as text")
        return "torch.tensor", [value.tolist()], {"dtype": value.dtype, "device": value.device}
    if opaque_name(node) in ops:
        return ops[opaque_name(node)], node.args, node.kwargs
    if not isinstance(node.target, torch._ops.OpOverload):
        raise NotOneGraph(f"the graph calls {getattr(node.target, '__name__', node.target)}, which is no ATen op")
    namespace, _, op = str(node.target).partition(".")
    return f"{aten if namespace == 'aten' else f'torch.ops.{namespace}'}.{op}", node.args, node.kwargs
