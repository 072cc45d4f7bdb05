"""Mish with one exponential and one division."""

import torch

_SATURATED = 20.0  # above this the ratio rounds to 1 even in float64, and below it nothing overflows in float32


def mish(x: torch.Tensor) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    power = wide.clamp(max=_SATURATED).exp()
    numerator = power * (power + 2)
    return (wide * (numerator / (numerator + 2))).to(x.dtype)
