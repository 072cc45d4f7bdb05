"""A compiled baseline is really compiled: Dynamo has several ways to run it eagerly instead."""

import pytest
import torch

from kernelopt.verify import protocol as p
from kernelopt.verify.environment import worker_environment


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
    """)
    compiled = []

    def compile_fx(graph, inputs, **_options):
        compiled.append(len(inputs[0]))
        return graph.forward

    judge.prepare(model, effort="quick")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    assert judge.session.answer(p.Build(p.Stock("default"))) == p.Done()
    assert compiled == list(rows)
