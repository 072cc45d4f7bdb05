"""The KernelOPT paper's own accuracy checks, for reproducing it. They let TF32 and fp16 pass for fp32."""

import torch

from kernelopt.verify import accuracy
from kernelopt.verify.worker import side_effects
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import observe, once
from kernelopt.verify.worker.tensors import Rejected, chunks, distance, magnitude
from kernelopt.workers.protocol import Draw, Passed
from kernelopt.workload.problem import Inputs

REGION_TOLERANCE, MODEL_TOLERANCE = 1e-3, 1e-4


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return all(
        torch.allclose(*parts, rtol=tolerance, atol=tolerance, equal_nan=True) for parts in chunks(actual, expected)
    )


def is_bounded(candidate: float, reference: float, largest: float) -> bool:
    """The second chance that gate 3 gives, from errors against float64."""
    if reference < 1e-8:
        return candidate <= 1e-4 * largest
    return candidate <= max(10 * reference, 5e-3, 1e-3 * largest)


def check(judge: Judge, candidate: Candidate, draw: Draw, whole_model: bool) -> Passed:
    ratios = [0.0]
    for case in range(len(judge.facts.signatures)):
        for seed in range(accuracy.SEEDS):
            with judge.link.lease("shared", "verify"):
                ratios.append(
                    _check_sample(judge, candidate, judge.samples.inputs(draw, case, seed), seed, whole_model)
                )
    return Passed(max(ratios), (), {})


def _check_sample(judge: Judge, candidate: Candidate, inputs: Inputs, seed: int, whole_model: bool) -> float:
    eager = judge.reference.run(judge.problem.model, inputs, seed)
    truth = judge.reference.truth(inputs, seed)
    with side_effects.candidate_code("The call"):
        parts = observe(once(candidate.call), candidate.module, inputs, judge.facts, seed)
    if side_effects.shapes(parts) != side_effects.shapes(eager):
        raise Rejected("The result differs from the reference's in structure or shape.")
    ratios = [0.0]
    for path, expected in eager.items():
        if not torch.is_tensor(expected):
            continue
        actual, true = parts[path].to(expected.dtype), truth[path].to(judge.reference.dtype)
        (error, misplaced), (own, _), (largest, _) = distance(actual, true), distance(expected, true), magnitude(true)
        bounded = whole_model and not misplaced and is_bounded(error.largest, own.largest, largest)
        ratios.append(accuracy.Tally(error, own, magnitude=largest).ratio)
        if not bounded and not is_close(actual, expected, MODEL_TOLERANCE if whole_model else REGION_TOLERANCE):
            raise Rejected(
                f"{path} is not close to the reference's: its largest error is {error.largest:.3g}.", ratios[-1]
            )
    return max(ratios)
