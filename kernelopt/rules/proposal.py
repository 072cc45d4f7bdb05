"""What a rule sees, and what it gives back. A rule is a module in this package with a function `propose(context)`."""

import ast
import importlib.resources
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.plan import Direction
from kernelopt.ir.recipe import Edit, GraphEdit, Precision, Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.matching.canonical import CanonicalGraph

_KERNELS = "kernelopt.kernels."


@dataclass(frozen=True)
class RuleContext:
    """What every rule is given: a recipe, its graphs and measured calls, and the device that it ran on."""

    recipe: Recipe
    ms: float  # the whole call, as timed
    dispatch: DispatchMap
    hardware: Hardware
    precision: Precision
    suits_cuda_graphs: bool = True  # a range may have too many sizes
    clears_cache: bool = False  # a cache's unfilled places are known to hold no NaN that the model would meet
    autocast: bool = False  # the model is called under it
    _stored_graphs: tuple[Graph, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        graphs = tuple(graph.with_formulas() for graph in self.dispatch.graphs)
        vars(self).update(_stored_graphs=self.dispatch.graphs, dispatch=replace(self.dispatch, graphs=graphs))

    @property
    def has_range(self) -> bool:
        """Whether the model is compiled for a range of shapes. The sizes that vary are then `ir.sizes.Size`."""
        return any(graph.is_symbolic for graph in self.dispatch.graphs)

    @cached_property
    def canonical(self) -> tuple[CanonicalGraph, ...]:
        """The canonical view of each graph, which all rules share."""
        return tuple(map(CanonicalGraph, self.dispatch.graphs))

    def forbids_tf32(self, graph: Graph, convolution: Op) -> bool:
        """Whether this is an fp32 convolution on a GPU whose replacement must be as accurate as fp32."""
        allowed = self.precision == "tf32" or (graph.fingerprint, convolution.name) in self.dispatch.tf32_convolutions
        return convolution.type is not None and convolution.type.is_gpu_float32 and not allowed

    def edit(self, name: str, source: str, entry: str, sites: Iterable[Site]) -> GraphEdit:
        """The edit that calls `entry` of `source` at these sites, and wherever else their patterns match."""
        return GraphEdit(name, "rule", source, entry, patterns_of(self._stored_graphs, sites))


@dataclass(frozen=True)
class Proposal:
    """An edit that a rule wants tried, with its reason and its expected gain."""

    edit: Edit
    direction: Direction
    evidence: str
    saving_ms: float  # an estimate, which orders the proposals and drops those that promise too little

    def __post_init__(self) -> None:
        vars(self).update(saving_ms=float(self.saving_ms))  # one that was worked out from a `Size` could not be stored


def kernel_source(module: str) -> str:
    """The text of a file in `kernelopt.kernels`, read without importing torch."""
    return importlib.resources.files("kernelopt.kernels").joinpath(f"{module}.py").read_text(encoding="utf-8")


def whole_source(kernel: str, included: set[str] | None = None) -> str:
    """A kernel's file, with the text of each kernel file that it needs in place of the first import from it."""
    source, included = kernel_source(kernel).rstrip(), set() if included is None else included
    texts = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and (module := node.module or "").startswith(_KERNELS):
            is_new = module not in included
            included.add(module)
            texts.append((node, [whole_source(module.removeprefix(_KERNELS), included), ""] if is_new else []))
    lines = source.splitlines()
    for node, text in reversed(texts):
        lines[node.lineno - 1 : node.end_lineno] = text
    return "\n".join(lines) + "\n"
