"""Which of Dynamo's graphs are handed on to be recorded. It needs no GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kernelopt.runtime.cuda_graph import CudaGraphs


@pytest.mark.parametrize(
    ("traced_on", "compiled_for", "is_recorded"),
    [
        ("cuda", (), True),
        ("cuda", ("cuda", "cpu"), True),  # an op may give a result on the host that nothing reads
        ("cpu", ("cuda",), True),
        ("cpu", ("cuda", "cpu"), False),
        ("cpu", (), False),
    ],
)
def test_only_a_models_own_tensors_that_stay_on_the_host_prevent_it(monkeypatch, traced_on, compiled_for, is_recorded):
    captured = torch.fx.symbolic_trace(lambda x: x + 1)
    with FakeTensorMode():
        next(iter(captured.graph.nodes)).meta["example_value"] = torch.empty(3, device=traced_on)
    monkeypatch.setattr(CudaGraphs, "around", lambda *_: "recorded")
    assert (CudaGraphs().around_graph(captured, captured, (), (), compiled_for) == "recorded") == is_recorded
