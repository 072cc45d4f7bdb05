"""What a call's inputs must share with the verified ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

_PLAIN = frozenset({torch.Tensor, bool, int, float, str, type(None)})  # arguments that hold no others


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any], inside_mappings: bool = True) -> str:
    """In words that can be stored. Those of format 1 do not look inside a mapping that is no dict."""
    named = pytree.tree_flatten_with_path(_opened((args, kwargs)) if inside_mappings else (args, kwargs))[0]
    return "; ".join(sorted(f"{pytree.keystr(path[1:])} {_describe(leaf)}" for path, leaf in named))


def leaves_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """A call's leaves, and a key that is equal only for calls of the same structure."""
    leaves = [*args, *kwargs.values()]
    if _PLAIN.issuperset(map(type, leaves)):
        return leaves, tuple(kwargs)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    has_mapping = not _PLAIN.issuperset(map(type, leaves)) and any(isinstance(leaf, Mapping) for leaf in leaves)
    return pytree.tree_flatten(_opened((args, kwargs))) if has_mapping else (leaves, structure)


def _opened(tree: Any) -> Any:
    """With a dict for each mapping that pytree takes for a leaf, such as a tokenizer's output."""
    return pytree.tree_map(lambda leaf: _opened(dict(leaf)) if isinstance(leaf, Mapping) else leaf, tree)


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested:
            return "a sparse or nested tensor"
        strides = [stride if size > 1 else 0 for size, stride in zip(leaf.shape, leaf.stride(), strict=True)]
        return f"{leaf.device.type} {leaf.dtype} {list(leaf.shape)} strides {strides}"
    return repr(leaf) if isinstance(leaf, bool | int | float | str | None) else type(leaf).__name__


def key_of(leaf: Any) -> Any:
    """Quick to make, and equal only for inputs that have the same signature, and that Dynamo takes for alike."""
    if isinstance(leaf, torch.Tensor):
        try:
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.is_inference(), leaf._is_view()
        except RuntimeError:  # sparse or nested
            return None
    if isinstance(leaf, float):
        return type(leaf), leaf or repr(leaf)  # the two zeros are equal
    return type(leaf), leaf if isinstance(leaf, bool | int | str | None) else None
