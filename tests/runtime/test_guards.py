"""The delivered module answers as the model would, whatever changes after its first call."""

import dataclasses
import enum
import functools
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from kernelopt.compiler import flags
from kernelopt.compiler.tracing import traced
from kernelopt.errors import KernelOptWarning
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import key_of, signature_of
from tests.compiler.replay import Function, edit_of, graphs_of, loaded, pattern_of, setting
from tests.runtime.delivered import Net, cosine

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")
SHIFT = 0.0


class Gain(enum.Enum):
    PLAIN = 1.0
    DOUBLE = 2.0


@dataclasses.dataclass
class Options:
    scale: float = 1.0

    def factor(self):
        return self.scale * int(os.getenv("READER_SIGN", "1"))


class Reader(nn.Module):
    """It reads Python state of every kind, on both sides of a layer that Dynamo does not trace."""

    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.front, self.cells, self.back = nn.Linear(4, 4), nn.LSTM(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.config, self.table = SimpleNamespace(scale=1.0), {"scale": 1.0}

    def forward(self, x, gain, weight, options):
        scale = self.config.scale * self.table["scale"] * self.temperature * gain.value * options.factor()
        return self.back(self.recur(self.front(x) * scale)) * float(weight) + SHIFT

    def recur(self, x):
        return self.cells(x)[0]


def doubled(module, args, output):
    return output * 2


CHANGES = {
    "enum": lambda it: it.args.__setitem__(0, Gain.DOUBLE),
    "numpy scalar": lambda it: it.args.__setitem__(1, np.float32(3)),
    "dataclass": lambda it: setattr(it.args[2], "scale", 3.0),
    "nested": lambda it: setattr(it.net.config, "scale", 3.0),
    "dict": lambda it: it.net.table.update(scale=3.0),
    "attribute": lambda it: setattr(it.net, "temperature", 3.0),
    "class attribute": lambda it: it.patch.setattr(Reader, "temperature", 3.0),
    "global": lambda it: it.patch.setitem(globals(), "SHIFT", 3.0),
    "hook": lambda it: it.net.front.register_forward_hook(doubled),
    "hook after the break": lambda it: it.net.back[0].register_forward_hook(doubled),
    "hook on the untraced layer": lambda it: it.net.cells.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "hook on the root": lambda it: it.net.register_forward_hook(doubled),
    "global hook": lambda it: it.undo.append(
        nn.modules.module.register_module_forward_hook(lambda m, a, y: y * 2 if isinstance(m, nn.Linear) else None)
    ),
    "child": lambda it: setattr(it.net, "front", nn.Tanh()),
    "child's forward": lambda it: setattr(it.net.front, "forward", torch.sin),
    "child class's forward": lambda it: it.patch.setattr(nn.Linear, "forward", lambda self, x: x.sin()),
    "class's forward": lambda it: it.patch.setattr(Reader, "forward", lambda self, x, *rest: x.sin()),
    "method": lambda it: it.patch.setattr(nn.Sequential, "__iter__", lambda self: iter([torch.sin])),
    "function": lambda it: it.patch.setattr(nn.functional, "dropout", lambda x, *rest: x * 2),
    "helper's method": lambda it: it.patch.setattr(Options, "factor", lambda self: 3.0),
    "reloaded code": lambda it: it.patch.setattr(Options.factor, "__code__", (lambda self: 3.0).__code__),
    "environment": lambda it: it.patch.setenv("READER_SIGN", "-1"),
    "hook that knows its module": lambda it: it.net.register_forward_hook(lambda m, a, y: y * (2 + (m is it.model))),
    "new weights": lambda it: it.net.load_state_dict(Reader().to(it.device).state_dict()),
    "other weights": lambda it: it.net.load_state_dict(Reader().to(it.device).state_dict(), assign=True),
    "parametrization": lambda it: parametrizations.spectral_norm(it.net.front).eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(change, device, monkeypatch):
    model, x, args = (
        Reader().to(device).eval(),
        torch.randn(3, 2, 4, device=device),
        [Gain.PLAIN, np.float32(1), Options()],
    )
    module = optimized_module(
        model, Recipe("eager", (setting("cuda_graph"),)), signatures=[signature_of((x, *args), {})]
    )
    before = [module(x, *args) for _ in range(2)][-1]
    assert module.forward.backend.cuda_graphs.any_recorded == (device == "cuda"), module.forward.graph_failure
    assert_close(before, model(x, *args))
    net = module if list(CHANGES).index(change) % 2 else model
    it = SimpleNamespace(net=net, model=model, args=args, patch=monkeypatch, undo=[], device=device)
    CHANGES[change](it)
    try:
        assert not torch.allclose(model(x, *args), before)
        assert_close([module(x, *args), module(x, *args)], [model(x, *args)] * 2)
    finally:
        for hook in it.undo:
            hook.remove()


def test_graph_edits_still_match_beside_a_recorded_layer(device):
    model, args = Reader().to(device).eval(), (torch.randn(3, 2, 4, device=device), Gain.PLAIN, 1.0, Options())
    patterns = [pattern_of(graph, op.name) for graph in graphs_of(model, *args) for op in graph.of_kind("add")]
    module = optimized_module(model, Recipe("eager", (edit_of("torch.neg", *patterns), setting("cuda_graph"))))
    assert_close([module(*args), module(*args)], [-model(*args)] * 2)


class Lookup(nn.Module):
    """Its input is the same whatever the type of its weights."""

    def __init__(self, breaks):
        super().__init__()
        self.table, self.shift, self.breaks, self.calls = nn.Embedding(8, 4), nn.Linear(4, 4), breaks, torch.zeros(())

    def forward(self, ids):
        self.calls.add_(1)
        rows = self.table(ids).sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return rows + self.shift.weight


@pytest.mark.parametrize(("on_miss", "breaks"), [("compile", False), ("eager", False), ("eager", True)])
def test_weights_that_change_their_type_or_strides_in_place_are_noticed(on_miss, breaks):
    model, ids = Lookup(breaks).eval(), torch.arange(4)
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True):  # the default of some releases
        module = optimized_module(model, Recipe("default"), [signature_of((ids,), {})], on_miss=on_miss)
        weight = model.shift.weight
        for change in (model.eval, model.double, lambda: setattr(weight, "data", weight.data.t())):
            change()
            assert_close([module(ids) for _ in range(3)], [model(ids)] * 3)
        assert torch._dynamo.config.use_recursive_dict_tags_for_guards
    assert model.calls == 12


def on_both_paths(model, x):
    """With an edit's backend, and as a fallback."""
    return loaded(model, [setting("contiguous")], x, mode="eager", strict=False), loaded(model, [], x, mode="default")


def test_a_cached_function_keeps_its_cache(x):
    level = {"now": 1.0}
    first_level, table = functools.lru_cache(lambda: level["now"]), functools.lru_cache(lambda n: torch.ones(n))
    noise = functools.cache(lambda size: torch.randn(size))
    model = Function(lambda x: x * first_level() + table(1) + noise(4))
    modules = on_both_paths(model, x)
    for change in (lambda: None, lambda: level.update(now=2.0), lambda: table(1).add_(1), first_level.cache_clear):
        change()
        assert_close([module(x) for module in modules], [model(x)] * 2)


def test_a_cached_constant_breaks_no_graph(x):
    sizes = functools.cache(lambda size: (size, "rows"))
    assert len(graphs_of(Function(lambda x: (x.sin() * sizes(3)[0]).cos()), x)) == 1


def test_a_negated_view_keeps_its_sign(x):
    model = Function(lambda x: x.sin() + 1)
    for module in on_both_paths(model, x):
        for each in (x, torch._neg_view(x), torch.complex(x, x).conj().imag, x):
            assert_close(module(each), model(each))


def test_an_array_that_forward_reads_is_live(x):
    array = np.ones(4, np.float32)
    model = Function(lambda x: x + torch.from_numpy(array))
    for module in on_both_paths(model, x) * 2:
        array += 1
        assert_close(module(x), model(x))


def test_a_layers_class_may_get_another_call(x, monkeypatch):
    modules = on_both_paths(model := Net().eval(), x)
    assert_close([module(x) for module in modules], [model(x)] * 2)
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: self.forward(x) + 1, raising=False)
    assert_close([module(x) for module in modules], [model(x)] * 2)


