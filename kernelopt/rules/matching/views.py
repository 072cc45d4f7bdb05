"""Matching through ops that move no data, or copy it unchanged."""

import math
from collections.abc import Iterable, Sequence

from kernelopt.ir.graph import Graph, Op

RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "clone", "alias", "detach")


def is_reshape(graph: Graph, op: Op) -> bool:
    """Whether the op keeps its operand's elements in their row-major order."""
    source = graph.operand(op, "self") if op.kind in (*RESHAPES, "permute") else None
    if not (source and source.type and op.type):
        return False
    moved = [dim % len(op.type.shape) for dim in op.args["dims"]] if op.kind == "permute" else []
    moved = [dim for dim in moved if source.type.shape[dim] > 1]
    return (op.type.numel, op.type.dtype) == (source.type.numel, source.type.dtype) and moved == sorted(moved)


def before_reshapes(graph: Graph, op: Op) -> tuple[Op, list[Op]]:
    """The earliest op that holds the same matrices as `op`, and the reshapes from there, which nothing else reads."""
    path = [op]
    while is_reshape(graph, path[-1]) and graph.sole_user(path[-1]):
        path.append(graph.by_name[path[-1].operands[0]])
    last = max(index for index, link in enumerate(path) if link.tensor.shape[-2:] == op.tensor.shape[-2:])
    return path[last], path[:last]


def same_dims(shape: Sequence[int], dims: Iterable[int], original: Sequence[int]) -> list[int] | None:
    """The dimensions of `original` that `dims` of its reshape span, or None where they split one. Size 1 is ignored."""
    spans: list[tuple[int, int]] = []
    for dim in sorted({dim % len(shape) for dim in dims}, reverse=True):
        low, high = math.prod(shape[dim + 1 :]), math.prod(shape[dim:])
        spans.append((spans.pop()[0] if spans and spans[-1][1] == low else low, high))
    found = [
        dim
        for dim, size in enumerate(original)
        if size > 1 and any(low <= math.prod(original[dim:]) // size <= high // size for low, high in spans)
    ]
    whole = math.prod(original[dim] for dim in found) == math.prod(high // low for low, high in spans)
    return found if whole else None


def permutation(op: Op) -> list[int] | None:
    """The order in which a transpose or permute takes its operand's dimensions."""
    dims = list(range(len(op.tensor.shape)))
    if op.kind == "transpose":
        first, second = op.args["dim0"], op.args["dim1"]
        dims[first], dims[second] = dims[second], dims[first]
    return {"t": dims[::-1], "transpose": dims, "permute": op.args.get("dims")}.get(op.kind)


def constant_factor(op: Op) -> float | None:
    """The number by which the op multiplies its operand, unless that is zero."""
    other = op.args.get("other")
    if op.kind == "neg":
        return -1.0
    if not isinstance(other, int | float) or other == 0 or op.args.get("rounding_mode"):
        return None
    return {"mul": float(other), "div": 1 / other}.get(op.kind)


def slot(inputs: list[str], op: Op) -> int:
    """Where the op is among a site's inputs, which list it once."""
    if op.name not in inputs:
        inputs.append(op.name)
    return inputs.index(op.name)
