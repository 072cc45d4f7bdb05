"""The backend as the search uses it. It compiles the same code, and keeps what gate 2 and the profiler look into."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from msgspec.structs import replace
from torch.fx import GraphModule, Node

from kernelopt.compiler.backend import Backend, Program, install, load_wrapper
from kernelopt.compiler.capture import tensor_type
from kernelopt.compiler.graph_edit import copy_of, locate, replacement, sizes_at
from kernelopt.compiler.hand_over import as_captured
from kernelopt.compiler.kernel_edit import instrument
from kernelopt.compiler.symbols import Values, value_of
from kernelopt.ir.graph import Graph, TensorType
from kernelopt.ir.pattern import Pattern, Site, patterns_at
from kernelopt.ir.recipe import GraphEdit


@dataclass
class Region:
    """A site of a graph edit, with the code that stood there."""

    edit: GraphEdit
    site: Site
    pattern: Pattern  # equal for sites that need only one check
    module: GraphModule  # as it was before the edit

    @functools.cached_property
    def original(self) -> GraphModule:
        return self.original_at({})

    def original_at(self, values: Values) -> GraphModule:
        """In a call whose symbols have these values."""
        return extract(self.module, self.site, values)

    def replacement_at(self, values: Values) -> Callable[..., tuple[Any, ...]]:
        sizes = sizes_at(self.module, self.site, self._nodes)
        return replacement(self.edit, self.site, [value_of(size, values) for size in sizes])

    def input_types(self, values: Values) -> list[TensorType]:
        fakes = (node.meta["val"] for node in locate(self.module, self.site, self._nodes)[0])
        return [
            replace(
                tensor_type(fake),
                shape=tuple(value_of(size, values) for size in fake.shape),
                strides=tuple(value_of(stride, values) for stride in fake.stride()),
                symbols=(),
            )
            for fake in fakes
        ]

    def reads_weight(self, place: int) -> bool:
        """Whether that input is one of the model's weights, or a view of one."""
        node = locate(self.module, self.site, self._nodes)[0][place]
        while getattr(node.target, "is_view", False):
            node = node.all_input_nodes[0]
        return bool(node.meta.get("weight"))

    @property
    def _nodes(self) -> dict[str, Node]:
        return _nodes_of(self.module)


@functools.lru_cache(1)
def _nodes_of(module: GraphModule) -> dict[str, Node]:
    return {node.name: node for node in module.graph.nodes}


@dataclass
class InstrumentedProgram(Program):
    regions: list[Region] = field(default_factory=list)
    tap: Callable[[Sequence[Any]], None] | None = None  # is shown the arguments of each run


class InstrumentedBackend(Backend):
    program_type = InstrumentedProgram

    def _apply(self, program: Any, aten: GraphModule, graph: Graph, edit: GraphEdit, sites: Sequence[Site]) -> None:
        before = copy_of(aten)
        program.regions += [Region(edit, *each, before) for each in zip(sites, patterns_at(graph, sites), strict=True)]
        super()._apply(program, aten, graph, edit, sites)

    def _run(self, program: Any, compiled: Callable[..., Any], captured: GraphModule, *arguments: Any) -> Any:
        if program.tap:
            program.tap(arguments)
        return super()._run(program, compiled, captured, *arguments)


def extract(module: GraphModule, site: Site, values: Values = MappingProxyType({})) -> GraphModule:
    """The region alone, as a function from the site's inputs to its outputs."""
    inputs, region, outputs = locate(module, site)
    graph = torch.fx.Graph()
    arguments = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    copies = dict(zip(inputs, map(as_captured, arguments, inputs), strict=True))
    for node in region:
        copies[node] = graph.node_copy(node, lambda read: copies.get(read) or value_of(read.meta["val"], values))
        copies[node].meta = {} if values else copies[node].meta
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(module, graph)


@contextlib.contextmanager
def probed(programs: Sequence[Program], probe: Callable[..., Any]) -> Iterator[None]:
    """Inside, the wrappers make each call as `probe(program, launch, function, *args, **kwargs)`."""
    compiled = [(number, program) for number, program in enumerate(programs) if program.source]
    saved = [program.inductor.current_callable for _, program in compiled]
    try:
        for number, program in compiled:
            wrapper = load_wrapper(program, instrument(program.source))
            vars(wrapper)["kernelopt_probe"] = functools.partial(probe, number)
            install(program, wrapper)
        yield
    finally:
        for (_, program), original in zip(compiled, saved, strict=True):
            program.inductor.current_callable = original
