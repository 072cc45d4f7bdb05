"""The matrix products and convolutions of a graph, in one form whichever ATen op computes them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.arrangement import Arrangement
from kernelopt.rules.matching.views import before_reshapes, is_real

_OPERANDS = {
    "aten.mm.default": ("self", "mat2", ""),
    "aten.bmm.default": ("self", "mat2", ""),
    "aten.addmm.default": ("mat1", "mat2", "self"),
    "aten.baddbmm.default": ("batch1", "batch2", "self"),
}
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


@dataclass(frozen=True)
class Product:
    """`alpha * (a @ b) + beta * bias`. Tracing turns `linear`, `matmul` and `einsum` into one, with views round it."""

    op: Op
    a: Op
    b: Op
    bias: Op | None
    alpha: float
    beta: float

    @property
    def is_plain(self) -> bool:
        return self.alpha == self.beta == 1

    @property
    def flops(self) -> int:
        return 2 * self.op.tensor.numel * self.a.tensor.shape[-1]


@dataclass(frozen=True)
class Layer:
    """A convolution of `x`, or the product `x @ weight`, without its bias.

    Either operand of a product can be read as the weight. Where that is the left one, the layer is `flipped`: the
    captured op holds the transposes of `x`, of `weight` and of the result.
    """

    op: Op
    x: Op
    weight: Op
    product: Product | None = None
    flipped: bool = False
    repeats: tuple[Op, ...] = ()  # the ops that repeat one weight for a whole batch

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result: (batch, channels, *places) for a convolution, and (batch, rows, channels) for a product."""
        shape = self.op.tensor.shape
        if not self.product:
            return shape
        return (math.prod(shape[:-2]), *shape[-2:][:: -1 if self.flipped else 1])

    @property
    def channel_dim(self) -> int:
        return 2 if self.product else 1

    @property
    def arrangement(self) -> Arrangement:
        """How the captured op holds the result."""
        axes = Arrangement.of(self.shape).axes
        if self.flipped:
            axes = tuple(axis for dim in (0, 2, 1) for axis in axes if axis.dim == dim)
        return Arrangement(axes, self.op.tensor.shape)

    @property
    def has_one_weight(self) -> bool:
        """False for a batch of products with a weight each."""
        return not self.product or math.prod(self.weight.tensor.shape[:-2]) == 1

    @property
    def depth(self) -> int:
        """How many input channels each result reads."""
        return self.product.a.tensor.shape[-1] if self.product else self.x.tensor.shape[1] // self.op.args["groups"]

    @property
    def geometry(self) -> dict[str, Any]:
        """A convolution's arguments, with one number for each spatial dimension. For a product, `flipped`."""
        if self.product:
            return {"flipped": self.flipped}
        rank, found = len(self.shape) - 2, {name: self.op.args[name] for name in _GEOMETRY}
        return {name: (value * rank)[:rank] if isinstance(value, list) else value for name, value in found.items()}

    @property
    def flops(self) -> int:
        if self.product:
            return self.product.flops
        places = (self.x if self.op.args["transposed"] else self.op).tensor
        return 2 * self.weight.tensor.numel * places.numel // places.shape[1]


def product_of(graph: Graph, op: Op) -> Product | None:
    a, b, bias = (graph.operand(op, name) for name in _OPERANDS.get(op.target, ("", "", "")))
    alpha, beta = op.args.get("alpha", 1), op.args.get("beta", 1)
    # A factor of zero is no factor here: the op then ignores that operand, and any NaN in it.
    scaled = all(isinstance(number, int | float) and number for number in (alpha, beta))
    if a and b and op.type and a.type and op.type.numel and a.type.numel and scaled:
        return Product(op, a, b, bias, alpha, beta)
    return None


def layers_of(graph: Graph, op: Op) -> Iterator[Layer]:
    """One for a convolution, two for a product, and none for any other op."""
    if not is_real(op):
        return
    if op.kind == "convolution":
        x, weight = graph.operand(op, "input"), graph.operand(op, "weight")
        if x and weight and is_real(x) and is_real(weight):
            yield Layer(op, x, weight)
    elif product := product_of(graph, op):
        for x, operand, flipped in ((product.a, product.b, False), (product.b, product.a, True)):
            weight, repeats = (operand, ()) if x is operand else _before_repeats(graph, operand)
            yield Layer(op, x, weight, product, flipped, repeats)


def _before_repeats(graph: Graph, operand: Op) -> tuple[Op, tuple[Op, ...]]:
    """The one matrix of which a batch is copies, and the ops that copy it. Any other operand stands for itself."""
    expanded, path = before_reshapes(graph, operand)
    matrix, plane = graph.operand(expanded, "self"), operand.tensor.shape[-2:]
    if not (matrix and expanded.kind == "expand" and graph.sole_user(expanded)):
        return operand, ()
    is_one = matrix.tensor.shape[-2:] == plane and matrix.tensor.numel == math.prod(plane)
    return (matrix, (expanded, *reversed(path))) if is_one else (operand, ())
