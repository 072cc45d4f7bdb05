"""Checking an exported file against its model, as KernelBench's harness does and somewhat more. It runs alone."""

import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from kernelopt.errors import InputError, describe
from kernelopt.kernelbench.embedded.routes import ModelState
from kernelopt.kernelbench.model_new import RAN
from kernelopt.kernelbench.reference import Reference
from kernelopt.kernelbench.verdict import EVAL, TRAINING, CheckJob, Verdict
from kernelopt.verify.accuracy import GROSS
from kernelopt.workload.problem import blamed, placement, seed_everything

_TRIALS = {TRAINING: 5, EVAL: 2}
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 1e-2  # the harness's, both absolute and relative
_CHUNK = 2**26  # elements that are compared at a time
_STOCK_WARNING = "ModelNew is running the reference model"


class _Differs(Exception):
    pass


def perform(job: CheckJob) -> Verdict:
    reference = Reference(job.workload, job.device)
    ran: dict[str, tuple[str, ...]] = {}
    mode, largest = TRAINING, 0.0
    try:
        with torch.no_grad():
            module = _load(job.file, reference.device)
            model, new = reference.model, reference.build(module.ModelNew)
            _compare_weights(model, new, 0.0)
            for mode, trials in _TRIALS.items():
                for trial in range(trials):
                    if mode == EVAL:
                        _change_weights(model.eval(), new.eval())
                    largest = max(largest, _trial(reference, new, trial, job, mode in job.modes))
                ran[mode] = tuple(getattr(module, RAN))
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        failure = str(error) if isinstance(error, _Differs) else f"it raised {describe(error, 600)}"
        return Verdict(failure=failure, failed_mode=mode)
    return Verdict(ran=ran, largest_difference=largest, notes=tuple(_notes(reference)))


def _load(file: str, device: torch.device) -> Any:
    """From its file, and not entered in `sys.modules`."""
    spec = importlib.util.spec_from_file_location("exported_model", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    with placement(device):
        spec.loader.exec_module(module)
    return module


def _change_weights(*models: torch.nn.Module) -> None:
    """In place, so that a file which had kept anything made from them would show."""
    for weight in (weight for model in models for weight in model.parameters() if weight.is_floating_point()):
        weight.mul_(0.875)


def _trial(reference: Reference, new: torch.nn.Module, seed: int, job: CheckJob, has_route: bool) -> float:
    inputs, ours = reference.inputs(seed), reference.inputs(seed)
    for given, copy in zip(inputs, ours, strict=True):
        if isinstance(given, torch.Tensor) and not torch.equal(given, copy):  # the file's generator may be its own
            copy.copy_(given)
    seed_everything(seed)
    with blamed(f"The model, in {TRAINING if reference.model.training else EVAL} mode,"):
        expected = reference.model(*inputs)
    if not isinstance(expected, torch.Tensor):
        raise InputError(
            f"KernelBench's harness compares one tensor, and forward() returns a {type(expected).__name__}."
        )
    seed_everything(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if has_route else "ignore", _STOCK_WARNING)
        result = new(*ours)
    tolerance = _NARROW_TOLERANCE if expected.dtype in (torch.float16, torch.bfloat16) else _TOLERANCE
    difference, magnitude = _compare("its result", expected, result, tolerance)
    # An absolute tolerance would let anything through where all values are small, as those of a long softmax are.
    if difference > GROSS * magnitude and not job.is_degenerate:
        raise _Differs(f"its result differs by {difference:.3g}, where the model's values only reach {magnitude:.3g}")
    for given, copy in zip(inputs, ours, strict=True):
        if isinstance(given, torch.Tensor):
            _compare("an input after the call", given, copy, tolerance)
    _compare_weights(reference.model, new, tolerance)
    return difference


def _compare_weights(model: torch.nn.Module, new: torch.nn.Module, tolerance: float) -> None:
    ours = ModelState(new).tensors
    for path, tensor in ModelState(model).tensors.items():
        _compare(f"its {path}", tensor, ours.get(path), tolerance)


def _compare(what: str, expected: torch.Tensor, actual: Any, tolerance: float) -> tuple[float, float]:
    """The largest difference, and the largest expected magnitude, among finite values."""
    if not isinstance(actual, torch.Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise _Differs(f"{what} has another shape or type than the model's")
    difference, magnitude, is_close = 0.0, 0.0, True
    for wanted, got in _chunks(expected, actual):
        is_close &= torch.allclose(wanted, got, atol=tolerance, rtol=tolerance, equal_nan=True)
        wanted, got = (each if each.is_complex() else each.double() for each in (wanted, got))
        difference = max(difference, (wanted - got).abs().nan_to_num(0, 0).max().item())
        magnitude = max(magnitude, wanted.abs().nan_to_num(0, 0).max().item())
    if not is_close:
        raise _Differs(
            f"{what} differs from the model's by {difference:.3g}, where values reach {magnitude:.3g} "
            f"and the tolerance is {tolerance:g}"
        )
    return difference, magnitude


def _chunks(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if first.numel() > _CHUNK:
        longest = max(range(first.ndim), key=first.size)
        for halves in zip(first.chunk(2, longest), second.chunk(2, longest), strict=True):
            yield from _chunks(*halves)
    elif first.numel():
        yield first, second


def _notes(reference: Reference) -> Iterator[str]:
    tensors = [*filter(torch.is_tensor, reference.inputs(0)), *reference.model.parameters()]
    if others := sorted({str(tensor.dtype) for tensor in tensors} - {"torch.float32"}):
        yield f"By default the harness casts everything to fp32, and the edits need the model's {', '.join(others)}."
