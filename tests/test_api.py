"""The Python interface, end to end on the CPU. The tests share one run."""

import copy
import json

import pytest
import torch

import kernelopt


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.ReLU()).eval()


def answer(module, x):
    with torch.no_grad():
        return module(x)


@pytest.fixture(scope="module")
def model():
    return network(0)


@pytest.fixture(scope="module")
def sample():
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def optimize(sample, compile_cache, tmp_path_factory):
    settings = {"effort": "quick", "cache_dir": compile_cache, "out": tmp_path_factory.mktemp("run")}
    return lambda model: kernelopt.optimize(model, (sample,), progress=False, **settings)


@pytest.fixture(scope="module")
def found(optimize, model):
    return optimize(model)


def test_a_model_with_nothing_to_gain_gets_the_best_stock_mode_and_a_cause(found):
    assert found.outcome in ("matched", "fallback")
    assert found.cause in ("gemm_dominant", "no_triton_kernels", "performance_gate")
    assert (found.speedup, found.edits, found.mode) == (1.0, (), found.baseline_mode)
    assert found.optimized_ms == found.baseline_ms


def test_the_result_converts_to_plain_json(found):
    plain = json.loads(json.dumps(found.to_dict()))
    assert (plain["format_version"], plain["outcome"], plain["settings"]["device"]) == (2, found.outcome, "cpu")


@pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
def test_the_module_answers_as_the_model_does(found, model):
    x = torch.randn(64, 256)
    torch.testing.assert_close(answer(found.module, x), answer(model, x))
    assert found.module[0].weight is model[0].weight


@pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
def test_a_fallback_takes_another_shape_as_the_stock_mode_does(found, model):
    x = torch.randn(3, 256)
    torch.testing.assert_close(answer(found.module, x), answer(model, x))


@pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
def test_a_saved_artifact_loads_onto_a_model_with_other_weights(found, sample, tmp_path):
    other = network(1)
    expected = answer(copy.deepcopy(other), sample)
    loaded = kernelopt.load(found.save(tmp_path / "artifact"), other, strict=True)
    torch.testing.assert_close(answer(loaded, sample), expected)


def test_the_callers_model_and_inputs_are_untouched(found, model, sample):
    assert found.module is not model
    assert vars(model).keys() == vars(network(0)).keys()
    torch.testing.assert_close(model.state_dict(), network(0).state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(sample, torch.randn(64, 256, generator=torch.Generator().manual_seed(0)))


def test_a_kept_run_warns_of_other_weights_and_refuses_another_model(found, optimize):
    other = network(1)
    with pytest.warns(kernelopt.KernelOptWarning, match="started with other weights"):
        assert optimize(other).baseline_ms == found.baseline_ms
    other.temperature = 5.0
    with pytest.raises(kernelopt.InputError, match="Sequential has changed since"):
        optimize(other)
    with pytest.raises(kernelopt.InputError, match="a run of Sequential, not of Linear"):
        optimize(other[0])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, x: kernelopt.optimize(torch.relu, x), "takes a torch.nn.Module"),
        (lambda model, x: kernelopt.optimize(torch.nn.LazyLinear(2), x), "lazy layers"),
        (lambda model, x: kernelopt.optimize(model), "either example_inputs or cases"),
        (lambda model, x: kernelopt.optimize(model, x, cases=[x]), "either example_inputs or cases"),
        (lambda model, x: kernelopt.optimize(model, x, efort="quick"), "Did you mean 'effort'"),
        (lambda model, x: kernelopt.optimize(model, x, cache_dir=__file__), "Cannot write the cache"),
        (lambda model, x: kernelopt.Optimization(model, None, None, None).save(__file__), "needs a folder"),
        (lambda model, x: kernelopt.load(__file__, model), "Name the artifact's folder"),
        (lambda model, x: kernelopt.load(model, "artifact"), "folder and then a torch.nn.Module"),
        (lambda model, x: kernelopt.load("no-such-folder", model), "holds no artifact"),
    ],
)
def test_a_wrong_call_names_its_mistake(model, sample, call, cause):
    with pytest.raises(kernelopt.InputError, match=cause):
        call(model, sample)
