"""Marks each op with the user's modules that it belongs to, from Dynamo's graph to the one that Inductor is given.

A mark is in a node's `meta`, which no fingerprint, pattern or cache key reads. Nothing here runs in a served call.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kernelopt.compiler.buffer_origins import source_of
from kernelopt.ir.pattern import Site

Mark = frozenset[int]  # the `id` of each module
CALLER = 0  # in a mark: the module whose own code the graph was captured from
_KEY = "kernelopt_modules"
_NONE: Mark = frozenset()


def mark_captured(captured: GraphModule) -> None:
    """Dynamo keys its stack of modules by `id`, with "@" and a count from a module's second call on."""
    for node in captured.graph.nodes:
        keys = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
        node.meta[_KEY] = frozenset({next((int(key) for key in keys if key.isdecimal()), CALLER)})


class _Carrier(Interpreter):
    """Runs a graph that is being traced, and gives each node's mark to the nodes that it becomes."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        mode: Any = get_proxy_mode()
        for made in reversed(mode.tracer.graph.nodes):
            if _KEY in made.meta:
                break
            # What an edit has put in front of an op, such as a copy, belongs to that op.
            made.meta[_KEY] = next((each.meta[_KEY] for each in (node, *node.users) if _KEY in each.meta), _NONE)
        return result


@contextlib.contextmanager
def carried_from(function: Any) -> Iterator[None]:
    """Inside, a trace that calls `function` gets its marks, if it is a graph that has any."""
    if not isinstance(function, GraphModule) or not any(_KEY in node.meta for node in function.graph.nodes):
        yield
        return

    def forward(*inputs: Any) -> Any:
        carrier = _Carrier(function)
        carrier.extra_traceback = False
        return carrier.run(*inputs)

    vars(function)["forward"] = forward
    try:
        yield
    finally:
        del vars(function)["forward"]


def marks_of(module: GraphModule) -> dict[str, Mark]:
    return {node.name: node.meta.get(_KEY, _NONE) for node in module.graph.nodes}


def mark_replacements(
    module: GraphModule, sites: Sequence[Site], before: Mapping[str, Mark], successors: Mapping[str, str]
) -> None:
    """The ops that an edit has put in get the marks of all that it took out at that site."""
    new = {node.name: node for node in module.graph.nodes if node.name not in before}
    results = [[new.pop(name) for old in site.outputs if (name := successors[old]) in new] for site in sites]
    for site, waiting in zip(sites, results, strict=True):
        mark = _NONE.union(*(before[name] for name in site.ops))
        while waiting:
            node = waiting.pop()
            node.meta[_KEY] = mark
            waiting += [new.pop(read.name) for read in node.all_input_nodes if read.name in new]


def marks_by_place(traced: GraphModule, source: GraphModule) -> list[Mark]:
    """For each node of the graph that AOTAutograd traced from `source`."""
    marks = marks_of(source)
    return [marks.get(source_of(node) or "", _NONE) for node in traced.graph.nodes]
