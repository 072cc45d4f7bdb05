"""A layer norm or RMS norm over the last dimension, with the residual sum before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, is_contiguous
from kernelopt.rules.matching.views import first_result, is_rearrangement

_FP32_EPS = 2.0**-23  # what `rms_norm` takes where it is given none


@dataclass(frozen=True)
class RowNorm:
    """`result = norm(x + residual) * gain + shift`. Only `result` and `total`, the sum, may have other readers."""

    result: Op
    ops: tuple[Op, ...]
    x: Op
    eps: float
    centered: bool
    gain: Op | None = None
    shift: Op | None = None
    residual: Op | None = None
    total: Op | None = None


def row_norm(graph: Graph, result: Op) -> RowNorm | None:
    """The norm that ends in `result`, if all its tensors are contiguous and of one type."""
    norm = _called(graph, result) or _written_out(graph, result)
    if not norm or not isinstance(norm.eps, float | int) or varies(norm.eps):
        return None
    like = result.tensor

    def fits(op: Op | None, shape: tuple[int, ...]) -> bool:
        own = op and op.type
        is_alike = own and (own.dtype, own.device) == (like.dtype, like.device)
        return bool(own and is_alike and always_equal(own.shape, shape) and is_contiguous(own))

    if not (fits(norm.x, like.shape) and fits(result, like.shape)):
        return None
    if not all(fits(op, like.shape[-1:]) for op in (norm.gain, norm.shift) if op):
        return None
    if (terms := terms_of(graph, norm.x)) and all(fits(term, like.shape) for term in terms):
        return replace(norm, ops=(norm.x, *norm.ops), x=terms[0], residual=terms[1], total=norm.x)
    return norm


def norm_through_casts(graph: Graph, result: Op) -> RowNorm | None:
    """The norm that ends in `result`, with any casts round it and before its gain. It takes in no residual."""
    top, casts = _before_casts(graph, result)
    norm = _called(graph, top) or _written_out(graph, top)
    for scaled, gain in () if norm else _factors(graph, top):
        core, inner = _before_casts(graph, scaled)
        if (bare := _called(graph, core) or _written_out(graph, core)) and not (bare.gain or bare.shift):
            norm = replace(bare, ops=(*bare.ops, *inner, top), gain=gain)
    if not norm or not isinstance(norm.eps, float | int) or varies(norm.eps):
        return None
    ops = (*norm.ops, *casts)
    x, widening = _before_casts(graph, norm.x)
    if all(user in (*ops, *widening) for op in widening for user in graph.users(op)):
        norm, ops = replace(norm, x=x), (*widening, *ops)
    shape, device = result.tensor.shape, result.tensor.device
    tensors = [(norm.x, shape), *((op, shape[-1:]) for op in (norm.gain, norm.shift) if op)]
    fits = all(
        always_equal(op.tensor.shape, own) and op.tensor.dtype in FLOAT_SIZES and op.tensor.device == device
        for op, own in tensors
    )
    is_private = all(user in ops for op in ops if op is not result for user in graph.users(op))
    return replace(norm, result=result, ops=ops) if fits and is_private else None


def terms_of(graph: Graph, op: Op) -> list[Op]:
    """The two tensors of which the op is the plain sum, or none."""
    is_sum = op.target == "aten.add.Tensor" and op.args["alpha"] == 1 and len(op.operands) == 2
    return [graph.by_name[name] for name in op.operands] if is_sum else []


def is_stored(graph: Graph, op: Op, readers: Sequence[Op]) -> bool:
    """Whether the op is in memory anyway. Otherwise Inductor computes it inside these readers, as it does a bias."""
    if any(user not in readers for user in graph.users(op)):
        return True
    while is_rearrangement(graph, op):
        op = graph.by_name[op.operands[0]]
    if op.kind == "getitem" and graph.by_name[op.operands[0]].target.startswith("kernelopt."):
        return True
    return op.target in ("input", "weight") or op.kind in ("mm", "addmm", "bmm")


def _before_casts(graph: Graph, op: Op) -> tuple[Op, list[Op]]:
    casts = []
    while op.kind == "_to_copy" and (source := graph.by_name[op.operands[0]]).tensor.device == op.tensor.device:
        if not {source.tensor.dtype, op.tensor.dtype} <= FLOAT_SIZES.keys():
            break
        casts.append(op)
        op = source
    return op, casts


def _called(graph: Graph, result: Op) -> RowNorm | None:
    op = graph.by_name[result.operands[0]] if result.kind == "getitem" else None
    if not (op and op.kind in ("native_layer_norm", "_fused_rms_norm") and first_result(graph, op) is result):
        return None
    x, gain, shift = (graph.operand(op, name) for name in ("input", "weight", "bias"))
    if not x or len(op.args["normalized_shape"]) != 1:
        return None
    eps = _FP32_EPS if op.args["eps"] is None else op.args["eps"]
    return RowNorm(result, (op, result), x, eps, op.kind == "native_layer_norm", gain, shift)


def _written_out(graph: Graph, result: Op) -> RowNorm | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, and a gain, with the factors of each product in either order."""
    for scaled, gain in (*_factors(graph, result), (result, None)):
        for x, root in _factors(graph, scaled):
            ops = [root]
            while len(ops) < 4 and ops[-1].operands:
                ops.append(graph.by_name[ops[-1].operands[0]])
            if [op.kind for op in ops[:3]] != ["rsqrt", "add", "mean"] or len(ops) < 4:
                continue
            _, shifted, mean, square = ops
            is_square = square.args.get("exponent") == 2 if square.kind == "pow" else square.kind == "mul"
            is_of_x = square.operands == [x.name] * (1 if square.kind == "pow" else 2)
            is_of_rows = mean.args.get("dim") in ([-1], [len(x.tensor.shape) - 1]) and mean.args.get("keepdim")
            inner = [*ops, scaled] if gain else ops
            if is_square and is_of_x and is_of_rows and shifted.args["alpha"] == 1 and all(map(graph.sole_user, inner)):
                return RowNorm(result, (*inner, result), x, shifted.args["other"], centered=False, gain=gain)
    return None


def _factors(graph: Graph, op: Op) -> Iterator[tuple[Op, Op]]:
    if op.target == "aten.mul.Tensor" and len(op.operands) == 2:
        left, right = (graph.by_name[name] for name in op.operands)
        yield from ((left, right), (right, left))
