import copy
import inspect
import runpy

import pytest
import torch
from torch import nn
from torch._inductor.exc import InductorError
from torch.testing import assert_close

from kernelopt.compiler import stock
from kernelopt.errors import KernelOptWarning, StaleEditError
from kernelopt.ir.recipe import KernelEdit, Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from tests.compiler.replay import Function, edit_of, graphs_of, loaded, pattern_of

pytestmark = pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("shift", torch.randn(3))
        self.eval()

    def forward(self, x):
        return (self.linear(x) + self.shift).sin()

    def with_cosine(self, x):
        return (self.linear(x) + self.shift).cos()


class Broken(nn.Module):
    def forward(self, x):
        y = x + 1
        torch._dynamo.graph_break()
        return y.sin()


@pytest.fixture
def model():
    return Net()


@pytest.fixture
def cosine(model, x):
    return edit_of("torch.cos", pattern_of(graphs_of(model, x)[0], "sin"), name="cosine")


@pytest.fixture
def module(model, cosine, x):
    return loaded(model, [cosine], x)


def test_the_module_has_the_class_keys_and_signature_of_the_model(model, module):
    assert isinstance(module, Net) and module.__class__ is Net
    assert list(module.state_dict()) == ["shift", "linear.weight", "linear.bias"]
    assert inspect.signature(module.forward) == inspect.signature(model.forward)


def test_the_callers_model_is_untouched(model, cosine, x):
    expected, attributes = model(x), dict(vars(model))
    assert_close(loaded(model, [cosine], x)(x), model.with_cosine(x))
    assert vars(model) == attributes
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_weights_are_live_after_load_state_dict(module, x, assign):
    module(x)
    other = Net()
    module.load_state_dict(other.state_dict(), assign=assign)
    assert_close(module(x), other.with_cosine(x))


def test_a_deep_copy_keeps_the_edit_and_has_weights_of_its_own(module, x):
    expected = module(x)
    copied, other = copy.deepcopy(module), Net()
    copied.load_state_dict(other.state_dict())
    assert_close(copied(x), other.with_cosine(x))
    assert_close(module(x), expected)


def test_other_shapes_take_the_stock_path_with_one_warning(model, module, x):
    with pytest.warns(KernelOptWarning, match="differ in shape") as caught:
        for other in (torch.randn(5, 4), torch.randn(5, 4), torch.randn(7, 4), torch.randn(4, 2).t()):
            assert_close(module(other), model(other))
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(module(x), model.with_cosine(x))


def test_a_function_mode_applies_once_and_a_default_device_is_no_miss(model, module, x):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is torch.nn.functional.linear else result

    with Halving(), pytest.warns(KernelOptWarning, match="function mode"):
        assert_close(module(x), model(x))
    with torch.device("cpu"):
        assert_close(module(x), model.with_cosine(x))


def test_training_mode_takes_the_stock_path_until_eval(model, module, x):
    with pytest.warns(KernelOptWarning, match="training mode"):
        assert_close(module.train()(x), model(x))
    assert_close(module.eval()(x), model.with_cosine(x))


def test_the_module_follows_the_mode_of_the_model(model, module, x):
    module(x)
    model.train()
    with pytest.warns(KernelOptWarning, match="training mode"):
        assert_close(module(x), model(x))
    model.eval()
    assert_close(module(x), model.with_cosine(x))


class Tempered(Net):
    temperature = 2.0

    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.parametrize("on_the_model", [True, False])
def test_a_changed_attribute_takes_effect_and_lost_edits_are_named(x, on_the_model):
    model = Tempered()
    pattern = pattern_of(graphs_of(model, x)[0], "sin", "div")
    module = loaded(model, [edit_of("lambda x: x.cos() / 2", pattern, name="cosine")], x)
    assert_close(module(x), model.with_cosine(x) / 2)
    changed = model if on_the_model else module
    changed.temperature = 5.0
    with pytest.warns(KernelOptWarning, match="left out these edits: cosine") as caught:
        assert_close([module(x), module(x)], [Net.forward(model, x) / 5] * 2)
    assert [warning.filename for warning in caught] == [__file__]
    del changed.temperature
    assert_close(module(x), model.with_cosine(x) / 2)


def test_an_edit_is_missed_at_the_first_call_of_a_case_that_it_is_for(model, cosine, x):
    other = torch.randn(5, 4)
    signatures = [signature_of((each,), {}) for each in (x, other)]
    terms = {"signatures": signatures, "strict": True, "edits_by_inputs": {signatures[0]: {cosine.id}}}
    module = optimized_module(model, Recipe("eager", (cosine,)), **terms)
    assert_close([module(other), module(x)], [model(other), model.with_cosine(x)])
    with pytest.raises(StaleEditError, match="do not apply: cosine"):
        optimized_module(nn.Linear(4, 3).eval(), Recipe("eager", (cosine,)), **terms)(x)


