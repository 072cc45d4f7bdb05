"""mish(x) = x * tanh(log(1 + e)) = x * n / (n + 2), where e = exp(x) and n = e * (e + 2).

The logarithm and the tanh go away. That helps only a compiled kernel whose arithmetic outlasts its memory traffic.
The written-out `x * tanh(softplus(x))` is matched too.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.savings import is_real, offer
from kernelopt.rules.proposal import Proposal, RuleContext

_FLOPS_SAVED = 70  # for each element: log1p and tanh take some 35 instructions more than the division
_SOFTPLUS_THRESHOLD = 20  # from here on, tanh(softplus(x)) and tanh(x) both round to 1


def propose(context: RuleContext) -> Iterator[Proposal]:
    hardware = context.hardware
    calls = [call for call in context.dispatch.calls if {"aten.mish", "aten.softplus"} & set(call.source_ops)]
    headroom = sum(max(call.ms - hardware.memory_ms(call.bytes), 0) for call in calls if call.kind != "vendor")
    if context.recipe.mode == "eager" or not headroom:
        return
    found = [
        (Site(graph.fingerprint, tuple(link.name for link in ops), (op.operands[0],), (ops[-1].name,)), op.tensor.numel)
        for graph in context.dispatch.graphs
        for op in graph.of_kind("mish", "softplus")
        if is_real(op) and (ops := _region(graph, op))
    ]
    elements = sum(count for _, count in found)
    saving = min(headroom, elements * _FLOPS_SAVED / hardware.flops_per_ms["float32"])
    matches = ((site, saving * count / elements) for site, count in found)
    evidence = f"kernels with mish take {headroom:.3g} ms more than their memory traffic"
    yield from offer(context, "mish with one exp", "rational_mish.mish", "cheaper_arithmetic", evidence, matches)


def _region(graph: Graph, op: Op) -> list[Op] | None:
    if op.kind == "mish":
        return [op]
    tanh = graph.sole_user(op)
    if op.args["beta"] != 1 or op.args["threshold"] < _SOFTPLUS_THRESHOLD or not tanh or tanh.kind != "tanh":
        return None
    product = graph.sole_user(tanh)
    if product and product.kind == "mul" and set(product.operands) == {tanh.name, *op.operands}:
        return [op, tanh, product]
    return None
