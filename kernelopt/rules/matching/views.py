"""Predicates on single ops, such as whether one only moves elements, and the walk back through reshapes."""

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.sizes import varies

RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "clone", "alias", "detach")
SIXTEEN_BITS = ("float16", "bfloat16")
FLOAT_WIDTHS = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}  # in bytes


def is_real(op: Op) -> bool:
    """Whether the op gives a tensor of a usual floating type that is not empty."""
    return op.type is not None and op.type.dtype in FLOAT_WIDTHS and op.type.numel > 0


def is_one(size: int) -> bool:
    """Whether a size is 1 over the whole range of shapes."""
    return size == 1 and not varies(size)


def is_plain_softplus(op: Op) -> bool:
    """Whether its tanh is that of `log(1 + exp(x))`. From 20 on, that and `tanh(x)` both round to 1."""
    return op.kind == "softplus" and op.args["beta"] == 1 and op.args["threshold"] >= 20


def is_rearrangement(graph: Graph, op: Op) -> bool:
    """Whether the op gives each of its operand's elements once, unchanged: a reshape, a transpose or a copy."""
    source = graph.operand(op, "self") if op.kind in (*RESHAPES, "t", "transpose", "permute", "_to_copy") else None
    if not (source and source.type and op.type):
        return False
    old, new = source.type, op.type
    return (old.numel, old.dtype, old.device) == (new.numel, new.dtype, new.device)


def is_reordering_copy(graph: Graph, op: Op) -> bool:
    """Whether the op copies its operand into another layout, which takes a pass over memory."""
    return op.kind in ("clone", "_to_copy") and graph.by_name[op.operands[0]].tensor.strides != op.tensor.strides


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


def first_result(graph: Graph, op: Op) -> Op | None:
    """The first of an op's many results, if nothing reads the others."""
    item = graph.sole_user(op)
    return item if item and item.kind == "getitem" and item.args["1"] == 0 else None


def gain_and_shift(graph: Graph, norm: Op) -> dict[str, Op]:
    """Those that a norm has, by the kernels' names for them."""
    named = {"gain": graph.operand(norm, "weight"), "shift": graph.operand(norm, "bias")}
    return {name: op for name, op in named.items() if op}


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
    return {"mul": other / 1, "div": 1 / other}.get(op.kind)


def slot(inputs: list[str], op: Op) -> int:
    """Where the op is among a site's inputs, which list it once."""
    if op.name not in inputs:
        inputs.append(op.name)
    return inputs.index(op.name)
