"""torch's process-wide settings: reading those that change results, and noticing when a candidate changes any."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

_C = torch._C
Changed = Mapping[str, str]  # the flags that are not at torch's defaults, by name


class _Flag(NamedTuple):
    name: str
    device: str | None  # the kind whose results it changes; None for all
    read: Callable[[], Any]
    default: Any


def _precision(backend: str, op: str, default: str) -> _Flag:
    name = f"{backend}.{op}".replace("cuda.conv", "cudnn.conv").replace("cuda.rnn", "cudnn.rnn")
    read = functools.partial(_C._get_fp32_precision_getter, backend, op)
    return _Flag(f"{name}.fp32_precision", "cuda" if backend == "cuda" else "cpu", read, default)


def _cublas(name: str, default: Any) -> _Flag:
    return _Flag(f"cuda.matmul.{name}", "cuda", getattr(_C, f"_get_cublas_{name}"), default)


_NUMERICAL = (
    _precision("cuda", "matmul", "ieee"),
    *(_precision("cuda", op, "tf32") for op in ("conv", "rnn")),
    *(_precision("mkldnn", op, "ieee") for op in ("matmul", "conv", "rnn")),
    *(_cublas(f"allow_{kind}_reduced_precision_reduction", (True, True)) for kind in ("fp16", "bf16")),
    _cublas("allow_fp16_accumulation", False),
    _Flag("cudnn.enabled", "cuda", _C._get_cudnn_enabled, True),
    _Flag("cudnn.deterministic", "cuda", _C._get_cudnn_deterministic, False),
    _Flag("mkldnn.enabled", "cpu", _C._get_mkldnn_enabled, True),
    _Flag("deterministic algorithms", None, _C._get_deterministic_algorithms, False),
    _Flag("flash attention", None, _C._get_flash_sdp_enabled, True),
    _Flag("memory-efficient attention", "cuda", _C._get_mem_efficient_sdp_enabled, True),
    _Flag("cuDNN attention", "cuda", _C._get_cudnn_sdp_enabled, True),
)
_READERS = tuple(flag.read for flag in _NUMERICAL)
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TF32_MATMULS = {_NUMERICAL[0].name: "tf32"}


def allows_tf32(op: str) -> bool:
    """Whether the flags let a CUDA "matmul", "conv" or "rnn" round its operands to TF32."""
    return bool(_C._get_fp32_precision_getter("cuda", op) == "tf32")


def numerical() -> tuple[Any, ...]:
    """The flags that change results, as a key that is quick to make."""
    return tuple(map(operator.call, _READERS))


def changed() -> dict[str, str]:
    """Those of them that are not at torch's defaults, in a form that can be stored."""
    values = {flag: str(flag.read()).replace("none", "ieee") for flag in _NUMERICAL}
    return {flag.name: value for flag, value in values.items() if value != str(flag.default)}


def differences(verified: Changed, devices: Collection[str]) -> list[str]:
    """In words, how the flags for these kinds of device now differ from the verified ones."""
    now = changed()
    return [
        f"{flag.name} is {now.get(flag.name, flag.default)}, not {verified.get(flag.name, flag.default)}"
        for flag in _NUMERICAL
        if flag.device in (None, *devices) and now.get(flag.name) != verified.get(flag.name)
    ]


def autocast(device: str) -> str | None:
    """The name of the type that autocast casts to on this kind of device, if it is on."""
    if not torch.is_autocast_enabled(device):
        return None
    dtype = torch.get_autocast_dtype(device)
    return next((name for name, own in AUTOCAST_TYPES.items() if own == dtype), str(dtype))


def autocast_key() -> object:
    return _C._is_any_autocast_enabled() and (autocast("cpu"), autocast("cuda"))


def autocasting(device: str, name: str | None, **options: Any) -> contextlib.AbstractContextManager[Any]:
    """With None, autocast is off inside."""
    return torch.autocast(device, AUTOCAST_TYPES.get(name or ""), enabled=bool(name), **options)


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """If autocast is on now, the function with it turned off."""
    if not _C._is_any_autocast_enabled():
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        with _C._DisableAutocast():
            return function(*args, **kwargs)

    return call


def current() -> dict[str, Any]:
    """The settings that change the accuracy or speed of other code in the process."""
    return {
        **{flag.name: str(flag.default) for flag in _NUMERICAL},
        **changed(),
        "cudnn.benchmark": _C._get_cudnn_benchmark(),
        "default dtype": torch.get_default_dtype(),
        "autocast": (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")),
        "gradient mode": torch.is_grad_enabled(),
        "active torch modes": (_C._len_torch_function_stack(), _C._len_torch_dispatch_stack()),
        "number of threads": torch.get_num_threads(),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
    }
