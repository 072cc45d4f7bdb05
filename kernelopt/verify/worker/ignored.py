"""Putting NaN and infinities into the input positions that the reference ignores, such as masked ones.

Gradients show where those may be, and a run with NaN there shows whether the reference really tolerates it.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from kernelopt.verify.worker.fills import ordinary_size
from kernelopt.verify.worker.reference import Parts, Reference, Undefined
from kernelopt.verify.worker.tensors import dense, distance, is_real, leaves
from kernelopt.workload.arguments import converted, tensors_in
from kernelopt.workload.draws import input_tensors, is_two_valued
from kernelopt.workload.problem import Inputs, KernelModule
from kernelopt.workload.state import state_of

_BY_SEED = (math.nan, math.inf, -math.inf)
_UNCHANGED = 2**-6  # of an output's size: loose, since the reference is then run on what was planted in any case


def plant(reference: Reference, inputs: Inputs, seed: int) -> None:
    """In place. Raises Undefined if the reference tolerates NaN nowhere."""
    model, tensors = reference.problem.model, tensors_in(inputs)
    clean: Parts | None = None
    planted = False
    for index, unread in _without_gradient(reference, inputs, seed).items():
        if clean is None:
            parts = reference.run(model, inputs, seed)
            clean = {path: dense(part).clone() for path, part in parts.items() if _is_output(path, part)}
        tensor, original = tensors[index], tensors[index].clone()
        for positions in _guesses(reference, inputs, seed, index, unread):
            tensor.masked_fill_(positions, math.nan)
            if _is_unchanged(reference, inputs, seed, clean):
                tensor.masked_fill_(positions, _BY_SEED[seed % len(_BY_SEED)])
                planted = True
                break
            tensor.copy_(original)
    if not planted:
        raise Undefined("the reference ignores no position")


def _is_output(path: str, part: Any) -> bool:
    return path.startswith("output") and is_real(part)


def _guesses(
    reference: Reference, inputs: Inputs, seed: int, index: int, unread: torch.Tensor
) -> Iterator[torch.Tensor]:
    """Some positions have no gradient and yet are read: the losers of a maximum, or a softmax's only entry.

    A NaN there gives them one, and whole rows are seldom of that kind.
    """
    yield unread
    poisoned = converted(inputs, lambda place, t: t.masked_fill(unread, math.nan) if place == index else t)
    still = unread & _zero_gradients(reference, poisoned, seed, [index], 1).get(index, False)
    del poisoned
    if still.any() and (still != unread).any():
        yield still
    for dim in reversed(range(1, unread.ndim)):
        if (rows := unread.all(dim, keepdim=True)).any() and (unread != rows).any():
            yield rows


def _is_unchanged(reference: Reference, inputs: Inputs, seed: int, clean: Parts) -> bool:
    try:
        parts = reference.run(reference.problem.model, inputs, seed)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # it checks its inputs
        return False
    for path, before in clean.items():
        if path not in parts or dense(parts[path]).shape != before.shape:
            return False
        error, misplaced = distance(dense(parts[path]), before)
        if misplaced or error.largest > _UNCHANGED * ordinary_size(before):
            return False
    return True


def _without_gradient(reference: Reference, inputs: Inputs, seed: int) -> dict[int, torch.Tensor]:
    """By input, the positions with no gradient at these values nor at their negatives, which wake a dead ReLU."""
    free = [
        index
        for index, (_, tensor, domain) in enumerate(input_tensors(inputs, reference.problem.domains))
        if tensor.is_floating_point() and domain is None and 0 not in tensor.stride() and not is_two_valued(tensor)
    ]
    unread = _zero_gradients(reference, inputs, seed, free, 1) if free else {}
    if unread:
        negated = _zero_gradients(reference, inputs, seed, list(unread), -1)
        unread = {index: both for index in unread if (both := unread[index] & negated.get(index, True)).any()}
    return unread


def _zero_gradients(
    reference: Reference, inputs: Inputs, seed: int, indices: list[int], sign: int
) -> dict[int, torch.Tensor]:
    model = reference.problem.model
    function = (isinstance(model, KernelModule) and model.reference) or model
    found: dict[int, torch.Tensor] = {}

    def differentiate(*args: Any, **kwargs: Any) -> None:
        roots: dict[int, torch.Tensor] = {}

        def tracked(index: int, tensor: torch.Tensor) -> torch.Tensor:
            if index not in indices:
                return tensor
            roots[index] = tensor.detach().requires_grad_()
            return roots[index] * sign

        with torch.enable_grad():
            args, kwargs = converted((args, kwargs), tracked)
            parts = leaves(function(*args, **kwargs)).values()
            outputs = [part for part in parts if torch.is_tensor(part) and part.requires_grad]
            generator = torch.Generator(reference.problem.device).manual_seed(seed)
            directions = [torch.empty_like(part).normal_(generator=generator) for part in outputs]
            gradients = torch.autograd.grad(outputs, list(roots.values()), directions, allow_unused=True)
        for index, gradient in zip(roots, gradients, strict=True):
            if gradient is not None and (zero := gradient == 0).any():
                found[index] = zero

    # Some models have no backward pass, or no room for one. A NaN in a random position is then all that is tried.
    with contextlib.suppress(Exception):
        reference.run(differentiate, inputs, seed)
    for tensor in state_of(model).values():
        if tensor.grad_fn is not None:  # state that the call wrote to
            with contextlib.suppress(RuntimeError):  # a view cannot be detached
                tensor.detach_()
    return found
