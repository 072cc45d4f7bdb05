"""Verified drop-in speedups for PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelopt.errors import (
    AwaitingRelay,
    InputError,
    KernelOptError,
    KernelOptWarning,
    StaleEditError,
    UnverifiedCall,
    generation_dependencies,
    search_dependencies,
)

if TYPE_CHECKING:
    from kernelopt.api import Optimization, optimize
    from kernelopt.generation import optimize_generation
    from kernelopt.runtime.export import export
    from kernelopt.runtime.loading import load, stats
    from kernelopt.runtime.warming import warmup

__all__ = [
    "AwaitingRelay",
    "InputError",
    "KernelOptError",
    "KernelOptWarning",
    "Optimization",
    "StaleEditError",
    "UnverifiedCall",
    "export",
    "load",
    "optimize",
    "optimize_generation",
    "stats",
    "warmup",
]
_FOR_SERVING = {
    "export": "export",
    "load": "loading",
    "stats": "loading",
    "warmup": "warming",
}  # modules of the runtime


def __getattr__(name: str) -> Any:
    """These need torch, which the command and the actors never import. Serving needs nothing of the search."""
    if name in _FOR_SERVING:
        return getattr(importlib.import_module(f"kernelopt.runtime.{_FOR_SERVING[name]}"), name)
    if name == "optimize_generation":
        with search_dependencies(), generation_dependencies():
            return importlib.import_module("kernelopt.generation").optimize_generation
    if name in __all__:
        with search_dependencies():
            return getattr(importlib.import_module("kernelopt.api"), name)
    raise AttributeError(f"module 'kernelopt' has no attribute {name!r}")
