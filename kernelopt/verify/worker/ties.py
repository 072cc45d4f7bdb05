"""Telling a wrong index or mask from one that rounding alone could have changed."""

import torch

from kernelopt.verify.worker.fills import ordinary_size
from kernelopt.verify.worker.reference import Reference
from kernelopt.workload.problem import Inputs

TRIES = 32
# torch leaves the order of equal values open in these, whereas argmax promises the first.
_UNORDERED = ("sort", "argsort", "topk", "kthvalue", "median", "mode")


def unexplained(
    reference: Reference, inputs: Inputs, seed: int, path: str, truth: torch.Tensor, wrong: torch.Tensor
) -> int:
    """How many of the `wrong` positions keep their true value when rounded values are nudged."""
    facts = reference.facts
    nudge = 2**-6 if facts.narrow else 2**-9 if facts.tf32 else 4e-6  # of the largest magnitude but for fills
    stored = torch.bfloat16 if facts.all_narrow else torch.float32

    for attempt in range(TRIES):

        def jitter(op: str, values: torch.Tensor, attempt: int = attempt) -> torch.Tensor:
            # A tensor that fits the model's own type exactly was not rounded, and its ties are real.
            if op not in _UNORDERED and torch.equal(values, values.to(stored).to(values.dtype)):
                return values
            generator = torch.Generator(values.device).manual_seed(attempt)
            noise = torch.empty_like(values).uniform_(-1, 1, generator=generator)
            return values + noise * (nudge * ordinary_size(values))

        moved = reference.truth(inputs, seed, jitter=jitter)[path]
        if moved.shape == truth.shape:
            wrong = wrong & (moved == truth).to(wrong.device)
        if not wrong.any():
            break
    return int(wrong.sum())
