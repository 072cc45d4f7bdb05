"""The check of a package against its model, by the error rule of gate 3."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

FACTOR, COARSE_RMS_FACTOR, FLOOR = 10.0, 2.0, 2e-6  # as in kernelopt.verify.accuracy, which serving cannot import
Results = Sequence[Any]  # the leaves of one call's result


class Mismatch(Exception):
    """A package does not give the model's results."""


@dataclass
class _Error:
    largest: float = 0.0
    squares: float = 0.0

    def add(self, differences: torch.Tensor) -> None:
        differences = differences.nan_to_num(math.inf, math.inf)
        self.largest = max(self.largest, _largest(differences))
        self.squares += float(differences.square().sum())


class Errors:
    """One output's distance from the float64 truth, for a package and for the model, pooled over calls."""

    def __init__(self) -> None:
        self.package, self.model = _Error(), _Error()
        self.magnitude, self.elements, self.narrow = 0.0, 0, False

    def add(self, given: Any, eager: Any, truth: Any) -> None:
        if not torch.is_tensor(eager):
            if given != eager:
                raise Mismatch(f"it gives {given!r} where the model gives {eager!r}")
            return
        if (given.shape, given.dtype) != (eager.shape, eager.dtype):
            raise Mismatch(f"it gives {given.dtype} {list(given.shape)}, not {eager.dtype} {list(eager.shape)}")
        if not (eager.is_floating_point() or eager.is_complex()):
            self.elements += eager.numel()
            if not ((given == eager) | (given == truth)).all():  # a near tie may fall either way
                raise Mismatch(f"its {eager.dtype} values differ from the model's")
            return
        finite = eager.isfinite() & truth.isfinite()
        if not (finite | _same(given, eager) | _same(given, truth.to(given.dtype))).all():
            raise Mismatch("its infinities or NaNs are not the model's")
        self.package.add(torch.where(finite, (given - truth).abs(), 0))
        self.model.add(torch.where(finite, (eager - truth).abs(), 0))
        # A fill value is exact, and so does not set the scale for the others.
        self.magnitude = max(self.magnitude, _largest(torch.where(finite & (eager != truth), truth.abs(), 0)))
        self.elements += int(finite.sum())
        self.narrow |= eager.element_size() < 4

    def ratio(self, stock: "Errors | None" = None) -> float:
        """The largest error over the reference's, where one too small to set the limit counts as one that would."""
        reference = max(self.model.largest, stock.package.largest if stock else 0, FLOOR * self.magnitude / FACTOR)
        return self.package.largest / reference if reference else math.inf if self.package.largest else 0.0

    def violation(self, coarse: bool, stock: "Errors | None" = None) -> str | None:
        if not self.ratio(stock) <= FACTOR:
            return f"its largest error is {self.package.largest:.3g}, {self.ratio(stock):.3g} times the model's own"
        factor = COARSE_RMS_FACTOR if coarse or self.narrow else FACTOR
        reference = max(self.model.squares, stock.package.squares if stock else 0)
        if not self.package.squares <= max(factor**2 * reference, self.elements * (FLOOR * self.magnitude) ** 2):
            return f"its RMS error is over {factor:g} times the model's own"
        return None


def error_ratio(errors: Sequence[Errors], coarse: bool, of_stock: Callable[[], Sequence[Errors]] | None) -> float:
    """The worst output's. Raises Mismatch unless all pass. The stock package's error counts too, if it has to."""
    stock: Sequence[Errors | None] = [None] * len(errors)
    if of_stock and any(each.violation(coarse) for each in errors):
        stock = of_stock()
    for place, (each, other) in enumerate(zip(errors, stock, strict=True)):
        if violation := each.violation(coarse, other):
            raise Mismatch(f"in output {place}, {violation}")
    return max((each.ratio(other) for each, other in zip(errors, stock, strict=True)), default=0.0)


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())
