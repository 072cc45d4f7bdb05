"""The matrix products of a graph."""

from dataclasses import dataclass

from kernelopt.ir.graph import Graph, Op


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
