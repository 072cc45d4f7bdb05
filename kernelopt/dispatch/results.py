"""The tensors in a result of any type, and copying them out of memory that the next call reuses."""

import copy
import dataclasses
import types
from typing import Any

import torch
from torch.utils import _pytree as pytree


def tensors_inside(value: Any) -> list[torch.Tensor]:
    """Also those in objects that pytree takes for leaves, such as a dataclass or a key-value cache."""
    found, seen, pending = [], set(), [value]
    while pending:
        for leaf in pytree.tree_leaves(pending.pop()):
            if id(leaf) in seen or isinstance(leaf, type | types.ModuleType):
                continue
            seen.add(id(leaf))
            if isinstance(leaf, torch.Tensor):
                found.append(leaf)
            elif dataclasses.is_dataclass(leaf):
                pending.append([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
            else:
                pending.append(list(getattr(leaf, "__dict__", {}).values()))
    return found


def copied(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    clones = {id(tensor): tensor.clone() for tensor in tensors_inside(leaf)}
    return copy.deepcopy(leaf, clones) if clones else leaf
