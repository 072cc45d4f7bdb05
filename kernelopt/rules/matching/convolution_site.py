"""What the rules that replace a convolution by a Triton kernel share: its measured cost, and the edit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import GraphEdit
from kernelopt.ir.sizes import varies
from kernelopt.measure.roofline import is_convolution
from kernelopt.rules.fusion.size_range import has_fixed_settings, has_fixed_strides, has_usable_strides, typical_sizes
from kernelopt.rules.matching.epilogue import Epilogue, compose, epilogue_of
from kernelopt.rules.matching.own_calls import FLOAT_SIZES
from kernelopt.rules.proposal import RuleContext

MEMORY_SHARE = 0.8  # of the measured bandwidth, which a kernel with unaligned rows can expect
LAUNCH_MS = 0.005
_ENTRY = "fused_convolution"
# An estimate is no measurement, so it must be under this share of the time that it would replace.
_MARGIN = 0.85
# Elements that pass through a multiprocessor's L1 cache in a millisecond: 32 a cycle at 1.7 GHz.
_L1_ELEMENTS_PER_MS = 5.4e7


@dataclass(frozen=True)
class Convolution:
    """A convolution on a GPU, with its operands, the pointwise ops after it and their measured time."""

    graph: Graph
    op: Op
    x: Op
    weight: Op
    bias: Op | None
    epilogue: Epilogue
    ms: float  # the vendor call, its layout copies, and the pass that applies the bias and the epilogue
    vendor_ms: float  # without that pass

    @property
    def taps(self) -> int:
        return math.prod(self.weight.tensor.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        return self.op.args["groups"] == self.x.tensor.shape[1] > 1 and not self.op.args["transposed"]

    def setting(self, name: str) -> list[int]:
        """ATen lets one number stand for every spatial dimension."""
        values = list(self.op.args[name])
        return values * (len(self.x.tensor.shape) - 2) if len(values) == 1 else values


@dataclass(frozen=True)
class Replacement:
    """A way to run one convolution by a Triton kernel, and what that saves."""

    convolution: Convolution
    pool: tuple[Op, ...]  # the ops after the epilogue that the kernel also computes
    settings: dict[str, Any]
    saving_ms: float


def size_in_bytes(tensor: TensorType) -> int:
    return tensor.numel * FLOAT_SIZES[tensor.dtype]


def l1_ms(context: RuleContext, elements: float) -> float:
    return elements / (_L1_ELEMENTS_PER_MS * context.hardware.multiprocessors)


def saving_ms(before: float, after: float) -> float:
    return float(before - after) if after < _MARGIN * before else 0.0


def convolutions(context: RuleContext) -> Iterator[Convolution]:
    """Those on a GPU whose vendor call was measured, and whose filters are the same at every size."""
    for graph in context.dispatch.graphs:
        for op in graph.of_kind("convolution"):
            x, weight, bias = (graph.operand(op, name) for name in ("input", "weight", "bias"))
            if not (x and weight and op.type and x.type and weight.type and op.type.numel and x.type.numel):
                continue
            usable = op.type.device == "cuda" and op.type.dtype == x.type.dtype == weight.type.dtype in FLOAT_SIZES
            calls = [call for call in context.dispatch.calls if computes(call, x.type, weight.type)]
            if usable and calls and len(x.type.shape) in (3, 4, 5) and _serves_all_sizes(graph, op, x, weight):
                epilogue = epilogue_of(graph, op, channel_dim=1)
                times = min(_measured_ms(context, call, epilogue) for call in calls)
                yield Convolution(graph, op, x, weight, bias, epilogue, *times)


def edit_of(context: RuleContext, name: str, kernel: str, replacements: Sequence[Replacement]) -> GraphEdit:
    source, epilogues = compose(kernel, _ENTRY, [replacement.convolution.epilogue for replacement in replacements])
    return context.edit(name, source, _ENTRY, map(_site, replacements, epilogues))


def _serves_all_sizes(graph: Graph, op: Op, x: Op, weight: Op) -> bool:
    is_fixed = has_fixed_settings(op) and not varies(*weight.tensor.shape) and has_fixed_strides(graph, weight)
    return is_fixed and has_usable_strides(graph, x)


def _site(replacement: Replacement, epilogue: str) -> Site:
    found = replacement.convolution
    ops = (*found.epilogue.ops, *replacement.pool)
    inputs = tuple(op.name for op in (found.x, found.weight, found.bias, *found.epilogue.operands) if op)
    result = ops[-1].tensor
    constants = {
        **{name: found.setting(name) for name in ("stride", "padding", "dilation")},
        **replacement.settings,
        **typical_sizes(found.x.tensor),
        "channels_last": result.strides[1] == 1 and result.shape[1] > 1,
        "biased": found.bias is not None,
        "epilogue": epilogue,
        "shape": list(result.shape),
    }
    return Site(found.graph.fingerprint, tuple(op.name for op in ops), inputs, (ops[-1].name,), constants)


def computes(call: Call, x: TensorType, weight: TensorType) -> bool:
    """Inductor may give a 1D convolution a dimension of size one."""
    shapes = [argument.shape for argument in call.arguments[:2] if isinstance(argument, TensorType)]
    return is_convolution(call) and list(map(_squeezed, shapes)) == [_squeezed(x.shape), _squeezed(weight.shape)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _measured_ms(context: RuleContext, vendor: Call, epilogue: Epilogue) -> tuple[float, float]:
    """Inductor copies the input and the weights just before the vendor call, and applies the bias just after."""
    calls, position = context.dispatch.calls, context.dispatch.calls.index(vendor)
    before = _own_ms(calls[max(position - 2, 0) : position], epilogue.ops[:1])
    after = _own_ms(calls[position + 1 : position + 2], epilogue.ops)
    if epilogue.body and not after:  # that kernel does other work too, so only a plain pass is counted
        after = context.hardware.memory_ms(2 * size_in_bytes(epilogue.ops[0].tensor))
    return before + vendor.ms + after, before + vendor.ms


def _own_ms(calls: Sequence[Call], ops: Sequence[Op]) -> float:
    """The time of the Triton kernels that come from these kinds of op alone."""
    kinds = {f"aten.{op.kind}" for op in ops}
    return sum(call.ms for call in calls if call.kind == "triton" and call.source_ops and kinds >= {*call.source_ops})
