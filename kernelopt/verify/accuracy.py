"""The error rule: how far from the truth a candidate may be, given how far the reference is."""

import dataclasses
import math

from kernelopt.workers.protocol import Error

FACTOR = 10.0
COARSE_RMS_FACTOR = 2.0  # honest reorderings of 16-bit or TF32 arithmetic stay under 1.3; int8 weights give 3.4
FLOOR = 2e-6  # of the largest true magnitude
SEEDS = 3
FEW_ELEMENTS = 10_000
SEEDS_FOR_FEW = 24  # with few elements, three seeds reject an honest candidate up to 7% of the time
GROSS = 0.02  # of the largest true magnitude: a different result, which no stock mode's rounding explains
_TF32_SIZED = (1 / 32, 4)  # of what rounding every operand gives; fp32 shows about a thousandth
_NONE = Error()


@dataclasses.dataclass
class Tally:
    """One output's errors, pooled over the seeds of one draw."""

    candidate: Error = _NONE
    eager: Error = _NONE
    stock: Error = _NONE  # the worst that a compiled stock mode showed
    tf32: Error = _NONE  # of emulated TF32. It sets a limit only with `allows_tf32`
    magnitude: float = 0.0
    elements: int = 0
    narrow: bool = False
    floor: float = FLOOR
    allows_tf32: bool = False

    def add_stock_mode(self, error: Error) -> None:
        """Modes are not pooled with each other: the worst counts, in each norm."""
        self.stock = Error(max(self.stock.largest, error.largest), max(self.stock.rms, error.rms) ** 2, 1)

    @property
    def _reference(self) -> tuple[float, float]:
        errors = (self.eager, self.stock, self.tf32 if self.allows_tf32 else _NONE)
        return max(error.largest for error in errors), max(error.rms for error in errors)

    @property
    def ratio(self) -> float:
        """d_opt / d_ref in the max norm."""
        return self._over(self._reference[0])

    @property
    def eager_ratio(self) -> float:
        return self._over(self.eager.largest)

    def _over(self, reference: float) -> float:
        """An error too small to set the limit counts as the one that would."""
        reference = max(reference, self.floor * self.magnitude / FACTOR)
        return self.candidate.largest / reference if reference else math.inf if self.candidate.largest else 0.0

    @property
    def is_gross(self) -> bool:
        return self.candidate.largest > GROSS * self.magnitude

    @property
    def turns_on_tf32(self) -> bool:
        """Whether the size of TF32's error could change the verdict, by raising the limit or by tightening it."""
        if self.violation():
            return self.allows_tf32
        return self.candidate.rms > max(COARSE_RMS_FACTOR * self._reference[1], self.floor * self.magnitude)

    @property
    def misses_narrowly(self) -> bool:
        """Whether a 16-bit output that fails does so only by the tighter limit on its RMS."""
        return self.narrow and not dataclasses.replace(self, narrow=False).violation()

    def violation(self) -> str | None:
        largest, rms = self._reference
        coarse = self.narrow or _TF32_SIZED[0] * self.tf32.rms < rms < _TF32_SIZED[1] * self.tf32.rms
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
        if self.is_gross:
            return "An error this large is a different result, not rounding: check the logic, indexing and masks."
        return "An error this small suggests lower precision (TF32, 16 bits), an approximation, or cancellation."
