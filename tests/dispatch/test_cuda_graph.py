from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernelopt.dispatch.runtime import optimized_module
from kernelopt.recipe import Recipe
from tests.dispatch.replay import Function, setting

pytestmark = pytest.mark.gpu

EDIT = setting("cuda_graph")


def graphed(model):
    return optimized_module(model, Recipe("eager", (EDIT,)))


@pytest.fixture
def x():
    return torch.randn(4, 8, device="cuda")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).cuda().eval()


@pytest.fixture
def module(model, x):
    module = graphed(model)
    module(x)
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
    return module


def test_earlier_results_stay_valid(model, module, x):
    inputs = [x + shift for shift in range(3)]
    assert_close([module(value) for value in inputs], [model(value) for value in inputs])


@dataclass
class Scores:
    values: torch.Tensor


def test_earlier_results_stay_valid_inside_an_object(x):
    module = graphed(Function(lambda x: Scores(x * 2)))
    results = [module(x + shift) for shift in range(3)]
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
    assert_close([result.values for result in results], [(x + shift) * 2 for shift in range(3)])


def test_a_replay_does_not_run_the_python_again(x):
    calls = []
    module = graphed(Function(lambda x: calls.append(None) or x * 2))
    module(x)
    calls.clear()
    assert_close(module(x + 1), (x + 1) * 2)
    assert calls == []


def test_weights_are_live(module, x):
    module.load_state_dict({"0.weight": torch.eye(8), "0.bias": torch.ones(8)})
    assert_close(module(x), (x + 1).tanh())


@pytest.mark.parametrize("how", ["parameter", "data"])
def test_a_replaced_parameter_is_noticed(model, module, x, how):
    weight = torch.eye(8, device="cuda")
    if how == "parameter":
        model[0].weight = nn.Parameter(weight)
    else:
        model[0].weight.data = weight
    assert_close([module(x), module(x)], [(x + model[0].bias).tanh()] * 2)
    assert module.forward.edits_that_ran() == {EDIT.id}


def test_a_forward_that_syncs_is_not_recorded_yet_right(x):
    module = graphed(Function(lambda x: x * x.max().item()))
    for value in (x, x + 1, x + 2):
        assert_close(module(value), value * value.max())
    assert module.forward.edits_that_ran() == set()
    assert module.forward.graph_failure
    assert torch.randn(2, device="cuda").isfinite().all()  # a failed capture can leave the generator unusable


def test_a_forward_that_writes_its_input_is_not_recorded_yet_right():
    module, x = graphed(Function(lambda x: x.add_(1) * 2)), torch.zeros(2, device="cuda")
    assert [module(x).tolist() for _ in range(3)] == [[2, 2], [4, 4], [6, 6]]
    assert x.tolist() == [3, 3]
    assert module.forward.edits_that_ran() == set()
    assert "writes to its inputs" in module.forward.graph_failure