def test_gradients_come_from_the_stock_model(model, module, x):
    with torch.enable_grad(), pytest.warns(KernelOptWarning, match="gradients are on"):
        ours, theirs = (torch.autograd.grad(net(x).sum(), model.linear.weight) for net in (module, model))
    assert_close(ours, theirs)


def test_the_edit_runs_under_inference_mode(model, module, x):
    with torch.inference_mode():
        assert_close(module(x.clone()), model.with_cosine(x))


def test_a_dozen_recipes_on_one_forward_each_run_their_own_edit(x):
    model = Broken().eval()
    pattern = pattern_of(graphs_of(model, x)[1], "sin")
    modules = [loaded(model, [edit_of(f"lambda x: x * {factor}", pattern)], x) for factor in range(12)]
    for _ in range(2):
        assert_close([module(x) for module in modules], [(x + 1) * factor for factor in range(12)])


class Decorated(Net):
    forward = torch.no_grad()(Net.forward)


def compile_own_models(count):
    """Each is an entry on the one wrapper that Dynamo puts round all of torch's own code. How many compiled?"""
    graphs = []
    for width in range(1, count + 1):
        own = nn.Sequential(nn.Linear(4, width))
        torch.compile(own, backend=lambda graph, _: graphs.append(graph) or graph.forward)(torch.ones(2, 4))
    return len(graphs)


@pytest.mark.parametrize("make", [lambda: nn.Sequential(Net()).eval(), Decorated], ids=["sequential", "decorated"])
def test_a_forward_from_torch_is_edited_after_the_users_compiles_hit_dynamos_limit(make, x):
    model, limit = make(), torch._dynamo.config.recompile_limit
    edit = edit_of("torch.cos", pattern_of(graphs_of(model, x)[0], "sin"))
    assert compile_own_models(limit + 1) == limit, "ours must take none of the user's room"
    net = next(part for part in model.modules() if isinstance(part, Net))
    assert_close(loaded(model, [edit], x)(x), net.with_cosine(x))


def test_a_call_at_another_shape_first_does_not_make_the_graph_symbolic(x):
    model = Broken().eval()
    edit = edit_of("torch.cos", pattern_of(graphs_of(model, x)[1], "sin"))
    module = optimized_module(model, Recipe("eager", (edit,)))
    assert_close(module(torch.ones(5, 4)), torch.full((5, 4), 2.0).sin())
    assert module.forward.edits_that_ran() == set()
    assert_close(module(x), (x + 1).cos())
    assert module.forward.edits_that_ran() == {edit.id}


@pytest.fixture(params=["another graph", "does not fit", "another kernel"])
def stale(request, model, x):
    if request.param == "another kernel":
        return KernelEdit("stale", "llm", "", ("0" * 16,))
    if request.param == "another graph":
        return edit_of("torch.cos", pattern_of(graphs_of(Function(torch.sin), x)[0], "sin"), name="stale")
    return edit_of("lambda x: x[0]", pattern_of(graphs_of(model, x)[0], "sin"), name="stale")


def test_an_edit_that_did_not_run_raises_on_every_strict_call(model, stale, x):
    module = loaded(model, [stale], x)
    for _ in range(2):
        with pytest.raises(StaleEditError, match="do not apply: stale"):
            module(x)


def test_an_edit_that_did_not_run_warns_once_and_leaves_the_stock_result(model, stale, x):
    module = loaded(model, [stale], x, strict=False)
    with pytest.warns(KernelOptWarning, match="do not apply: stale") as caught:
        assert_close([module(x), module(x)], [model(x)] * 2)
    assert len(caught) == 1


@torch.no_grad()
def test_a_model_that_was_loaded_by_its_path_is_edited(tmp_path, x):
    file = tmp_path / "net.py"
    file.write_text("import torch\nclass Net(torch.nn.Module):\n def forward(self, x, k=2): return torch.sin(x) * k\n")
    model = runpy.run_path(str(file))["Net"]().eval()
    (graph,) = graphs_of(model, x)
    assert [op.kind for op in graph.ops] == ["input", "sin", "mul", "output"]


class HooksItself(Net):
    def forward(self, x):
        if not hasattr(self, "hook"):
            self.hook = self.linear.register_forward_hook(lambda module, args, output: output + 1)
        return self.linear(x)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_hook_that_forward_installs_on_first_use_is_installed_once(x, ours_first):
    model = HooksItself()
    expected, handles = model.linear(x) + 1, [loaded(model, [], x), model]
    for handle in handles if ours_first else reversed(handles):
        assert_close(handle(x), expected)


def test_a_shape_that_inductor_cannot_compile_runs_eagerly(model, x, monkeypatch):
    def fail(*args, **kwargs):
        raise InductorError(RuntimeError("no code for this shape"), None)

    monkeypatch.setattr(stock, "compile_fx", fail)
    other = torch.randn(5, 4)
    with pytest.warns(KernelOptWarning, match="uncompiled, since Inductor failed.*no code for this shape"):
        assert_close(loaded(model, [], x, mode="default")(other), model(other))
