"""What a rule sees, and what it gives back. A rule is a module here with a function `propose(scene)`."""

import importlib.resources
from dataclasses import dataclass

from kernelopt.dispatch.calls import DispatchMap
from kernelopt.dispatch.graph import Graph, Op
from kernelopt.profile.roofline import Hardware
from kernelopt.recipe import Edit, Precision, Recipe
from kernelopt.search.plan import Direction


@dataclass(frozen=True)
class Scene:
    recipe: Recipe
    ms: float  # the whole call, as timed
    dispatch: DispatchMap
    hardware: Hardware
    precision: Precision


@dataclass(frozen=True)
class Proposal:
    edit: Edit
    direction: Direction
    evidence: str
    saving_ms: float  # an estimate, which orders the proposals and drops those that promise too little


def kernel_source(module: str) -> str:
    """The text of a file in `kernelopt.kernels`, read without importing torch."""
    return importlib.resources.files("kernelopt.kernels").joinpath(f"{module}.py").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Product:
    """`a @ b + bias`, whichever ATen op computes it."""

    op: Op
    a: Op
    b: Op
    bias: Op | None

    @property
    def flops(self) -> int:
        return 2 * self.op.tensor.numel * self.a.tensor.shape[-1]


def products(graph: Graph, *kinds: str) -> list[Product]:
    found = []
    for op in graph.of_kind(*kinds):
        names = {"addmm": ("mat1", "mat2", "self"), "baddbmm": ("batch1", "batch2", "self")}.get(
            op.kind, ("self", "mat2", "")
        )
        a, b, bias = (graph.operand(op, name) for name in names)
        plain = op.target.endswith(".default") and op.args.get("alpha", 1) == op.args.get("beta", 1) == 1
        if plain and a and b and op.type and a.type and op.type.numel and a.type.numel:
            found.append(Product(op, a, b, bias))
    return found
