"""Finding the globals, closure variables and default arguments that a function of the user's reads."""

import dis
import functools
import inspect
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
Captured = tuple[str, dict[str, Any], str]  # "global" or "local", a table, and a key of it


def captured_by(function: types.FunctionType) -> Iterator[Captured]:
    """Nothing for installed code. A Python module or a class stands for those of its attributes that are named."""
    code = function.__code__
    if code.co_filename.startswith(_INSTALLED):
        return
    own = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            own[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    own |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    own |= function.__kwdefaults__ or {}
    loaded, named = _names(code)
    found: list[Captured] = [("local", own, name) for name in own]
    found += [("global", function.__globals__, name) for name in loaded if name in function.__globals__]
    for kind, table, key in found:
        if not isinstance(value := table[key], types.ModuleType | type):
            yield kind, table, key
        elif not isinstance(value, types.ModuleType) or _is_the_users(value):
            inside = {name: vars(value)[name] for name in named if name in vars(value)}
            yield from (("global", inside, name) for name in inside)


def functions_in(value: Any) -> list[types.FunctionType]:
    """The Python function behind a method, a property or a decorator, and those that wrap it."""
    inner = value.fget if isinstance(value, property) else None
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        inner = value.__func__
    elif isinstance(value, functools.partial):
        inner = value.func
    elif callable(value) and not isinstance(value, type):
        inner = inspect.getattr_static(value, "__wrapped__", None)
    return [value] * isinstance(value, types.FunctionType) + (functions_in(inner) if inner else [])


def _is_the_users(module: types.ModuleType) -> bool:
    return not (vars(module).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED)


@functools.cache
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code and its inner functions load, and all of their names, attributes included."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    named = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded += _names(inner)[0]
            named += _names(inner)[1]
    return tuple(dict.fromkeys(loaded)), tuple(dict.fromkeys(named))
