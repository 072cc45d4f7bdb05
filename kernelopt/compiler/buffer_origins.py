"""Makes Inductor note which ops each of its buffers comes from, in the entry that it caches.

Its own comments would not do: C++ kernels have none, and on a cache hit they name the ops of whichever model was
compiled first. A place in the graph that Inductor is given is part of the cache's key, and so holds for every hit.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import compile_fx, ir
from torch._inductor.output_code import CompiledFxGraph
from torch.fx import GraphModule, Node

_NOTE = "kernelopt_origins"
_TAG = "+kernelopt-origins-1"  # so that an entry without the note is no hit
_PLACES: ContextVar[Mapping[Node | str, list[int]]] = ContextVar("places")


def install() -> None:
    """For the life of this process. The code that is generated stays the same."""
    if torch.compiler.config.cache_key_tag.endswith(_TAG):
        return
    torch.compiler.config.cache_key_tag += _TAG
    generate, construct = compile_fx.fx_codegen_and_compile, CompiledFxGraph.__init__

    @functools.wraps(generate)
    def generate_with_places(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        token = _PLACES.set(_places(module))
        try:
            return generate(module, *args, **kwargs)
        finally:
            _PLACES.reset(token)

    @functools.wraps(construct)
    def construct_with_note(compiled: Any, current_callable: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        construct(compiled, current_callable, graph, *args, **kwargs)
        setattr(compiled, _NOTE, _origins(graph.scheduler, _PLACES.get({})))

    vars(compile_fx)["fx_codegen_and_compile"] = generate_with_places
    setattr(CompiledFxGraph, "__init__", construct_with_note)  # noqa: B010


def origins_of(compiled: Any) -> Mapping[str, tuple[int, ...]]:
    """By buffer, the places of the ops that its writers compute. Empty without `install`."""
    return getattr(compiled, _NOTE, {})


def source_of(node: Node) -> str | None:
    """The name of the node that this one was traced from."""
    sources = node.meta.get("from_node")
    return str(sources[0].name) if sources else None


def _places(module: GraphModule) -> dict[Node | str, list[int]]:
    """By node, and by source too: Inductor's passes make new nodes, which keep only the source of the old."""
    places: dict[Node | str, list[int]] = defaultdict(list)
    for place, node in enumerate(module.graph.nodes):
        places[node].append(place)
        if source := source_of(node):
            places[source].append(place)
    return dict(places)


def _origins(scheduler: Any, places: Mapping[Node | str, list[int]]) -> dict[str, tuple[int, ...]]:
    origins: dict[str, set[int]] = defaultdict(set)
    for fused in scheduler.nodes if scheduler else ():
        nodes = [node for part in fused.get_nodes() if part.node for node in _computed(part.node)]
        keys = (node if node in places else source_of(node) or "" for node in nodes)
        found = {place for key in keys for place in places.get(key, [])}
        for buffer in fused.get_buffer_names():
            origins[scheduler.mutation_real_name.get(buffer, buffer)] |= found
    return {buffer: tuple(sorted(found)) for buffer, found in origins.items()}


def _computed(operation: Any) -> list[Node]:
    """Inductor also counts the views through which an operation reads, and all that an external call's inputs do."""
    if not isinstance(operation, ir.ComputedBuffer) and (own := getattr(operation, "fx_node", operation.origin_node)):
        return [own]
    nodes = [node for node in operation.origins if node.op == "call_function"]
    return [node for node in nodes if not getattr(node.target, "is_view", False)] or nodes
