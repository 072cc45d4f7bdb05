"""The few private parts of torch that other packages need, under names of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

__all__ = [
    "BatchNorm",
    "Event",
    "idle",
    "is_capturing",
    "on_cuda_init",
    "pytree",
    "span_of",
    "synchronize",
    "tables_of",
    "version_of",
]

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
# These are C objects, bound before any candidate loads, so that patching torch.cuda does not reach them.
Event = torch._C._CudaEventBase
_synchronize: Any = getattr(torch._C, "_cuda_synchronize", None)


def synchronize() -> None:
    """Wait for every stream of the GPU, if this process uses one."""
    if torch.cuda.is_initialized():
        _synchronize()


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def on_cuda_init(callback: Callable[[], object]) -> None:
    """Call back as this process first turns to the GPU, or now if it already has."""
    torch.cuda._lazy_call(callback)


def idle(cycles: int) -> None:
    """Keep the GPU's current stream busy doing nothing."""
    torch.cuda._sleep(cycles)


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold one module's own parameters, buffers and attributes."""
    return module._parameters, module._buffers, vars(module)


def span_of(tensor: torch.Tensor) -> int:
    """The elements of its storage from a tensor's first to its last, gaps included. It is at least 1."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def version_of(tensor: torch.Tensor) -> int:
    """Grows with every write that autograd can see. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else int(tensor._version)
