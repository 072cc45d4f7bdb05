"""A request's steps. The guards take the host as long as a small model's step, so later steps go without them.

Between two steps of one request only transformers' own code runs, unless the caller has passed some. What the guards
found then still holds.
"""

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from kernelopt.compiler.backend import Backend
from kernelopt.compiler.detour import DETOUR

_PLAIN = (torch.Tensor, torch.nn.Parameter, int)


class _Run(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Sequence[Any]


_RUNS: contextvars.ContextVar[list[_Run] | None] = contextvars.ContextVar("runs", default=None)


class StepBackend(Backend):
    """Tells a `Stepper` which compiled graphs a step ran, and on what."""

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = super().__call__(captured, inputs)

        def run(*arguments: Any) -> Any:
            results = compiled(*arguments)
            if (runs := _RUNS.get()) is not None:
                runs.append(_Run(compiled, arguments, results))
            return results

        return compiled if self.frozen else run  # frozen values are kept by their weights' identity


class Stepper:
    """Calls the step until two calls in a row were one graph on the same tensors, and from then on that graph."""

    def __init__(self, step: Callable[..., torch.Tensor], may_repeat: bool = True) -> None:
        self._step, self._may_repeat = step, may_repeat
        self._last: _Run | None = None
        self._repeat: Callable[[], Sequence[torch.Tensor]] | None = None

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` are the same tensors at every call."""
        if self._repeat:
            (logits,) = self._repeat()
            if DETOUR.get():  # for the module to report
                self._repeat, self._may_repeat = None, False
            return logits
        token = _RUNS.set(runs := list[_Run]())
        try:
            logits = self._step(*inputs)
        finally:
            _RUNS.reset(token)
        is_whole = len(runs) == 1 and len(runs[0].results) == 1 and runs[0].results[0] is logits
        last, self._last = self._last, runs[0] if is_whole and self._may_repeat else None
        if last and self._last and _is_same_call(last, self._last):
            # An alias keeps its type and memory, whatever `.to()` does to the weight meanwhile.
            aliases = (each.detach() if torch.is_tensor(each) else each for each in last.arguments)
            self._repeat = functools.partial(last.function, *aliases)
        return logits


def _is_same_call(first: _Run, second: _Run) -> bool:
    """Dynamo turns a subclass's overrides off round its graph, which holds them already."""
    is_plain = all(type(each) in _PLAIN for each in first.arguments)
    return is_plain and first.function is second.function and all(map(operator.is_, first.arguments, second.arguments))


def runs_callers_code(callback: Any) -> bool:
    """Whether a processor, criterion or streamer is not transformers' own, or calls something that is not."""
    if isinstance(callback, list | tuple):
        return any(map(runs_callers_code, callback))
    held = (each for each in getattr(callback, "__dict__", {}).values() if callable(each))
    owners = (type(each).__module__ for each in (callback, *held))
    return callback is not None and not all(owner.startswith("transformers.") for owner in owners)
