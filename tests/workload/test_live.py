import importlib.util
import sys
import tempfile
from types import SimpleNamespace

import cloudpickle
import msgspec
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from kernelopt import runs
from kernelopt.compiler.flag_transfer import read_flags, set_flags
from kernelopt.errors import InputError
from kernelopt.settings import Settings
from kernelopt.store.run import RunDirectory, RunRequest
from kernelopt.unnamed import unnamed_file
from kernelopt.workers import protocol as p
from kernelopt.workers.session import Session
from kernelopt.workload.identity import structure_of, values_of
from kernelopt.workload.live import copied_to, pack
from kernelopt.workload.problem import load_problem


@pytest.fixture(autouse=True)
def own_flags_and_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = read_flags()
    yield
    set_flags(before)


def sent(model, x, meanwhile=lambda: None):
    """The model as a worker gets it."""
    with unnamed_file() as path:
        workload = pack(model, [x], {}, path)
        meanwhile()
        return load_problem(workload, torch.device("cpu"), 0).model


def test_the_weights_are_in_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, listed = nn.Linear(2, 2), []
    assert torch.equal(sent(model, torch.rand(2), lambda: listed.extend(tmp_path.iterdir())).weight, model.weight)
    assert listed == []


def test_the_libraries_of_a_model_are_listed_and_can_be_imported_ahead(tmp_path, monkeypatch):
    (tmp_path / "some_layers.py").write_text("import torch\nclass Layer(torch.nn.ReLU): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = nn.Sequential(importlib.import_module("some_layers").Layer(), nn.Linear(2, 2))
    workload = pack(model, [torch.ones(2)], {}, tmp_path / "model")
    assert workload.libraries == ("some_layers",)
    assert not pack(model[1], [torch.ones(2)], {}, tmp_path / "plain").libraries
    del sys.modules["some_layers"]
    sys.path.remove(str(tmp_path))
    assert Session(None).handle(p.Import(workload)) == p.Answered(not torch.cuda.is_initialized())
    assert sys.modules.pop("some_layers")


def test_a_library_that_cannot_be_imported_ahead_does_not_stop_a_load(tmp_path):
    workload = msgspec.structs.replace(pack(nn.ReLU(), [torch.ones(2)], {}, tmp_path / "model"), libraries=("absent",))
    assert isinstance(Session(None).answer(p.Import(workload)), p.Failed)
    assert isinstance(load_problem(workload, torch.device("cpu"), 0).model, nn.ReLU)


def test_a_worker_gets_the_callers_numerical_flags():
    defaults = read_flags()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    torch.backends.cudnn.rnn.fp32_precision = "ieee"
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_default_dtype(torch.float64)
    callers = read_flags()
    assert sum(callers[name] != defaults[name] for name in callers) == 10

    def reset():
        set_flags(defaults)
        assert read_flags() == defaults

    sent(nn.Identity(), torch.rand(2), reset)
    assert read_flags().items() >= callers.items()


def test_a_run_does_not_go_on_under_other_flags(tmp_path):
    run, arguments = RunDirectory(tmp_path), (nn.Identity(), [torch.rand(2)], {}, tmp_path / "model.pt")
    run.write_request(RunRequest(pack(*arguments), Settings()))
    runs.check_unchanged(run, pack(*arguments))
    torch.backends.cudnn.enabled = False
    with pytest.raises(InputError, match="cudnn_enabled at True, not False"):
        runs.check_unchanged(run, pack(*arguments))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
@pytest.mark.parametrize(("kind", "name"), [(nn.Linear, "weight"), (nn.GRU, "weight_hh_l0")])
def test_a_model_whose_weights_are_computed_reaches_a_worker(change, kind, name):
    model, x = change(kind(4, 4), name).eval(), torch.randn(3, 4)
    expected = model(x)
    for other in (sent(model, x), copied_to(model, "cpu")):
        torch.testing.assert_close(other(x), expected)
        assert other.state_dict().keys() == model.state_dict().keys()


BY_PATH = """
import torch
SCALE = 2
def scaled(x): return x * SCALE
class Net(torch.nn.Module):
    def forward(self, x): return scaled(x)
"""


@pytest.mark.parametrize("name", ["loaded_by_path", "plugins.net", "colorsys"])
def test_a_model_imported_by_its_path_reaches_a_worker(tmp_path, monkeypatch, name):
    (tmp_path / "net.py").write_text(BY_PATH)
    spec = importlib.util.spec_from_file_location(name, tmp_path / "net.py")
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    module.SCALE, x = 3, torch.randn(4)
    model = sent(module.Net(), x, lambda: sys.modules.pop(name))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), x * 3)
    assert not cloudpickle.list_registry_pickle_by_value()


def test_what_the_gates_depend_on_is_part_of_a_live_models_identity(tmp_path):
    def identity(domains):
        return pack(torch.nn.Linear(2, 2), [torch.rand(2)], domains, tmp_path / "model.pt").hash

    plain = identity({})
    assert identity({}) == plain
    assert len({plain, identity({0: (0, 1)}), identity({0: (0, 2)})}) == 3
    torch.backends.cuda.matmul.allow_tf32 = True
    assert identity({}) != plain


def network(method=lambda self, x: x.norm(p="fro"), **attributes):
    model = type("Net", (torch.nn.Linear,), {"helper": torch.no_grad()(method)})(2, 2)
    vars(model).update({"scale": 1.0, "sizes": [1, 2], "config": SimpleNamespace(causal=True)} | attributes)
    return model


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 2.0},
        {"sizes": [1, 3]},
        {"config": SimpleNamespace(causal=False)},
        {"method": lambda self, x: x.norm(p="nuc")},
    ],
)
def test_attributes_and_methods_are_part_of_a_models_structure(change):
    assert structure_of(network(**change)) != structure_of(network())


def test_weights_mode_and_caches_are_not():
    first, second = network(), network(_cache=3).eval()
    assert structure_of(first) == structure_of(second)
    assert values_of(first) != values_of(second)
    second.load_state_dict(first.state_dict())
    assert values_of(first) == values_of(second)
