"""The sizes that vary in a symbolic graph: their names, their values in a call, and the nodes that compute them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Values = Mapping[Any, int]  # of each symbol, in one call
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(number: Any) -> Any:
    """Its value in the call that was traced. None for one that depends on the data."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def name_of(number: Any) -> str | None:
    """None for a number that does not vary."""
    return str(number.node.expr) if isinstance(number, _SYMBOLIC) and number.node.expr.free_symbols else None


def is_size(node: Node) -> bool:
    """Whether the node gives a number that follows from the inputs' shapes."""
    value = node.meta.get("val")
    return isinstance(value, _SYMBOLIC) and example_of(value) is not None


def is_symbolic(inputs: Sequence[Any]) -> bool:
    """Dynamo passes each size that varies as an input of its own."""
    return any(isinstance(value, torch.SymInt) for value in inputs)


def values_in(module: GraphModule, arguments: Sequence[Any]) -> Values:
    inputs = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return {size.node.expr: given for size, given in zip(inputs, arguments, strict=True) if name_of(size)}


def value_of(number: Any, values: Values) -> Any:
    """The traced example stands in for a symbol that has no value."""
    example = example_of(number)
    if not name_of(number) or not number.node.expr.free_symbols <= values.keys():
        return example
    return type(example)(number.node.expr.subs(values))


class SizeNodes:
    """Makes nodes that compute a size from the graph's inputs alone."""

    def __init__(self, module: GraphModule) -> None:
        self._graph, self._made = module.graph, dict[Any, Node]()
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._first = next(node for node in module.graph.nodes if node.op != "placeholder")

    def of(self, size: torch.SymInt) -> Any:
        expression = size.node.expr
        if not expression.free_symbols:
            return int(expression)
        if expression not in self._made:
            with self._graph.inserting_before(self._first):
                tracer, last = torch.fx.proxy.GraphAppendingTracer(self._graph), self._first.prev
                roots = {symbol: torch.fx.Proxy(self._root(symbol), tracer) for symbol in expression.free_symbols}
                self._made[expression] = sympy_interp(PythonReferenceAnalysis, roots, expression).node
            while (last := last.next) is not self._first:
                last.meta["val"] = last.target(*torch.fx.map_arg(last.args, lambda read: read.meta["val"]))
        return self._made[expression]

    def _root(self, symbol: Any) -> Node:
        values = [(node, node.meta.get("val")) for node in self._inputs]
        for node, value in values:
            if name_of(value) and value.node.expr == symbol:
                return node
        for node, value in values:
            for dim, size in enumerate(value.shape if torch.is_tensor(value) else ()):
                if name_of(size) and size.node.expr == symbol:
                    return self._graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
        raise LookupError(f"no input has the size {symbol}")


def root_sizes(module: GraphModule) -> None:
    """No size is then read off a computed tensor, which would count as a second reader of it."""
    readers = [
        node
        for node in module.graph.nodes
        if is_size(node) and any(read.op != "placeholder" and not is_size(read) for read in node.all_input_nodes)
    ]
    sizes = SizeNodes(module) if readers else None
    for node in readers:
        assert sizes
        size = sizes.of(node.meta["val"])
        for user in list(node.users):
            user.args, user.kwargs = torch.fx.map_arg(
                (user.args, user.kwargs), lambda read, node=node, size=size: size if read is node else read
            )
    for node in readers:
        module.graph.erase_node(node)
