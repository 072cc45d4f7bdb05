"""The pointwise ops after a two-term matmul, applied to each tile before it is stored."""

from collections.abc import Sequence

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.epilogue import Epilogue, compose, epilogue_of
from kernelopt.rules.matching.savings import KERNEL_MS, pass_ms
from kernelopt.rules.matching.views import RESHAPES, is_reshape
from kernelopt.rules.proposal import RuleContext

_ENTRY = "fused_matmul"
_MOVES = frozenset({*RESHAPES, "t", "transpose", "permute"})
_LEAST_SHARE = 0.005  # of the whole call; a smaller saving is not worth one more candidate


def with_epilogues(context: RuleContext, name: str, plain: Sequence[Site]) -> tuple[GraphEdit, float] | None:
    """The edit with each of the `plain` sites grown by its epilogue, and the milliseconds that this saves."""
    graphs = {graph.fingerprint: graph for graph in context.dispatch.graphs}
    tails = {index: tail for index, site in enumerate(plain) if (tail := _tail(graphs[site.graph], site))}
    saving = sum(2 * float(pass_ms(context, epilogue.ops[0])) + KERNEL_MS for _, epilogue in tails.values())
    if not tails or saving < _LEAST_SHARE * context.ms:
        return None
    source, names = compose("split_matmul", _ENTRY, [epilogue for _, epilogue in tails.values()])
    sites = [
        replace(site, constants=site.constants | {"biased": len(site.inputs) == 3, "epilogue": None}) for site in plain
    ]
    for (index, (views, epilogue)), function in zip(tails.items(), names, strict=True):
        sites[index] = _grown(sites[index], views, epilogue, function)
    return context.edit(f"{name}, fused", source, _ENTRY, sites), saving


def _tail(graph: Graph, site: Site) -> tuple[list[Op], Epilogue] | None:
    """The views that keep the product's columns, and the epilogue after them, if it is a pass of its own."""
    if len(site.ops) > 1 or "split_k" in site.constants:  # a triangle, or parts that are yet to be added
        return None
    path = [graph.by_name[site.ops[0]]]
    columns = path[0].tensor.shape[-1:]
    while (user := graph.sole_user(path[-1])) and is_reshape(graph, user):
        if not always_equal(user.tensor.shape[-1:], columns):
            break
        path.append(user)
    epilogue = epilogue_of(graph, path[-1], channel_dim=len(path[-1].tensor.shape) - 1)
    return (path[1:], epilogue) if epilogue.body and _must_be_stored(graph, epilogue.ops[-1]) else None


def _must_be_stored(graph: Graph, op: Op) -> bool:
    """Where Inductor writes a reader's kernel, it does the pointwise ops there at no cost."""
    return all(
        _must_be_stored(graph, user)
        if user.kind in _MOVES
        else user.is_vendor or user.target == "output" or user.target.startswith("kernelopt.")
        for user in graph.users(op)
    )


def _grown(site: Site, views: list[Op], epilogue: Epilogue, name: str) -> Site:
    last = epilogue.ops[-1]
    return replace(
        site,
        ops=(*site.ops, *(op.name for op in (*views, *epilogue.ops[1:]))),
        inputs=(*site.inputs, *(op.name for op in epilogue.operands)),
        outputs=(last.name,),
        constants=site.constants | {"epilogue": name, "shape": list(last.tensor.shape)},
    )
