"""The guard for a graph that writes to its inputs: its compiled code holds only while none overlaps another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _storage_id
from torch._C._dynamo.guards import compute_overlapping_tensors


def overlap_test(fakes: Sequence[Any]) -> Callable[[Sequence[Any]], bool] | None:
    """A test of a call's arguments, given Dynamo's fakes of them. None for a graph that writes to none."""
    places = [at for at, fake in enumerate(fakes) if torch.is_tensor(fake) and fake.layout == torch.strided]
    written = {at for at in places if fakes[at].is_inference() or fakes[at]._version}
    if not written:
        return None

    def overlaps(arguments: Sequence[Any]) -> bool:
        storages = [_storage_id(arguments[at]) for at in places]
        if len(set(storages)) == len(storages):
            return False
        sharing: dict[int, list[int]] = {}
        for at, storage in zip(places, storages, strict=True):
            sharing.setdefault(storage, []).append(at)
        return any(
            group[index] in written
            for group in sharing.values()
            if group[1:] and not written.isdisjoint(group)
            for index in _overlapping([arguments[at] for at in group])
        )

    return overlaps


def _overlapping(tensors: list[torch.Tensor]) -> Sequence[int]:
    """Torch compares offsets in elements, which says nothing across types."""
    is_alike = len({tensor.dtype for tensor in tensors}) == 1
    return list(compute_overlapping_tensors(tensors, symbolic=False)) if is_alike else range(len(tensors))
