"""The baseline is the fastest stock mode, and is really compiled: Dynamo has several ways to run it eagerly."""

import asyncio

import pytest
import torch

from kernelopt.config import resolve
from kernelopt.measure.baselines import Baselines, survey
from kernelopt.measure.speed import compare
from kernelopt.verify import standalone
from kernelopt.verify.gates import Verdict
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workers.environment import worker_environment
from kernelopt.workload.source import read_workload
from tests.search.scripted_team import ScriptedTeam


@pytest.mark.parametrize("name", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS"])
def test_workers_do_not_inherit_a_switch_that_turns_compiling_off(name):
    assert name not in worker_environment({name: "1"}, "cpu", None)


def test_every_one_of_many_cases_is_compiled(judge, write, monkeypatch):
    rows = range(2, torch._dynamo.config.recompile_limit + 4)
    model = write(f"""
        class Model(nn.Module):
            def forward(self, x):
                return x.sin()

        def get_cases():
            return [[torch.rand(rows, 4)] for rows in {rows}]

        def get_dynamic_shapes():
            return False
    """)
    compiled = []

    def compile_fx(graph, inputs, **_options):
        compiled.append(len(inputs[0]))
        return graph.forward

    judge.prepare(model, effort="quick")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    assert judge.session.answer(p.Build(p.Stock("default"))) == p.Done()
    assert compiled == list(rows)


def test_a_stock_mode_may_autotune_for_longer_than_a_call_may_take(verify, write):
    model = write("""
        import time
        from torch._inductor import compile_fx
        from torch._inductor.runtime.benchmarking import benchmarker

        def autotune(graph, inputs, **options):
            benchmarker.benchmark_cpu(lambda: time.sleep(2), warmup=0, rep=0)  # once to warm up, and once to time
            return graph.forward

        compile_fx.compile_fx = autotune

        class Model(nn.Module):
            def forward(self, x):
                return x.sin()

        def get_inputs():
            return [torch.rand(4, 4)]
    """)

    async def surveyed():
        client = Client(verify.scheduler.perform, "test")
        settings = resolve(limits={"run_seconds": 3}, timing={"modes": ["default"], "rounds": 3})
        return await survey(client, await standalone.set_up(client, read_workload(model), settings))

    assert verify.runner.run(surveyed()).best == "default"


def test_verify_claims_no_win_over_a_mode_that_only_led_a_disturbed_survey(monkeypatch):
    stock_ms = {"eager": 5.0, "default": 10.0}
    surveys = [{"eager": 30.0, "default": 25.0}, stock_ms]

    async def scripted_survey(_client, _setup):
        return Baselines(surveys.pop(0), {}, 0.0)

    async def examine(_client, _setup, examination):
        return Verdict(speed=compare([[stock_ms[examination.baseline]]] * 3, [[8.0]] * 3))

    async def verify():
        team = ScriptedTeam([])
        prepared = await team.prepare(None, None)
        setup = Setup(None, resolve(), await team.hardware(), prepared.facts, prepared.trials)
        return await standalone.verify(None, setup, None)

    monkeypatch.setattr(standalone, "survey", scripted_survey)
    monkeypatch.setattr(standalone, "examine", examine)
    verification = asyncio.run(verify())
    assert (verification.baseline_mode, verification.outcome) == ("eager", "fallback")
    assert verification.speedup == pytest.approx(5 / 8)
