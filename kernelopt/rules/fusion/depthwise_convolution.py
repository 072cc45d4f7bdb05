"""A depthwise convolution and the pointwise ops after it, as one pass over the data where it lies."""

from collections.abc import Iterator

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
from kernelopt.rules.proposal import Proposal, RuleContext

_LINES_PER_LOAD = 2  # a warp's unaligned load straddles two
_MAX_STRIP_TAPS = 64  # above it the kernel loads an input and a weight for every product
_STRIP_ROWS = 4


def propose(context: RuleContext) -> Iterator[Proposal]:
    replacements = [
        Replacement(found, (), {}, saved)
        for found in convolutions(context)
        if found.is_depthwise and (saved := saving_ms(found.ms, _kernel_ms(context, found))) > 0
    ]
    if replacements:
        edit = edit_of(context, "depthwise convolution", "depthwise", replacements)
        evidence = f"{len(replacements)} depthwise convolutions run far from the memory roofline"
        yield Proposal(edit, "replace_vendor_call", evidence, sum(each.saving_ms for each in replacements))


def _kernel_ms(context: RuleContext, found: Convolution) -> float:
    x, out, filters = found.x.tensor, found.op.tensor, found.weight.tensor.shape
    height = filters[-2] if len(filters) > 3 else 1
    rows = min(height, 1 + (height - 1) / _STRIP_ROWS) if found.taps <= _MAX_STRIP_TAPS else 2 * height
    loads = l1_ms(context, out.numel * found.taps / height * rows * _LINES_PER_LOAD)
    return LAUNCH_MS + max(loads, context.hardware.memory_ms(size_in_bytes(x) + size_in_bytes(out)) / MEMORY_SHARE)
