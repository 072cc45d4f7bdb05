"""The rule for group norms and layer norms of long rows."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.edit_source import load_source
from kernelopt.rules.fusion import long_norm
from kernelopt.verify.static import objection
from tests.rules.contexts import GPU
from tests.rules.fusion.test_fused_layers import normal
from tests.rules.measured import both_ways, measured
from tests.rules.resident import Resident

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def proposals(function, inputs, ms=1.0, multiprocessors=132, fused_with=()):
    """Either norm takes two calls of `ms`."""
    view = measured(
        function, inputs, *[[kind, *fused_with] for kind in ("native_group_norm", "native_layer_norm")] * 2, ms=ms
    )
    return list(long_norm.propose(dataclasses.replace(view, hardware=replace(GPU, multiprocessors=multiprocessors))))


@pytest.fixture
def results(monkeypatch, device):
    """By the edit and in float64, and the edit's settings. Blocks are small, so that short rows have several."""
    for name, value in (("_SHORTEST", 64), ("_BLOCKS", (64, 128)), ("_TWO_PASS_BLOCK", 32)):
        monkeypatch.setattr(long_norm, name, value)

    def run(function, inputs, multiprocessors=8):
        (proposal,) = proposals(function, inputs, multiprocessors=multiprocessors)
        assert objection(proposal.edit, "replace") is None
        constants, module = proposal.edit.patterns[0].constants, load_source(proposal.edit.source)
        with monkeypatch.context() as patch:
            if device == "cpu" and constants["passes"] == 1:
                chunks = math.ceil(constants["length"] / constants["block"])
                patch.setattr(module, "_long_norm_kernel", Resident(module._long_norm_kernel, lambda _: chunks))
            (ours,), _ = both_ways(function, inputs, proposal.edit)
        return ours.double(), function(*(each.double() for each in inputs)), constants

    return run


GROUP_NORMS = [
    lambda x, c: F.group_norm(x, 2, c, c.flip(0)),
    lambda x, c: F.group_norm(x, 3, eps=0.1),
    lambda x, c: F.silu(F.group_norm(x, 1, bias=c)) * c[:, None, None],
]


@pytest.mark.parametrize("multiprocessors", [16, 1], ids=["one pass", "two"])
@pytest.mark.parametrize("area", [(8, 8), (9, 11), (5, 7)], ids=["whole blocks", "over a block", "under one"])
def test_a_group_norm_of_any_channels_is_as_in_float64(results, area, multiprocessors, device):
    x, c = normal(device, (2, 12, *area), (12,))
    for function in GROUP_NORMS:
        ours, exact, constants = results(function, [x + 50, c], multiprocessors)
        assert_close(ours, exact, rtol=1e-4, atol=1e-4)
        assert constants["passes"] == 1 + (multiprocessors == 1)


@pytest.mark.parametrize("seed", range(6))
def test_so_is_a_layer_norm_of_any_dimensions_and_type(results, seed, device):
    draw = random.Random(seed)
    shape = [[draw.randint(130, 500)], [draw.randint(3, 5), draw.randint(50, 90)]][seed % 2]
    dtype, tolerance = (torch.float16, 1e-2) if seed > 3 else (torch.float32, 1e-5)

    def function(x, gain, shift):
        return F.silu(F.layer_norm(x, shape, gain, shift)) * 3

    inputs = normal(device, (draw.randint(1, 3), *shape), shape, shape, dtype=dtype)
    ours, exact, _ = results(function, inputs, multiprocessors=8 if seed % 3 else 1)
    assert_close(ours, exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_an_infinity_or_nan_spoils_its_own_row_only(results, value, device):
    x, c = normal(device, (2, 4, 9, 11), (4,))
    x[1, 3, 8, 10] = value
    ours, exact, _ = results(GROUP_NORMS[0], [x, c])
    assert exact.isnan().sum() == x.numel() // 4
    assert_close(ours, exact, equal_nan=True, rtol=1e-5, atol=1e-5)


def test_a_vector_along_only_the_last_of_several_dimensions_stays_outside():
    inputs = [torch.empty(shape, device="meta") for shape in ((2, 300, 100), (100,))]
    (proposal,) = proposals(lambda x, c: F.layer_norm(x, [300, 100]) + c, inputs)
    assert [op.kind for op in proposal.edit.patterns[0].ops] == ["native_layer_norm", "getitem"]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        pytest.param(lambda x: F.layer_norm(x, [256]), {}, id="short rows"),
        pytest.param(lambda x: F.group_norm(x, 4), {"ms": 0.02}, id="at the floor already"),
        pytest.param(lambda x: F.group_norm(x, 4), {"fused_with": ["cos"]}, id="fused with more"),
        pytest.param(lambda x: F.group_norm(x.double(), 4), {}, id="float64"),
        pytest.param(lambda x: torch.native_layer_norm(x, [256, 256], None, None, 1e-5), {}, id="its moments are read"),
    ],
)
def test_where_it_must_not_fire(function, options):
    x = torch.empty(8, 16, 256, 256, device="meta")
    assert proposals(lambda x: F.group_norm(x, 4), [x])
    assert not proposals(function, [x], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 16, 512, 512), (7, 12, 254, 254), (2, 64, 256, 256), (300, 160, 31, 33)])
def test_rows_of_real_sizes(shape, device):
    inputs = normal(device, shape, shape[1:2])
    (proposal,) = proposals(GROUP_NORMS[2], inputs, ms=100)
    assert_close(*both_ways(GROUP_NORMS[2], inputs, proposal.edit), rtol=1e-4, atol=1e-4)
