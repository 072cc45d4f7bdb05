"""Verified drop-in speedups for PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelopt.errors import (
    AwaitingRelay,
    InputError,
    KernelOptError,
    KernelOptWarning,
    StaleEditError,
    search_dependencies,
)

if TYPE_CHECKING:
    from kernelopt.api import Optimization, optimize
    from kernelopt.runtime.loading import load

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
    """These need torch, which the command and the actors never import. `load` needs nothing of the search."""
    if name == "load":
        return importlib.import_module("kernelopt.runtime.loading").load
    if name in __all__:
        with search_dependencies():
            return getattr(importlib.import_module("kernelopt.api"), name)
    raise AttributeError(f"module 'kernelopt' has no attribute {name!r}")
