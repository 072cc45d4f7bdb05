"""Edits change the result on purpose, from a sine to a cosine, so that a value shows which code ran."""

import contextlib
import functools
import os
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernelopt.errors import InputError, KernelOptWarning
from kernelopt.runtime import compile_backend
from tests.compiler.replay import Function
from tests.runtime.delivered import ROWS, Net, Verified
from tests.runtime.test_missing_keys import NAME, Reader, caught

pytestmark = pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("kernelopt", PROJECT["entry-points"]["torch_dynamo_backends"]["kernelopt"], "").load()


@pytest.fixture(autouse=True)
def stock_graphs(monkeypatch):
    """Inductor's part takes seconds, and is not what is tested."""
    graphs = []
    monkeypatch.setattr(compile_backend, "compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph.forward)
    return graphs


def compiled(folder, model, least=0, **verified):
    verified = Verified(model, torch.randn(5, 4), **verified)
    artifact = verified.artifact(folder, verified.edit("torch.cos", "sin"), least=least)
    torch.compiler.reset()  # as in a new process, where Dynamo has seen no size vary
    return torch.compile(model, backend=BACKEND, options={"artifact": artifact})


def with_its_own_sine(folder, model, **settings):
    verified = Verified(model, torch.ones(8))
    artifact = verified.artifact(folder, verified.edit("torch.sin", "sin"))
    torch.compiler.reset()
    return torch.compile(model, backend=BACKEND, options={"artifact": artifact}, **settings)


def is_edited(function, model, rows):
    result, inner = function(x := torch.randn(rows, 4)), model.linear(x)
    assert torch.allclose(result, inner.cos()) or torch.allclose(result, inner.sin())
    return torch.allclose(result, inner.cos())


def test_only_the_verified_shape_is_edited_whichever_comes_first(tmp_path):
    function = compiled(tmp_path, model := Net())
    with pytest.warns(KernelOptWarning, match="differ in shape"):
        assert [is_edited(function, model, rows) for rows in (3, 7, 5, 9, 5)] == [False, False, True, False, True]


def test_a_range_is_edited_up_to_its_bounds(tmp_path, stock_graphs):
    function = compiled(tmp_path, model := Net(), least=16, dynamic=ROWS)
    function(x := torch.randn(9, 4))
    assert not vars(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(is_edited(function, model, rows) for rows in (4, 17, 40))
    with pytest.warns(KernelOptWarning, match="rows is outside the verified range"):
        assert [is_edited(function, model, rows) for rows in (41, 3, 50, 40)] == [False, False, False, True]
    assert len(stock_graphs) == 1


def test_a_module_of_torchs_own_is_edited(tmp_path):
    model = nn.Sequential(inner := Net()).eval()
    assert is_edited(compiled(tmp_path, model), inner, 5)


def test_other_flags_and_autocast_get_the_stock_model(tmp_path):
    function, x = compiled(tmp_path, model := Net()), torch.randn(5, 4)
    assert is_edited(function, model, 5)
    with torch.autocast("cpu"), pytest.warns(KernelOptWarning, match="called under bf16 autocast"):
        assert_close(function(x), model(x))
    with torch.backends.mkldnn.flags(enabled=False), pytest.warns(KernelOptWarning, match="flags differ"):
        assert_close(function(x), model(x))


def test_an_edit_that_matches_nothing_is_named(tmp_path):
    verified = Verified(Net(), x := torch.randn(5, 4))
    options = {"artifact": verified.artifact(tmp_path, verified.edit("torch.cos", "sin", name="cosine"))}
    with pytest.warns(KernelOptWarning, match="not in this graph: cosine"):
        torch.compile(nn.Linear(4, 3).eval(), backend=BACKEND, options=options)(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs the path of an artifact"),
        ({"options": {"artefact": "folder"}}, "no option 'artefact'"),
        ({"mode": "max-autotune"}, "takes no mode"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        torch.compile(Net(), backend=BACKEND, **settings)(torch.randn(5, 4))


def test_a_missing_artifact_is_named_and_may_come_later(tmp_path):
    function = torch.compile(model := Net(), backend=BACKEND, options={"artifact": tmp_path})
    with pytest.raises(InputError, match="holds no artifact"):
        function(torch.randn(5, 4))
    compiled(tmp_path, model)
    assert is_edited(function, model, 5)


def test_a_weight_that_changes_in_place_is_never_read_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_backend, "_edited", compiles := mock.Mock(wraps=compile_backend._edited))
    function, x = compiled(tmp_path, model := Net()), torch.randn(5, 4)
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True):  # the default of some releases
        assert all(is_edited(function, model, 5) for _ in range(3))
        model.linear.bias.data = torch.randn(6)[::2]
        with contextlib.suppress(InputError):  # only where Dynamo itself misses the change
            function(x)
        assert is_edited(function, model, 5)
    assert compiles.call_count == 2


def test_written_inputs_that_overlap_run_as_captured(tmp_path):
    model = Function(lambda k, v: k.add_(1).sin() + v.mul_(2))
    verified = Verified(model, torch.ones(8), torch.ones(8))
    artifact = verified.artifact(tmp_path, verified.edit("torch.sin", "sin"))
    function = torch.compile(model, backend=BACKEND, options={"artifact": artifact})
    for start in (8, 4):
        ours, theirs = torch.arange(16.0), torch.arange(16.0)
        assert_close(function(ours[:8], ours[start : start + 8]), model(theirs[:8], theirs[start : start + 8]))


def test_a_new_hook_is_noticed_in_a_graph_with_no_edit_too(tmp_path):
    function, other = compiled(tmp_path, model := Net()), torch.randn(2, 7, 4)
    with pytest.warns(KernelOptWarning, match="compiling the stock model"):
        function(other)
        model.linear.register_forward_hook(lambda module, args, y: y + 1)
        with pytest.raises(InputError, match="Call again"):
            function(other)
        assert_close(function(other), model(other))


@pytest.mark.parametrize("change", ["hook", "function"])
def test_a_change_that_dynamo_misses_is_never_answered_with_the_old_code(tmp_path, monkeypatch, change):
    function = compiled(tmp_path, model := Net())
    assert is_edited(function, model, 5)
    if change == "hook":
        model.linear.register_forward_hook(lambda module, args, y: y + 1)
    else:
        monkeypatch.setattr(torch.Tensor, "sin", torch.Tensor.tanh)
    with pytest.raises(InputError, match="Call again"):
        function(x := torch.randn(5, 4))
    with contextlib.nullcontext() if change == "hook" else pytest.warns(KernelOptWarning, match="sin is replaced"):
        assert_close(function(x), model.linear(x).cos() if change == "hook" else model(x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_key_that_comes_later_takes_effect(tmp_path, fullgraph):
    model = Reader(table := {}, caught).eval()
    function = with_its_own_sine(tmp_path, Function(lambda x: model(x).sin()), fullgraph=fullgraph)
    assert_close(function(x := torch.ones(8)), x.sin())
    table[NAME] = "3"
    assert_close(function(x), (3 * x).sin())


def test_a_variable_that_changes_is_never_read_as_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv(NAME, raising=False)
    function = with_its_own_sine(tmp_path, Function(lambda x: (x * int(os.getenv(NAME, "1"))).sin()))
    assert_close(function(x := torch.ones(8)), x.sin())
    monkeypatch.setenv(NAME, "3")
    with contextlib.suppress(InputError):  # only where Dynamo itself misses the change
        assert_close(function(x), (3 * x).sin())
    assert_close(function(x), (3 * x).sin())


def test_a_zero_keeps_its_sign(tmp_path):
    zeros = [0.0]
    function = with_its_own_sine(tmp_path, Function(lambda x: (1 / (x * zeros[0])).sign().sin()))
    assert_close(function(x := torch.ones(8)), x.sin())
    zeros[0] = -0.0
    assert_close(function(x), -x.sin())


def test_a_cached_function_keeps_its_cache(tmp_path):
    shift = functools.cache(lambda: torch.zeros(8))
    function = with_its_own_sine(tmp_path, Function(lambda x: x.sin() + shift()))
    shift().add_(2)
    with pytest.warns(KernelOptWarning, match="graph break"):
        assert_close(function(x := torch.ones(8)), x.sin() + 2)


def test_other_backends_are_traced_as_ever():
    shift = functools.cache(lambda: torch.ones(8))
    with pytest.warns(UserWarning, match="lru_cache"):
        assert torch.compile(lambda x: x + shift(), backend="eager", fullgraph=True)(torch.ones(8)).sum() == 16
