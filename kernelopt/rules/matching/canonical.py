"""The canonical graph: a read-only view of a captured graph, in which equal spellings look the same."""

from dataclasses import dataclass
from functools import cached_property

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.affine_chain import Chain, chain_from
from kernelopt.rules.matching.arrangement import View, view_of
from kernelopt.rules.matching.layers import Layer, Product, layers_of, product_of


@dataclass(frozen=True)
class CanonicalGraph:
    """A graph's products, layers, affine chains and folded views, which all keep the captured ops that they stand for.

    Each part is in the graph's order, and is worked out when a rule first asks for it.
    """

    graph: Graph

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return tuple(product for op in self.graph.ops if (product := product_of(self.graph, op)))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Each convolution, and each product twice: with either operand as its weight."""
        return tuple(layer for op in self.graph.ops for layer in layers_of(self.graph, op))

    @cached_property
    def readings(self) -> tuple[Chain, ...]:
        """The longest chain from each of `layers`."""
        return tuple(chain for layer in self.layers if (chain := chain_from(self.graph, layer)))

    @cached_property
    def chains(self) -> tuple[Chain, ...]:
        """One reading of each captured op: the longest, and of equals the one whose weight the model holds."""
        best: dict[str, Chain] = {}
        for chain in self.readings:
            name = chain.layer.op.name
            best[name] = max(best.get(name, chain), chain, key=self._merit)
        return tuple(best.values())

    def view(self, op: Op) -> View:
        """The op as one rearrangement of the earliest op that holds the same elements for it alone."""
        return view_of(self.graph, op)

    def _merit(self, chain: Chain) -> tuple[int, bool, bool]:
        layer = chain.layer
        return sum(1 for _ in chain.stages()), layer.has_one_weight, self.view(layer.weight).source.target == "weight"
