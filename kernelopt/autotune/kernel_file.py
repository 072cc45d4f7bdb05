"""Timing a Triton or Helion file, and searching its launch settings under a time budget.

The search only suggests. What it finds goes through the gates like any other candidate.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kernelopt.autotune import helion_file, triton_file
from kernelopt.autotune.triton_file import Knob
from kernelopt.compiler.capture import tensor_type
from kernelopt.ir.dispatch_map import Call, DispatchMap, KernelFile
from kernelopt.measure.stopwatch import Stopwatch
from kernelopt.verify.worker import side_effects
from kernelopt.verify.worker.candidates import kernel_candidate
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import Undefined, once
from kernelopt.verify.worker.tensors import Rejected
from kernelopt.workers.protocol import Draw

_AS_GIVEN = Draw("as given")
_LEAST_GAIN = 1.01
_Found = tuple[str, str, float]  # the new source, what changed, and its time


def map_file(judge: Judge, language: str, source: str, seconds: float) -> DispatchMap:
    candidate = kernel_candidate(judge.problem, source)
    ms = _ms(judge, candidate)
    args, _ = judge.samples.inputs(_AS_GIVEN, 0, 0)
    arguments = tuple(tensor_type(arg) if torch.is_tensor(arg) else repr(arg) for arg in args)
    call = Call(0, "triton", "run", (), (), (), arguments, ms, judge.facts.least_bytes, 0)
    search = _search_helion if language == "helion" else _search_triton
    found = search(judge, candidate, source, ms, time.monotonic() + seconds) if seconds else None
    return DispatchMap((), (call,), {}, KernelFile(source, *found) if found else KernelFile(source))


def _ms(judge: Judge, candidate: Candidate) -> float:
    stopwatch, times = Stopwatch(judge.problem, judge.link), []
    for case in range(len(judge.facts.signatures)):
        with judge.link.lease("shared", "first call"), side_effects.candidate_code("The call"):
            args, kwargs = inputs = judge.samples.inputs(_AS_GIVEN, case, 0)
            candidate.call(*args, **kwargs)
            stopwatch.round(candidate.call, inputs, lambda: None)
        times.append(stopwatch.ms)
    return statistics.geometric_mean(times)


def _try(judge: Judge, source: str) -> float:
    """A variant's time, or infinity if it does not compile or is wrong."""
    try:
        candidate = kernel_candidate(judge.problem, source)
        watch = side_effects.Watch(judge.problem.device, judge.facts)
        for case in range(len(judge.facts.signatures)):
            judge.check_draw(candidate, _AS_GIVEN, case, "eager", once(candidate.call), watch, [1])
        return _ms(judge, candidate)
    except (Rejected, Undefined):
        return float("inf")


def _search_triton(judge: Judge, candidate: Candidate, source: str, ms: float, deadline: float) -> _Found | None:
    """Coordinate descent. A block size often pays only together with a warp count, so pairs come next."""
    chosen = {
        name: value.best_config for name, value in candidate.call.__globals__.items() if hasattr(value, "best_config")
    }
    autotuned = {
        name: config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        for name, config in chosen.items()
        if not config.pre_hook
    }
    best = start = {knob: knob.value for knob in triton_file.knobs(source, autotuned)}
    tried = {tuple(best.values())}
    while untried := [values for values in _neighbours(best) if tuple(values.values()) not in tried]:
        for values in untried:
            if time.monotonic() > deadline:
                break
            tried.add(tuple(values.values()))
            if (new_ms := _try(judge, triton_file.rewritten(source, values))) * _LEAST_GAIN < ms:
                best, ms = values, new_ms
                break
        if time.monotonic() > deadline:
            break
    changes = ", ".join(f"{knob.name} {knob.value} to {value}" for knob, value in best.items() if value != knob.value)
    return (triton_file.rewritten(source, best), changes, ms) if best != start else None


def _neighbours(values: dict[Knob, int]) -> Iterator[dict[Knob, int]]:
    def step(knob: Knob, by: int) -> dict[Knob, int]:
        place = sum(choice < values[knob] for choice in knob.choices) + by
        return {knob: knob.choices[place]} if 0 <= place < len(knob.choices) else {}

    for by in (1, -1, 2, -2):
        yield from (values | step(knob, by) for knob in values)
    for by in (1, -1):
        for warps in (knob for knob in values if knob.name == "num_warps"):
            yield from (values | step(warps, by) | step(knob, by) for knob in values if knob.kernel == warps.kernel)


def _search_helion(judge: Judge, candidate: Candidate, source: str, ms: float, deadline: float) -> _Found | None:
    """Helion's own autotuner, started from the present configuration, for each kernel of the file in turn."""
    with judge.link.lease("shared", "autotune"):
        calls = _helion_calls(judge, candidate)
        configs = {}
        for left, (kernel, args) in zip(range(len(calls), 0, -1), calls.items(), strict=True):
            settings = kernel.settings
            settings.autotune_seed_configs = list(kernel.configs) or None
            settings.autotune_effort = "quick" if settings.autotune_effort == "none" else settings.autotune_effort
            settings.autotune_budget_seconds = max(int((deadline - time.monotonic()) / left), 1)
            settings.autotune_ignore_errors = True
            with contextlib.suppress(Exception):  # nothing that it tried compiled: this kernel stays as it is
                configs[kernel.fn.__name__] = dict(kernel.autotune(args, force=True))
    tuned = helion_file.rewritten(source, configs)
    new_ms = _try(judge, tuned) if configs else ms
    return (tuned, f"configuration of {', '.join(configs)}", new_ms) if new_ms * _LEAST_GAIN < ms else None


def _helion_calls(judge: Judge, candidate: Candidate) -> dict[Any, tuple[Any, ...]]:
    """The first arguments that each kernel gets."""
    import helion

    calls: dict[Any, tuple[Any, ...]] = {}
    original = helion.Kernel.__call__

    @functools.wraps(original)
    def recorded(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel.fn.__globals__ is candidate.call.__globals__:
            calls.setdefault(kernel, kernel.normalize_args(*args, **kwargs))
        return original(kernel, *args, **kwargs)

    args, kwargs = judge.samples.inputs(_AS_GIVEN, 0, 0)
    with mock.patch.object(helion.Kernel, "__call__", recorded):
        candidate.call(*args, **kwargs)
    return calls
