"""A convolution whose stride is its filter's size is a matrix product of the patches.

cuDNN has no fast kernel for the few channels and wide filters of a patch embedding. In fp32 the product is a plain
fp32 one, which is at least as accurate as the convolution was.
"""

from collections.abc import Iterator

from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.convolution_site import (
    LAUNCH_MS,
    MEMORY_SHARE,
    Convolution,
    convolutions,
    saving_ms,
    size_in_bytes,
)
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source

_PEAK_SHARE = 0.75  # of the measured ceiling, which cuBLAS reaches on products of this size


def propose(context: RuleContext) -> Iterator[Proposal]:
    sites, saving = [], 0.0
    for found in convolutions(context):
        if _cuts_patches(found) and (saved := saving_ms(found.vendor_ms, _product_ms(context, found))) > 0:
            inputs = tuple(op.name for op in (found.x, found.weight, found.bias) if op)
            constants = {"channels_last": found.x.tensor.strides[1] == 1}
            sites.append(Site(found.graph.fingerprint, (found.op.name,), inputs, (found.op.name,), constants))
            saving += saved
    if sites:
        edit = context.edit("patch convolution as a product", kernel_source("patch_product"), "patch_product", sites)
        yield Proposal(edit, "replace_vendor_call", f"{len(sites)} convolutions read each input once", saving)


def _cuts_patches(found: Convolution) -> bool:
    is_plain = found.op.args["groups"] == 1 and not found.op.args["transposed"]
    is_dense = not any(found.setting("padding")) and set(found.setting("dilation")) == {1}
    return is_plain and is_dense and found.taps > 1 and found.setting("stride") == list(found.weight.tensor.shape[2:])


def _product_ms(context: RuleContext, found: Convolution) -> float:
    hardware, x, out = context.hardware, found.x.tensor, found.op.tensor
    unit = "half" if x.dtype != "float32" else "tf32" if context.precision == "tf32" else "float32"
    arithmetic = 2 * out.numel * x.shape[1] * found.taps / (hardware.flops_per_ms[unit] * _PEAK_SHARE)
    gather, product = (
        hardware.memory_ms(size_in_bytes(x) + size_in_bytes(written)) / MEMORY_SHARE for written in (x, out)
    )
    return 2 * LAUNCH_MS + gather + max(arithmetic, product)
