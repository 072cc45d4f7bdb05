"""What a candidate's worker measures for the executor, once the verdict is complete."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from triton.runtime.jit import JITFunction

from kernelopt.compiler.edit_source import load_source
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import Recipe
from kernelopt.measure import call_times, speed
from kernelopt.measure.edit_counters import count_calls
from kernelopt.measure.registers import kernel_uses
from kernelopt.verify import gates
from kernelopt.workers import protocol as p
from kernelopt.workers import session
from kernelopt.workers.client import Client
from tests.in_process import CPU, LiveProblem

SOURCE = "import torch\nimport triton\ndef replacement(a, b):\n    return torch.mm(a, b)\n"
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))
"""


class Square(nn.Module):
    def forward(self, a, b):
        return a @ b


class Leasing(LiveProblem):
    held = "none"

    @contextlib.contextmanager
    def lease(self, mode, purpose):
        before, self.held = self.held, mode
        try:
            yield
        finally:
            self.held = before


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return Leasing(Square().eval(), [(torch.randn(8, 8), torch.randn(8, 8))], tmp_path_factory.mktemp("model"))


@pytest.fixture
def diagnosed(problem, monkeypatch):
    """Timing is scripted, and the host takes the device for a GPU, so that it asks for registers too."""

    async def time_alone(*_):
        return speed.compare([[1.0]] * 3, [[2.0]] * 3)

    def diagnosed():
        context = problem.context()
        site = Site(context.dispatch.graphs[0].fingerprint, ("mm",), ("arg0", "arg1"), ("mm",))
        recipe = Recipe("default", (replace(context.edit("mine", SOURCE, "replacement", [site]), origin="llm"),))
        exam = gates.Examination(p.Edited(recipe, "replace"), "eager", "search", None, surveyed_ms=1.0)
        setup = replace(problem.setup, hardware=replace(CPU, kind="cuda"))
        return asyncio.run(gates.examine(Client(on_cpu, "test"), setup, replace(exam, map_above=0.0, diagnosed=0)))

    def on_cpu(operation):
        if isinstance(command := getattr(operation, "command", None), p.Load):
            operation = replace(operation, command=replace(command, device="cpu"))
        return problem.perform(operation)

    monkeypatch.setattr(gates, "time_alone", time_alone)
    return diagnosed


def broken(*_):
    raise RuntimeError("It broke.")


def test_a_slower_edit_is_timed_under_an_exclusive_lease_even_if_its_registers_fail(problem, diagnosed, monkeypatch):
    leases, record = set(), call_times._Recorder.__call__

    def watched(recorder, *args, **kwargs):
        leases.update([problem.held] * recorder.timing)
        return record(recorder, *args, **kwargs)

    monkeypatch.setattr(call_times._Recorder, "__call__", watched)
    monkeypatch.setattr(session, "kernel_uses", broken)
    verdict = diagnosed()
    assert (verdict.failed_gate, verdict.speed.speedup, verdict.kernels) == (None, pytest.approx(0.5), ())
    assert [(call.kind, call.name) for call in verdict.dispatch.calls] == [("edit", "mine")]
    assert leases == {"exclusive"}


def test_a_failed_map_costs_neither_the_verdict_nor_the_registers(diagnosed, monkeypatch):
    use, real = p.KernelUse("mine", "", 32, 0, 0), session.dispatch_map
    monkeypatch.setattr(
        session, "dispatch_map", lambda each, *rest: (broken if each and each[0].source else real)(each, *rest)
    )
    monkeypatch.setattr(session, "kernel_uses", lambda source, _: (use,) * (source == SOURCE))
    verdict = diagnosed()
    assert (verdict.failed_gate, verdict.dispatch, verdict.kernels) == (None, None, (use,))


def test_a_failure_under_ncu_is_an_answer_without_counters(problem, monkeypatch):
    monkeypatch.setattr(session.counters, "count", broken)
    counted = asyncio.run(count_calls(Client(problem.perform, "test"), problem.setup, Recipe("default"), (0,)))
    assert counted.counters == ()
    assert "It broke." in counted.problem


def test_each_launched_kernel_of_the_edit_is_listed_once(monkeypatch):
    metadata = SimpleNamespace(num_warps=4, num_stages=3, shared=512)
    compiled = SimpleNamespace(name="double", n_regs=40, n_spills=2, metadata=metadata)
    monkeypatch.setattr(JITFunction, "run", run := lambda *_, **__: compiled)
    own, other = (JITFunction(load_source(text).double.fn) for text in (KERNEL, f"{KERNEL}# another edit"))

    def run_model():
        for kernel, block in ((own, 64), (own, 64), (other, 32)):
            kernel[1,](None, BLOCK=block)

    listed = p.KernelUse("double", "BLOCK=64, num_warps=4, num_stages=3", 40, 2, 512)
    assert kernel_uses(KERNEL, run_model) == (listed,)
    del compiled.n_regs
    assert kernel_uses(KERNEL, run_model) == ()
    assert JITFunction.run is run


@pytest.mark.gpu
def test_registers_are_read_from_a_kernel_that_ran():
    x = torch.ones(64, device="cuda")
    (use,) = kernel_uses(KERNEL, lambda: load_source(KERNEL).double[1,](x, BLOCK=64))
    assert (use.name, use.spills, use.registers > 0) == ("double", 0, True)
