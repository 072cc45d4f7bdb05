"""Noticing every write to a weight, without reading its values.

A tensor's version counter misses writes through `.data`, and an inference tensor has none. So a weight's storage is
marked copy-on-write, with no second owner. Whoever next takes a pointer to write through clears that mark, and
nothing is copied.
"""

import threading
import warnings
import weakref
from typing import Any

import torch

from kernelopt.compiler.internals import version_of
from kernelopt.errors import KernelOptWarning

_LOCK = threading.Lock()
# One object for each time that a storage was marked. Several watchers can then share the one mark.
_MARKS: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def stamp(weight: torch.Tensor) -> tuple[object, int, int]:
    """Equal to an earlier stamp only if the weight holds what it held then."""
    storage = weight.untyped_storage()
    with _LOCK:
        if not torch._C._is_cow_tensor(weight) or storage not in _MARKS:
            _MARKS[storage] = object()
            if not _mark(weight):
                warnings.warn(
                    "A frozen weight lies in shared or file-mapped memory, or is also held by NumPy, DLPack or another "
                    "tensor, as in a state_dict that you keep. Writes cannot be seen there, so it is read on every "
                    "call. For the full speedup, delete that holder, or give the model a copy of its weights.",
                    KernelOptWarning,
                    stacklevel=1,
                )
        return _MARKS[storage], weight.storage_offset(), version_of(weight)


def _mark(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    # NumPy and DLPack keep a pointer, and show only as one more user of the weight, or of its storage beside these two.
    if weight._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2:
        return False
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return True
