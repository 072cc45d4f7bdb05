"""The delivered module is a second handle on the model: they share state, and it goes wherever a module goes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from tests.compiler.replay import loaded, setting
from tests.runtime.delivered import Net, cosine

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")


class Stream(Net):
    past = None

    def forward(self, x):
        self.past = super().forward(x) + (0 if self.past is None else self.past)
        return self.past


def test_the_last_word_on_the_mode_holds_whichever_handle_had_it(x):
    model = Net()
    module = loaded(model, [], x)
    for first, second in ((model, module), (module, model)):
        first.train()
        assert second.training
        second.eval()
        module(x)
        assert not (model.training or module.training)


def test_state_is_one_for_both_handles(x):
    model = Stream()
    module, step = loaded(model, [setting("contiguous")], x, strict=False), model.linear(x).sin()
    assert_close([module(x), model(x), module(x)], [step, 2 * step, 3 * step])
    for cleared, called in ((model, module), (module, model)):
        cleared.past = None
        assert_close(called(x), step)


def test_a_forward_set_on_the_handle_leaves_the_model_alone(x):
    model = Net()
    module = loaded(model, [cosine(model, x)], x)
    inner = module.forward
    module.forward = lambda x: inner(x) + 1
    assert_close([module(x), model(x)], [model.linear(x).cos() + 1, model.linear(x).sin()])


def test_the_handle_does_not_register_itself_as_a_subclass(x):
    registry = []

    class Base(Net):
        def __init_subclass__(cls):
            registry.append(cls)

    class Registered(Base):
        pass

    assert_close(loaded(model := Registered(), [], x)(x), model(x))
    assert registry == [Registered]


@pytest.mark.parametrize("through_the_handle", [True, False])
def test_a_parametrization_of_the_root_reaches_both(x, through_the_handle):
    model = nn.Linear(4, 3).eval()
    module = loaded(model, [], x)
    parametrizations.weight_norm(module if through_the_handle else model)
    model.parametrizations.weight.original0.mul_(2)
    assert_close([module(x), copy.deepcopy(module)(x), module.weight], [model(x), model(x), model.weight])


def test_a_pickled_module_keeps_its_edit(x):
    model = Net()
    assert_close(pickle.loads(pickle.dumps(loaded(model, [cosine(model, x)], x)))(x), model.linear(x).cos())


def test_an_outer_compile_and_an_export_answer_as_the_model(x):
    model = Net()
    module = loaded(model, [], x, mode="default")
    assert_close(torch.compile(module, backend="eager")(x), model(x))
    assert_close(torch.export.export(module, (x,)).module()(x), model(x))


@pytest.mark.parametrize("has_edit", [False, True])
def test_a_delivered_module_may_be_part_of_a_model_that_is_traced(x, has_edit):
    model = Net()
    parent = nn.Sequential(loaded(model, [cosine(model, x)] * has_edit, x), nn.ReLU()).eval()
    assert_close(torch.compile(parent, backend="eager", fullgraph=True)(x), model(x).relu())
    assert_close(torch.export.export(parent, (x,), strict=True).module()(x), parent(x))


def test_a_model_that_was_compiled_in_place_still_gets_its_edits(x):
    model = Net()
    module = loaded(model, [cosine(model, x)], x)
    model.compile(backend="eager")
    assert_close([module(x), model(x)], [model.linear(x).cos(), model.linear(x).sin()])


def test_the_type_of_a_delivered_module_makes_another_model(x):
    assert type(type(loaded(Net(), [], x))()) is Net


@pytest.mark.parametrize("defaults", ["__defaults__", "__kwdefaults__"])
def test_new_defaults_of_forward_take_effect(x, defaults):
    class Scaled(Net):
        def forward(self, x, gain=torch.ones(3), *, shift=0.0):  # noqa: B008
            return super().forward(x) * gain + shift

    model = Scaled()
    module = loaded(model, [setting("contiguous")], x, strict=False)
    before = module(x)
    setattr(Scaled.forward, defaults, (torch.zeros(3),) if defaults == "__defaults__" else {"shift": 1.0})
    assert_close(module(x), model(x))
    assert not torch.equal(before, model(x))


TORCHSCRIPT = [torch.jit.trace, lambda net, x: torch.jit.script(net)] if hasattr(torch.jit, "trace") else []


@pytest.mark.parametrize("convert", [*TORCHSCRIPT, lambda net, x: torch.fx.symbolic_trace(net)])
def test_older_tracers_get_the_model(x, convert):
    model = nn.Sequential(nn.Linear(4, 3)).eval()
    assert_close(convert(loaded(model, [], x, mode="default"), x)(-x), model(-x))


def test_the_forward_may_be_given_to_the_model(x):
    model = Net()
    model.forward = loaded(model, [cosine(model, x)], x).forward
    assert_close([model(x), model.train()(x)], [model.linear(x).cos(), model.linear(x).sin()])
