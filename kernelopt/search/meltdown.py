"""The meltdown detector, which notices that the search keeps trying the same few directions."""

from collections.abc import Sequence

from kernelopt.ir.plan import Direction

WINDOW = 6
FEWEST_APPROACHES = 3


def barred(history: Sequence[Direction]) -> tuple[Direction, ...]:
    """The directions that the next iteration may not take."""
    recent = tuple(dict.fromkeys(history[-WINDOW:]))
    return recent if len(history) >= WINDOW and len(recent) < FEWEST_APPROACHES else ()
