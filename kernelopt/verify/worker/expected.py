"""The reference's answer to one sample, and measuring another answer against it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelopt.compiler.internals import synchronize
from kernelopt.verify.worker import fills, nonfinite, side_effects
from kernelopt.verify.worker.reference import Parts, Reference, Undefined, observe, once, spare
from kernelopt.verify.worker.tensors import chunks, dense, is_real, magnitude
from kernelopt.workers.protocol import Error, NonFinite
from kernelopt.workload.problem import Inputs

KEEP_NAN = "A maximum must pass a NaN on, and a reordered sum must give NaN just where the model meets `inf - inf`."
_UNWRITTEN = "Memory that is never written reads as NaN here: check masks and tails, and overflow."


@dataclass
class Expected:
    truth: Parts
    eager: Parts  # floating tensors are only described, to free their memory
    aliases: dict[str, str]
    scales: dict[str, dict[str, fills.Scale]]  # by floating output, and then by a name for each of its scales
    latitudes: dict[str, nonfinite.Latitude]  # only on a draw with NaN or infinities
    errors: dict[str, Error]  # eager's, by the names of the scales

    def measure(self, parts: Parts) -> tuple[dict[str, Error], dict[str, tuple[int, str]]]:
        """The errors by the names of the scales, and by output how many NaN or infinities are wrong, and how."""
        errors: dict[str, Error] = {}
        misplaced = {}
        for path, scales in self.scales.items():
            actual, true = dense(parts[path]), dense(self.truth[path])
            own, count = fills.errors(actual, true, scales)
            errors |= own
            where = f"of {true.numel()} positions"
            if path in self.latitudes:
                spread, hidden, first = nonfinite.misplaced(actual, true, self.latitudes[path])
                count = spread + hidden
                what = f"is NaN or infinite at {spread} {where} that the reference keeps finite. {first}"
                if not spread:
                    what = f"hides the reference's NaN or infinity at {hidden} {where}. {first} {KEEP_NAN}"
            else:
                what = f"differs from the reference in being NaN or infinite at {count} {where}. {_UNWRITTEN}"
            if count:
                misplaced[path] = count, f"{path} {what}"
        return errors, misplaced


@contextlib.contextmanager
def undefined_if_it_raises() -> Iterator[None]:
    try:
        yield
        synchronize()
    except (torch.OutOfMemoryError, Undefined):
        raise
    except Exception as error:
        raise Undefined(f"the reference raises {type(error).__name__}") from None


def eager_result(
    reference: Reference, inputs: Inputs, seed: int, planted: NonFinite | None
) -> tuple[Parts, dict[str, str]]:
    """With its aliases. Raises Undefined where the reference has no answer."""
    model, facts = reference.problem.model, reference.facts
    with undefined_if_it_raises():
        own = spare(inputs, facts)
        eager = observe(once(model), model, own, facts, seed)
    if facts.finite and not planted and not all(magnitude(dense(part))[1] for part in eager.values() if is_real(part)):
        raise Undefined("the reference gives NaN or infinity")
    return eager, side_effects.aliases(eager, model, own, facts)


def expect(
    reference: Reference, inputs: Inputs, seed: int, planted: NonFinite | None = None, exact: bool = False
) -> Expected:
    with undefined_if_it_raises():
        fed = nonfinite.fed_positions(reference, inputs, planted, seed, exact)
    eager, aliases = eager_result(reference, inputs, seed, planted)
    real = {path: dense(part) for path, part in eager.items() if is_real(part)}
    truth = reference.truth(inputs, seed)
    if side_effects.shapes(truth) != side_effects.shapes(eager):
        raise Undefined("the shape of the reference's result depends on rounding")
    described = {
        path: side_effects.Described(part) if path in real and torch.is_tensor(part) else part
        for path, part in eager.items()
    }
    expected = Expected(truth, described, aliases, {}, {}, {})
    for path, part in real.items():
        true = dense(truth[path])
        if (largest := magnitude(true)[0]) > torch.finfo(part.dtype).max:
            truth[path] = true = _with_own_limits(true, part)
            largest = magnitude(true)[0]
        expected.scales[path] = fills.scales(path, true, largest)
        if planted:
            expected.latitudes[path] = nonfinite.latitude(part, true, fed, path, exact)
    expected.errors, misplaced = expected.measure(eager)
    if misplaced:
        raise Undefined("the reference overflows")
    return expected


def _with_own_limits(truth: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    """A model that fills with `finfo(x.dtype).min` fills the truth with a wider type's. Its own is what is meant."""
    truth = truth.clone(memory_format=torch.contiguous_format)
    for true, own in chunks(truth, eager):
        own = own.to(true.device)
        true.copy_(torch.where((true.abs() > torch.finfo(own.dtype).max) & own.isfinite(), own, true))
    return truth
