"""Running the user's own model, to find its side effects and its result in higher precision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelopt.compiler.precision import Draws, Observed, Widened, float32_epsilon
from kernelopt.runtime.examples import mapped
from kernelopt.verify.worker.tensors import address, leaves
from kernelopt.workers.link import Link
from kernelopt.workers.protocol import Facts
from kernelopt.workload.arguments import as_tensor, converted, tensors_in
from kernelopt.workload.problem import Inputs, KernelModule, Problem, seed_everything
from kernelopt.workload.state import slots_of, state_of
from kernelopt.workload.weights import elements_of, stored_weights

Parts = dict[str, Any]  # the leaves of a result, then the inputs and state that the reference changes
Reset = Callable[[], None]
Runner = Callable[[Inputs, Reset], Any]  # one that calls the model more than once resets before its last call


class Undefined(Exception):
    """The reference itself has no answer on a draw."""


def once(function: Callable[..., Any]) -> Runner:
    return lambda inputs, reset: function(*mapped(inputs[0]), **mapped(inputs[1]))


@contextlib.contextmanager
def restored(model: torch.nn.Module, names: tuple[str, ...]) -> Iterator[Reset]:
    """Put these attributes back afterwards, and whenever the yielded function is called."""
    slots = slots_of(model) if names else {}
    saved = [(*slots[name], slots[name][0][slots[name][1]]) for name in names if name in slots]
    tensors = (as_tensor(value) for *_, value in saved)
    contents = [(tensor, elements_of(tensor).clone()) for tensor in tensors if tensor is not None]

    def reset() -> None:
        for table, key, value in saved:
            with contextlib.suppress(TypeError, IndexError):  # a tuple, or a list that the call has shortened
                table[key] = value
        for tensor, content in contents:
            elements_of(tensor).copy_(content)

    try:
        yield reset
    finally:
        reset()


def observe(run: Runner, model: torch.nn.Module, inputs: Inputs, facts: Facts, seed: int) -> Parts:
    """One call from the model's initial state, with everything that it is allowed to change.

    A model that keeps state is called again, since only that shows whether the state was kept and used.
    """
    with restored(model, facts.changed_state) as reset_state:

        def reset() -> None:
            reset_state()
            if facts.random:
                seed_everything(seed)
                for table, key in slots_of(model).values():
                    if isinstance(table[key], torch.Generator):
                        table[key].manual_seed(seed)

        reset()
        parts = leaves(run(inputs, reset))
        for step in range(2, facts.steps + 1):
            parts |= leaves(run(inputs, lambda: None), f"output of call {step}")
        tensors = tensors_in(inputs)
        parts |= {
            f"input {index} after the call": tensors[index] for index in facts.changed_inputs if index < len(tensors)
        }
        if facts.random:
            parts["the global seed after the call"] = torch.initial_seed()
        if facts.changed_state:
            stored = stored_weights(model)
            parts |= {f"{name} after the call": stored[name] for name in facts.changed_state if name in stored}
            parts = _apart_from_state(parts, model, facts)
            args, kwargs = mapped(spare(inputs, facts))
            parts |= _apart_from_state(leaves(model(*args, **kwargs), "output of the next call"), model, facts)
        return parts


def _apart_from_state(parts: Parts, model: torch.nn.Module, facts: Facts) -> Parts:
    """Copy the parts that another call, or putting the state back, would overwrite."""
    held = {address(value) for name, value in state_of(model).items() if name in facts.changed_state}
    return {
        path: part.clone() if torch.is_tensor(part) and address(part) in held else part for path, part in parts.items()
    }


def spare(inputs: Inputs, facts: Facts, convert: Callable[[torch.Tensor], torch.Tensor] = lambda t: t) -> Inputs:
    """The inputs, with copies of those that the model changes."""
    return converted(inputs, lambda index, tensor: convert(tensor.clone() if index in facts.changed_inputs else tensor))


class Reference:
    def __init__(self, problem: Problem, facts: Facts, link: Link) -> None:
        self.problem, self.facts, self.link = problem, facts, link
        self.dtype = torch.float32 if facts.all_narrow else torch.float64
        self._draws: Draws = {}
        self._host = False

    def run(self, function: Callable[..., Any], inputs: Inputs, seed: int) -> Parts:
        """The model itself, or a stock compilation of it. The inputs are left as they are."""
        return observe(once(function), self.problem.model, spare(inputs, self.facts), self.facts, seed)

    def truth(self, inputs: Inputs, seed: int, **variation: Any) -> Parts:
        """The result in higher precision. What does not fit on the GPU is computed in host memory."""
        if isinstance(self.problem.model, KernelModule) and not self.problem.model.reference:
            return self._dithered(self.run(self.problem.model, inputs, seed), seed)
        if self.facts.random or self.facts.reinterprets:
            with Observed(self.problem.device) as observed:
                self.run(self.problem.model, inputs, seed)
            self._draws = observed.draws
        if not self._host:
            try:
                return self._widened(inputs, seed, Widened(self.dtype, self._draws, **variation))
            except torch.OutOfMemoryError:
                if torch.cuda.get_per_process_memory_fraction() < 1:
                    raise  # the whole device is tried first
                self._host = True
        torch.cuda.empty_cache()
        return self._widened(inputs, seed, Widened(self.dtype, self._draws, host=True, **variation))

    def _dithered(self, parts: Parts, seed: int) -> Parts:
        """A kernel cannot be widened. With no reference, it is taken to be right but for its last rounding."""

        def dither(part: torch.Tensor) -> torch.Tensor:
            wide, generator = part.to(self.dtype), torch.Generator(part.device).manual_seed(seed)
            half_unit = torch.exp2(wide.abs().log2().floor()).nan_to_num(0, 0, 0) * (torch.finfo(part.dtype).eps / 2)
            return wide + half_unit * torch.empty_like(wide).uniform_(-1, 1, generator=generator)

        return {
            path: dither(part) if torch.is_tensor(part) and part.is_floating_point() else part
            for path, part in parts.items()
        }

    def _widened(self, inputs: Inputs, seed: int, mode: Widened) -> Parts:
        model = self.problem.model
        # The tensors themselves are widened, not copies of the model: closures may refer to them.
        originals = {id(tensor): (tensor, tensor.data) for tensor in state_of(model).values()}
        doubles = any(tensor.dtype == torch.float64 for tensor in (*tensors_in(inputs), *model.parameters()))
        epsilon = contextlib.nullcontext() if doubles else float32_epsilon()
        try:
            for tensor, data in originals.values():
                tensor.data = mode.widen(data)
            wide = spare(inputs, self.facts, mode.widen)
            with self.link.lease("none" if mode.host else "shared", "reference"), epsilon, mode:
                return observe(
                    once((isinstance(model, KernelModule) and model.reference) or model), model, wide, self.facts, seed
                )
        finally:
            for tensor, data in originals.values():
                tensor.data = data