class Normed(Net):
    def forward(self, x):
        y = nn.functional.layer_norm(super().forward(x), (3,))
        return (2 - y.mean(0) + y) * (0 < y) / y.size(0)  # noqa: SIM300 (it calls `__gt__`)


def test_the_model_runs_while_a_function_of_torchs_that_it_uses_is_replaced(x, monkeypatch):
    model = Normed()
    modules = loaded(model, [cosine(model, x)], x), loaded(model, [], x, mode="default")
    before, plain = [module(x) for module in modules], model(x)
    places = [(torch.Tensor, name) for name in ("mean", "size", "__add__", "__rsub__", "__gt__")]
    for owner, name in (*places, (torch, "layer_norm"), (nn.functional, "linear")):
        with monkeypatch.context() as patch:
            own = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, own=own: own(*args) * 2)
            assert not torch.allclose(model(x), plain)
            with pytest.warns(KernelOptWarning, match=f"{name} is replaced"):
                assert_close([module(x) for module in modules], [model(x)] * 2)
        assert_close([module(x) for module in modules], before)
    monkeypatch.setattr(torch.Tensor, "cumsum", None)  # which it does not use
    assert_close([module(x) for module in modules], before)
    assert [module.forward.statistics.compiled for module in modules] == [1, 1]


def test_a_function_that_is_replaced_at_the_first_call_is_not_compiled_in(x, monkeypatch):
    modules = on_both_paths(model := Normed(), x)
    monkeypatch.setattr(torch.Tensor, "__add__", torch.Tensor.sub)  # the compiler's own layer_norm adds too
    with pytest.warns(KernelOptWarning, match="stock model: torch.Tensor.__add__ is replaced"):
        assert_close([module(x) for module in modules], [model(x)] * 2)
    monkeypatch.undo()
    assert_close([module(x) for module in modules], [model(x)] * 2)
    assert [module.forward.statistics.compiled for module in modules] == [1, 1]


