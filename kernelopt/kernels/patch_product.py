"""A convolution whose windows do not overlap, as one matrix product.

It is plain torch, so Inductor fuses the gather of the patches with the ops before it, and the result's change of
layout with the ops after it.

This file is copied whole into artifacts, so it imports only torch.
"""

import math

import torch
import torch.nn.functional as F

_ALIGNMENT = 16  # bytes; cuBLAS has its fast kernels only for rows that are multiples of this


def patch_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, channels_last: bool
) -> torch.Tensor:
    """The stride is the filter's size. A patch is gathered in the order in which `x` lies in memory."""
    counts = [size // taps for size, taps in zip(x.shape[2:], weight.shape[2:], strict=True)]
    for dim in reversed(range(2, weight.ndim)):
        count, taps = counts[dim - 2], weight.shape[dim]
        x = x.narrow(dim, 0, count * taps).unflatten(dim, (count, taps))
    cells, taps = range(2, x.ndim, 2), range(3, x.ndim, 2)
    patches = x.permute(0, *cells, *((*taps, 1) if channels_last else (1, *taps)))
    filters = (weight.movedim(1, -1) if channels_last else weight).flatten(1)
    rows = patches.reshape(x.shape[0] * math.prod(counts), filters.shape[1])
    if missing := -filters.shape[1] % (_ALIGNMENT // x.element_size()):
        rows, filters = F.pad(rows, (0, missing)), F.pad(filters, (0, missing))
    return F.linear(rows, filters, bias).view(x.shape[0], *counts, len(weight)).movedim(-1, 1)
