"""A call that waits on the host runs the same kernels sooner as one CUDA graph."""

from collections.abc import Iterator

from kernelopt.recipe import WITHOUT_CUDA_GRAPHS, DispatchEdit
from kernelopt.rules.proposal import Proposal, Scene

_EVENT_MS = 0.003  # what timing a call alone adds to it


def propose(scene: Scene) -> Iterator[Proposal]:
    recorded = scene.recipe.mode in WITHOUT_CUDA_GRAPHS and scene.recipe.edits
    if scene.hardware.kind != "cuda" or recorded or scene.dispatch.file:
        return
    busy = sum(max(call.ms - _EVENT_MS, 0) for call in scene.dispatch.calls)
    if busy < 0.9 * scene.ms:
        evidence = f"kernels fill {busy:.3g} ms of a {scene.ms:.3g} ms call"
        yield Proposal(DispatchEdit("CUDA graph", "rule", "cuda_graph"), "cuda_graph", evidence, scene.ms - busy)
