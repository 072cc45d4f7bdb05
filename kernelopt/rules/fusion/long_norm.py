"""A group norm or a layer norm of long rows, with the pointwise ops after it, reads its input or its gains only once.

Inductor takes the moments in one kernel and normalizes in another, which reads a layer norm's gains again for each row.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.epilogue import Epilogue, epilogue_of, with_bodies
from kernelopt.rules.matching.own_calls import FLOAT_SIZES, is_contiguous, own_ms
from kernelopt.rules.matching.savings import pass_ms
from kernelopt.rules.matching.views import first_result, gain_and_shift
from kernelopt.rules.proposal import Proposal, RuleContext

_SHORTEST = 16384  # elements of a row; a shorter one is still in the cache when Inductor reads it again
_BLOCKS = (8192, 16384)  # for one pass. A multiprocessor holds two programs or more, so a row takes at most half.
_TWO_PASS_BLOCK, _MOST_CHUNKS = 4096, 2048  # each program reads a word for every chunk of its row
_MEMORY_SHARE = 0.87
_LAUNCHES_MS = 0.02


class _Norm(NamedTuple):
    graph: Graph
    op: Op
    x: Op
    after: Epilogue
    constants: dict[str, Any]

    @property
    def vectors(self) -> dict[str, Op]:
        return gain_and_shift(self.graph, self.op)

    def site(self, epilogue: str) -> Site:
        inputs = (self.x, *self.vectors.values(), *self.after.operands)
        constants = self.constants | {"reads": [*self.vectors], "epilogue": epilogue}
        return Site.of(self.graph, (self.op, *self.after.ops), inputs, self.after.ops[-1:], constants)


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.has_range:  # the kernel holds the number of rows
        return
    found = [
        (graph, op, x)
        for graph in context.dispatch.graphs
        for op in graph.of_kind("native_group_norm", "native_layer_norm")
        if (x := graph.operand(op, "input"))
    ]
    counts, norms, saving = Counter((op.kind, x.tensor.numel) for _, op, x in found), [], 0.0
    for graph, op, x in found:
        if norm := _norm(context, graph, op, x):
            stock = own_ms(
                context.dispatch, op, (op, *norm.after.ops), {x.tensor.numel}, counts[op.kind, x.tensor.numel]
            )
            ours = pass_ms(context, *[x] * (1 + norm.constants["passes"]), *norm.vectors.values()) / _MEMORY_SHARE
            if stock and stock > ours + _LAUNCHES_MS:
                norms.append(norm)
                saving += stock - ours - _LAUNCHES_MS
    if norms:
        source, names = with_bodies("long_norm", "_epilogue", [norm.after.body for norm in norms])
        edit = context.edit("norms of long rows", source, "long_norm", map(_Norm.site, norms, names))
        yield Proposal(edit, "fewer_passes", f"{len(norms)} norms of long rows read their operands again", saving)


def _norm(context: RuleContext, graph: Graph, op: Op, x: Op) -> _Norm | None:
    values, like = first_result(graph, op), x.tensor
    if not (values and like.numel and like.device == "cuda" and like.dtype == values.tensor.dtype in FLOAT_SIZES):
        return None
    if op.kind == "native_group_norm":
        groups, area = op.args["group"], op.args["HxW"]
        length, after = op.args["C"] // groups * area, epilogue_of(graph, values, channel_dim=1)
    else:
        groups, area, length = 1, 1, math.prod(op.args["normalized_shape"])
        after = epilogue_of(graph, values, channel_dim=len(like.shape) - 1)
        if length != like.shape[-1] and any(each.tensor.numel > 1 for each in after.operands):
            after = Epilogue((values,), (), ())
    is_dense = is_contiguous(like) and is_contiguous(after.ops[-1].tensor)
    if not (is_dense and _SHORTEST <= length <= _TWO_PASS_BLOCK * _MOST_CHUNKS):
        return None
    block = next((each for each in _BLOCKS if length <= each * context.hardware.multiprocessors), None)
    rows = {"length": length, "groups": groups, "area": area, "eps": op.args["eps"]}
    return _Norm(graph, op, x, after, rows | {"block": block or _TWO_PASS_BLOCK, "passes": 1 if block else 2})
