"""The calls that a module was verified for: their structure, and the range of the sizes that vary."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

from kernelopt.ir.graph import TensorType
from kernelopt.record import Record, Tagged

Autocast = Literal["bf16", "fp16"]
Sizes = Mapping[str, int]  # by the name of a dimension
MOST_RECORDED_SIZES = 128  # of a range that CUDA graphs can serve, since each size needs its own


class Dimension(Record, frozen=True):
    """A size that varies from `low` to `high`, both included."""

    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.name} {self.low} to {self.high}"


class Axis(Record, frozen=True):
    """A tensor's dimension `dim`, whose size is `scale` times that of the named `Dimension`, plus `offset`."""

    dim: int
    name: str
    scale: int = 1
    offset: int = 0


class TensorInput(Tagged, frozen=True):
    like: TensorType
    fill: bool | int | float  # a value that it may hold everywhere
    axes: tuple[Axis, ...] = ()

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        varying = {axis.dim: axis.scale * sizes[axis.name] + axis.offset for axis in self.axes}
        return tuple(varying.get(dim, size) for dim, size in enumerate(self.like.shape))


class Constant(Tagged, frozen=True):
    value: bool | int | float | str | None


class Opaque(Tagged, frozen=True):
    """An object of which only the type's name is known."""

    kind: str


class Container(Tagged, frozen=True):
    kind: str  # its type, as "module:name"
    items: "tuple[Input, ...]"
    keys: tuple[int | str, ...] | None = None  # of a mapping


Input = TensorInput | Constant | Opaque | Container


class Example(Record, frozen=True):
    """One call's arguments, without their values."""

    args: tuple[Input, ...]
    kwargs: dict[str, Input]

    @property
    def tensors(self) -> list[TensorInput]:
        return [leaf for each in (*self.args, *self.kwargs.values()) for leaf in _tensors(each)]

    def elements_at(self, sizes: Sizes) -> int:
        """The measure of a call's size: how many elements its tensors that vary have."""
        return sum(math.prod(tensor.shape_at(sizes)) for tensor in self.tensors if tensor.axes)


class Interface(Record, frozen=True):
    examples: tuple[Example, ...] = ()  # one for each case, or one for the whole range
    dimensions: tuple[Dimension, ...] = ()  # none where shapes are fixed
    timed: tuple[dict[str, int], ...] = ()  # the sizes that gate 4 times, of which the first is compiled first
    checked: tuple[dict[str, int], ...] = ()  # further sizes, for gates 2 and 3
    autocast: Autocast | None = None
    only_reads: bool = False  # the model neither writes to its input tensors nor returns them, so copies would do

    @property
    def suits_cuda_graphs(self) -> bool:
        return math.prod(each.high - each.low + 1 for each in self.dimensions) <= MOST_RECORDED_SIZES

    @property
    def timed_elements(self) -> list[int]:
        return [self.examples[0].elements_at(sizes) for sizes in self.timed]

    @property
    def compile_order(self) -> list[dict[str, int]]:
        """A compiler tunes its code for the first size that it sees, so large ones go first."""
        rest = sorted((*self.timed[1:], *self.checked), key=self.examples[0].elements_at, reverse=True)
        return [*self.timed[:1], *rest]


def _tensors(node: Input) -> Iterator[TensorInput]:
    if isinstance(node, TensorInput):
        yield node
    elif isinstance(node, Container):
        for item in node.items:
            yield from _tensors(item)
