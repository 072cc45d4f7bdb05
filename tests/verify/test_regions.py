"""Gate 2 on a model with several cases."""

import asyncio

import pytest
import torch

from kernelopt.recipe import Recipe
from kernelopt.verify import gates
from kernelopt.verify import protocol as p
from kernelopt.verify.client import Client
from tests.dispatch.replay import Function, edit_of, graphs_of, site_of

LOOKUP = """
    class Model(nn.Module):
        def forward(self, table, rows):
            return table.index_select(0, rows)

    def get_cases():
        return [[torch.rand(8, 4), torch.arange(count)] for count in (3, 6)]
"""


@pytest.mark.parametrize(("replacement", "failed_gate"), [("table[rows]", None), ("table[rows * 0 + 1]", 2)])
def test_a_later_cases_region_gets_that_cases_own_indices(judge, write, replacement, failed_gate):
    with torch.no_grad():
        (graph,) = graphs_of(
            Function(lambda table, rows: table.index_select(0, rows)), torch.rand(8, 4), torch.arange(6)
        )
    edit = edit_of(f"lambda table, rows: {replacement}", site_of(graph, "index_select"))
    examination = gates.Examination(p.Edited(Recipe("eager", (edit,)), "replace"), "eager", "none", None)
    verdict = asyncio.run(gates.examine(Client(judge.perform, "test"), judge.prepare(write(LOOKUP)), examination))
    assert verdict.failed_gate == failed_gate, verdict.reason
