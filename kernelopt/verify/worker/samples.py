"""The inputs and weights of a draw, put where the model reads them."""

from kernelopt.dispatch.runtime import signature_of
from kernelopt.verify.protocol import LARGE_INPUT_BYTES, Draw, Facts, WeightSet
from kernelopt.verify.worker.reference import restored, tensors_in
from kernelopt.workload.draws import compact, redraw
from kernelopt.workload.problem import Inputs, Problem
from kernelopt.workload.weights import Weights, calibrate_norms, redraw_weights, stored_weights


class Samples:
    def __init__(self, problem: Problem, facts: Facts) -> None:
        self.problem, self.facts = problem, facts
        self.large = facts.input_bytes > LARGE_INPUT_BYTES
        self._held: dict[int, Inputs] = {}
        self._given: Weights = {}
        self._weights: WeightSet = "given"

    def fresh(self, draw: Draw, case: int, seed: int) -> Inputs:
        inputs = self.problem.cases(seed)[case]
        if signature_of(*inputs) != self.facts.signatures[case]:  # the user's shapes or scalars are random
            inputs = self.problem.cases(0)[case]
        return redraw(inputs, draw.inputs, self.problem.seed * 101 + seed, self.problem.domains, draw.positive)

    def inputs(self, draw: Draw, case: int, seed: int) -> Inputs:
        """New contents in the same tensors as last time, with no sign that they were written."""
        inputs = self.fresh(draw, case, seed)
        if case not in self._held:
            return self._held.setdefault(case, inputs)
        for held, new in zip(tensors_in(self._held[case]), tensors_in(inputs), strict=True):
            compact(held.data).copy_(compact(new))
        return self._held[case]

    def release(self) -> bool:
        """Let go of the inputs of a large problem, for other workers to use. False for a small one."""
        if self.facts.peak_bytes <= LARGE_INPUT_BYTES * 2:
            return False
        self._held.clear()
        return True

    def use_weights(self, wanted: WeightSet) -> bool:
        """Load a set of weights into the reference, in place. False if they are there already."""
        if wanted == self._weights:
            return False
        model = self.problem.model
        weights = stored_weights(model)
        self._given = self._given or {name: compact(value.data).clone() for name, value in weights.items()}
        for name, value in weights.items():
            compact(value.data).copy_(self._given[name])
        self._weights = wanted
        if wanted == "given":
            self._given = {}
            return True
        redraw_weights(model, wanted, self.problem.seed)
        if wanted == "calibrated":
            args, kwargs = self.fresh(Draw("as given"), 0, 0)
            with restored(model, self.facts.changed_state):
                calibrate_norms(model, lambda: model(*args, **kwargs))
        return True
