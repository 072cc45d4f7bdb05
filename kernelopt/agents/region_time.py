"""What an edit's region takes, before and after: the calls in which two dispatch maps differ.

So both times are taken in the model, with its real inputs and caches. The original counts as Inductor fused it, and
the edit is charged for any copy that it causes, and for any neighbour that it keeps from being fused.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kernelopt.agents.planning_context import PlanningContext
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import TensorType
from kernelopt.ir.recipe import Edit, GraphEdit

_NEAR_FLOOR, _BEATEN = 1.1, 1.25
_LEAST_SHARE = 0.02  # of the model's time, that the floor must be below the region's for another try to pay
_SPLIT_PRODUCTS = 3  # in 16 bits, that give one in fp32
_ITEM_BYTES = {"bool": 1, "int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "int16": 2, "float64": 8, "int64": 8}


@dataclass(frozen=True)
class RegionTime:
    """The figures are sums over all of the edit's sites."""

    before: tuple[Call, ...]
    after: dict[int, Call]  # by their numbers in the new map
    memory_ms: float
    arithmetic_ms: float  # of the original's products and convolutions
    model_ms: float  # all calls of the new map
    is_on_gpu: bool

    @property
    def before_ms(self) -> float:
        return sum(call.ms for call in self.before)

    @property
    def ms(self) -> float:
        return sum(call.ms for call in self.after.values())

    @property
    def floor_ms(self) -> float:
        """One that the edit clearly beats is none: it does less arithmetic, or reads only part of a table."""
        return max((ms for ms in (self.memory_ms, self.arithmetic_ms) if ms <= _BEATEN * self.ms), default=0.0)

    @property
    def has_room(self) -> bool:
        floor_ms = self.floor_ms if self.is_on_gpu else 0.0  # a CPU keeps its data in caches, which beat the ceiling
        return self.ms > _NEAR_FLOOR * floor_ms and self.ms - floor_ms > _LEAST_SHARE * self.model_ms


def region_time(context: PlanningContext, edit: Edit, edited: DispatchMap) -> RegionTime | None:
    """None where either recipe could not be mapped, or the maps show no difference."""
    original = context.profile.dispatch
    gone, new = _without(original.calls, edited.calls, edit), _without(edited.calls, original.calls, edit)
    if original.file:  # its one call is the region
        gone, new = dict(enumerate(original.calls)), dict(enumerate(edited.calls))
    if not (gone and new):
        return None
    memory_ms = context.setup.hardware.memory_ms(_least_bytes(edit, original, list(new.values())))
    arithmetic_ms = sum(_arithmetic_ms(call, context) for call in gone.values())
    return RegionTime(
        tuple(gone.values()), new, memory_ms, arithmetic_ms, edited.ms, context.setup.hardware.kind == "cuda"
    )


def _without(calls: Sequence[Call], others: Sequence[Call], edit: Edit) -> dict[int, Call]:
    """A revision may have the name and the arguments of the edit that it displaces, so its calls never cancel."""
    spare = Counter(_identity(call) for call in others if not _is_made_by(call, edit))
    left = {}
    for number, call in enumerate(calls):
        spare[_identity(call)] -= 1
        if spare[_identity(call)] < 0:
            left[number] = call
    return left


def _is_made_by(call: Call, edit: Edit) -> bool:
    return call.kind == "edit" and call.name == edit.name


def _identity(call: Call) -> object:
    """Inductor numbers its kernels anew, and may give one a buffer of another shape to reuse."""
    sizes = tuple((each.numel, each.dtype) if isinstance(each, TensorType) else each for each in call.arguments)
    return call.kind, call.kernel or (call.name.rstrip("0123456789") if call.kind == "cpp" else call.name), sizes


def _least_bytes(edit: Edit, original: DispatchMap, new: Sequence[Call]) -> int:
    """Each of a region's inputs and results once. Without a site in the old graphs, its calls' arguments stand in."""
    ends = []
    if isinstance(edit, GraphEdit):
        for graph in original.graphs:
            names = (name for site in edit.sites_in(graph) for name in {*site.inputs, *site.outputs})
            ends += [graph.by_name[name].tensor for name in names]
    own = [call for call in new if _is_made_by(call, edit)] or new
    return sum(map(_bytes, ends)) or sum(call.bytes for call in own)


def _bytes(like: TensorType) -> int:
    """A broadcast dimension is read once."""
    stored = math.prod(size for size, stride in zip(like.shape, like.strides, strict=True) if stride)
    return stored * _ITEM_BYTES.get(like.dtype, 4)


def _arithmetic_ms(call: Call, context: PlanningContext) -> float:
    hardware = context.setup.hardware
    ms, half = hardware.compute_ms(call, context.setup.settings.precision), hardware.flops_per_ms.get("half")
    return min(ms, _SPLIT_PRODUCTS * call.flops / half) if half and hardware.kind == "cuda" else ms
