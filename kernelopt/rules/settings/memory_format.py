"""Offers convolutions the other memory format, in which they give the same values at a very different speed.

Channels-last data moves cuDNN onto TF32, so it is not offered to a model whose convolutions all run in plain fp32.
cuDNN's tensor cores take only channels-last data, so a layer that runs on them has nothing to gain from the other.
"""

from collections.abc import Iterator

from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.recipe import DispatchEdit
from kernelopt.measure.roofline import is_convolution
from kernelopt.rules.matching.convolution_site import computes, convolutions
from kernelopt.rules.proposal import Proposal, RuleContext

_COPIES_SHARE = 0.3  # of such a layer's time, which cuDNN's own copies add on channels-first data


def propose(context: RuleContext) -> Iterator[Proposal]:
    ops = [(graph, op) for graph in context.dispatch.graphs for op in graph.of_kind("convolution")]
    calls = [call for call in context.dispatch.calls if is_convolution(call)]
    if not calls or not any(op.type and len(op.type.shape) in (4, 5) for _, op in ops):
        return

    def gap(call: Call) -> float:
        return max(call.ms - context.hardware.floor_ms(call, context.precision), 0.2 * call.ms)

    inputs = [argument for call in calls for argument in call.arguments[:1] if not isinstance(argument, str)]
    last = {kind.strides[1] == 1 and kind.shape[1] > 1 for kind in inputs}
    exact = all(context.forbids_tf32(graph, op) for graph, op in ops)
    # The map is of compiled code, which says nothing of the formats that an eager recipe uses.
    if (last != {True} or context.recipe.mode == "eager") and not exact:
        edit = DispatchEdit("channels-last convolutions", "rule", "channels_last")
        yield Proposal(edit, "memory_format", "convolutions get channels-first data", sum(map(gap, calls)) / 2)
    if last != {False} and context.recipe.mode != "eager":
        dense = [
            (found.x.tensor, found.weight.tensor)
            for found in convolutions(context)
            if found.op.args["groups"] == 1 and not context.forbids_tf32(found.graph, found.op)
        ]
        saving = sum(
            -_COPIES_SHARE * call.ms if any(computes(call, *each) for each in dense) else gap(call) / 3
            for call in calls
        )
        if saving > 0:
            edit = DispatchEdit("channels-first convolutions", "rule", "contiguous")
            yield Proposal(edit, "memory_format", "data is copied to channels-last for convolutions", saving)
