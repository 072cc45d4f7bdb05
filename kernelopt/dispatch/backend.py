"""The `torch.compile` backend that both captures a model's graphs and replays a recipe on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch._inductor import list_mode_options
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import align_inputs_from_check_idxs
from torch.fx import GraphModule

from kernelopt.dispatch import capture, freezing
from kernelopt.dispatch.code import load_source
from kernelopt.dispatch.graph import Graph
from kernelopt.dispatch.memory_format import convolutions, with_memory_format
from kernelopt.dispatch.splice import extract, input_names, splice
from kernelopt.dispatch.stitch import Seam, apart, instrument, stitch
from kernelopt.recipe import WITHOUT_CUDA_GRAPHS, GraphEdit, KernelEdit, Recipe, Site


@dataclass
class Region:
    """A graph edit's site, with the code that stood there."""

    edit: GraphEdit
    site: Site
    original: GraphModule
    before: GraphModule  # computes the site's inputs from the graph's
    input_values: list[torch.Tensor]  # fake


@dataclass
class Program:
    """One of the model's graphs, compiled."""

    graph: Graph | None = None  # None where the graph has no functional ATen form
    regions: list[Region] = field(default_factory=list)
    seams: list[Seam] = field(default_factory=list)
    edits: set[str] = field(default_factory=set)
    edit_names: dict[str, str] = field(default_factory=dict)  # by the name that the wrapper calls
    source: str = ""  # the wrapper as it runs; empty in eager mode
    module: ModuleType | None = None  # the stitched wrapper
    inductor: Any = None
    extend: freezing.Extend | None = None  # adds the frozen values to the graph's arguments
    last_run: int = 0  # its place among all runs of its backend's programs; 0 for never
    tap: Callable[[Sequence[Any]], None] | None = None


class Backend:
    """A graph that the recipe does not know is compiled as the recipe's stock mode would compile it."""

    def __init__(self, recipe: Recipe, frozen: bool = False) -> None:
        self.recipe, self.frozen = recipe, frozen
        self.programs: list[Program] = []
        self.runs = 0
        self.failure: Exception | None = None  # Dynamo wraps a backend's errors in pages of advice

    def edits_that_ran(self, since: int = 0) -> set[str]:
        """`since` is an earlier value of `runs`."""
        return {edit for program in self.programs if program.last_run > since for edit in program.edits}

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        program = Program()
        try:
            compiled = self._compile(program, captured, inputs)
        except Exception as error:
            self.failure = error
            raise
        self.programs.append(program)

        def run(*arguments: Any) -> Any:
            program.last_run = self.runs = self.runs + 1
            if program.tap:
                program.tap(arguments)
            return compiled(*(program.extend(arguments) if program.extend else arguments))

        return run

    def _compile(self, program: Program, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        mode = WITHOUT_CUDA_GRAPHS.get(self.recipe.mode, self.recipe.mode)
        options = {} if mode == "eager" else dict(list_mode_options(mode))
        try:
            aten = capture.trace_captured(captured, inputs)
        except Exception:  # control flow and the user's own kernels do not functionalize
            module = captured
        else:
            if any(capture.is_random(node) for node in aten.graph.nodes):
                options["fallback_random"] = True  # draw the numbers that eager would
            aten = self._edit_graph(program, aten, options)
            if self.frozen and (extend := freezing.fold(aten)):
                program.extend, inputs = extend, extend(inputs)
            module = aten if program.edits or program.extend else captured
        if mode == "eager":
            return module.forward
        # The AOTAutograd cache would keep our stitched code under the key of the stock graph.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            inner = functools.partial(self._compile_inner, program)
            return compile_fx(module, inputs, inner_compile=inner, config_patches=options)

    def _edit_graph(self, program: Program, aten: GraphModule, options: dict[str, Any]) -> GraphModule:
        fingerprint = capture.describe(aten).fingerprint
        for edit in (edit for edit in self.recipe.edits if isinstance(edit, GraphEdit)):
            for site in edit.sites:
                if site.graph == fingerprint:
                    program.regions.append(_region(aten, edit, site))
                    if op := splice(aten, edit, site):
                        program.edit_names[op] = edit.name
                    program.edits.add(edit.id)
        program.graph = capture.describe(aten, fingerprint)
        layout = self.recipe.dispatch("channels_last") or self.recipe.dispatch("contiguous")
        if layout and convolutions(aten):
            aten = with_memory_format(aten, channels_last=layout.setting == "channels_last")
            options["layout_optimization"] = False
            program.edits.add(layout.id)
        return aten

    def _compile_inner(self, program: Program, *args: Any, **kwargs: Any) -> Any:
        program.inductor = compiled = compile_fx_inner(*args, **kwargs)
        program.source = getattr(compiled, "source_code", None) or ""
        edits = [edit for edit in self.recipe.edits if isinstance(edit, KernelEdit)]
        if edits and program.source:
            source, program.seams = stitch(program.source, edits)
            if program.seams:
                program.source = source
                program.module = load_wrapper(program, source)
                install(program, program.module)
                program.edits |= {seam.edit.id for seam in program.seams}
                program.edit_names |= {seam.name: seam.edit.name for seam in program.seams}
        return compiled


def launcher(edit: KernelEdit) -> Callable[..., None]:
    return functools.partial(load_source(edit.source).launch, **edit.constants)


def load_wrapper(program: Program, source: str) -> ModuleType:
    """A module of its own for a rewritten wrapper, with the program's constants and edits bound."""
    key, path = PyCodeCache.write(source)
    module = PyCodeCache.load_by_key_path(key, path, attrs=dict(program.inductor.constants or {}))
    vars(module).update({seam.name: launcher(seam.edit) for seam in program.seams}, kernelopt_apart=apart)
    return module


def install(program: Program, wrapper: ModuleType) -> None:
    """Make the program run `wrapper`. Misaligned inputs are copied first, as its kernels assume."""
    compiled = program.inductor
    compiled.current_callable = align_inputs_from_check_idxs(
        wrapper.call, compiled.inputs_to_check, compiled.mutated_input_idxs
    )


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


def _region(aten: GraphModule, edit: GraphEdit, site: Site) -> Region:
    original = extract(aten, site)
    graph = torch.fx.Graph()
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    graph.graph_copy(aten.graph, copies)
    nodes = {node.name: node for node in copies}
    names = input_names(aten, site)
    graph.output([copies[nodes[name]] for name in names])
    before = GraphModule(aten, graph)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    before.recompile()
    return Region(edit, site, original, before, [nodes[name].meta["val"] for name in names])
