"""Finding a pattern's region at other sizes, to make the exact patterns that another model needs.

The ops, their wiring, dtypes, ranks, broadcasts and the order of each tensor's dimensions in memory must agree, and so
must every argument that is not a size. Whether a replacement is right at the new sizes is left to the gates.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from kernelopt.ir.graph import CONVOLUTION_OPS, Graph, Op, TensorType
from kernelopt.ir.pattern import Matcher, Pattern, Site, patterns_of

# By their names in ATen's schemas. The last three are group norm's.
_SIZES = frozenset(
    {"size", "shape", "normalized_shape", "output_size", "split_size", "split_sizes", "length", "repeats"}
    | {"N", "C", "HxW"}
)
_BOUNDS = frozenset({"start", "end"})
_OPEN_END = 2**62  # `x[a:]` ends at the largest int64
_RESHAPES = frozenset({"view", "_unsafe_view", "reshape"})  # which of them a trace holds depends on the sizes


class Resizer:
    """A model's graphs, in which patterns that were made at other sizes can be looked for."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs = graphs

    @cached_property
    def _exact(self) -> list[Matcher]:
        return list(map(Matcher, self._graphs))

    @cached_property
    def _loose(self) -> list[Matcher]:
        return [Matcher(Graph(graph.fingerprint, tuple(map(_unsized, graph.ops)))) for graph in self._graphs]

    def unchanged(self, patterns: Sequence[Pattern]) -> tuple[Pattern, ...]:
        """Those that match as they are."""
        return tuple(each for each in patterns if any(matcher.sites(each) for matcher in self._exact))

    def resized(self, patterns: Sequence[Pattern]) -> tuple[Pattern, ...]:
        """An exact pattern for each distinct region that is like one of these.

        A rule worked out a pattern's constants for its sizes, so one that has any only matches as it is.
        """
        sites = [site for each in patterns if not each.constants for site in self._sites(each)]
        fixed = self.unchanged([each for each in patterns if each.constants])
        return (*fixed, *patterns_of(self._graphs, sites))

    def _sites(self, pattern: Pattern) -> Iterator[Site]:
        reads, ops = (tuple(map(_unsized, part)) for part in (pattern.reads, pattern.ops))
        loose = Pattern(reads, ops, pattern.inputs, pattern.outputs)
        for graph, matcher in zip(self._graphs, self._loose, strict=True):
            yield from matcher.sites(loose, partial(_is_laid_out_alike, pattern, graph))


def _target(op: Op) -> str:
    return "aten.view.default" if op.kind in _RESHAPES and op.args.keys() & _SIZES else op.target


def _unsized(op: Op) -> Op:
    args = {name: _bound(value) if name in _BOUNDS else value for name, value in op.args.items() if name not in _SIZES}
    rank = len(op.type.shape) if op.type else 0
    if op.kind in CONVOLUTION_OPS and 1 < op.args["groups"] == op.tensor.shape[1]:
        args["groups"] = "depthwise"
    like = op.type and TensorType((1,) * rank, (0,) * rank, op.type.dtype, op.type.device)
    return replace(op, target=_target(op), args=args, type=like)


def _bound(value: Any) -> Any:
    """A slice from the start, to the end or from the end stays one. Any other bound is a size."""
    is_inside = type(value) is int and 0 < value < _OPEN_END
    return "size" if is_inside or (isinstance(value, dict) and "size" in value) else value


def _is_laid_out_alike(pattern: Pattern, graph: Graph, bound: Mapping[str, str]) -> bool:
    """`bound` has the graph's name for each of the pattern's."""
    types = {own: (pattern.by_name[own].type, graph.by_name[name].type) for own, name in bound.items()}
    pairs = {own: (old, new) for own, (old, new) in types.items() if old and new}
    return all(_same_order(*pair) for pair in pairs.values()) and all(
        _same_broadcast(pairs[operand], pairs[op.name])
        for op in pattern.ops
        if op.name in pairs and not op.is_view
        for operand in op.operands
        if operand in pairs
    )


def _same_order(old: TensorType, new: TensorType) -> bool:
    """A dimension of size one, on either side, has no place in the order."""
    dims = [dim for dim, sizes in enumerate(zip(old.shape, new.shape, strict=True)) if min(sizes) > 1]

    def order(strides: tuple[int, ...]) -> list[bool]:
        return [strides[dim] == 0 for dim in dims] + [strides[a] > strides[b] for a, b in combinations(dims, 2)]

    return order(old.strides) == order(new.strides)


def _same_broadcast(operand: tuple[TensorType, TensorType], result: tuple[TensorType, TensorType]) -> bool:
    """Each is a pair of the old type and the new. Shapes are aligned at their ends, as in broadcasting."""
    sizes = zip(*(like.shape[::-1] for like in (*operand, *result)), strict=False)
    return all((old == 1) == (new == 1) for old, new, *results in sizes if min(results) > 1)
