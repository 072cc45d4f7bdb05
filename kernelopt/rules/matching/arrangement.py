"""Where the elements of a tensor lie after any run of reshapes, transposes and copies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.views import is_rearrangement, permutation


class Axis(NamedTuple):
    """A dimension of the original tensor, or a part that a reshape has split off: `size` places, `step` apart."""

    dim: int
    size: int
    step: int = 1


@dataclass(frozen=True)
class Arrangement:
    """A tensor of `shape` whose elements, in row-major order, run through `axes` of an original tensor.

    No axis has size 1, and neighbours that continue each other are joined. So equal views have equal arrangements.
    """

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Arrangement":
        return cls(tuple(Axis(dim, size) for dim, size in enumerate(shape) if size > 1), tuple(shape))

    @property
    def is_in_order(self) -> bool:
        """Whether a reshape alone gives it."""
        return self.axes == in_order(self.axes)

    @property
    def constants(self) -> dict[str, list[int]]:
        """How a kernel makes it from elements in their original order: reshape, permute, and reshape again."""
        original = sorted(self.axes, key=_place)
        order = [original.index(axis) for axis in self.axes]
        return {"sizes": [axis.size for axis in original], "order": order, "shape": list(self.shape)}

    def reshaped(self, shape: Sequence[int]) -> "Arrangement":
        return Arrangement(self.axes, tuple(shape))

    def along(self, dims: Iterable[int]) -> tuple[Axis, ...] | None:
        """The axes that these dimensions run through, in turn. None where a reshape has cut an axis unevenly."""
        spans: list[tuple[int, int]] = []  # ranges of row-major strides
        for dim in dims:
            high = math.prod(self.shape[dim:])
            if (low := high // self.shape[dim]) < high:
                spans.append((low, spans.pop()[1] if spans and spans[-1][0] == high else high))
        found = []
        for low, high in spans:
            stride = math.prod(self.shape)
            for axis in self.axes:
                extent, stride = stride, stride // axis.size
                if (start := max(low, stride)) < (stop := min(high, extent)):
                    if start % stride or stop % start or extent % stop:
                        return None
                    found.append(Axis(axis.dim, stop // start, axis.step * start // stride))
        return _joined(found)

    def taking(self, dims: Sequence[int]) -> "Arrangement | None":
        """With only these dimensions, in this order."""
        axes = self.along(dims)
        return None if axes is None else Arrangement(axes, tuple(self.shape[dim] for dim in dims))

    def transposed(self) -> "Arrangement | None":
        return self.taking([*range(len(self.shape) - 2), -1, -2])

    def broadcast(self, shape: Sequence[int]) -> "Arrangement | None":
        """Repeated to fill `shape`, along new axes whose step is 0."""
        if math.prod(shape) == math.prod(self.shape):
            return self.reshaped(shape)
        padded, axes = self.reshaped((1,) * (len(shape) - len(self.shape)) + self.shape), list[Axis]()
        for dim, size in enumerate(shape):
            own = padded.along([dim]) if padded.shape[dim] == size else (Axis(0, size, 0),)
            if own is None:
                return None
            axes += own
        return Arrangement(_joined(axes), tuple(shape))

    def after(self, op: Op) -> "Arrangement | None":
        """`op` must be a rearrangement."""
        order = permutation(op) if self.axes else None
        return self.taking(order) if order else self.reshaped(op.tensor.shape)


@dataclass(frozen=True)
class View:
    """A run of rearrangements as one: `ops` give `source` this `arrangement`, and each of them has one reader."""

    source: Op
    ops: tuple[Op, ...]
    arrangement: Arrangement

    @property
    def changes_nothing(self) -> bool:
        return self.arrangement == Arrangement.of(self.source.tensor.shape)


def view_of(graph: Graph, op: Op) -> View:
    """The longest run that ends in `op`, which is empty where `op` is no rearrangement."""
    path = [op]
    while is_rearrangement(graph, path[-1]) and graph.sole_user(path[-1]):
        path.append(graph.by_name[path[-1].operands[0]])
    view = None
    for link in reversed(path):
        if view and (arrangement := view.arrangement.after(link)):
            view = View(view.source, (*view.ops, link), arrangement)
        else:
            view = View(link, (), Arrangement.of(link.tensor.shape))
    assert view
    return view


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes in the order of the original tensor."""
    return _joined(sorted(axes, key=_place))


def _place(axis: Axis) -> tuple[int, int]:
    return axis.dim, -axis.step


def _joined(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    joined: list[Axis] = []
    for axis in axes:
        continues = joined and (joined[-1].dim, joined[-1].step) == (axis.dim, axis.size * axis.step)
        joined.append(axis._replace(size=joined.pop().size * axis.size) if continues else axis)
    return tuple(joined)
