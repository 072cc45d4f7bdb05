"""The backend as the search uses it. It compiles the same code, and keeps what gate 2 and the profiler look into."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelopt.compiler.backend import Backend, Program, install, load_wrapper
from kernelopt.compiler.graph_edit import SUCCESSORS, locate
from kernelopt.compiler.kernel_edit import instrument
from kernelopt.ir.graph import Graph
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
        return extract(self.module, self.site)

    @property
    def input_values(self) -> list[torch.Tensor]:
        """Fake tensors."""
        return [node.meta["val"] for node in locate(self.module, self.site)[0]]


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


def copy_of(module: GraphModule, outputs: Sequence[str] | None = None) -> GraphModule:
    """With the same names, constants and fake tensors. Given `outputs`, it computes only those ops."""
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    results = graph.graph_copy(module.graph, copies)
    named = {node.name: copy for node, copy in copies.items()}
    for name, copy in named.items():
        copy.name = name
    graph.output(results if outputs is None else [named[name] for name in outputs])
    if outputs is not None:
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    copied = GraphModule(module, graph)
    copied.meta[SUCCESSORS] = dict(module.meta.get(SUCCESSORS, {}))
    return copied


def extract(module: GraphModule, site: Site) -> GraphModule:
    """The region alone, as a function from the site's inputs to its outputs."""
    inputs, region, outputs = locate(module, site)
    graph = torch.fx.Graph()
    arguments = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    copies = dict(zip(inputs, arguments, strict=True))
    for node in region:
        copies[node] = graph.node_copy(node, copies.__getitem__)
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
