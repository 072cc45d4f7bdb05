"""torch's process-wide flags that bear on a model's numbers, read in the caller and set again in a worker."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

_C = torch._C
_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _native(getter: str, setter: str = "") -> _Flag:
    """A flag that is read as a tuple is set from as many arguments."""
    write = getattr(_C, f"_set_{setter or getter}")
    return getattr(_C, f"_get_{getter}"), lambda value: write(*value) if isinstance(value, tuple) else write(value)


def _precision(backend: str, op: str) -> _Flag:
    return (
        functools.partial(_C._get_fp32_precision_getter, backend, op),
        functools.partial(_C._set_fp32_precision_setter, backend, op),
    )


# In the order of setting: the first overwrites some of the precisions that follow.
_FLAGS: dict[str, _Flag] = {
    "float32_matmul_precision": _native("float32_matmul_precision"),
    **{
        f"{backend}.{op}.fp32_precision": _precision(backend, op)
        for backend in ("cuda", "mkldnn")
        for op in ("matmul", "conv", "rnn")
    },
    **{
        name: _native(name)
        for name in (
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
            "cpu_allow_fp16_reduced_precision_reduction",
            "math_sdp_allow_fp16_bf16_reduction",
            "sdp_priority_order",
            "cudnn_enabled",
            "cudnn_deterministic",
            "cudnn_benchmark",
            "mkldnn_enabled",
            "mkldnn_deterministic",
            "nnpack_enabled",
            "deterministic_fill_uninitialized_memory",
        )
    },
    **{
        f"{kind}_sdp_enabled": _native(f"{kind}_sdp_enabled", f"sdp_use_{kind}")
        for kind in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
    "preferred_blas_library": _native("blas_preferred_backend"),
    "preferred_linalg_library": _native("linalg_preferred_backend"),
    "mha_fastpath_enabled": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "deterministic_algorithms": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
}


def read_flags() -> dict[str, Any]:
    flags = {}
    for name, (read, _) in _FLAGS.items():
        with contextlib.suppress(RuntimeError):  # the old precision getter raises once the new interface is used
            flags[name] = read()
    return flags


def set_flags(flags: Mapping[str, Any]) -> None:
    # Inductor and older libraries read these two, which raise unless they agree with the precisions.
    torch.backends.cuda.matmul.allow_tf32 = flags["cuda.matmul.fp32_precision"] == "tf32"
    torch.backends.cudnn.allow_tf32 = flags["cuda.conv.fp32_precision"] == "tf32"
    for name, value in flags.items():
        if read_flags().get(name) != value:
            _FLAGS[name][1](value)
