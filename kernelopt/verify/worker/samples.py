"""Making the inputs and weights of a draw, and putting them where the model reads them."""

from kernelopt.runtime.signature import signature_of
from kernelopt.verify.worker import ignored, nonfinite
from kernelopt.verify.worker.reference import Reference, restored
from kernelopt.workers.protocol import LARGE_INPUT_BYTES, Draw
from kernelopt.workload.arguments import tensors_in, unshared
from kernelopt.workload.draws import compact, plant_edges, redraw
from kernelopt.workload.problem import Inputs
from kernelopt.workload.state import Weights, state_of
from kernelopt.workload.weights import calibrate_norms, elements_of, redraw_weights, vary_tables

AS_GIVEN = Draw("as given")
_GIVEN_WEIGHTS = ("given", (), ())


class Samples:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.problem, self.facts = reference, reference.problem, reference.facts
        self.large = self.facts.input_bytes > LARGE_INPUT_BYTES
        self._held: dict[int, Inputs] = {}
        self._given: Weights = {}
        self._weights: tuple[str, tuple[str, ...], tuple[str, ...]] = _GIVEN_WEIGHTS

    def fresh(self, draw: Draw, case: int, seed: int) -> Inputs:
        problem = self.problem
        inputs = problem.cases(seed)[case]
        if signature_of(*inputs) != self.facts.signatures[case]:  # the user's shapes or scalars are random
            inputs = problem.cases(0)[case]
        inputs, own_seed = unshared(inputs), problem.seed * 101 + seed
        redraw(inputs, draw.inputs, own_seed, problem.domains, draw.positive, draw.integers, draw.kept)
        plant_edges(inputs, draw.edges, seed)
        if draw.nonfinite == "NaN where it is ignored":
            ignored.plant(self.reference, inputs, seed)
        elif draw.nonfinite:
            nonfinite.plant(inputs, draw.nonfinite, seed, problem.domains)
        return inputs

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

    def use_weights(self, draw: Draw) -> bool:
        """Load a draw's weights into the reference, in place. False if they are there already."""
        facts, model = self.facts, self.problem.model
        weights = tuple(name for name in facts.weights if draw.weights != "given" and name not in draw.kept)
        tables = tuple(name for name in facts.tables if draw.tables and name not in draw.kept)
        if (wanted := (draw.weights, weights, tables)) == self._weights:
            return False
        state = state_of(model)
        held = {name: elements_of(state[name]) for name in (*facts.weights, *facts.tables) if name in state}
        self._given = self._given or {name: values.clone() for name, values in held.items()}
        for name, values in held.items():
            values.copy_(self._given[name])
        self._weights = wanted
        if wanted == _GIVEN_WEIGHTS:
            self._given = {}
            return True
        vary_tables(model, self.problem.seed, (name for name in tables if name in held))
        redraw_weights(model, draw.weights, self.problem.seed, (name for name in weights if name in held))
        if draw.weights == "calibrated":
            args, kwargs = self.fresh(AS_GIVEN, 0, 0)
            with restored(model, facts.changed_state):
                calibrate_norms(model, lambda: model(*args, **kwargs))
        return True
