"""What timing chose while a recipe was verified is what runs after it is loaded."""

import msgspec
import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close
from triton.runtime.autotuner import Autotuner

from kernelopt.compiler.edit_source import load_source
from kernelopt.errors import KernelOptWarning
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from tests.compiler.replay import Function, graphs_of, pattern_of

# The result shows which configuration ran.
SOURCE = """
import torch
import triton
import triton.language as tl

@triton.autotune([triton.Config({"GAIN": gain}) for gain in (2, 3, 4)], key=[])
@triton.jit
def kernel(x, out, GAIN: tl.constexpr):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * GAIN)

def entry(x):
    out = torch.empty_like(x)
    kernel[(1,)](x, out)
    return out
"""


def delivered(model, recipe, *inputs, strict=True):
    """As stored and read again, in a process that has tuned nothing."""
    load_source(SOURCE).kernel.cache.clear()
    torch.compiler.reset()
    stored = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
    return optimized_module(model, stored, signatures=[signature_of(inputs, {})], strict=strict)


def with_choices(recipe, module):
    return msgspec.structs.replace(recipe, configurations=module.forward.backend.configurations.chosen)


def refuse(*args, **kwargs):
    raise AssertionError("something was timed")


@pytest.fixture
def case(device):
    model, x = Function(torch.sin), torch.randn(8, device=device)
    edit = GraphEdit("gain", "rule", SOURCE, "entry", (pattern_of(graphs_of(model, x)[0], "sin"),))
    return model, Recipe("eager", (edit,)), x


def test_each_artifact_runs_its_own_choice_and_times_nothing(case, monkeypatch):
    model, recipe, x = case
    recipes = {}
    for gain in (3, 4):
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, config, gain=gain, **__: [config.kwargs["GAIN"] != gain])
        assert_close((verified := delivered(model, recipe, x))(x), x * gain)
        recipes[gain] = with_choices(recipe, verified)
    monkeypatch.setattr(Autotuner, "_bench", refuse)
    for gain, stored in recipes.items():
        module = delivered(model, stored, x)
        assert_close([module(x) for _ in range(3)], [x * gain] * 3)


def test_a_launch_that_was_never_verified_takes_the_stock_path(case):
    model, recipe, x = case
    module = delivered(model, msgspec.structs.replace(recipe, configurations={}), x, strict=False)
    with pytest.warns(KernelOptWarning, match="no verified configuration"):
        assert_close(module(x), x.sin())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_inductors_choices_are_stored_too(mode, monkeypatch):
    model = Function(lambda x, w: (x.sin() @ w).softmax(-1).cos() + x[:, :1])
    inputs = torch.randn(2048, 511, device="cuda").half(), torch.randn(511, 1023, device="cuda").half()
    edit = GraphEdit(
        "same", "rule", "entry = lambda x: x.sin()", "entry", (pattern_of(graphs_of(model, *inputs)[0], "sin"),)
    )
    with fresh_cache():
        expected = (verified := delivered(model, Recipe(mode, (edit,)), *inputs))(*inputs)
    stored = with_choices(Recipe(mode, (edit,)), verified)
    assert {key.partition("/")[0] for key in stored.configurations} >= {"launch", *["template"] * (mode != "default")}
    monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", refuse)
    with fresh_cache():
        assert torch.equal(delivered(model, stored, *inputs)(*inputs), expected)
