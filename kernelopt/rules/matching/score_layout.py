"""Where attention's samples, heads, queries and keys lie in a tensor that holds one value for each score."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelopt.ir.graph import Op
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.views import is_one, permutation


class ScoreLayout(NamedTuple):
    """A tensor's shape, and its dimensions of more than one place: those of the batch, the queries' and the keys'."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "ScoreLayout":
        """In row-major order."""
        return cls(shape, tuple(dim for dim, size in enumerate(shape) if not is_one(size)))

    @property
    def sizes(self) -> list[int]:
        return [self.shape[dim] for dim in self.dims]

    @property
    def ends_in_plane(self) -> bool:
        """Whether the queries and the keys are the last two dimensions."""
        return self.dims[-2:] == (len(self.shape) - 2, len(self.shape) - 1)

    def of_operand(self, op: Op, source: Op) -> "ScoreLayout | None":
        """That of the source of a transpose, a reshape or a pointwise op, if it holds as many values."""
        own, old = ScoreLayout.of(self.shape), ScoreLayout.of(source.tensor.shape)
        if order := permutation(op):
            return ScoreLayout(old.shape, tuple(order[dim] % len(order) for dim in self.dims))
        if always_equal(own.sizes, old.sizes):
            return ScoreLayout(old.shape, tuple(old.dims[own.dims.index(dim)] for dim in self.dims))
        regroups_batch = self.dims[:-2] == own.dims[:-2] and always_equal(own.sizes[-2:], old.sizes[-2:])
        if not regroups_batch or op.tensor.numel != source.tensor.numel:
            return None
        return ScoreLayout(old.shape, (*old.dims[:-2], *old.dims[-2:][:: 1 if self.dims == own.dims else -1]))

    def fold(self, table: Op, batch: Sequence[int]) -> list[Any]:
        """How a table that is broadcast to this layout gets four dimensions, if it takes more than broadcasting.

        That is a shape to broadcast it to, an order of dimensions, and its final shape. It is repeated only where
        it differs along some of the dimensions that make up the samples, or the heads, and not along others.
        """
        shape = [*[1] * (len(self.shape) - len(table.tensor.shape)), *table.tensor.shape]
        *outer, row, column = self.dims
        is_in_place = always_equal([1, 1, *self.shape[:-2]][-2:], batch) and outer == sorted(outer)
        if self.ends_in_plane and len(table.tensor.shape) <= 4 and all(is_one(shape[dim]) for dim in outer):
            return []
        if self.ends_in_plane and len(self.shape) <= 4 and is_in_place:
            return []
        has_heads = always_equal(self.sizes[-3:-2], batch[1:])
        final: list[int] = []
        for dims, sizes in [(outer[:-1], batch[:1]), (outer[-1:], batch[1:])] if has_heads else [(outer, batch)]:
            differs = not all(is_one(shape[dim]) for dim in dims)
            shape = [self.shape[dim] if differs and dim in dims else size for dim, size in enumerate(shape)]
            final += sizes if differs else [1] * len(sizes)
        order = [*(dim for dim in range(len(shape)) if dim not in self.dims), *self.dims]
        return [shape, order, [*final, shape[row], shape[column]]]


def batch_of(sizes: Sequence[int]) -> list[int]:
    """The samples and the heads, for scores of these sizes."""
    *samples, heads = sizes[:-2] or (1,)
    # A product with 1 would be another formula than the size itself.
    return [samples[0] if len(samples) == 1 else math.prod(samples), heads]
