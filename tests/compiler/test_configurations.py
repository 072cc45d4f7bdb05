"""What timing chose while a recipe was verified is what runs after it is loaded."""

import msgspec
import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close
from triton.runtime.autotuner import Autotuner

from kernelopt.compiler.configurations import Configurations, watch_triton
from kernelopt.compiler.edit_source import load_source
from kernelopt.errors import KernelOptWarning
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from tests.compiler.replay import Function, graphs_of, pattern_of
from tests.kernels.variants import variants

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


SIZED = """
import torch
import triton
import triton.language as tl

def at_most(configs, arguments, **_):
    return [each for each in configs if arguments["size"] != 3001 or each.kwargs["GAIN"] < 4]

@triton.jit
def body(out, size, SHIFT: tl.constexpr, GAIN: tl.constexpr):
    tl.store(out, GAIN)

configs = [triton.Config({"GAIN": gain}) for gain in (2, 3, 4)]
plain = triton.autotune(configs, key=["size"])(body)
pruned = triton.autotune(configs, key=["size"], prune_configs_by={"early_config_prune": at_most})(body)
"""


def gains(configurations, device, *sizes, kernel="plain", shift=0):
    watch_triton()
    outs = [torch.zeros(1, dtype=torch.int32, device=device) for _ in sizes]
    with configurations.compiling():
        for out, size in zip(outs, sizes, strict=True):
            getattr(load_source(SIZED), kernel)[(1,)](out, size, shift)
    return [out.item() for out in outs]


@pytest.fixture
def by_size(device, monkeypatch):
    """What was chosen where small sizes are fastest with a gain of 3, and large ones with 4."""
    load_source(SIZED).plain.cache.clear()
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, config, **_: [config.kwargs["GAIN"] != 3 + (args[2] > 99)])
    verified = Configurations(None, by_size=True)
    assert gains(verified, device, 5, 3000) == [3, 4]
    monkeypatch.setattr(Autotuner, "_bench", refuse)
    assert gains(verified, device, 15, 1024) == [3, 4]
    return Configurations(msgspec.json.decode(msgspec.json.encode(verified.chosen)), by_size=True)


def test_a_size_that_was_never_timed_takes_the_nearest_choice(by_size, device):
    assert gains(by_size, device, 1, 40, 700, 10**6) == [3, 3, 4, 4]
    assert gains(by_size, device, 40, 700, shift=1) == [3, 4]
    assert gains(by_size, device, 3000, 3001, kernel="pruned") == [4, 3]
    assert gains(Configurations({}, by_size=True), device, 700) == [2]


def test_the_first_size_compiles_the_choices_for_all_others(by_size, device):
    with variants() as seen:
        gains(by_size, device, 5)
        first = set(seen)
        gains(by_size, device, 3000)
    assert len(first) == 2 and seen == first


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
