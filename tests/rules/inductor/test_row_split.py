"""The recorded kernels are torch 2.11's. Most are for two rows of 301 elements."""

import importlib.util
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl

from kernelopt.rules.inductor.row_split import launch_settings, split_rows
from tests.rules.resident import Resident

RECORDED = Path(__file__).parents[2] / "recorded" / "kernels"
ROWS, LENGTH, BLOCK = 2, 301, 128


def recorded(name):
    return (RECORDED / f"{name}.txt").read_text()


@pytest.fixture
def build(tmp_path, device):
    def build(name, shorten=False):
        source, row_length = split_rows(recorded(name))
        path = tmp_path / f"{name}.py"
        path.write_text(source.replace(str(row_length), "512") if shorten else source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if device == "cpu":
            # The interpreter has no libdevice. Lambdas, because it replaces these functions as it starts.
            module.libdevice = SimpleNamespace(exp=lambda x: tl.exp(x), rsqrt=lambda x: tl.rsqrt(x))
            kernel = next(key for key in vars(module) if key.startswith("triton_red"))
            setattr(module, kernel, Resident(getattr(module, kernel)))
        return lambda *args, block=BLOCK: module.launch(*args, block=block, num_warps=4)

    return build


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def assert_matches(actual, exact, atol=1e-6, rtol=2e-6):
    torch.testing.assert_close(actual.double(), exact, atol=atol, rtol=rtol, equal_nan=True)


def min_max(x):
    low = x.amin(1, keepdim=True)
    return (x - low) / (x.amax(1, keepdim=True) - low)


@pytest.mark.parametrize(
    ("name", "reference", "shape"),
    [
        ("softmax", lambda x: x.softmax(1), (ROWS, LENGTH)),
        ("min_max", min_max, (ROWS, LENGTH)),
        ("l2", lambda x: x / x.norm(dim=1, keepdim=True), (ROWS, LENGTH)),
        ("one_row", lambda x: x / x.sum(), (1, LENGTH)),
    ],
)
def test_rows_with_a_tail_match_float64(build, device, name, reference, shape):
    x = normal(device, *shape) - 100
    out = torch.empty_like(x)
    build(name)(x, out, *shape)
    assert_matches(out, reference(x.double()), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "reference", "atol"),
    [
        ("log_softmax", lambda x: x.log_softmax(1), 1e-6),
        # The float32 nearest to a mean of 100 can be 4e-6 away from it.
        ("instance_norm_int64", lambda x: F.layer_norm(x, x.shape[1:]), 5e-6),
    ],
)
def test_rows_without_a_mask_match_float64(build, device, name, reference, atol):
    x = normal(device, ROWS, 512) + 100
    out = torch.empty_like(x)
    launch = build(name, shorten=True)
    launch(x, out, ROWS, 512)
    assert_matches(out, reference(x.double()), atol=atol)
    with pytest.raises(ValueError, match="no tail mask"):
        launch(x, out, ROWS, 512, block=1024)


@pytest.mark.parametrize("block", [BLOCK, 512])
def test_layer_norm_stores_its_statistics(build, device, block):
    x = normal(device, ROWS, LENGTH) + 100
    x[1] = 100.1
    weight, bias = normal(device, 2, LENGTH)
    out, mean, rstd = torch.empty_like(x), x.new_empty(ROWS, 1), x.new_empty(ROWS, 1)
    build("layer_norm")(rstd, x, weight, bias, mean, out, ROWS, LENGTH, block=block)
    exact = torch.native_layer_norm(x.double(), (LENGTH,), weight.double(), bias.double(), 1e-5)
    assert_matches(out, exact[0], atol=3e-5)
    assert_matches(mean, exact[1], atol=8e-6, rtol=0)
    assert_matches(rstd, exact[2])


def test_half_precision_rows(build, device):
    x, weight = normal(device, ROWS, LENGTH).half(), normal(device, LENGTH).half()
    out = torch.empty_like(x)
    build("rms_half")(x, weight, out, ROWS, LENGTH)
    assert_matches(out, F.rms_norm(x.double(), (LENGTH,), weight.double(), 1e-5), rtol=1e-3)


