"""The pools and reductions that a convolution's kernel can take of its own results."""

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.fusion.size_range import has_fixed_settings
from kernelopt.rules.matching.views import first_result

REDUCTIONS = {"max": "max", "amax": "max", "min": "min", "amin": "min", "sum": "sum", "mean": "mean"}
SOFTMAXES = {"_softmax": "softmax", "_log_softmax": "log_softmax"}
ACROSS_CHANNELS = REDUCTIONS | SOFTMAXES | {"logsumexp": "logsumexp"}
_POOLS = {
    **{f"max_pool{rank}d_with_indices": "max" for rank in (2, 3)},
    **{f"avg_pool{rank}d": "mean" for rank in (2, 3)},
}


def with_result(graph: Graph, op: Op) -> tuple[Op, ...]:
    """The op, and the one that takes its values if it gives indices too. None if those are read."""
    if op.type:
        return (op,)
    values = first_result(graph, op)
    return (op, values) if values else ()


def tiling_pool(op: Op, sizes: tuple[int, ...]) -> tuple[str, list[int]] | None:
    """Its "max" or "mean" and its window, if the op is a pool whose windows tile `sizes`, less any remainder."""
    if op.kind not in _POOLS or f"{len(sizes)}d" not in op.kind or not has_fixed_settings(op):
        return None
    window, stride = (
        list(given) * (len(sizes) // len(given))
        for given in (op.args["kernel_size"], op.args["stride"] or op.args["kernel_size"])
    )
    partial = op.args["ceil_mode"] and any(size % width for size, width in zip(sizes, window, strict=True))
    dense = set(op.args.get("dilation", [1])) == {1} and not any(op.args["padding"])
    if window != stride or partial or not dense or op.args.get("divisor_override"):
        return None
    return _POOLS[op.kind], window


def dimensions_of(op: Op, rank: int) -> set[int]:
    """Those that a reduction or a softmax names. It is empty if the op names none, or changes the type."""
    dim = op.args.get("dim")
    if dim is None or op.args.get("dtype") or op.args.get("half_to_float"):
        return set()
    return {each % rank for each in (dim if isinstance(dim, list | tuple) else [dim])}
