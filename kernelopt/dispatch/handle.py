"""A second handle on a model: an object that shares all of the model's attributes, but has its own `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class _Handle:
    """The base of every handle's class. The handle's `__dict__` is the model's own, so the two cannot drift apart."""

    __slots__ = ()
    __deepcopy__ = None  # a parametrized class has one, which would not copy the slots
    _kernelopt_model: torch.nn.Module
    forward: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        """The model's own hook is not run: it may keep a registry of classes by name."""

    @property
    def __class__(self) -> type:
        return type(self._kernelopt_model)

    @__class__.setter
    def __class__(self, kind: type) -> None:  # as registering a parametrization does
        self._kernelopt_model.__class__ = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernelopt_model, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return second_handle, (self._kernelopt_model, self.forward)

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        return self._kernelopt_model._replicate_for_data_parallel()


@functools.lru_cache
def _handle_class(kind: Any) -> type:
    """Slots come before the shared `__dict__`, and so hold what is the handle's alone."""
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    slots = ("_kernelopt_model", "forward", "_compiled_call_impl")
    return type(kind)(kind.__name__, (_Handle, kind), {**names, "__slots__": slots})


def second_handle(model: torch.nn.Module, forward: Callable[..., Any]) -> torch.nn.Module:
    kind: Any = type(model)
    handle: Any = object.__new__(_handle_class(kind))
    own = {"__dict__": vars(model), "_kernelopt_model": model, "forward": forward, "_compiled_call_impl": None}
    for name, value in own.items():
        object.__setattr__(handle, name, value)
    return handle


def model_behind(module: torch.nn.Module) -> torch.nn.Module:
    """The model of a handle, or else the module itself."""
    return module._kernelopt_model if isinstance(module, _Handle) else module
