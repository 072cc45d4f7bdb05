"""Attention with no softmax: two products, and the pointwise ops between them as Triton functions of a tile.

The ops are gathered backwards from the second product. They include those that make a value for each score out of
smaller tensors, as a decay is made from two vectors. What else they read are *tables*.
"""

import ast
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.attention import Attention, finish, four_dimensional, hide, take_operands
from kernelopt.rules.matching.epilogue import call_of
from kernelopt.rules.matching.masks import filled_with
from kernelopt.rules.matching.score_layout import ScoreLayout, batch_of
from kernelopt.rules.matching.views import RESHAPES, is_real, is_reshape

_PRODUCTS = ("aten.bmm.default", "aten.mm.default")
_MOVES = frozenset({*RESHAPES, "t", "transpose", "permute", "_to_copy"})
_COMPARISONS = ("gt", "lt", "ge", "le")


class PointwiseAttention(NamedTuple):
    """`after(where(seen, before(Q @ K'), fill)) @ V`. The attention's biases are the tables that `before` reads."""

    attention: Attention
    before: list[ast.stmt]
    after: list[ast.stmt]


class _Hiding(NamedTuple):
    """An op that keeps `scores` where `mask` is `shown`, or with no mask under the diagonal, and else gives `fill`."""

    scores: Op
    fill: float
    mask: Op | None = None
    shown: bool = True


def pointwise_attentions(graph: Graph) -> Iterator[PointwiseAttention]:
    for op in graph.ops:
        if op.target in _PRODUCTS and is_real(op) and (found := _Weights(graph, op).attention()):
            yield found


