"""f(x)[rows] = f(x[rows]), where f computes each row apart: only the rows that are read are computed.

A classifier reads one token of its last block, and a prefill the last.
"""

import math
from collections.abc import Iterator
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.axes import RESHAPES, Axis, Sources, is_attention, result_type, sources
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, best_first, measured_ms, offer, pass_ms
from kernelopt.rules.matching.views import is_real
from kernelopt.rules.proposal import Proposal, RuleContext

_TO_THE_END = 2**62  # a slice that has no end is given one beyond this

Region = dict[str, tuple[Axis, Sources]]  # by op, the last first: where the rows lie in its result and its operands


def propose(context: RuleContext) -> Iterator[Proposal]:
    graphs = context.dispatch.graphs
    matches = (_match(context, graph, op) for graph in graphs for op in graph.of_kind("select", "slice"))
    evidence = "rows are computed that nothing reads"
    return offer(
        context, "only the rows that are read", "read_rows.read_rows", "algebra", evidence, best_first(matches)
    )


def _match(context: RuleContext, graph: Graph, cut: Op) -> Match | None:
    source = graph.by_name[cut.operands[0]]
    if not (is_real(source) and is_real(cut) and (rows := _rows(cut))):
        return None
    axis = Axis(cut.args["dim"] % len(source.tensor.shape))
    length, count = source.tensor.shape[axis.dim], 1 if cut.kind == "select" else cut.tensor.shape[axis.dim]
    if varies(count) or 2 * count > length:
        return None
    region = _region(
        graph, cut, axis, length, is_last=rows == [-1, None] or (rows[0] == length - 1 and not varies(length))
    )
    ops = [graph.by_name[name] for name in reversed(region)]
    saving = sum(_ms(context, graph, op) for op in ops) * (1 - count / length) - KERNEL_MS
    inputs = graph.boundary(region)[0]
    slots = {name: slot for slot, name in enumerate((*inputs, *(op.name for op in ops)))}
    steps = [_step(graph, op, region, slots) for op in ops[:-1]]
    constants = {"steps": steps, "rows": rows, "length": length, "shape": list(cut.tensor.shape)}
    return Site(graph.fingerprint, tuple(op.name for op in ops), inputs, (cut.name,), constants), float(saving)


def _rows(cut: Op) -> list[int | None] | None:
    """The start and end of a slice."""
    if cut.kind == "select":
        return [cut.args["index"], None if cut.args["index"] == -1 else cut.args["index"] + 1]
    start, end = cut.args["start"] or 0, cut.args["end"]
    return [start, None if end is None or end > _TO_THE_END else end] if cut.args["step"] == 1 else None


def _region(graph: Graph, cut: Op, axis: Axis, length: int, is_last: bool) -> Region:
    """The ops of which only those rows are read."""
    barred: set[str] = set()
    while True:
        region: Region = {cut.name: (axis, {"self": axis})}
        waiting = {graph.places[cut.operands[0]]}
        while waiting:
            waiting.remove(place := max(waiting))
            op = graph.ops[place]
            users = graph.users(op)
            if op.name in barred or any(user.name not in region for user in users):
                continue
            wanted = {region[user.name][1].get(name) for user in users for name in _arguments_that_read(user, op)}
            own = wanted.pop() if len(wanted) == 1 else None
            if own and (found := sources(graph, op, own, length)) is not None and _keeps_its_mask(graph, op, is_last):
                region[op.name] = own, found
                waiting |= {graph.places[name] for name in op.operands}
        # One of several results can be taken only with the op that gives them.
        torn = {
            name for name in region if (op := graph.by_name[name]).kind == "getitem" and op.operands[0] not in region
        }
        if not torn:
            return region
        barred |= torn


def _arguments_that_read(user: Op, op: Op) -> list[str]:
    read = {"ref": op.name}
    return [name for name, value in user.args.items() if value == read or (isinstance(value, list) and read in value)]


def _keeps_its_mask(graph: Graph, op: Op, is_last: bool) -> bool:
    """A causal flag counts rows from the first. The last row of a square sees every key, and so needs none."""
    if not (is_attention(op) and op.args["is_causal"]):
        return True
    queries, keys = (graph.by_name[op.args[name]["ref"]].tensor for name in ("query", "key"))
    return is_last and (queries.shape[2], queries.symbols[2:3]) == (keys.shape[2], keys.symbols[2:3])


def _step(graph: Graph, op: Op, region: Region, slots: dict[str, int]) -> list[Any]:
    axis, found = region[op.name]

    def argument(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [argument(name, item) for item in value]
        if not isinstance(value, dict):
            return value
        is_whole = value["ref"] not in region and name in found
        return {"slot": slots[value["ref"]], "axis": list(found[name]) if is_whole else None}

    arguments = {name: argument(name, value) for name, value in op.args.items() if name != "device"}
    if op.kind in (*RESHAPES, "expand"):
        shape = [-1 if dim == axis.dim else size for dim, size in enumerate(op.tensor.shape)]
        return ["aten.reshape.default", {"self": arguments["self"], "shape": shape}]
    if is_attention(op):
        mask = arguments.get("attn_bias") or arguments.get("attn_mask")
        return ["attention", {name: arguments[name] for name in ("query", "key", "value", "scale")} | {"mask": mask}]
    return [op.target, arguments]


def _ms(context: RuleContext, graph: Graph, op: Op) -> float:
    if op.is_view or not (out := result_type(graph, op)):
        return 0.0
    operands = [graph.by_name[name] for name in op.operands]
    if is_attention(op):
        flops = 4 * out.numel * operands[1].tensor.shape[2]
        return max(arithmetic_ms(context, operands[0], flops), measured_ms(context, *operands[:3]))
    if op.is_vendor and is_real(op):
        flops = 2 * out.numel * math.prod(operands[-2].tensor.shape[-1:])
        return max(arithmetic_ms(context, op, flops), pass_ms(context, op), measured_ms(context, *operands[-2:]))
    return pass_ms(context, op) if is_real(op) and graph.users(op)[0].is_view else 0.0  # the others are mostly fused
