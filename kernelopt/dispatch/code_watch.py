"""Guards on the code that a model runs, where Dynamo has none: its classes' methods, and global hooks."""

import inspect
import types
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


class CodeWatch:
    """Notices that a method has been replaced, or that a hook for all modules has come or gone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        methods = [
            (kind, name)
            for kind in {type(child) for child in model.modules()}
            for name, method in inspect.getmembers_static(kind)
            if isinstance(method, types.FunctionType) and method is not getattr(torch.nn.Module, name, None)
        ]
        self._kinds, self._names = [kind for kind, _ in methods], [name for _, name in methods]
        self._seen = self._now()

    def _now(self) -> list[Any]:
        methods = map(getattr, self._kinds, self._names)
        return [self._model.forward, *methods, *_global_forward_hooks, *_global_forward_pre_hooks]

    def has_changed(self) -> bool:
        try:
            return self._now() != self._seen
        except AttributeError:  # a method was deleted
            return True
