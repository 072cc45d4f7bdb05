"""cuDNN can try its algorithms instead of guessing, and cuBLASLt has kernels that cuBLAS lacks."""

from collections.abc import Iterator

from kernelopt.profile.roofline import is_convolution, is_gemm
from kernelopt.recipe import DispatchEdit
from kernelopt.rules.proposal import Proposal, Scene

_HOPE = 0.15  # of the distance to the roofline; most settings change nothing


def propose(scene: Scene) -> Iterator[Proposal]:
    for edit, applies in (
        (DispatchEdit("cuDNN algorithm search", "rule", "cudnn_benchmark"), is_convolution),
        (DispatchEdit("cuBLASLt", "rule", "cublaslt"), is_gemm),
    ):
        calls = [call for call in scene.dispatch.calls if applies(call)]
        gap = sum(call.ms - scene.hardware.floor_ms(call, scene.precision) for call in calls)
        if scene.hardware.kind == "cuda" and gap > 0:
            yield Proposal(edit, "vendor_settings", f"these calls are {gap:.3g} ms above their roofline", gap * _HOPE)
