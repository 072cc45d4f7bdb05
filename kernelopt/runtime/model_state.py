"""Running a model, or tracing it, without leaving a mark on it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module

_OWN_CACHES = ("_flat_weights", "_flat_weight_refs")  # which a recurrent layer renews when its weights are swapped


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@contextlib.contextmanager
def with_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """As `attributes_restored`, with these tensors in the place of the model's own."""
    with _reparametrize_module(model, dict(weights), tie_weights=True), attributes_restored(model) as changed:
        yield changed


@contextlib.contextmanager
def attributes_restored(model: torch.nn.Module) -> Iterator[list[str]]:
    """Gives a list, which afterwards holds the names of the attributes that were changed inside and put back."""
    modules = dict(model.named_modules())
    before = {prefix: dict(vars(module)) for prefix, module in modules.items()}
    contents = {id(value): copy.copy(value) for table in before.values() for value in table.values() if _holds(value)}
    changed: list[str] = []
    try:
        yield changed
    finally:
        for prefix, module in modules.items():
            old, now = before[prefix], vars(module)
            names = [name for name in old.keys() | now.keys() if not _same(old.get(name, old), now.get(name, old))]
            for name in names:
                now.update({name: old[name]}) if name in old else now.pop(name)
            for name, value in old.items():
                if _holds(value) and not _same_items(value, saved := contents[id(value)]):
                    is_table = name in ("_parameters", "_buffers", "_modules")
                    names += (
                        [key for key in {*value, *saved} if value.get(key) is not saved.get(key)]
                        if is_table
                        else [name]
                    )
                    value.clear()
                    (value.extend if isinstance(value, list) else value.update)(saved)
            changed += [f"{prefix}.{name}".lstrip(".") for name in sorted(names) if name not in _OWN_CACHES]


def _holds(value: Any) -> bool:
    return isinstance(value, list | dict)


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)


def _same_items(first: Any, second: Any) -> bool:
    items = [[*each, *each.values()] if isinstance(each, dict) else each for each in (first, second)]
    return len(first) == len(second) and all(map(_same, *items))