class _Weights:
    """The ops that compute the left operand of a product, and that nothing else reads."""

    def __init__(self, graph: Graph, second: Op) -> None:
        self.graph, self.second = graph, second
        self.first: Op | None = None
        self.steps: list[Op] = []  # in the graph's order
        self.numbers: dict[str, float] = {}  # of the ops that fill a tensor with one
        self.layouts: dict[str, ScoreLayout] = {}
        weights = graph.by_name[second.operands[0]]
        layout = ScoreLayout.of(weights.tensor.shape)
        # For each value that is still to be met, its layout as each reader has it.
        wanted: dict[str, list[ScoreLayout | None]] = {weights.name: [layout]} if layout.ends_in_plane else {}
        inside = {second.name}
        while wanted:
            op = graph.by_name[max(wanted, key=graph.places.__getitem__)]
            own, *others = wanted.pop(op.name)
            if not all(user.name in inside for user in graph.users(op)):
                continue
            if is_real(op) and (number := filled_with(op)) is not None and _is_fp32(number):
                self.numbers[op.name] = number
            elif not own or not all(other and other.dims == own.dims for other in others):
                continue
            elif op.target in _PRODUCTS and not self.first and own.dims[:-2] in ((), (0,)):
                self.first, self.layouts[op.name] = op, own
            elif self._is_step(op, own):
                self.steps.insert(0, op)
                self.layouts[op.name] = own
                for source in map(graph.by_name.__getitem__, op.operands):
                    wanted.setdefault(source.name, []).append(own.of_operand(op, source))
            else:
                continue
            inside.add(op.name)

    def _is_step(self, op: Op, layout: ScoreLayout) -> bool:
        sources = [self.graph.by_name[name] for name in op.operands]
        if not all(each.type and (each.type.device == op.tensor.device or not each.type.shape) for each in sources):
            return False
        if (sources[0] if op.kind in _COMPARISONS else op).tensor.dtype not in (self.second.tensor.dtype, "float32"):
            return False
        if op.kind in _MOVES:
            return op.kind == "expand" or layout.of_operand(op, sources[0]) is not None
        is_power, is_triangle = op.kind == "pow", op.kind in ("tril", "triu")
        if (is_power and op.args.get("exponent") not in (2, 3)) or (is_triangle and not layout.ends_in_plane):
            return False
        return op.kind != "batch_norm" and _call(op, dict.fromkeys(op.operands, ast.Name("y"))) is not None

    def attention(self) -> PointwiseAttention | None:
        graph, first, second = self.graph, self.first, self.second
        if not first or first.tensor.dtype != second.tensor.dtype or not is_real(graph.by_name[first.operands[0]]):
            return None
        found = Attention(
            graph, first, 1.0, [first, *map(graph.by_name.__getitem__, self.numbers), *self.steps, second]
        )
        batch = batch_of(max((layout.sizes for layout in self.layouts.values()), key=len))
        sides = [(first.operands[0], False), (first.operands[1], True)]
        sides = [*sides[:: 1 if self.layouts[first.name].ends_in_plane else -1], (second.operands[1], False)]
        take_operands(found, [four_dimensional(found, graph.by_name[name], batch, turned) for name, turned in sides])
        reads: list[tuple[Op, ScoreLayout]] = []
        place, hiding = self._hiding()
        if hiding and hiding.mask:
            hide(found, hiding.mask, hiding.shown, hiding.fill)
            reads += [(found.mask, self.layouts[self.steps[place].name])] if found.mask else []
        elif hiding:
            found.causal, found.fill = True, hiding.fill
        values: dict[str, ast.expr] = {name: ast.Constant(number) for name, number in self.numbers.items()}
        for table, layout in self._tables(self.steps[:place]):
            reads.append((table, layout))
            if table.name not in values:
                values[table.name] = ast.Subscript(ast.Name("entries"), ast.Constant(len(found.biases)))
                found.biases.append((table, 1.0))
        before = _body(first, self.steps[:place], values)
        after = _body(self.steps[place], self.steps[place + 1 :], values) if hiding else []
        if (last := graph.sole_user(second)) and is_reshape(graph, last):
            found.region.append(last)
        return PointwiseAttention(found, before, after) if found.fold(reads) and finish(found) else None

    def _tables(self, steps: list[Op]) -> Iterator[tuple[Op, ScoreLayout]]:
        """Each time that a step reads one, with the layout that it has or is broadcast to."""
        for op in steps:
            for name in op.operands:
                if name not in self.layouts and name not in self.numbers:
                    table, layout = self.graph.by_name[name], self.layouts[op.name]
                    yield table, layout.of_operand(op, table) or layout

    def _hiding(self) -> tuple[int, _Hiding | None]:
        """The last step that hides scores, if the steps after it read nothing else, and its place."""
        for place in reversed(range(len(self.steps))):
            op, earlier = self.steps[place], [each.name for each in (self.first, *self.steps[:place]) if each]
            later = {each.name for each in self.steps[place:]} | self.numbers.keys()
            if not all(later.issuperset(each.operands) for each in self.steps[place + 1 :]):
                continue
            hiding = self._as_hiding(op) if self.layouts[op.name].ends_in_plane else None
            if hiding and hiding.scores.name in earlier and not (hiding.mask and hiding.mask.name in earlier):
                return place, hiding
        return len(self.steps), None

    def _as_hiding(self, op: Op) -> _Hiding | None:
        operands = [self.graph.by_name[name] for name in op.operands]
        if op.kind == "tril" and op.args["diagonal"] == 0:
            return _Hiding(operands[0], 0.0)
        if op.target == "aten.masked_fill.Scalar":
            return _Hiding(operands[0], float(op.args["value"]), operands[1], False)
        if op.kind == "where":
            for shown, (scores, other) in ((True, operands[1:]), (False, operands[:0:-1])):
                if other.name in self.numbers:
                    return _Hiding(scores, self.numbers[other.name], operands[0], shown)
        return None


def _is_fp32(number: float) -> bool:
    """Triton would take a number outside fp32's normal range for fp64."""
    return number == 0 or math.isinf(number) or 2.0**-126 <= abs(number) <= (2 - 2.0**-23) * 2.0**127


def _call(op: Op, values: Mapping[str, ast.expr]) -> ast.Call | None:
    own: dict[str, ast.expr] = {}  # arguments that are not passed as an epilogue's would be
    if op.kind in ("tril", "triu"):
        own["distance"] = ast.Name("distance")
    elif op.target == "aten.masked_fill.Scalar" and not varies(fill := op.args["value"]) and _is_fp32(float(fill)):
        own["value"] = ast.Constant(float(fill))  # which may be the lowest of its type
    op = replace(op, args=op.args | {name: {"ref": f".{name}"} for name in own})
    names = [f"_{family}_{op.kind}" for family in ("score", "aten", "tile")]
    return call_of(op, names, {}, lambda name: values.get(name) or own[name.removeprefix(".")])


def _body(source: Op, steps: list[Op], known: Mapping[str, ast.expr]) -> list[ast.stmt]:
    """The statements that compute the steps from the source's values, and from the tables and numbers `known`."""
    body, values = list[ast.stmt](), {**known, source.name: ast.Name("y")}
    for op in steps:
        if op.kind in _MOVES:
            values[op.name] = values[op.operands[0]]
        elif call := _call(op, values):
            values[op.name] = ast.Name(f"y{len(body) + 1}")
            body.append(ast.Assign([values[op.name]], call))
    return body
