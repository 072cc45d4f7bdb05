"""Guards that Dynamo lacks: on the methods that it traced, torch's functions, the environment and global hooks."""

import itertools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_traced_code
from torch.fx import _symbolic_trace
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from kernelopt.compiler import built_ins
from kernelopt.compiler.detour import uncompiled

_VARIABLES: dict[bytes, bytes] = vars(os.environ)["_data"]
_PARTS = ("__code__", "__defaults__", "__kwdefaults__")  # of `forward`, of which a copy is traced


class CodeWatch:
    """Notices that what was compiled for a model no longer is what its code would do."""

    def __init__(self, model: torch.nn.Module, on_compile: Callable[[], None]) -> None:
        self._on_compile = on_compile  # after each graph
        self._hooks = [*_global_forward_hooks, *_global_forward_pre_hooks]
        self._variables: dict[bytes, bytes | None] = {}  # those that were read, as they first were
        self._traced: set[types.CodeType] = set()
        self._built_ins: dict[built_ins.BuiltIn, Any] = {}  # with what each was when it was traced
        self._places: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._watch([(model, "forward"), *itertools.product(_functions(model.forward), _PARTS)])
        self._publish()

    def around(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """The backend, noting which code was traced for each graph. By the time of the guards, that is forgotten."""

        def noting(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
            self._traced = set(get_traced_code() or ())
            seen = built_ins.called_by(graph) | built_ins.named_in(self._traced)
            # Dynamo has traced what replaces a layer's function, and torch's own code seldom calls those.
            traced = {each for each in seen if each.owner is torch.nn.functional}
            hidden = built_ins.behind(graph) | (built_ins.replaced_ops() - traced)
            self._built_ins = {each: each.now() for each in hidden | seen} | self._built_ins
            self._watch([(each.owner, each.name) for each in hidden | seen])
            self._publish()
            # The compiler's caches do not know of a replacement, and its decompositions would call it too.
            if replaced := [each.path for each in hidden if each.is_replaced]:
                return uncompiled(graph, f"{min(replaced)} is replaced")
            compiled = backend(graph, inputs)
            self._on_compile()
            return compiled

        return noting

    def learn(self, guards: Sequence[Any]) -> list[bool]:
        """A filter for Dynamo's guards that keeps them all. They lead to the objects that the traced code used."""
        traced, self._traced = self._traced, set()  # of a frame with no graph, any method may have been traced
        values = [guard.value for guard in guards if guard.has_value]
        # The guards are built again, and one on an array then meets another tensor, which Dynamo would refuse.
        for guard in guards:
            guard.orig_guard.obj_weakref = None
        for kind in {value if isinstance(value, type) else type(value) for value in values}:
            self._watch([(kind, "__call__")] if issubclass(kind, torch.nn.Module) else [])
            bases = (base for base in kind.__mro__ if base not in (torch.nn.Module, torch.Tensor))
            for name, member in (item for base in bases for item in vars(base).items()):
                if ran := [function for function in _functions(member) if not traced or function.__code__ in traced]:
                    self._watch([(kind, name), *[(function, "__code__") for function in ran]])
        self._publish()
        return [True] * len(guards)

    def note_variable(self, name: bytes) -> None:
        """In one assignment, since other threads may be reading."""
        self._variables = {name: _VARIABLES.get(name)} | self._variables

    def _watch(self, places: Sequence[tuple[Any, str]]) -> None:
        for owner, name in places:
            value = getattr(owner, name, None)
            if value is not None and value == getattr(owner, name):  # a descriptor may give a new object each time
                self._places.setdefault((id(owner), name), (owner, name, value))

    def _publish(self) -> None:
        """In one assignment, since other threads may be reading."""
        self._seen = tuple(map(list, zip(*self._places.values(), strict=True)))

    def has_changed(self) -> bool:
        owners, names, values = self._seen
        try:
            if (now := list(map(getattr, owners, names))) != values and any(map(_differs, now, values)):
                return True
        except (AttributeError, RuntimeError, ValueError):  # a method was deleted, or a default is another array
            return True
        has_hooks = self._hooks or _global_forward_hooks or _global_forward_pre_hooks  # quicker than listing none
        if has_hooks and self._hooks != [*_global_forward_hooks, *_global_forward_pre_hooks]:
            return True
        return bool(self._variables) and any(_VARIABLES.get(name) != was for name, was in self._variables.items())

    def replaced_built_in(self) -> str | None:
        """One of torch's functions that the model uses, and that is neither what was traced nor torch's own."""
        return next(
            (each.path for each, was in self._built_ins.items() if each.now() != was and each.is_replaced), None
        )


def _differs(now: Any, before: Any) -> bool:
    """Any compile has FX wrap `Module.__call__` for a moment, in all threads. That is no change."""
    return now is not before and bool(now != before) and getattr(now, "__globals__", None) is not vars(_symbolic_trace)


def _functions(member: Any) -> list[types.FunctionType]:
    """The Python functions of a method or a property, and those that they decorate."""
    if isinstance(member, property):
        return _functions(member.fget)
    if isinstance(member, types.MethodType | staticmethod | classmethod):
        return _functions(member.__func__)
    return [member, *_functions(vars(member).get("__wrapped__"))] if isinstance(member, types.FunctionType) else []
