"""Following one axis of a value back through the op that makes it, where each place on it is computed apart."""

import math
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op, TensorType

_ELEMENTWISE = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "pow", "reciprocal", "sqrt", "rsqrt", "exp", "log", "erf", "abs"}
    | {"sin", "cos", "tanh", "sigmoid", "silu", "gelu", "relu", "leaky_relu", "elu", "mish", "softplus", "hardtanh"}
    | {"hardswish", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"}
    | {"_to_copy", "clone", "alias", "detach"}
)
RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze")
_ALONG_ONE = ("_softmax", "_log_softmax", "_safe_softmax", "cat", "slice", "split", "split_with_sizes")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var", "linalg_vector_norm")
_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


class Axis(NamedTuple):
    """It lies in the dimension `dim`, which may hold others round it. One step along it is `inner` places there."""

    dim: int
    inner: int = 1


Sources = dict[str, Axis]  # by argument; one that is missing is needed whole


def is_attention(op: Op) -> bool:
    return op.kind.startswith("_scaled_dot_product") and not op.args.get("dropout_p")


def result_type(graph: Graph, op: Op) -> TensorType | None:
    """Of an op with several results, that of one that is read."""
    return op.type or next((user.type for user in graph.users(op)), None)


def sources(graph: Graph, op: Op, axis: Axis, length: int) -> Sources | None:
    """Where the result's axis, of this length, lies in the operands. None if the op mixes places on it."""
    if not (out := result_type(graph, op)):
        return None
    rank, dim = len(out.shape), axis.dim
    if op.kind in _ELEMENTWISE:
        operands = {name: each.type for name in op.args if (each := graph.operand(op, name))}
        is_moved = any(like is None or like.device != out.device for like in operands.values())
        return None if is_moved else _broadcast(graph, op, axis, out, *operands)
    if op.kind in _PRODUCTS:
        left, right = _PRODUCTS[op.kind]
        own = {left: axis, right: axis} if dim < rank - 2 else {left if dim == rank - 2 else right: axis}
        return own | (_broadcast(graph, op, axis, out, "self") if left != "self" else {})
    if op.kind in _ALONG_ONE:
        return None if op.args["dim"] % rank == dim else {"tensors" if op.kind == "cat" else "self": axis}
    if op.kind in ("native_layer_norm", "_fused_rms_norm"):
        return {"input": axis} if dim < rank - len(op.args["normalized_shape"]) else None
    if is_attention(op):
        only_mixed = all(user.args["1"] == 0 for user in graph.users(op))
        masks = (name for name in ("attn_bias", "attn_mask") if name in op.args)
        is_rows = only_mixed and (rank, dim) == (4, 2) and out.shape[2] == length
        return {"query": axis} | _broadcast(graph, op, axis, out, *masks) if is_rows else None
    if op.kind == "getitem":
        return {"0": axis}
    source = graph.operand(op, "self")
    found = _through_view(op, source.type, out, axis, length) if source and source.type else None
    return found and {"self": found}


def _broadcast(graph: Graph, op: Op, axis: Axis, out: TensorType, *names: str) -> Sources:
    shapes = {name: operand.tensor.shape for name in names if (operand := graph.operand(op, name))}
    dims = {name: axis.dim - len(out.shape) + len(shape) for name, shape in shapes.items()}
    return {name: axis._replace(dim=dim) for name, dim in dims.items() if dim >= 0 and shapes[name][dim] > 1}


def _through_view(op: Op, source: TensorType, out: TensorType, axis: Axis, length: int) -> Axis | None:
    rank = len(source.shape)
    if op.kind in RESHAPES and source.dtype == out.dtype:
        step = math.prod(out.shape[axis.dim + 1 :]) * axis.inner
        for dim, size in enumerate(source.shape):
            after = math.prod(source.shape[dim + 1 :])
            if step % after == 0 and size * after % (step * length) == 0:
                return Axis(dim, step // after)
    elif op.kind in ("t", "transpose", "permute"):
        first, second = op.args.get("dim0", 0) % rank, op.args.get("dim1", -1) % rank
        order = op.args.get("dims") or [{first: second, second: first}.get(dim, dim) for dim in range(rank)]
        return axis._replace(dim=order[axis.dim] % rank)
    elif op.kind == "expand" and source.shape == out.shape:
        return axis
    elif op.kind == "select" or (op.kind in _REDUCTIONS and op.args.get("dim")):
        gone = {dim % rank for dim in (op.args["dim"] if op.kind != "select" else [op.args["dim"]])}
        kept = [dim for dim in range(rank) if dim not in gone or op.args.get("keepdim")]
        return None if kept[axis.dim] in gone else axis._replace(dim=kept[axis.dim])
    return None
