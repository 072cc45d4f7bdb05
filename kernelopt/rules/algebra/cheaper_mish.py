"""mish(x) = x * tanh(log(1 + e)) = x * n / (n + 2), where e = exp(x) and n = e * (e + 2).

The logarithm and the tanh go away. That helps only a compiled kernel whose arithmetic outlasts its memory traffic.
The written-out `x * tanh(softplus(x))` is matched too.
"""

from collections.abc import Iterator
from itertools import permutations

from kernelopt.ir.graph import Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.savings import offer
from kernelopt.rules.matching.views import is_plain_softplus, is_real
from kernelopt.rules.proposal import Proposal, RuleContext

_FLOPS_SAVED = 70  # for each element: log1p and tanh take some 35 instructions more than the division


def propose(context: RuleContext) -> Iterator[Proposal]:
    hardware = context.hardware
    calls = [call for call in context.dispatch.calls if {"aten.mish", "aten.softplus"} & set(call.source_ops)]
    headroom = sum(max(call.ms - hardware.memory_ms(call.bytes), 0) for call in calls if call.kind != "vendor")
    if context.recipe.mode == "eager" or not headroom:
        return
    found = [
        (site, op.tensor.numel)
        for canonical in context.canonical
        for op in canonical.graph.of_kind("mish", "mul")
        if is_real(op) and (site := _site(canonical, op))
    ]
    elements = sum(count for _, count in found)
    saving = min(headroom, elements * _FLOPS_SAVED / hardware.flops_per_ms["float32"])
    matches = ((site, saving * count / elements) for site, count in found)
    evidence = f"kernels with mish take {headroom:.3g} ms more than their memory traffic"
    yield from offer(context, "mish with one exp", "rational_mish.mish", "cheaper_arithmetic", evidence, matches)


def _site(canonical: CanonicalGraph, op: Op) -> Site | None:
    if op.kind == "mish":
        return Site(canonical.graph.fingerprint, (op.name,), (op.operands[0],), (op.name,))
    for x, factor in permutations(op.operands, 2):
        tanh = _computed_by(canonical, factor, "tanh")
        softplus = tanh and _computed_by(canonical, tanh[0].operands[0], "softplus")
        if softplus and softplus[0].operands == [x] and is_plain_softplus(softplus[0]):
            names = tuple(link.name for link in (*softplus, *tanh, op))
            return Site(canonical.graph.fingerprint, names, (x,), (op.name,))
    return None


def _computed_by(canonical: CanonicalGraph, name: str, kind: str) -> tuple[Op, ...]:
    """The op of this kind that gives the value to one reader, and any idle views after it. Empty if there is none."""
    op = canonical.graph.by_name[name]
    if not is_real(op):
        return ()
    view = canonical.view(op)
    fits = view.source.kind == kind and view.changes_nothing and canonical.graph.sole_user(view.source)
    return (view.source, *view.ops) if fits else ()
