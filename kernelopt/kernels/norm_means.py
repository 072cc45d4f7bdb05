"""The spatial mean of a group norm, from each channel's moments."""

from typing import Any

import torch


def norm_means(
    x: torch.Tensor, *vectors: torch.Tensor, reads: list[str], groups: int, eps: float, dims: list[int], keepdim: bool
) -> torch.Tensor:
    """`reads` names the `vectors`, "gain" or "shift". The mean is over `dims`, which hold all the spatial ones."""
    given, wide = dict(zip(reads, vectors, strict=True)), torch.promote_types(x.dtype, torch.float32)
    moments = torch.var_mean(x.to(wide), list(range(2, x.ndim)), correction=0)
    variances, means = (each.unflatten(1, (groups, -1)) for each in moments)
    apart = means - means.mean(2, keepdim=True)
    y = (apart * torch.rsqrt((variances + apart * apart).mean(2, keepdim=True) + eps)).flatten(1)
    if "gain" in given:
        y = y * given["gain"] + (given["gain"] - given["gain"])  # so that an infinite one hides no NaN
    if "shift" in given:
        y = y + given["shift"]
    return y.view(*y.shape, *[1] * (x.ndim - 2)).mean(dims, keepdim).to(x.dtype)


def norm_means_holds(x: torch.Tensor, *vectors: torch.Tensor, reads: list[str], **_: Any) -> list[torch.Tensor]:
    """With an infinite gain, the result would turn on the sign of every value."""
    return [vector.isfinite().all() for name, vector in zip(reads, vectors, strict=True) if name == "gain"]
