"""Checking a Triton or Helion file against its reference, and launching it for ncu."""

import msgspec
import torch

from kernelopt.errors import InputError
from kernelopt.measure.ncu import RANGE
from kernelopt.verify.worker import fills
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.side_effects import shapes
from kernelopt.verify.worker.tensors import magnitude
from kernelopt.workers.protocol import Draw, Facts
from kernelopt.workload.problem import blamed

# Errors of the user's own kernel, as shares of the largest true value.
_WRONG = 0.05
_COARSE = 2e-5  # from here on, it computes in TF32 or 16 bits, which no dispatch mode can see


def with_reference(judge: Judge) -> Facts:
    """A kernel's own error sets the limit, so one that is plainly wrong would let anything through."""
    inputs = judge.samples.fresh(Draw("as given"), 0, 0)
    own = judge.reference.run(judge.problem.model, inputs, 0)
    with blamed("reference()"):
        truth = judge.reference.truth(inputs, 0)
    if shapes(own) != shapes(truth):
        raise InputError("run() and reference() give results of different structure or shape. Make them agree.")
    worst = 0.0
    for path, true in truth.items():
        if torch.is_tensor(true) and true.is_floating_point():
            scales = fills.scales(path, true, magnitude(true)[0])
            errors, misplaced = fills.errors(own[path], true, scales)
            share, largest = max(
                (errors[name].largest / (scales[name].magnitude or 1), errors[name].largest) for name in scales
            )
            worst = max(worst, share)
            if misplaced or worst > _WRONG:
                raise InputError(f"run() and reference() disagree: {path} differs by {largest:.3g}. Mend that first.")
    return msgspec.structs.replace(judge.facts, narrow=judge.facts.narrow or worst > _COARSE)


def expose(judge: Judge, candidate: Candidate) -> None:
    """Switch an attached profiler on round one warm call."""
    with judge.link.lease("shared", "first call"):
        args, kwargs = judge.samples.inputs(Draw("as given"), 0, 0)
        candidate.call(*args, **kwargs)
        with (
            judge.link.lease("exclusive", "profile"),
            torch.cuda.profiler.profile(),
            torch.cuda.nvtx.range(f"{RANGE}0_"),
        ):
            candidate.call(*args, **kwargs)
