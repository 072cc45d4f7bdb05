"""Telling whether a live model is the one with which a run was started."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch

from kernelopt.record import digest
from kernelopt.workload.weights import stored_weights

_SCALAR = bool | int | float | str | None
_SAMPLED = 1024  # values of each weight
_DEPTH = 3  # of containers in an attribute, which may hold themselves


def structure_of(model: torch.nn.Module) -> str:
    """Its layers, their code and their settings, but not the values of its weights."""
    weights = [(name, str(value.dtype), list(value.shape)) for name, value in stored_weights(model).items()]
    classes = {kind for child in model.modules() for kind in type(child).__mro__ if kind is not torch.nn.Module}
    functions = [value for kind in classes for value in vars(kind).values() if isinstance(value, types.FunctionType)]
    own = [inspect.unwrap(function) for function in functions if not _is_torchs(function)]
    code = sorted({_code(function.__code__) for function in own if isinstance(function, types.FunctionType)})
    return digest(repr(model), weights, code, [_settings(child) for child in model.modules()])


def values_of(model: torch.nn.Module) -> str:
    """Enough of its weights to notice another checkpoint."""
    dense = [value for value in stored_weights(model).values() if value.layout == torch.strided and not value.is_meta]
    samples = [value.flatten()[:: value.numel() // _SAMPLED + 1] for value in dense if value.is_floating_point()]
    return digest([repr(sample.tolist()) for sample in samples])


def _is_torchs(function: types.FunctionType) -> bool:
    """Another release of torch is no other model."""
    return (function.__module__ or "").partition(".")[0] == "torch"


def _code(code: types.CodeType) -> str:
    constants = [_code(item) if isinstance(item, types.CodeType) else _plain(item) for item in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _settings(holder: object, depth: int = _DEPTH) -> list[str]:
    """Private attributes are left out: a model keeps its caches there, and they change as it runs."""
    public = {name: value for name, value in vars(holder).items() if not name.startswith("_") and name != "training"}
    return sorted(f"{name} {_plain(value, depth)}" for name, value in public.items())


def _plain(value: Any, depth: int = _DEPTH) -> str:
    """The scalars in a value, in words that are the same in every process."""
    if isinstance(value, _SCALAR):
        return repr(value)
    if depth and isinstance(value, Mapping):
        return _plain(list(value.items()), depth)
    if depth and isinstance(value, tuple | list):
        return str([_plain(item, depth - 1) for item in value])
    if depth and isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, torch.Tensor):
        return str(_settings(value, 0))  # a configuration object
    return ""
