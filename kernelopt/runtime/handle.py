"""A second handle on a model: an object that shares all of the model's attributes, but has its own `forward`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kernelopt.runtime.outer_trace import is_traced, traced_module_call

Methods = tuple[tuple[str, Any], ...]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_TABLES = operator.itemgetter(*_HOOKS)
_GLOBAL_HOOK_TABLES = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]


class _OwnForward:
    """A handle's `forward`. Read from the class, as tracers do, it is the model's own function."""

    def __get__(self, handle: Any, kind: Any = None) -> Any:
        return kind.__bases__[-1].forward if handle is None else handle._kernelopt_forward

    def __set__(self, handle: Any, forward: Callable[..., Any]) -> None:
        object.__setattr__(handle, "_kernelopt_forward", forward)


class _Handle:
    """The base of every handle's class. The handle's `__dict__` is the model's own, so the two cannot drift apart."""

    __slots__ = ()
    __deepcopy__ = None  # a parametrized class has one, which would not copy the slots
    _kernelopt_model: torch.nn.Module
    _kernelopt_forward: Callable[..., Any]
    _kernelopt_methods: "Methods"
    forward = _OwnForward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(handle)(...)` makes another model."""
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The model's own hook is not run: it may keep a registry of classes by name."""

    @property
    def __class__(self) -> type:
        """A tracer is told the truth, since Dynamo looks `forward` up here."""
        return type(self) if is_traced() else type(self._kernelopt_model)

    @__class__.setter
    def __class__(self, kind: type) -> None:  # as registering a parametrization does
        self._kernelopt_model.__class__ = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernelopt_model, name)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """The model's hooks are given the model, which is what they were registered on."""
        model = self._kernelopt_model
        if is_dynamo_compiling():
            return traced_module_call(self, model, args, kwargs)
        if not (any(_HOOK_TABLES(vars(model))) or any(_GLOBAL_HOOK_TABLES) or torch._C._is_tracing()):
            return self._kernelopt_forward(*args, **kwargs)
        caller: Any = self
        if model._forward_hooks or model._forward_pre_hooks:
            tables = {
                name: {key: functools.partial(_hook_on, model, hook) for key, hook in getattr(model, name).items()}
                for name in ("_forward_hooks", "_forward_pre_hooks")
            }
            caller = second_handle(model, self.forward)
            object.__setattr__(caller, "__dict__", vars(model) | tables)
        return torch.nn.Module._call_impl(caller, *args, **kwargs)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self._kernelopt_model

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return second_handle, (self._kernelopt_model, self.forward, self._kernelopt_methods)

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        return self._kernelopt_model._replicate_for_data_parallel()


def _hook_on(model: torch.nn.Module, hook: Callable[..., Any], handle: Any, *rest: Any) -> Any:
    return hook(model, *rest)


@functools.lru_cache
def _handle_class(kind: Any, methods: Methods) -> type:
    """Slots come before the shared `__dict__`, and so hold what is the handle's alone."""
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    if kind.__call__ is torch.nn.Module.__call__:  # which would run what `model.compile()` made
        names["__call__"] = _Handle._call_impl
    slots = ("_kernelopt_model", "_kernelopt_forward")
    return type(kind)(
        kind.__name__, (_Handle, kind), {**names, **dict(methods), "_kernelopt_methods": methods, "__slots__": slots}
    )


def second_handle(model: torch.nn.Module, forward: Callable[..., Any], methods: Methods = ()) -> torch.nn.Module:
    """`methods` are others of its own, by name."""
    kind: Any = type(model)
    handle: Any = object.__new__(_handle_class(kind, methods))
    own = {"__dict__": vars(model), "_kernelopt_model": model, "forward": forward}
    for name, value in own.items():
        object.__setattr__(handle, name, value)
    return handle


def model_behind(module: torch.nn.Module) -> torch.nn.Module:
    """The model of a handle, or else the module itself."""
    return module._kernelopt_model if isinstance(module, _Handle) else module


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside what `torch.compile` or `kernelopt.load` returns, or else the module itself."""
    return model_behind(getattr(module, "_orig_mod", module))
