"""Products that an unrolled loop repeats with one weight, and which of them can be done together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.products import Product, products
from kernelopt.rules.matching.savings import is_real


@dataclass(frozen=True)
class Layer:
    """The weight and bias that products share. Each use of a linear layer transposes the weight anew."""

    weight: str
    transposed: bool
    bias: str | None

    @property
    def inputs(self) -> list[str]:
        return [self.weight, *([self.bias] if self.bias else [])]

    def ops(self, product: Product) -> list[Op]:
        return [product.b, product.op] if self.transposed else [product.op]


def repeated_layers(graph: Graph) -> dict[Layer, list[Product]]:
    """In the graph's order. A bias must be the same for every row."""
    layers = defaultdict(list)
    for product in products(graph, "mm", "addmm"):
        bias = product.bias
        if is_real(product.op) and (not bias or math.prod(bias.tensor.shape[:-1]) == 1):
            transposed = product.b.kind == "t" and graph.sole_user(product.b) is not None
            weight = product.b.operands[0] if transposed else product.b.name
            if product.a.name not in (weight, product.b.name):
                layers[Layer(weight, transposed, bias.name if bias else None)].append(product)
    return {layer: uses for layer, uses in layers.items() if len(uses) > 1}


@dataclass
class Dependencies:
    """Which products each op depends on, as bit sets, so that thousands of ops take one pass."""

    graph: Graph
    _own: dict[str, int] = field(default_factory=dict)
    _upstream: dict[str, int] = field(default_factory=dict)
    _awaited: int = 0

    def __post_init__(self) -> None:
        self._own = {op.name: 1 << index for index, op in enumerate(self.graph.of_kind("mm", "addmm"))}
        for op in self.graph.ops:
            self._upstream[op.name] = self._own.get(op.name, 0) | self.needs(op.operands)

    def bit(self, product: Product) -> int:
        return self._own[product.op.name]

    def needs(self, names: Iterable[str]) -> int:
        bits = 0
        for name in names:
            bits |= self._upstream[name]
        return bits

    def merge(self, members: Sequence[Product], inputs: Sequence[str]) -> bool:
        """Claim the products for one site, unless it or an earlier site waits for them: that could close a cycle."""
        awaited = self._awaited | self.needs(inputs)
        if any(awaited & self.bit(product) for product in members):
            return False
        self._awaited = awaited
        return True


def stacked_source(graph: Graph, parts: Sequence[Op]) -> tuple[str, int] | None:
    """The tensor and dimension of which `parts` are all the slices, in order, and have one reader each."""
    if parts[0].kind != "select":
        return None
    source, dim = graph.by_name[parts[0].operands[0]], parts[0].args["dim"]
    whole = len(parts) == source.tensor.shape[dim] and all(
        part.kind == "select" and part.args == parts[0].args | {"index": index} and graph.sole_user(part)
        for index, part in enumerate(parts)
    )
    return (source.name, dim) if whole else None