def test_a_zero_keeps_its_sign(x, monkeypatch):
    enclosed = 0.0

    class Signs(nn.Module):
        def forward(self, x, given):
            zeros = (self.zero, self.pair[1], self.table["zero"][0], SHIFT, enclosed, given)
            return torch.stack([x * math.copysign(1, zero) for zero in zeros])

    model = Signs().eval()
    model.zero, model.pair, model.table = 0.0, (1, 0.0), {"zero": [0.0]}
    module = optimized_module(model, Recipe("eager", (setting("contiguous"),)))

    def check(given=0.0):
        assert_close(module(x, given), model(x, given))

    check()
    check(-0.0)
    model.zero = -0.0
    check()
    model.pair = (1, -0.0)
    check()
    model.table["zero"][0] = -0.0
    check()
    monkeypatch.setitem(globals(), "SHIFT", -0.0)
    check()
    enclosed = -0.0
    check()
    assert key_of(0.0) != key_of(-0.0)


def test_a_zero_keeps_its_sign_in_a_float_that_has_changed_before(x):
    compiled = traced(lambda x, sign: x.copysign(sign), torch._dynamo.lookup_backend("aot_eager"), static=False)
    for sign in (2.0, -0.0, 0.0, -0.0):
        assert_close(compiled(x, sign), x.copysign(sign))


def test_a_hook_is_noticed_on_the_stock_path_too(x):
    model, other = Net(), torch.randn(5, 4)
    module = loaded(model, [], x, mode="default")
    module(other)
    model.linear.register_forward_hook(doubled)
    assert_close(module(other), model(other))


def test_transforms_get_the_model_and_cost_later_calls_nothing(x):
    model = Net()
    module = loaded(model, [cosine(model, x)], x)
    assert_close(torch.vmap(module)(x[None]), model(x)[None])
    with forward_ad.dual_level():
        assert_close(*(forward_ad.unpack_dual(net(forward_ad.make_dual(x, x))).tangent for net in (module, model)))
    assert_close(module(x), model.linear(x).cos())


def test_gradients_reach_a_tensor_that_is_no_parameter(x):
    scale = torch.ones(4, requires_grad=True)
    model = Function(lambda x: (x * scale).sin())
    module = loaded(model, [cosine(model, x)], x, strict=False)
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(net(x).sum(), scale) for net in (module, model)))


def test_no_flag_is_changed_round_a_call(x):
    seen, before = [], flags.current()
    model = Function(torch.compiler.disable(lambda x: seen.append(flags.current()) or x))
    optimized_module(model, Recipe("default", (setting("contiguous"),)), [signature_of((x,), {})])(x)
    assert seen == [before]


def test_other_flags_than_the_verified_ones_take_the_stock_path(x, monkeypatch):
    model = Net()
    recipe = Recipe("eager", (cosine(model, x),))
    module = optimized_module(model, recipe, signatures=[signature_of((x,), {})], verified_flags={})
    with torch.backends.cudnn.flags(enabled=False):  # of another device
        assert_close(module(x), model.linear(x).cos())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with pytest.warns(KernelOptWarning, match="mkldnn.enabled is False, not True"):
        assert_close(module(x), model(x))
    monkeypatch.undo()
    assert_close(module(x), model.linear(x).cos())


def test_torchs_defaults_are_no_change():
    assert flags.changed() == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("on_miss", ["compile", "eager"], ids=["a fallback", "our backend"])
@pytest.mark.parametrize("starts", [(4, 8, 4, 0), (8, 4)], ids=["overlapping first", "apart first"])
def test_written_inputs_may_overlap(starts, on_miss, mode):
    model = Function(lambda k, v: k.add_(1).sin() + v.mul_(2))
    module = optimized_module(model, Recipe("default"), [signature_of((torch.ones(8),) * 2, {})], on_miss=on_miss)
    with mode():
        for start in starts:
            ours, theirs = torch.arange(16.0), torch.arange(16.0)
            assert_close(module(ours[:8], ours[start : start + 8]), model(theirs[:8], theirs[start : start + 8]))
            assert_close(ours, theirs)
    assert module.forward.statistics.compiled == 1
