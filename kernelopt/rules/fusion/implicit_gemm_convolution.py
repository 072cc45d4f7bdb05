"""A convolution, its pointwise ops and a pool or reduction after them, as one product on tensor cores.

It wins where cuDNN copies layouts, has too few channels for its tensor-core kernels, or stores an output that is
then reduced. fp32 runs as TF32 only where stock PyTorch was seen to, or the user allows it, and else at fp32 accuracy.
"""

import math
from collections.abc import Iterator
from typing import Any

from kernelopt.ir.graph import Op
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.convolution_site import (
    LAUNCH_MS,
    MEMORY_SHARE,
    Convolution,
    Replacement,
    convolutions,
    edit_of,
    l1_ms,
    saving_ms,
    size_in_bytes,
)
from kernelopt.rules.matching.reductions import (
    ACROSS_CHANNELS,
    REDUCTIONS,
    SOFTMAXES,
    dimensions_of,
    tiling_pool,
    with_result,
)
from kernelopt.rules.proposal import Proposal, RuleContext

_TILE = 128  # rows, and the most output channels
_PEAK_SHARE = 0.7
_EXPOSED_SHARE = 0.3  # of the two lesser of gathers, products and memory traffic, which overlap only in part
_STEP_MS = 0.0005  # the latency of one program for each 32 of depth, which bounds a small grid
_MAX_WINDOW_WIDTH = 4  # a warp's loads are this far apart
# For each arithmetic: its products, and a gathered element's passes through the L1 cache, fitted to an H100's times.
_COSTS = {"tf32": (1, 4), "three_tf32": (3, 5), "fma": (1, 2)}
_WIDE_STEM = 10  # times those passes, for a few channels at a stride and the widest tile; fitted to an H200's
_MAX_PLAIN_STEP, _MAX_UNROLLED = 48, 16384  # as in the kernel
_MAX_TF32_LEAD = 12  # over plain fp32, for `fma` to pay; an H100's is 8


def propose(context: RuleContext) -> Iterator[Proposal]:
    if (context.hardware.capability or (0, 0)) < (8, 0):
        return
    replacements = []
    for found in convolutions(context):
        # The kernel's gathers are fast because their offsets are constants, so only the batch may vary.
        if not found.is_depthwise and not varies(*found.x.tensor.shape[1:]):
            best = max(_replacements(context, found), key=lambda replacement: replacement.saving_ms)
            replacements += [best] if best.saving_ms > 0 else []
    if replacements:
        edit = edit_of(context, "implicit-GEMM convolution", "implicit_gemm", replacements)
        evidence = f"{len(replacements)} convolutions lose time to layout copies, few channels or stored outputs"
        yield Proposal(edit, "replace_vendor_call", evidence, sum(each.saving_ms for each in replacements))


def kernel_settings(context: RuleContext, found: Convolution) -> dict[str, Any]:
    settings = {name: found.op.args[name] for name in ("groups", "transposed")}
    return settings | {"output_padding": found.setting("output_padding"), "arithmetic": _arithmetic(context, found)}


def _replacements(context: RuleContext, found: Convolution) -> Iterator[Replacement]:
    settings = kernel_settings(context, found)
    unpooled = kernel_ms(context, found, found.op, 1)
    op = found.graph.sole_user(found.epilogue.ops[-1])
    if op and (pool := _window(found, op) or _reduction(found, op)) and (ops := with_result(found.graph, op)):
        # Inductor applies the epilogue as it reads for the pool, so there is one read and no second store.
        read = context.hardware.memory_ms(size_in_bytes(found.op.tensor))
        stored = read if op.kind in SOFTMAXES else 0.0  # but a softmax keeps the size, and is stored again
        before = found.ms + (-read if found.epilogue.body else read) + stored
        pooled = kernel_ms(context, found, ops[-1], math.prod(pool.get("window", ())))
        yield Replacement(found, ops, settings | pool, saving_ms(before, pooled))
        yield Replacement(found, (), settings, saving_ms(before, unpooled + read + stored))
    else:
        yield Replacement(found, (), settings, saving_ms(found.ms, unpooled))


