"""Frozen weights: what depends on weights alone is computed once, and again only after they change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelopt.dispatch.capture import is_random
from kernelopt.dispatch.internals import version_of

Extend = Callable[[Sequence[Any]], list[Any]]


def stamp(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Changes on `load_state_dict` and on any write, except one made through `.data`."""
    return [(tensor.data_ptr(), version_of(tensor)) for tensor in tensors]


def fold(module: GraphModule) -> Extend | None:
    """Turn the graph's weight-derived values into further inputs. Returns what adds those to its arguments."""
    placeholders = module.graph.find_nodes(op="placeholder")
    written = {
        node.args[0] for node in module.graph.nodes if node.op == "call_function" and node.is_impure() and node.args
    }
    places = [index for index, node in enumerate(placeholders) if node.meta.get("weight") and node not in written]
    derived, computed = _weight_only(module, {placeholders[index] for index in places})
    frontier = [
        node
        for node in derived
        if node in computed and torch.is_tensor(node.meta.get("val")) and not derived.keys() >= node.users.keys()
    ]
    if not frontier:
        return None
    graph = torch.fx.Graph()
    copies = {placeholders[index]: graph.placeholder(f"weight{index}") for index in places}
    for node in derived:
        copies[node] = copies[node] if node in copies else graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in frontier])
    graph.eliminate_dead_code()
    prepare = GraphModule(module, graph)
    for index, node in reversed(list(enumerate(frontier))):
        with module.graph.inserting_after(placeholders[-1]):
            folded = module.graph.placeholder(f"folded{index}")
        folded.meta = dict(node.meta)
        node.replace_all_uses_with(folded)
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or is_random(node))
    module.recompile()
    cache: dict[str, Any] = {}

    def extend(arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[index] for index in places]
        if cache.get("stamp") != (now := stamp(weights)):
            cache.update(stamp=now, values=prepare(*weights), weights=weights)  # held, so no address is reused
        return [*arguments, *cache["values"]]

    return extend


def _weight_only(module: GraphModule, weights: set[Node]) -> tuple[dict[Node, None], set[Node]]:
    """The nodes that need no input, in order, and those of them that are more than a view of a weight."""
    returned = set(module.graph.output_node().all_input_nodes)  # a caller may write to a result
    for node in reversed(module.graph.nodes):
        if node in returned and getattr(node.target, "is_view", False):
            returned.update(node.all_input_nodes)
    derived: dict[Node, None] = {}
    computed: set[Node] = set()
    for node in module.graph.nodes:
        inputs = node.all_input_nodes
        pure = node.op == "call_function" and not (node.is_impure() or is_random(node) or node in returned)
        if node in weights or (pure and inputs and all(read in derived for read in inputs)):
            derived[node] = None
            if pure and (not getattr(node.target, "is_view", True) or not computed.isdisjoint(inputs)):
                computed.add(node)
    return derived, computed
