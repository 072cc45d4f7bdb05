"""What a call's inputs must share with the verified ones."""

from typing import Any

import torch
from torch.utils import _pytree as pytree


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """In words that can be stored."""
    named = pytree.tree_flatten_with_path((args, kwargs))[0]
    return "; ".join(sorted(f"{pytree.keystr(path[1:])} {_describe(leaf)}" for path, leaf in named))


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested:
            return "a sparse or nested tensor"
        strides = [stride if size > 1 else 0 for size, stride in zip(leaf.shape, leaf.stride(), strict=True)]
        return f"{leaf.device.type} {leaf.dtype} {list(leaf.shape)} strides {strides}"
    return repr(leaf) if isinstance(leaf, bool | int | float | str | None) else type(leaf).__name__


def key_of(leaf: Any) -> Any:
    """Quick to make, and equal only for inputs that have the same signature."""
    if isinstance(leaf, torch.Tensor):
        try:
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
        except RuntimeError:  # sparse or nested
            return None
    return type(leaf), leaf if isinstance(leaf, bool | int | float | str | None) else None