def _arithmetic(context: RuleContext, found: Convolution) -> str:
    if not context.forbids_tf32(found.graph, found.op):
        return "tf32"
    groups = found.op.args["groups"]
    inputs, outputs = found.x.tensor.shape[1] // groups, found.op.tensor.shape[1] // groups
    has_phases = found.op.args["transposed"] and found.setting("stride")[-1] == 2  # whose taps are taken one by one
    step = inputs * (1 if has_phases else found.weight.tensor.shape[-1])
    is_narrow = inputs < 16 and outputs <= 16 and step <= _MAX_PLAIN_STEP
    peaks = context.hardware.flops_per_ms
    return "fma" if is_narrow and peaks["tf32"] < _MAX_TF32_LEAD * peaks["float32"] else "three_tf32"


def _window(found: Convolution, op: Op) -> dict[str, Any] | None:
    pool = tiling_pool(op, found.op.tensor.shape[2:])
    return {"reduction": pool[0], "window": pool[1]} if pool and pool[1][-1] <= _MAX_WINDOW_WIDTH else None


def _reduction(found: Convolution, op: Op) -> dict[str, Any] | None:
    """Over the channels, or over spatial dimensions other than the last."""
    shape = found.op.tensor.shape
    if op.kind not in ACROSS_CHANNELS or not (dims := dimensions_of(op, len(shape))):
        return None
    if dims == {1} and shape[1] <= _TILE and found.op.args["groups"] == 1:
        return {"reduction": ACROSS_CHANNELS[op.kind], "over_channels": True}
    if op.kind in REDUCTIONS and dims.isdisjoint({0, 1, len(shape) - 1}):
        window = [shape[each] if each in dims else 1 for each in range(2, len(shape))]
        return {"reduction": REDUCTIONS[op.kind], "window": window}
    return None


def kernel_ms(context: RuleContext, found: Convolution, result: Op, members: int) -> float:
    hardware, x, out, groups = context.hardware, found.x.tensor, found.op.tensor, found.op.args["groups"]
    inputs, outputs, rows = x.shape[1] // groups, out.shape[1] // groups, out.numel // out.shape[1] * groups
    products, passes = _COSTS[arithmetic := _arithmetic(context, found)]
    held, phases = 1 + (members > 1) + (products > 1), 1  # `held` counts the accumulators for each output
    if found.op.args["transposed"]:
        *strides, last = found.setting("stride")
        phases = math.prod(strides) * (2 if last == 2 else 1)
        held += last == 2 and members == 1
    elif inputs < 16 and outputs > _TILE // 2 and found.setting("stride")[-1] > 1:
        passes *= _WIDE_STEM
    widest = _TILE // _power_of_two(held)
    blocks = -(-outputs // widest)
    columns = blocks * min(widest, max(4 if arithmetic == "fma" else 16, _power_of_two(outputs)))
    filters = inputs * found.taps / phases * max(columns // blocks, 32) * (2 if products > 1 else 1)
    if arithmetic == "fma":
        depth = inputs * found.taps / phases
    elif inputs < 16 and filters <= _MAX_UNROLLED:
        depth = _padded(inputs * found.taps, 16) / phases
    else:  # each tap has blocks of its own
        depth = _padded(inputs, 16) * found.taps / phases
    peak = hardware.flops_per_ms["float32" if arithmetic == "fma" else "tf32" if x.dtype == "float32" else "half"]
    times = (
        l1_ms(context, rows * depth * blocks * passes),
        2 * products * rows * depth * columns / (peak * _PEAK_SHARE),
        hardware.memory_ms(size_in_bytes(x) + size_in_bytes(result.tensor)) / MEMORY_SHARE,
    )
    busy = max(times) + _EXPOSED_SHARE * (sum(times) - max(times))
    return 2 * LAUNCH_MS + max(busy, members * math.ceil(depth / 32) * _STEP_MS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _padded(size: int, block: int) -> int:
    return -(-size // block) * block
