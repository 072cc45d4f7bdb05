"""Pickling a live model so that a worker can rebuild it, wherever its classes came from."""

import contextlib
import functools
import itertools
import sys
import types
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import torch
from torch.nn.utils import parametrize

from kernelopt.workload.imports import fresh_spec

_NAMESPACES = itertools.count()


def save(value: object, path: Path) -> tuple[str, ...]:
    """For `torch.load`, with `weights_only` off. Gives the importable modules that its code comes from."""

    class Pickler(_Pickler):
        imported: ClassVar[dict[str, None]] = {}

    with path.open("wb") as file:
        torch.save(value, file, pickle_module=types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler))
    return tuple(Pickler.imported)


class _Pickler(cloudpickle.Pickler):
    """A pickler that sends code by value where a worker could not import it: from a script, a notebook or a path.

    Such code gets a module of its own there, since Dynamo looks up a function's globals by its module's name.
    """

    imported: ClassVar[dict[str, None]]

    def dump(self, value: Any) -> None:
        self._is_importable = functools.cache(_is_importable)
        with contextlib.ExitStack() as self._registered:
            super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            plain = parametrize.type_before_parametrizations(value)
            return _new_parametrized, (plain, list(value.parametrizations)), plain.__getstate__(value)
        if isinstance(value, types.ModuleType):
            self._goes_by_value(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self._goes_by_value(value.__module__ or "__main__")
        if isinstance(value, types.FunctionType) and self._goes_by_value(value.__globals__.get("__name__", "__main__")):
            self.globals_ref.setdefault(id(value.__globals__), _Globals())
        return super().reducer_override(value)

    def _goes_by_value(self, name: str) -> bool:
        if name == "__main__" or name not in sys.modules:
            return True
        if self._is_importable(name.partition(".")[0]):
            self.imported[name] = None
            return False
        module = sys.modules[name]
        if module.__name__ == name and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return True


def _is_importable(package: str) -> bool:
    """Whether a process with our import path would find the module that has this name here."""
    spec, loaded = fresh_spec(package, sys.path), sys.modules.get(package)
    if spec is None or loaded is None:
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    found, here = (file and Path(file).resolve() for file in (spec.origin, getattr(loaded, "__file__", None)))
    return found == here or getattr(loaded.__spec__, "origin", "") == spec.origin


def _new_parametrized(plain: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """torch gives each parametrized module a class of its own, which refuses to be pickled."""
    module = object.__new__(plain)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


class _Globals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _new_globals, ()


def _new_globals() -> dict[str, Any]:
    name = f"kernelopt_model_live_{next(_NAMESPACES)}"
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])
