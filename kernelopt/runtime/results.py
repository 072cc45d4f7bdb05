"""The tensors in a result of any type, and copying them out of memory that the next call reuses."""

import dataclasses
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SMALL_BYTES = 2**20  # above this, a plain copy is faster than a launch for many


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


def copier(results: Sequence[Any]) -> Callable[[], list[Any]]:
    """What makes copies of the results, with their strides. Those that share memory go on sharing it."""
    uses = Counter(result.untyped_storage() for result in results if torch.is_tensor(result))
    # A clone keeps the strides of a dense tensor only. Any other is a view of its whole storage's copy.
    wholes = {
        storage: result.new_empty(0, dtype=torch.uint8).set_(storage)
        for result in filter(torch.is_tensor, results)
        if uses[storage := result.untyped_storage()] > 1
        or torch.empty_like(result, device="meta").stride() != result.stride()
    }

    def copy(result: Any, copies: dict[Any, torch.Tensor]) -> Any:
        if not torch.is_tensor(result):
            return result
        if (whole := copies.get(result.untyped_storage())) is None:
            return result.clone()
        return result.new_empty(0).set_(whole.untyped_storage(), result.storage_offset(), result.shape, result.stride())

    def copy_together() -> list[Any]:
        """One launch for all."""
        copies = [torch.empty_like(result) for result in results]
        torch._foreach_copy_(copies, list(results))
        return copies

    def copy_all() -> list[Any]:
        copies = {storage: whole.clone() for storage, whole in wholes.items()}
        return [copy(result, copies) for result in results]

    is_small = len(results) > 1 and all(torch.is_tensor(each) and each.nbytes <= _SMALL_BYTES for each in results)
    return copy_together if is_small and not wholes else copy_all
