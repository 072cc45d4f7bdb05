"""torch's global settings: setting some round a call, and noticing when a candidate changes any."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelopt.recipe import Precision, Recipe

_C = torch._C
_SETTABLE: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "cudnn.benchmark": (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    "cuda.matmul.allow_tf32": (lambda: allows_tf32("matmul"), _C._set_cublas_allow_tf32),
    "cuda.preferred_blas_library": (_C._get_blas_preferred_backend, _C._set_blas_preferred_backend),
}
_PRECISIONS = [("cuda", op) for op in ("matmul", "conv", "rnn")] + [("mkldnn", op) for op in ("matmul", "conv", "rnn")]


def allows_tf32(op: str) -> bool:
    """Whether the flags let a CUDA "matmul", "conv" or "rnn" round its operands to TF32."""
    return bool(_C._get_fp32_precision_getter("cuda", op) == "tf32")


def wanted_by(recipe: Recipe, precision: Precision) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    if precision == "tf32":
        wanted["cuda.matmul.allow_tf32"] = True
    if recipe.dispatch("cudnn_benchmark"):
        wanted["cudnn.benchmark"] = True
    if recipe.dispatch("cublaslt"):
        wanted["cuda.preferred_blas_library"] = _C._BlasBackend.Cublaslt
    return wanted


@contextlib.contextmanager
def applied(wanted: Mapping[str, Any]) -> Iterator[None]:
    changed = {name: old for name, value in wanted.items() if (old := _SETTABLE[name][0]()) != value}
    precision = _C._get_fp32_precision_getter("cuda", "matmul")
    try:
        for name in changed:
            _SETTABLE[name][1](wanted[name])
        yield
    finally:
        for name, old in changed.items():
            _SETTABLE[name][1](old)
        if "cuda.matmul.allow_tf32" in changed:
            _C._set_fp32_precision_setter("cuda", "matmul", precision)


def current() -> dict[str, Any]:
    """The settings that change the accuracy or speed of other code in the process."""
    matmul = torch.backends.cuda.matmul
    return {
        **{
            f"{backend}.{op} fp32_precision": _C._get_fp32_precision_getter(backend, op).replace("none", "ieee")
            for backend, op in _PRECISIONS
        },
        "cudnn.benchmark": _C._get_cudnn_benchmark(),
        "cudnn.enabled": _C._get_cudnn_enabled(),
        "cudnn.deterministic": _C._get_cudnn_deterministic(),
        "mkldnn.enabled": _C._get_mkldnn_enabled(),
        "allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "allow_fp16_accumulation": matmul.allow_fp16_accumulation,
        "flash attention enabled": _C._get_flash_sdp_enabled(),
        "memory-efficient attention enabled": _C._get_mem_efficient_sdp_enabled(),
        "default dtype": torch.get_default_dtype(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "autocast": (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")),
        "gradient mode": torch.is_grad_enabled(),
        "active torch modes": (_C._len_torch_function_stack(), _C._len_torch_dispatch_stack()),
        "number of threads": torch.get_num_threads(),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
    }
