"""The error rule: how far from the truth a candidate may be, given how far the reference is."""

import math
from dataclasses import dataclass

from kernelopt.verify.protocol import Error

FACTOR = 10.0
COARSE_RMS_FACTOR = 2.0  # honest reorderings of 16-bit or TF32 arithmetic stay under 1.3; int8 weights give 3.4
FLOOR = 2e-6  # of the largest true magnitude
SEEDS = 3
FEW_ELEMENTS = 10_000
SEEDS_FOR_FEW = 24  # with few elements, three seeds reject an honest candidate up to 7% of the time
_NONE = Error()


@dataclass
class Tally:
    """One output's errors, pooled over the seeds of one draw."""

    candidate: Error = _NONE
    eager: Error = _NONE
    baseline: Error = _NONE
    tf32: Error = _NONE
    magnitude: float = 0.0
    elements: int = 0
    narrow: bool = False
    floor: float = FLOOR

    @property
    def _reference(self) -> tuple[float, float]:
        errors = (self.eager, self.baseline, self.tf32)
        return max(error.largest for error in errors), max(error.rms for error in errors)

    @property
    def ratio(self) -> float:
        """d_opt / d_ref in the max norm. A d_ref too small to set the limit counts as the one that would."""
        reference = max(self._reference[0], self.floor * self.magnitude / FACTOR)
        return self.candidate.largest / reference if reference else math.inf if self.candidate.largest else 0.0

    def violation(self) -> str | None:
        largest, rms = self._reference
        coarse = self.narrow or self.tf32.rms > rms / 2
        for norm, error, reference, factor in (
            ("largest", self.candidate.largest, largest, FACTOR),
            ("RMS", self.candidate.rms, rms, COARSE_RMS_FACTOR if coarse else FACTOR),
        ):
            limit = max(factor * reference, self.floor * self.magnitude)
            if not error <= limit:
                times = f", {error / reference:.3g} times the reference's own" if reference else ""
                return (
                    f"its {norm} error is {error:.3g}{times}; the limit is {limit:.3g}, "
                    f"and true values reach {self.magnitude:.3g}. {self._advice()}"
                )
        return None

    def _advice(self) -> str:
        if self.candidate.largest > 0.02 * self.magnitude:
            return "An error this large is a different result, not rounding: check the logic, indexing and masks."
        return "An error this small suggests lower precision (TF32, 16 bits), an approximation, or cancellation."
