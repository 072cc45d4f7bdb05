"""Verified drop-in speedups for PyTorch models."""

from typing import TYPE_CHECKING, Any

from kernelopt.errors import AwaitingRelay, InputError, KernelOptError, KernelOptWarning, StaleEditError

if TYPE_CHECKING:
    from kernelopt.api import Optimization, load, optimize

__all__ = [
    "AwaitingRelay",
    "InputError",
    "KernelOptError",
    "KernelOptWarning",
    "Optimization",
    "StaleEditError",
    "load",
    "optimize",
]


def __getattr__(name: str) -> Any:
    """The API needs torch, which the command and the actors never import."""
    if name in __all__:
        from kernelopt import api

        return getattr(api, name)
    raise AttributeError(f"module 'kernelopt' has no attribute {name!r}")
