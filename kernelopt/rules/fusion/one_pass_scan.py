"""cat([head, flip(cumsum(flip(x * mask)))]) in one pass over memory, with any of the outer steps absent.

The same holds for cumprod.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import has_usable_strides, typical_sizes
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, LAUNCH_MS, is_contiguous, own_ms
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source

_EXPECTED = 1.1  # times the memory floor, on a full device
_TILE, _ADJACENT_LINES = 2048, 32  # as in the kernel
_BLOCK_MS = 0.001  # a program's blocks follow one another, and each waits for memory
_MAX_LENGTH = 2**30  # positions along a line are int32


@dataclass
class _Match:
    """A scan and the ops round it that one kernel can compute."""

    ops: list[Op]  # in order, so the last gives the result
    inputs: list[Op]
    constants: dict[str, Any]
    fused: list[Op] = field(default_factory=list)  # outside the region, but no loss if Inductor fused them


def propose(context: RuleContext) -> Iterator[Proposal]:
    sites: list[Site] = []
    saving = 0.0
    for graph in context.dispatch.graphs:
        taken: set[str] = set()  # a flip between two scans goes to the first
        for op in graph.of_kind("cumsum", "cumprod"):
            if (found := _match(graph, op, taken)) and (saved := _saving_ms(context, op, found)) > 0:
                names, inputs = (tuple(member.name for member in ops) for ops in (found.ops, found.inputs))
                sites.append(Site(graph.fingerprint, names, inputs, names[-1:], found.constants))
                taken.update(names)
                saving += saved
    if sites:
        edit = context.edit("one-pass scan", kernel_source("scan"), "scan", sites)
        yield Proposal(edit, "fewer_passes", f"{len(sites)} scans take longer than one pass over memory", saving)


def _match(graph: Graph, op: Op, taken: set[str]) -> _Match | None:
    source, kind = graph.operand(op, "self"), op.type
    if not (source and source.type and kind and kind.shape and kind.numel and op.target.endswith(".default")):
        return None
    dim = op.args["dim"] % len(kind.shape)
    if kind.device != "cuda" or kind.dtype not in FLOAT_SIZES or source.type.dtype != kind.dtype:
        return None
    found = _Match([op], [source], {"dim": dim, "product": op.kind == "cumprod", **typical_sizes(kind)})

    def is_private(other: Op) -> bool:
        return graph.sole_user(other) is not None and other.name not in taken

    if _flips(source, dim) and is_private(source):
        found.ops.insert(0, source)
        source = graph.by_name[source.operands[0]]
        found.inputs, found.constants["flip_input"] = [source], True
    if is_private(source) and (factors := _factors(graph, source)):
        found.ops.insert(0, source)
        found.inputs, found.constants["scaled"] = factors, True
    if user := graph.sole_user(op):
        if _flips(user, dim):
            found.ops.append(user)
            found.constants["flip_output"] = True
        elif user.name not in taken and (head := _head(graph, user, op, dim)):
            found.ops.append(user)
            found.inputs.append(head)
            found.fused = [] if head.kind not in ("zeros", "zeros_like", "ones", "ones_like", "new_zeros") else [head]
    result, scanned = found.ops[-1].tensor, found.inputs[: 1 + found.constants.get("scaled", False)]
    if not all(has_usable_strides(graph, each) for each in scanned):
        return None
    return found if is_contiguous(result) and result.shape[dim] <= _MAX_LENGTH else None


def _flips(op: Op, dim: int) -> bool:
    return op.kind == "flip" and [each % len(op.tensor.shape) for each in op.args["dims"]] == [dim]


def _factors(graph: Graph, op: Op) -> list[Op]:
    """The data and then the mask, if `op` multiplies two whole tensors."""
    if op.target != "aten.mul.Tensor":
        return []
    pair = [graph.by_name[name] for name in op.operands]
    whole = [each for each in pair if each.type and each.type.shape == op.tensor.shape and is_contiguous(each.type)]
    whole.sort(key=lambda each: each.tensor.dtype == "bool")
    dtype = op.tensor.dtype
    return whole if [each.tensor.dtype for each in whole] in ([dtype, dtype], [dtype, "bool"]) else []


def _head(graph: Graph, user: Op, scan: Op, dim: int) -> Op | None:
    """What `user` puts in front of the scan, as an exclusive scan does with its zeros."""
    rank = len(scan.tensor.shape)
    if user.kind != "cat" or user.args["dim"] % rank != dim or user.operands[1:] != [scan.name]:
        return None
    head = graph.by_name[user.operands[0]]
    fits = head is not scan and head.type and (len(head.type.shape), head.type.dtype) == (rank, scan.tensor.dtype)
    return head if fits and not varies(head.tensor.shape[dim]) else None


def _saving_ms(context: RuleContext, op: Op, found: _Match) -> float:
    result, dim = found.ops[-1].tensor, found.constants["dim"]
    ms = own_ms(context.dispatch, op, found.ops + found.fused, {op.tensor.numel, result.numel})
    moved = sum(map(_bytes, (result, *(each.tensor for each in found.inputs))))
    adjacent = min(math.prod(result.shape[dim + 1 :]), _ADJACENT_LINES)
    walk = math.ceil(result.shape[dim] * adjacent / _TILE) * _BLOCK_MS
    return float((ms or 0) - max(context.hardware.memory_ms(moved) * _EXPECTED, walk) - LAUNCH_MS)


def _bytes(tensor: TensorType) -> int:
    return tensor.numel * FLOAT_SIZES.get(tensor.dtype, 1)
