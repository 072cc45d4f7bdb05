"""What a graph proves about a mask that it builds: that it is causal, or the same for every query.

An integer tensor made from `arange` is followed as a linear function of its indices, and a mask as the conditions
that must all hold at a place. Sizes that vary never enter a function, so what is proved holds at every size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.views import is_one, permutation

_COPIES = ("clone", "alias", "detach", "lift_fresh_copy")
_FILLED = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}
_FILL_ARGUMENTS = {"full": "fill_value", "new_full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
_ORDERS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}  # holds where sign * (self - other) + shift >= 0
_MOST_DEPTH = 100  # of ops in a row


class Linear(NamedTuple):
    """`sum(step * index) + start`, with a step for each dimension. One of size 1 has a step of 0."""

    steps: tuple[int, ...]
    start: int = 0

    @property
    def is_never_negative(self) -> bool:
        return min((self.start, *self.steps)) >= 0

    def plus(self, other: "Linear", times: int = 1) -> "Linear":
        steps = tuple(own + times * step for own, step in zip(self.steps, other.steps, strict=True))
        return Linear(steps, self.start + times * other.start)

    def times(self, factor: int, shift: int = 0) -> "Linear":
        return Linear(tuple(factor * step for step in self.steps), factor * self.start + shift)


class Structure(NamedTuple):
    """A mask is the causal triangle, if `is_causal`, and beside it a rest."""

    is_causal: bool
    has_rest: bool
    by_query: bool  # whether the rest may differ from one query to the next


class _Condition(NamedTuple):
    """Holds where `function` is not negative. If it is not `known`, its steps only mark what it may depend on."""

    function: Linear
    known: bool = True


def structure_of(graph: Graph, mask: Op, shown: bool, plane: Sequence[int]) -> Structure:
    """For scores whose last sizes are `plane`, and a mask that has the value `shown` at the keys that are seen."""
    shape = mask.tensor.shape
    conditions = set(_Prover(graph).conditions(mask, shown))
    triangle = _Condition(Linear((*[0] * (len(shape) - 2), 1, -1)))
    is_causal = triangle in conditions and always_equal(plane, plane[::-1])
    rest = conditions - {triangle} if is_causal else conditions
    return Structure(is_causal, bool(rest), any(any(each.function.steps[-2:-1]) for each in rest))


def filled_with(op: Op) -> float | None:
    """The number that is everywhere in a new tensor."""
    number = _FILLED.get(op.kind, op.args.get(_FILL_ARGUMENTS.get(op.kind, "")))
    return None if number is None or varies(number) or isinstance(number, dict) else float(number)


class _Prover:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._found, self._depth = graph, dict[Any, Any](), 0
        self._data: set[str] = set()
        for op in graph.ops:
            if op.target in ("input", "weight") or not self._data.isdisjoint(op.operands):
                self._data.add(op.name)

    def conditions(self, op: Op, truth: bool) -> list[_Condition]:
        """All of which hold just where the op's value, as a truth value, is `truth`."""
        found = self._once((op.name, truth), lambda: self._conditions(op, truth))
        if found is None:
            marks = (
                int(not is_one(size) and stride != 0)
                for size, stride in zip(op.tensor.shape, op.tensor.strides, strict=True)
            )
            return [_Condition(Linear(tuple(marks)), known=False)]
        return [each for each in found if not (each.known and each.function.is_never_negative)]

    def value(self, op: Op) -> Linear | None:
        """Only of types in which positions cannot overflow or be rounded."""
        is_exact = op.type and op.type.dtype in ("int64", "int32")
        found: Linear | None = self._once(op.name, lambda: self._value(op)) if is_exact else None
        return found and _fitted(found, op)

    def _once(self, key: Any, find: Callable[[], Any]) -> Any:
        if key not in self._found:
            self._depth += 1
            self._found[key] = find() if self._depth < _MOST_DEPTH else None
            self._depth -= 1
        return self._found[key]

    def _conditions(self, op: Op, truth: bool) -> list[_Condition] | None:
        source, kind, rank = self._graph.operand(op, "self"), op.kind, len(op.tensor.shape)
        if op.name in self._data and "float" in op.tensor.dtype:
            return None  # a pattern would match a mask that is made otherwise up to here
        if (number := filled_with(op)) in (0, 1):
            return [_Condition(Linear((0,) * rank, 0 if bool(number) == truth else -1))]
        if not (source and source.type):
            return None
        if (indices := self._indices(op, source)) is not None:
            return [_moved(each, indices, op) for each in self.conditions(source, truth)]
        is_logical = op.tensor.dtype == "bool"
        if kind == "_to_copy" and (is_logical or source.tensor.dtype == "bool"):
            return self.conditions(source, truth)
        if is_logical and kind in ("bitwise_not", "logical_not"):
            return self.conditions(source, not truth)
        if is_logical and kind in (("bitwise_and", "logical_and") if truth else ("bitwise_or", "logical_or")):
            sides = [self._graph.by_name[name] for name in op.operands]
            found = [each for side in sides for each in self.conditions(side, truth)]
            return [each._replace(function=_broadcast(each.function, rank)) for each in found] if sides[1:] else None
        if kind in ("tril", "triu") and not varies(op.args["diagonal"]):
            kept = Linear((*[0] * (rank - 2), 1, -1), op.args["diagonal"]).times(1 if kind == "tril" else -1)
            inner = self.conditions(source, True)
            if not truth and inner:
                return None
            return [*inner, _Condition(_fitted(kept if truth else kept.times(-1, -1), op))]
        return self._compared(op, source, truth) if is_logical and kind in (*_ORDERS, "eq", "ne") else None

    def _compared(self, op: Op, source: Op, truth: bool) -> list[_Condition] | None:
        difference, wants_equal = self._sum(op, -1), truth == (op.kind == "eq")
        if op.kind in _ORDERS:
            holds = difference and difference.times(*_ORDERS[op.kind])
            return None if holds is None else [_Condition(holds if truth else holds.times(-1, -1))]
        if difference and not any(difference.steps):
            return [_Condition(Linear(difference.steps, 0 if (difference.start == 0) == wants_equal else -1))]
        other = op.args["other"]
        return self.conditions(source, not wants_equal) if other == 0 and not varies(other) else None

    def _value(self, op: Op) -> Linear | None:
        source, zeros = self._graph.operand(op, "self"), (0,) * len(op.tensor.shape)
        if op.kind == "arange":
            start, step = op.args.get("start", 0), op.args.get("step", 1)
            return Linear((step,), start) if _are_whole(start, step) else None
        if filled_with(op) == 0:
            return Linear(zeros)
        if op.kind == "cat":
            return self._joined(op)
        if not (source and source.type):
            return None
        if op.kind in ("add", "sub") and _are_whole(op.args["alpha"]):
            return self._sum(op, op.args["alpha"] * (1 if op.kind == "add" else -1))
        if op.kind == "cumsum":
            return None if self.conditions(source, False) else Linear(zeros)
        indices = _unmoved(op) if op.kind == "_to_copy" else self._indices(op, source)
        inner = None if indices is None else self.value(source)
        return None if inner is None or indices is None else _composed(inner, indices, op)

    def _sum(self, op: Op, times: int) -> Linear | None:
        """`self + times * other`."""
        sides, rank = [], len(op.tensor.shape)
        for name in ("self", "other"):
            operand, number = self._graph.operand(op, name), op.args[name]
            side = self.value(operand) if operand else Linear((), number) if _are_whole(number) else None
            if side is None:
                return None
            sides.append(_broadcast(side, rank))
        return sides[0].plus(sides[1], times)

    def _joined(self, op: Op) -> Linear | None:
        """The last piece's function, if each piece before it is one position that continues it."""
        *heads, last = (self._graph.by_name[name] for name in op.operands)
        dim, whole = op.args["dim"] % len(op.tensor.shape), self.value(last)
        if whole is None or any(len(piece.tensor.shape) != len(op.tensor.shape) for piece in (*heads, last)):
            return None
        for piece in reversed(heads):
            whole = whole.times(1, -whole.steps[dim])
            if not is_one(piece.tensor.shape[dim]) or self.value(piece) != _fitted(whole, piece):
                return None
        return whole

    def _indices(self, op: Op, source: Op) -> list[Linear] | None:
        """For an op that only picks elements: each of the source's indices, as a function of the op's."""
        own, old, new = _unmoved(op), source.tensor.shape, op.tensor.shape
        if op.kind in (*_COPIES, "expand"):
            return own[len(new) - len(old) :]
        if (order := permutation(op)) is not None:
            return [own[[each % len(new) for each in order].index(dim)] for dim in range(len(old))]
        if op.kind in ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"):
            kept = [index for index, size in zip(own, new, strict=True) if not is_one(size)]
            if not always_equal(*([size for size in shape if not is_one(size)] for shape in (old, new))):
                return None
            return [Linear((0,) * len(new)) if is_one(size) else kept.pop(0) for size in old]
        if op.kind == "slice" and _are_whole(start := op.args["start"] or 0, op.args["step"]) and start >= 0:
            own[op.args["dim"]] = own[op.args["dim"]].times(op.args["step"], start)
            return own
        if op.target == "aten.index.Tensor" and len(op.operands[1:]) == len(op.args["indices"]) == len(old):
            found = [self.value(self._graph.by_name[name]) for name in op.operands[1:]]
            usable = [_broadcast(each, len(new)) for each in found if each and each.is_never_negative]
            return usable if len(usable) == len(old) else None
        return None


def _unmoved(op: Op) -> list[Linear]:
    dims = range(len(op.tensor.shape))
    return [Linear(tuple(int(dim == own) for dim in dims)) for own in dims]


def _composed(function: Linear, indices: Sequence[Linear], op: Op) -> Linear:
    total = Linear((0,) * len(op.tensor.shape), function.start)
    for step, index in zip(function.steps, indices, strict=True):
        total = total.plus(index, step)
    return _fitted(total, op)


def _moved(condition: _Condition, indices: Sequence[Linear], op: Op) -> _Condition:
    """No index has a negative step, so marks cannot cancel."""
    return condition._replace(function=_composed(condition.function, indices, op))


def _fitted(function: Linear, op: Op) -> Linear:
    pairs = zip(function.steps, op.tensor.shape, strict=True)
    return Linear(tuple(0 if is_one(size) else step for step, size in pairs), function.start)


def _broadcast(function: Linear, rank: int) -> Linear:
    return Linear((*[0] * (rank - len(function.steps)), *function.steps), function.start)


def _are_whole(*numbers: Any) -> bool:
    return all(type(number) is int for number in numbers)