def test_chained_reductions_in_place_load_and_store_once(build, device):
    x = normal(device, ROWS, LENGTH)
    exact = F.layer_norm(x.double(), (LENGTH,)).softmax(1)
    build("norm_softmax")(x, ROWS, LENGTH)
    assert_matches(x, exact, atol=1e-9)
    source = split_rows(recorded("norm_softmax")).source
    assert source.count("tl.load(in_out_ptr0") == source.count("tl.store(in_out_ptr0") == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "reference", "columns", "value"),
    [
        ("softmax", lambda x: x.softmax(1), slice(0, BLOCK + 5), -math.inf),
        ("softmax", lambda x: x.softmax(1), slice(None), -math.inf),
        ("softmax", lambda x: x.softmax(1), 200, math.inf),
        ("softmax", lambda x: x.softmax(1), 200, math.nan),
        ("min_max", min_max, 300, math.nan),
    ],
)
def test_special_values_stay_in_their_row(build, device, name, reference, columns, value):
    x = normal(device, ROWS, LENGTH)
    x[0, columns] = value
    out = torch.empty_like(x)
    build(name)(x, out, ROWS, LENGTH)
    assert_matches(out, reference(x.double()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_with_the_bits_of_an_empty_word_does_not_hang(build, device):
    x = torch.full((1, LENGTH), -1, dtype=torch.int32, device=device).view(torch.float32)
    out = torch.zeros_like(x)
    build("one_row")(x, out, 1, LENGTH)
    assert out.isnan().all()


def test_a_row_that_lacks_a_program_fails_the_test_instead_of_hanging(build, device, monkeypatch):
    if device != "cpu":
        pytest.skip("a real GPU would wait for ever")
    monkeypatch.setattr(Resident, "patience", 0.5)
    launch = Resident.__getitem__
    monkeypatch.setattr(Resident, "__getitem__", lambda self, grid: launch(self, (grid[0] - 1,)))
    x = normal(device, 1, LENGTH)
    with pytest.raises(Exception, match="still waits"):
        build("one_row")(x, torch.empty_like(x), 1, LENGTH)


@pytest.mark.parametrize("name", ["argmax", "columns", "double", "mutating", "row_sum"])
def test_other_reductions_are_left_alone(name):
    assert split_rows(recorded(name)) is None


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("l2", "heuristics.reduction", "heuristics.persistent_reduction"),
        ("l2", "    r0_numel = 301\n", ""),
        ("l2", "tl.store", "tl.atomic_add"),
        ("l2", "tl.sum(", "triton_helpers.max2("),
        ("l2", "], 0, tl.float32", "], 1, tl.float32"),
        ("l2", "tmp0 * tmp0", "tl.cumsum(tmp0, 1)"),
        ("l2", "r0_1 + 301*x0", "x0 + 2*r0_1"),
        ("l2", "def ", "df "),
        ("log_softmax", "393216", "397312"),
        ("norm_softmax", "store(in_out_ptr0 + (r0_1", "store(in_out_ptr0 + (300 - r0_1"),
        ("layer_norm", "tl.load(in_ptr1 + (r0_1)", "tl.load(in_out_ptr0 + (x0)"),
    ],
)
def test_forms_that_are_not_understood_are_left_alone(name, old, new):
    assert old in recorded(name)
    assert split_rows(recorded(name).replace(old, new)) is None


def test_settings_leave_room_for_a_whole_row():
    assert len(launch_settings(393216, 132)) == 3
    assert launch_settings(1024, 132) == launch_settings(2**24, 132) == launch_settings(393216, 8) == []
    for length in (20000, 600001, 2**20):
        assert all(math.ceil(length / s["block"]) <= 66 for s in launch_settings(length, 132))


@pytest.mark.gpu
def test_long_rows_replay_in_a_cuda_graph(build):
    x = torch.randn(300, 393216, device="cuda")
    out = torch.empty_like(x)
    launch = build("log_softmax")
    launch(x, out, *x.shape, block=16384)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(x, out, *x.shape, block=16384)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_matches(out, x.double().log_softmax(1))
