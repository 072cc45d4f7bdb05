"""An edit that cannot run here gives way to the model."""

import pytest
import torch
from torch.testing import assert_close

from kernelopt.errors import KernelOptWarning, StaleEditError
from kernelopt.ir.recipe import GraphEdit
from tests.compiler.replay import graphs_of, loaded, pattern_of
from tests.runtime.delivered import Net

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")


class Counter(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        torch._dynamo.graph_break()
        return super().forward(x.mul_(2))


TOO_LARGE = """
import triton
def entry(x):
    raise triton.OutOfResources(196608, 101376, "shared memory")
"""


@pytest.mark.parametrize("source", [TOO_LARGE, "entry = lambda x: x[0]"], ids=["at launch", "when compiled"])
def test_an_edit_that_cannot_run_here_leaves_the_stock_answer_and_state(x, source):
    model = Counter()
    edit = GraphEdit("large", "llm", source, "entry", (pattern_of(graphs_of(model, x.clone())[1], "sin"),))
    module, given = loaded(model, [edit], x, strict=False), [x.clone(), x.clone()]
    with pytest.warns(KernelOptWarning, match="do not apply: large") as caught:
        assert_close([module(each) for each in given], [model.linear(x * 2).sin()] * 2)
    assert_close(given, [x * 2] * 2)
    assert (len(caught), model.calls) == (1, 3)
    with pytest.raises(StaleEditError, match="large"):
        loaded(model, [edit], x)(x.clone())
