from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.module import optimized_module
from tests.compiler.replay import Function, setting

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


def test_the_python_round_a_replay_still_runs(x):
    calls = []
    module = graphed(Function(lambda x: calls.append(None) or x * 2))
    assert_close([module(x), module(x + 1)], [x * 2, (x + 1) * 2])
    assert (len(calls), module.forward.edits_that_ran()) == (2, {EDIT.id})


def launches(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_replayed(kind, mode):
    layer = kind(8, 8, 2, batch_first=True, bidirectional=True).cuda().eval()
    model = Function(lambda x, layer=layer: layer(x, hx=layer(x)[1]))
    model.layer = layer
    module, inputs = graphed(model), torch.randn(3, 2, 5, 8, device="cuda")
    with mode():
        assert_close([module(x) for x in inputs], [model(x) for x in inputs], check_stride=True)
        assert "aten::_cudnn_rnn" in launches(lambda: model(inputs[0])) - launches(lambda: module(inputs[0]))


def test_a_later_change_of_precision_is_followed():
    model, x = nn.LSTM(256, 256).cuda().eval(), torch.randn(8, 64, 256, device="cuda")
    module = graphed(model)
    coarse = [module(x)[0] for _ in range(2)][-1]
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert not torch.equal(model(x)[0], coarse)
        assert all(torch.equal(module(x)[0], model(x)[0]) for _ in range(2))


def test_results_keep_their_strides_and_what_they_share(x):
    def views(x, row):
        y = x * row
        return y, y[:, ::2], y.sum(0).expand(3, 8)

    module, row = graphed(Function(views)), torch.randn(8, device="cuda").expand(4, 8)
    results = [module(x + shift, row) for shift in range(3)]
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
    assert_close(results, [views(x + shift, row) for shift in range(3)], check_stride=True)
    assert results[2][0].data_ptr() == results[2][1].data_ptr()


def test_a_random_model_draws_the_numbers_that_eager_would(x):
    model = Function(lambda x: x + torch.rand_like(x))
    module, drawn = graphed(model), []
    for net in (module, model):
        torch.manual_seed(1)
        drawn.append([net(x) for _ in range(3)])
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
    assert_close(*drawn)


def test_the_caller_may_record_a_graph_round_the_module(model, module, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module(x)
    x.add_(1)
    graph.replay()
    assert_close(result, model(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu_is_recorded_there(model, module, x):
    module.to("cuda:1")
    inputs = [x.to("cuda:1") + shift for shift in range(3)]
    assert_close([module(value) for value in inputs], [model(value) for value in inputs])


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
    module = graphed(Function(lambda x: torch.linalg.inv(x @ x.T)))
    for value in (x, x + 1, x + 2):
        assert_close(module(value), torch.linalg.inv(value @ value.T))
    assert module.forward.edits_that_ran() == set()
    assert module.forward.graph_failure
    assert torch.randn(2, device="cuda").isfinite().all()  # a failed capture can leave the generator unusable
    later = graphed(Function(torch.sin))
    assert_close([later(x), later(-x)], [x.sin(), -x.sin()])
    assert later.forward.edits_that_ran() == {EDIT.id}, later.forward.graph_failure


@pytest.mark.parametrize(
    ("function", "mode", "is_recorded"),
    [
        (lambda x: x[torch.arange(4).flip(0)] / torch.tensor(4.0).sqrt(), "default", True),
        (lambda x: x / torch.tensor(4.0).sqrt(), "eager", False),
        (lambda x: x * torch.rand(()), "default", False),
        (lambda x: x + x.cpu().cumsum(0).cuda(), "default", False),
    ],
    ids=["folded constants", "constants in eager", "a random number", "work"],
)
def test_the_hosts_tensors_keep_a_call_from_being_recorded_unless_they_are_compiled_away(
    x, function, mode, is_recorded
):
    module = optimized_module(Function(function), Recipe(mode, (EDIT,)))
    for seed in range(3):
        torch.manual_seed(seed)
        actual = module(x + seed)
        torch.manual_seed(seed)
        assert_close(actual, function(x + seed))
    assert (EDIT.id in module.forward.edits_that_ran()) == is_recorded


def test_a_forward_that_writes_its_input_is_recorded_for_each_such_tensor():
    module, (x, y) = graphed(Function(lambda x: x.add_(1) * 2)), (torch.zeros(2, device="cuda") for _ in range(2))
    assert [module(each).tolist() for each in (x, x, y, x, y)] == [[2, 2], [4, 4], [2, 2], [6, 6], [4, 4]]
    assert (x.tolist(), y.tolist()) == ([3, 3], [2, 2])
    assert module.forward.edits_that_ran() == {EDIT.id}, module.forward.graph_failure
