"""Where the elements of a batched product's operands lie before they are copied, and where its result's end up."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.arrangement import Arrangement, Axis
from kernelopt.rules.matching.views import constant_factor, is_rearrangement

_WIDEST_GAIN = 2.0**100  # Triton would take a number outside fp32's normal range for fp64


class Layout(NamedTuple):
    """A batch of matrices within the op `holder`: its axes that the batch, the rows and the columns run through."""

    holder: Op
    axes: tuple[tuple[Axis, ...], ...]

    def transposed(self) -> "Layout":
        return Layout(self.holder, (self.axes[0], self.axes[2], self.axes[1]))


class Access(NamedTuple):
    """A way to read an operand or to write a result, which stands for `ops`.

    An operand is the product of its `layouts` and of `gain`. A second layout is that of a broadcast factor.
    """

    ops: tuple[Op, ...]
    layouts: tuple[Layout, ...]
    gain: float = 1.0

    def transposed(self) -> "Access":
        return self._replace(layouts=tuple(layout.transposed() for layout in self.layouts))


def reads(graph: Graph, operand: Op, taken: Container[str]) -> Iterator[Access]:
    """The operand as it is, from before its copies, and from before a factor too. None stands for an op in `taken`."""
    path = _path_to(graph, operand, taken)
    for own in ([operand], path):
        if layout := _layout_after(own):
            yield Access(tuple(own[1:]), (layout,))
    scaled = path[0]
    if scaled.name in taken or not graph.sole_user(scaled):
        return
    sources = sorted((graph.by_name[name] for name in scaled.operands), key=lambda op: op.type.numel if op.type else 0)
    if not all(
        op.type and (op.type.dtype, op.type.device) == (scaled.tensor.dtype, scaled.tensor.device) for op in sources
    ):
        return
    gain = 1.0 if scaled.kind == "mul" and len(sources) == 2 else constant_factor(scaled)
    if gain and 1 / _WIDEST_GAIN < abs(gain) < _WIDEST_GAIN:
        paths = [_path_to(graph, source, taken) + path for source in reversed(sources)]
        layouts = tuple(layout for own in paths if (layout := _layout_after(own)))
        if len(layouts) == len(paths):
            yield Access(tuple(op for own in paths for op in own[1:]), layouts, gain)


def writes(graph: Graph, product: Op, taken: Container[str]) -> Iterator[Access]:
    """The result as it is, and as each copy that follows has it."""
    path, arrangement = [product], Arrangement.of(product.tensor.shape)
    while True:
        if not path[-1].is_view and (layout := _layout_within(path[-1], arrangement)):
            yield Access(tuple(path[1:]), (layout,))
        op = graph.sole_user(path[-1])
        if not (op and op.name not in taken and is_rearrangement(graph, op) and (moved := arrangement.after(op))):
            return
        path, arrangement = [*path, op], moved


def _path_to(graph: Graph, op: Op, taken: Container[str]) -> list[Op]:
    """An earlier op, and the rearrangements and broadcasts from it to `op`, each of which has one reader."""
    path = [op]
    while (op.kind == "expand" or is_rearrangement(graph, op)) and graph.sole_user(op) and op.name not in taken:
        path.insert(0, op := graph.by_name[op.operands[0]])
    return path


def _layout_after(path: Sequence[Op]) -> Layout | None:
    """Of the last op within the first. An op that is no rearrangement counts as a broadcast."""
    arrangement: Arrangement | None = Arrangement.of(path[0].tensor.shape)
    for op in path[1:]:
        if arrangement:
            is_repeat = op.kind in ("expand", "mul")
            arrangement = arrangement.broadcast(op.tensor.shape) if is_repeat else arrangement.after(op)
    axes = tuple(own for dim in range(3) if arrangement and (own := arrangement.along([dim])) is not None)
    return Layout(path[0], axes) if len(axes) == 3 else None


def _layout_within(holder: Op, arrangement: Arrangement) -> Layout | None:
    """Of a product within the op that has this arrangement of it."""
    places: dict[Axis, Axis] = {}  # for each axis of the product, that of the holder
    for dim in range(len(arrangement.shape)):
        if (own := arrangement.along([dim])) is None:
            return None
        for place, axis in enumerate(own):
            places[axis] = Axis(dim, axis.size, math.prod(later.size for later in own[place + 1 :]))
    ordered = sorted(places, key=lambda axis: -axis.step)
    return Layout(holder, tuple(tuple(places[axis] for axis in ordered if axis.dim == dim) for dim in range(3)))
