"""Replaces a pool that runs alone, well above its memory floor, by a tiled kernel with no index arithmetic."""

from collections.abc import Iterator
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.fusion.size_range import has_fixed_settings, typical_sizes
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, LAUNCH_MS, is_contiguous, own_ms
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source

# By the number of pooled dimensions. A 1-d pool reaches the graph as a 2-d one.
_POOLS = {"avg_pool2d": 2, "avg_pool3d": 3, "max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_WELL_ABOVE = 1.3  # times the floor
_EXPECTED = 1.15  # times the floor
_MAX_SIZE = 2**30  # the kernel's limit on rows and on columns


def propose(context: RuleContext) -> Iterator[Proposal]:
    sites, saving = [], 0.0
    for graph in context.dispatch.graphs:
        for op in graph.of_kind(*_POOLS):
            source, values = graph.operand(op, "self"), _values(graph, op)
            if not (source and source.type and values and values.type and values.type.numel):
                continue
            x, out = source.type, values.type
            if x.device != "cuda" or x.dtype not in FLOAT_SIZES or not (is_contiguous(x) and is_contiguous(out)):
                continue
            if max(x.shape[-1], x.numel // x.shape[-1]) > _MAX_SIZE or not has_fixed_settings(op):
                continue
            floor = context.hardware.memory_ms((x.numel + out.numel) * FLOAT_SIZES[x.dtype])
            ms = own_ms(context.dispatch, op, [op], {x.numel})
            if ms and ms > floor * _WELL_ABOVE + LAUNCH_MS:
                names = tuple(dict.fromkeys((op.name, values.name)))
                constants = _constants(op) | typical_sizes(x)
                sites.append(Site(graph.fingerprint, names, (source.name,), (values.name,), constants))
                saving += float(ms - floor * _EXPECTED - LAUNCH_MS)
    if sites:
        edit = context.edit("tiled pooling", kernel_source("pooling"), "pool", sites)
        yield Proposal(edit, "memory_access", f"{len(sites)} pools run well above their memory floor", saving)


def _values(graph: Graph, op: Op) -> Op | None:
    """The op that gives the pooled values, or None if a max pool's indices are read too."""
    if op.kind.startswith("avg"):
        return op
    user = graph.sole_user(op)
    return user if user and user.target == "getitem" and user.args["1"] == 0 else None


def _constants(op: Op) -> dict[str, Any]:
    def each(value: int | list[int]) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (_POOLS[op.kind] // len(values))

    return {
        "maximum": op.kind.startswith("max"),
        "kernel_size": each(op.args["kernel_size"]),
        "stride": each(op.args["stride"] or op.args["kernel_size"]),
        "padding": each(op.args["padding"]),
        "dilation": each(op.args.get("dilation", 1)),
        **{name: op.args[name] for name in ("ceil_mode", "count_include_pad", "divisor_override") if name in op.args},
    }
