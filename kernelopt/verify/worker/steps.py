"""Gate 3 for a model that carries its state in its inputs: many calls in a row, as in a decode loop."""

from msgspec.structs import replace

from kernelopt.ir.recipe import Mode
from kernelopt.verify.worker import side_effects
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import once
from kernelopt.verify.worker.samples import AS_GIVEN
from kernelopt.verify.worker.tensors import prefixed


def check_steps(judge: Judge, candidate: Candidate, steps: int, baseline: Mode) -> float:
    """Holds every call's result, and the inputs as the last leaves them, to the error rule. Gives the error ratio."""
    own = Judge(judge.problem, replace(judge.facts, steps=steps), judge.link)
    own.allows_tf32, own.stock_modes = judge.allows_tf32, judge.stock_modes
    watch = side_effects.Watch(judge.problem.device, own.facts)
    with prefixed(f"Over {steps} calls in a row. "):
        return max(
            tally.ratio
            for case in range(len(own.facts.signatures))
            for tally in own.check_draw(candidate, AS_GIVEN, case, baseline, once(candidate.call), watch, [0])
        )
