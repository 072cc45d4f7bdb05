"""Replays a call that waits on the host as one CUDA graph, which runs the same kernels sooner."""

from collections.abc import Iterator

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, DispatchEdit, Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.proposal import Proposal, RuleContext

EDIT = DispatchEdit("CUDA graph", "rule", "cuda_graph")
MOSTLY_BUSY = 0.9  # the share of a call from which its kernels leave a graph little to gain
_SHARE_IN_A_RANGE = 0.2  # a guess, which only orders the proposals
_EVENT_MS = 0.003  # what timing a call alone adds to it


def could_help(recipe: Recipe, hardware: Hardware) -> bool:
    """An edited recipe on a CUDA graph mode is recorded already."""
    return hardware.kind == "cuda" and not (recipe.mode in WITHOUT_CUDA_GRAPHS and recipe.edits)


def busy_ms(dispatch: DispatchMap) -> float:
    """The time of a call's kernels, which is about that of its replay."""
    return sum(max(call.ms - _EVENT_MS, 0) for call in dispatch.calls)


def propose(context: RuleContext) -> Iterator[Proposal]:
    if not could_help(context.recipe, context.hardware) or context.dispatch.file or not context.suits_cuda_graphs:
        return
    if context.has_range:  # only large sizes are profiled
        yield Proposal(EDIT, "cuda_graph", "the smaller sizes may wait for the host", _SHARE_IN_A_RANGE * context.ms)
        return
    if (busy := busy_ms(context.dispatch)) < MOSTLY_BUSY * context.ms:
        evidence = f"kernels fill {busy:.3g} ms of a {context.ms:.3g} ms call"
        yield Proposal(EDIT, "cuda_graph", evidence, context.ms - busy)
