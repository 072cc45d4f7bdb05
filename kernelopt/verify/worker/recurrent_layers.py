"""Gate 2 for the edit of recurrent layers: each call that it names, alone, on a layer of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelopt.compiler.backend import launcher
from kernelopt.ir.dispatch_map import RecurrentCall
from kernelopt.ir.recipe import KernelEdit
from kernelopt.runtime.recurrent import ProbedLayers, Tensors
from kernelopt.verify.worker import paper
from kernelopt.verify.worker.inspection import inspect
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import restored
from kernelopt.verify.worker.tensors import prefixed
from kernelopt.workers.link import Link
from kernelopt.workers.protocol import Draw, Load
from kernelopt.workload.problem import Problem


class _Alone(torch.nn.Module):
    """A layer with a call's settings, which takes and gives flat lists as the edit does."""

    def __init__(self, call: RecurrentCall) -> None:
        super().__init__()
        kind, _, nonlinearity = call.mode.partition("_")
        names = ("hidden_size", "num_layers", "bias", "batch_first", "bidirectional")
        options = {name: getattr(call, name) for name in names}
        options |= {"nonlinearity": nonlinearity.lower()} if nonlinearity else {}
        options |= {"proj_size": call.proj_size} if call.proj_size else {}
        x = call.inputs[0]
        self.layer = getattr(torch.nn, kind)(x.shape[-1], **options).to(x.device, getattr(torch, x.dtype))

    def forward(self, x: torch.Tensor, *state: torch.Tensor) -> Tensors:
        output, end = self.layer(x, state[0] if len(state) == 1 else state or None)
        return [output, *end] if isinstance(end, tuple) else [output, end]


def check_recurrent_edit(
    edit: KernelEdit, judge: Judge, cases: Callable[[], Sequence[Any]], link: Link, load: Load
) -> float:
    """The largest error ratio. `cases` makes the model's inputs."""
    model, calls = judge.problem.model, {}

    def note(call: RecurrentCall, function: Callable[[], Tensors]) -> Tensors:
        calls[call.name] = call
        return function()

    with link.lease("shared", "verify"):
        for args, kwargs in cases():
            with restored(model, judge.facts.changed_state):
                ProbedLayers(note).run(model, *args, **kwargs)
    named = (call for name, call in calls.items() if name in edit.recurrent_calls)
    return max((_check_call(edit, call, judge.problem.device, link, load) for call in named), default=0.0)


def _check_call(edit: KernelEdit, call: RecurrentCall, device: torch.device, link: Link, load: Load) -> float:
    def make_cases() -> list[Any]:
        return [[torch.randn(like.shape, dtype=getattr(torch, like.dtype), device=device) for like in call.inputs]]

    def edited(x: torch.Tensor, *state: torch.Tensor) -> Tensors:
        return launcher(edit)(x, state, alone.layer.all_weights, call.mode, call.batch_first)

    with link.lease("shared", "verify"):
        alone = _Alone(call).eval()
        problem = Problem(alone, device, make_cases)
        judge = Judge(problem, inspect(problem), link, load.precision)
    candidate = Candidate(edited, alone)
    with prefixed(f"The edit '{edit.name}' alone, in place of {call.name}. "):
        if load.paper:
            return paper.check(judge, candidate, Draw("signed", positive=True), whole_model=False).error_ratio
        return judge.check(candidate, [Draw("signed")]).error_ratio
