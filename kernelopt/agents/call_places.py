"""Where in the ATen graphs each call of a dispatch map belongs.

Products, convolutions, attention and edits' ops each become one call, and Inductor keeps like ones in order. Any other
call is put with the nearest of those before it, which is exact enough to share the time among a model's blocks.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import CONVOLUTION_OPS, GEMM_OPS, Op, TensorType

EDIT_OPS = "kernelopt."  # how the target of an edit's opaque op begins


class Place(NamedTuple):
    graph: int
    op: str


def own_calls(dispatch: DispatchMap) -> dict[Place, int]:
    """For each op that became one call, that call's number. Where the counts disagree, none is guessed."""
    ops = {
        Place(number, op.name): (family, *_sizes(graph.by_name[name].type for name in op.operands))
        for number, graph in enumerate(dispatch.graphs)
        for op in graph.ops
        if (family := _family_of_op(op))
    }
    calls = {
        number: (family, *_sizes(call.arguments))
        for number, call in enumerate(dispatch.calls)
        if (family := _family_of_call(call))
    }
    paired: dict[Place, int] = {}
    for detail in (3, 2, 1):  # by family and sizes, and what is left by fewer sizes: a product may have been padded
        groups = defaultdict[object, tuple[list[Place], list[int]]](lambda: ([], []))
        for place, key in ops.items():
            groups[key[:detail]][0].append(place)
        for number, key in calls.items():
            groups[key[:detail]][1].append(number)
        for places, numbers in groups.values():
            for place, number in zip(places, numbers, strict=True) if len(places) == len(numbers) else ():
                paired[place] = number
                del ops[place], calls[number]
    return paired


def nearby_calls(dispatch: DispatchMap, own: dict[Place, int]) -> dict[Place, list[int]]:
    """For each op with a call of its own, that call and the others that are put with it."""
    places = {number: place for place, number in own.items()}
    latest = {dispatch.calls[number].program: places[number] for number in sorted(places, reverse=True)}
    nearby = defaultdict(list)
    for number, call in enumerate(dispatch.calls):
        if place := places.get(number) or latest.get(call.program):
            latest[call.program] = place
            nearby[place].append(number)
    return nearby


def _family_of_op(op: Op) -> str | None:
    if op.target.startswith(EDIT_OPS):
        return "edit"
    if op.kind in GEMM_OPS | CONVOLUTION_OPS:
        return "product" if op.kind in GEMM_OPS else "convolution"
    return "attention" if "attention" in op.kind else None


def _family_of_call(call: Call) -> str | None:
    if call.kind == "edit":  # a kernel edit's call stands for Inductor's kernels, and not for an op
        return "edit" if any(name.startswith(EDIT_OPS) for name in call.source_ops) else None
    if call.kind != "vendor" and not call.name.startswith("triton_tem_"):
        return None
    words = {"attention": "attention", "convolution": "convolution", "mm": "product", "mv": "product"}
    return next((family for word, family in words.items() if word in call.name), None)


def _sizes(values: Iterable[object]) -> list[int]:
    """Of the two largest tensors."""
    return [*sorted((value.numel for value in values if isinstance(value, TensorType)), reverse=True), 0, 0][:2]
