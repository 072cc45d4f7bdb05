"""A rotary embedding that turns each element of a head's first half with its partner in the second."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelopt.ir.graph import Graph, Op


@dataclass(frozen=True)
class Rotary:
    """`x * cos + cat([-high, low]) * sin`. The tables are as wide as `x`, or serve each of its halves."""

    x: Op
    cos: Op
    sin: Op
    ops: tuple[Op, ...]


def rotary(graph: Graph, result: Op) -> Rotary | None:
    """The one that ends in `result`, whose heads must have a fixed size. Its ops may have other readers."""
    return next(_whole(graph, result), None) or next(_by_halves(graph, result), None)


def _whole(graph: Graph, result: Op) -> Iterator[Rotary]:
    for straight, crossed in _sides(graph, result, "add"):
        for turned, sin in _sides(graph, crossed, "mul"):
            negated, low = _joined(graph, turned) or (None, None)
            if not (negated and low and negated.kind == "neg"):
                continue
            high = graph.by_name[negated.operands[0]]
            for x, cos in _sides(graph, straight, "mul"):
                if (cuts := _cuts(graph, x, low, high)) and _are_tables(cos, sin, x):
                    yield Rotary(x, cos, sin, (*cuts, negated, turned, straight, crossed, result))


def _by_halves(graph: Graph, result: Op) -> Iterator[Rotary]:
    """`cat([low * cos - high * sin, high * cos + low * sin])`."""
    if not (halves := _joined(graph, result)):
        return
    added: tuple[Op, ...] = next(_sides(graph, halves[1], "add"), ())
    factors = sorted(sorted(term.operands) for term in added if term.target == "aten.mul.Tensor")
    for kept, taken in list(_sides(graph, halves[0], "sub"))[:1]:
        for low, cos in _sides(graph, kept, "mul"):
            for high, sin in _sides(graph, taken, "mul"):
                x = _source(graph, low)
                is_rotation = factors == sorted([sorted([high.name, cos.name]), sorted([low.name, sin.name])])
                if x and is_rotation and (cuts := _cuts(graph, x, low, high)) and _are_tables(cos, sin, low):
                    yield Rotary(x, cos, sin, (*cuts, kept, taken, *added, *halves, result))


def _sides(graph: Graph, op: Op, kind: str) -> Iterator[tuple[Op, Op]]:
    """The two tensors that an op of this kind takes: as they stand, and then swapped."""
    if op.target == f"aten.{kind}.Tensor" and len(op.operands) == 2 and op.args.get("alpha", 1) == 1:
        left, right = (graph.by_name[name] for name in op.operands)
        yield from ((left, right), (right, left))


def _joined(graph: Graph, op: Op) -> list[Op]:
    is_pair = op.kind == "cat" and len(op.operands) == 2 and _is_last(op.args["dim"], op)
    return [graph.by_name[name] for name in op.operands] if is_pair else []


def _source(graph: Graph, half: Op) -> Op | None:
    return graph.operand(graph.by_name[half.operands[0]] if half.kind == "getitem" else half, "self")


def _cuts(graph: Graph, x: Op, low: Op, high: Op) -> list[Op]:
    """The ops that cut `x` into these halves, if they do."""
    width, cuts = x.tensor.shape[-1] if x.tensor.shape else 0, []
    for place, half in enumerate((low, high)):
        cut = graph.by_name[half.operands[0]] if half.kind == "getitem" else half
        if cut.kind not in ("slice", "split", "split_with_sizes") or cut.operands != [x.name]:
            return []
        if not _is_last(cut.args["dim"], x) or 2 * half.tensor.shape[-1] != width:
            return []
        if cut is half:
            taken = range(width)[cut.args["start"] : cut.args["end"] : cut.args["step"]]
            is_there = taken == range(place * width // 2, (place + 1) * width // 2)
        else:
            is_there = half.args["1"] == place
        if not is_there:
            return []
        cuts += [cut, half]
    return cuts


def _is_last(dim: int, op: Op) -> bool:
    return dim in (-1, len(op.tensor.shape) - 1)


def _are_tables(cos: Op, sin: Op, factor: Op) -> bool:
    return cos.tensor.shape == sin.tensor.shape and cos.tensor.shape[-1:] == factor.tensor.shape[-1:]
