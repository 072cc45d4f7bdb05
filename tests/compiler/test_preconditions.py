"""An edit that folds weights runs only on values for which it holds, whoever wrote them and wherever it runs."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from kernelopt.compiler.graph_edit import copy_of
from kernelopt.compiler.preconditions import fused
from kernelopt.ir.recipe import Recipe
from kernelopt.kernelbench import graph_source, whole_graph
from kernelopt.rules.algebra import pool_through_layer, scale_into_weights, sum_through_convolution, sum_through_linear
from kernelopt.runtime.export import export
from kernelopt.runtime.loading import stats
from kernelopt.runtime.module import optimized_module
from tests.rules.contexts import context
from tests.rules.rewrites import SLOW
from tests.runtime.delivered import Verified
from tests.runtime.test_export import programs  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")
LAYERS = {
    sum_through_linear: (lambda: nn.Linear(24, 16), lambda y: y.sum(-1)),
    sum_through_convolution: (lambda: nn.Conv1d(2, 4, 3), lambda y: y.mean(-1)),
    pool_through_layer: (lambda: nn.Conv1d(2, 4, 1), lambda y: F.avg_pool1d(y, 4)),
}
ROWS = {"x": {0: Dim("rows", min=16, max=40)}}
REFUSAL = "a weight or factor that an edit folds"


class Scaled(nn.Module):
    def __init__(self, layer, reduce, is_scaled):
        super().__init__()
        self.layer, self.reduce, self.divisor = layer, reduce, nn.Parameter(torch.ones(())) if is_scaled else None

    def forward(self, x):
        return self.reduce(self.layer(x) if self.divisor is None else self.layer(x) / self.divisor).sigmoid()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def folded(rule=sum_through_convolution, device="cpu", is_scaled=True, dtype=torch.float32, dynamic=False):
    """With positive values, for which the sigmoid makes an infinity finite, and a NaN would show."""
    make, reduce = LAYERS[rule]
    model, x = Scaled(make(), reduce, is_scaled).to(device, dtype).eval(), torch.rand(16, 2, 24).to(device, dtype) + 1
    model.layer.weight.abs_().add_(1)
    verified = Verified(model, x, dynamic=dynamic)
    (proposal,) = rule.propose(context([verified.graph], hardware=SLOW))
    return verified, proposal.edit, x


def counts(module):
    return stats(module)["optimized"], stats(module)["missed"]


@pytest.mark.parametrize(("name", "value"), [("divisor", 0.0), ("layer.weight", math.inf)])
@pytest.mark.parametrize("rule", LAYERS)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_module_answers_as_the_model_while_a_weight_or_factor_is_infinite(rule, name, value, frozen, device):
    verified, edit, x = folded(rule, device)
    model, fast = verified.model, verified.module(edit, frozen=frozen)
    saved = model.get_parameter(name).view(-1)[0].item()
    for written in (saved, saved, value, saved):
        model.get_parameter(name).data.view(-1)[0] = written
        assert_close(fast(x), model(x))
    has_twin = name == "layer.weight" and rule is sum_through_linear
    assert counts(fast) == ((4, 0) if has_twin else (3, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("value", "holds"), [(math.inf, False), (math.nan, False), (0.0, True), (2.0, True)])
def test_a_write_that_torch_never_sees_is_noticed(value, holds, dtype):
    verified, edit, x = folded(is_scaled=False, dtype=dtype)
    model, fast = verified.model, verified.module(edit)
    elsewhere = torch.from_dlpack(model.layer.weight.detach())
    fast(x)
    elsewhere.fill_(value)
    assert_close(fast(x), model(x), equal_nan=True)
    assert counts(fast) == ((2, 0) if holds else (1, 1))


@pytest.mark.parametrize("rule", LAYERS)
def test_one_channel_that_would_underflow_is_not_hidden_by_the_others(rule):
    make, reduce = LAYERS[rule]
    model, x = Scaled(make(), reduce, True).eval(), torch.rand(16, 2, 24) + 1
    model.divisor = nn.Parameter(torch.ones(16) if rule is sum_through_linear else torch.ones(4, 1))
    model.layer.weight.abs_().add_(1).view(-1)[-1] = 0
    verified = Verified(model, x)
    (proposal,) = rule.propose(context([verified.graph], hardware=SLOW))
    fast = verified.module(proposal.edit)
    fast(x)
    model.layer.weight[1], model.divisor[1], x[0, 0, 0] = 1e-24, 1e24, math.inf
    assert_close(fast(x), model(x))
    assert counts(fast) == ((2, 0) if rule is sum_through_linear else (1, 1))  # that one folds in float64


class Factors(nn.Module):
    def __init__(self, rule, first, second):
        super().__init__()
        make, self.reduce = LAYERS.get(rule, (lambda: nn.Conv1d(2, 4, 1), lambda y: y))
        self.layer, shape = make(), (16,) if rule is sum_through_linear else (4, 1)
        self.first, self.second = nn.Parameter(torch.full(shape, first)), nn.Parameter(torch.tensor(second))

    def forward(self, x):
        return self.reduce(self.layer(x) * self.first / self.second)


@pytest.mark.parametrize("rule", [*LAYERS, scale_into_weights])
@pytest.mark.parametrize(
    ("weight", "first", "second", "value", "cancels"),
    [
        (1.0, 1e-25, 1e25, 1e30, False),
        (1.0, 1e-45, 3.0, 1e35, False),
        (1.0, 1e-45, 3.0, math.inf, False),
        (1.0, 1e10, 1.0, 1e30, True),
        (1e-40, 1.0, 3.0, 1e36, False),
    ],
)
def test_factors_and_weights_of_extreme_sizes_give_the_models_answer(rule, weight, first, second, value, cancels):
    model, x = Factors(rule, 0.5, 1.0).eval(), torch.rand(16, 2, 24)
    verified = Verified(model, x)
    (proposal,) = rule.propose(context([verified.graph], hardware=SLOW))
    (fast := verified.module(proposal.edit))(x)
    assert counts(fast) == (1, 0)
    for tensor, new in (
        (model.layer.weight, weight),
        (model.layer.bias, 0),
        (model.first, first),
        (model.second, second),
    ):
        tensor.fill_(new)
    x.zero_()[:, 0, 0] = value
    if cancels:
        x[(slice(None), 0, 1) if rule is sum_through_linear else (slice(None), 1, 0)] = -value
    assert_close(fast(x), model(x), rtol=1e-4, atol=0)


def test_a_float64_model_near_its_types_limits_is_a_miss():
    model, x = Factors(sum_through_linear, 0.5, 1.0).double().eval(), torch.rand(16, 2, 24).double()
    verified = Verified(model, x)
    (proposal,) = sum_through_linear.propose(context([verified.graph], hardware=SLOW))
    (fast := verified.module(proposal.edit))(x)
    model.layer.weight.fill_(1), model.first.fill_(1e10)
    x[:, :, 0], x[:, :, 1], x[:, :, 2:] = 1e300, -1e300, 0
    assert_close(fast(x), model(x))
    assert counts(fast) == (1, 1)


def test_subnormal_weights_of_a_product_with_no_factor_are_not_pooled_to_zero():
    model, x = Scaled(nn.Linear(24, 16), lambda y: F.avg_pool1d(y, 4), False).eval(), torch.rand(16, 2, 24) + 1
    verified = Verified(model, x)
    (proposal,) = pool_through_layer.propose(context([verified.graph], hardware=SLOW))
    fast = verified.module(proposal.edit)
    fast(x)
    model.layer.weight[:4, 0], x[0, 0, 0] = 2.0**-149, math.inf
    assert model(x)[0, 0, 0] == fast(x)[0, 0, 0] == 1
    assert counts(fast) == (1, 1)


def test_the_check_that_a_gpu_compiles_answers_as_its_ops_do():
    verified, edit, x = folded()
    (fast := verified.module(edit))(x)
    (condition,) = fast.forward.backend.programs[0].conditions
    weights = [torch.ones(node.meta["val"].shape) for node in condition.graph.find_nodes(op="placeholder")]
    ask, answers = fused(copy_of(condition), weights), []
    for weight, value in itertools.product(weights, (0.0, 1e-40, 1e36, -math.inf, math.nan, 1.0)):
        weight.view(-1)[-1] = value
        answers.append(bool(ask(*weights)[0]))
        assert answers[-1] == condition(*weights)[0]
    assert answers.count(True) == 4


def test_a_range_is_guarded_at_every_size():
    verified, edit, x = folded(dynamic=ROWS)
    model, fast = verified.model, verified.module(edit)
    fast(x)
    model.divisor.data.zero_()
    assert_close(fast(more := torch.rand(21, 2, 24) + 1), model(more))
    assert counts(fast) == (1, 1)


@pytest.mark.gpu
def test_a_cuda_graph_round_the_module_follows_the_weights():
    verified, edit, x = folded(device="cuda")
    model, fast, graph = (
        verified.model,
        optimized_module(verified.model, Recipe("eager", (edit,))),
        torch.cuda.CUDAGraph(),
    )
    fast(x), model(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    model.divisor.data.zero_()
    graph.replay()
    assert_close(result, model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dynamic", [False, ROWS], ids=["fixed", "range"])
def test_an_exported_program_refuses_to_fold_an_infinite_factor(dynamic, strict):
    verified, edit, x = folded(dynamic=dynamic)
    program = torch.export.export(verified.module(edit), (x,), dynamic_shapes=dynamic or None, strict=strict).module()
    assert_close(program(x), verified.model(x))
    program.get_parameter("divisor").data.zero_()
    with pytest.raises(RuntimeError, match=REFUSAL):
        program(x)


@pytest.mark.parametrize("divisor", [1.0, 0.0])
def test_a_package_settles_the_question_for_its_own_weights(divisor, programs, tmp_path):  # noqa: F811
    verified, edit, x = folded()
    verified.model.divisor.fill_(divisor)
    package = export(verified.module(edit), path := tmp_path / "model.pt2", x, measure=False)
    assert [REFUSAL in why for why in package.left_out.values()] == ([] if divisor else [True])
    assert "assert_async" not in str(programs(path).graph)
    assert_close(programs(path).module()(x), verified.model(x))


def test_a_kernelbench_file_refuses_to_fold_an_infinite_factor():
    verified, edit, x = folded()
    model, names = verified.model, {"torch": torch, "aten": torch.ops.aten}
    graph = whole_graph.edited(whole_graph.capture_whole(model, [x]), [edit])
    exec(graph_source.function_source("run", graph, "aten", {}, frees=True), names)
    weights = list(map(model.get_parameter, graph.whole.weights))
    assert_close(names["run"](x, *weights), model(x))
    model.divisor.zero_()
    with pytest.raises(RuntimeError, match=REFUSAL):
        names["run"](x, *weights)
