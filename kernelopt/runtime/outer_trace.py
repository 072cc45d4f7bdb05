"""Calls of a delivered module that an outer `torch.compile` or `torch.export` is tracing."""

from typing import TYPE_CHECKING, Any

from torch._guards import TracingContext
from torch.compiler import is_dynamo_compiling

if TYPE_CHECKING:
    from kernelopt.runtime.stock_forward import StockForward


def is_traced() -> bool:
    """Whether this very call is being traced. `torch.compiler.is_compiling()` also holds while other threads compile."""
    return is_dynamo_compiling() or TracingContext.try_get() is not None


def traced_call(forward: "StockForward", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward.__wrapped__(*args, **kwargs)
