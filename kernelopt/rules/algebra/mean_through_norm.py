"""A group norm is affine within each channel, so the spatial mean of its result follows from the channels' moments.

The input is then read once, and not a second time to be normalized.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.reductions import dimensions_of
from kernelopt.rules.matching.savings import Match, offer, pass_ms
from kernelopt.rules.matching.views import first_result, gain_and_shift, is_real
from kernelopt.rules.proposal import Proposal, RuleContext


def propose(context: RuleContext) -> Iterator[Proposal]:
    graphs = context.dispatch.graphs
    matches = (_match(context, graph, op) for graph in graphs for op in graph.of_kind("native_group_norm"))
    evidence = "the result of a group norm is only averaged"
    return offer(context, "mean through norm", "norm_means.norm_means", "algebra", evidence, matches)


def _match(context: RuleContext, graph: Graph, op: Op) -> Match | None:
    x, values = graph.operand(op, "input"), first_result(graph, op)
    mean = values and graph.sole_user(values)
    if not (x and is_real(x) and values and mean and mean.kind == "mean" and mean.tensor.dtype == x.tensor.dtype):
        return None
    rank = len(x.tensor.shape)
    dims = dimensions_of(mean, rank)
    if rank < 3 or not dims.issuperset(range(2, rank)) or op.args["C"] != x.tensor.shape[1]:
        return None
    vectors = gain_and_shift(graph, op)
    constants = {"reads": [*vectors], "groups": op.args["group"], "eps": op.args["eps"], "dims": sorted(dims)}
    constants["keepdim"] = mean.args["keepdim"]
    return Site.of(graph, (op, values, mean), (x, *vectors.values()), (mean,), constants), pass_ms(context, x)
