"""The rule for products of few rows. The interpreter cannot multiply bf16, so fp16 stands for it."""

import random

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.configurations import Configurations
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.graph_edit import apply_edit, replacement
from kernelopt.compiler.traced_launch import launches_traced
from kernelopt.rules.fusion import few_rows
from kernelopt.verify.static import objection
from tests.kernels.step_cases import edit_for, layer, layer_shapes, rms
from tests.rules.fusion.test_product_groups import ACTIVATIONS, GATES, MOVES, assert_as_accurate, signed
from tests.rules.ranges import traced

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def check(function, inputs, **changes):
    """Gives the number of sites, and the ops that are left."""
    module = trace(function, inputs)
    edit = edit_for(few_rows, [describe(module)])
    assert objection(edit, "replace") is None
    sites = [replace(site, constants=site.constants | changes) for site in edit.sites_in(describe(module))]
    apply_edit(module, edit, sites)
    assert_as_accurate(module, function, inputs)
    return len(sites), [op.kind for op in describe(module).ops if op.target[:5] == "aten." and op.kind not in MOVES]


@pytest.mark.parametrize(
    ("rows", "dtype", "sizes"),
    [(1, torch.float16, (1100, 17, 16)), (3, torch.float16, (270, 35, 18)), (9, torch.float32, (40, 21, 17))],
)
def test_a_layer_becomes_three_calls(device, rows, dtype, sizes):
    inputs = signed(layer_shapes(rows, *sizes), dtype, device)
    inputs[0] += 3
    inputs[-1] = inputs[-1] / 8
    assert check(layer, inputs, tile=2) == (3, [])


NORMS = [
    rms,
    lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    lambda x, gain: F.layer_norm(x, gain.shape),
    lambda x, gain: F.layer_norm(x, gain.shape) * gain,
    lambda x, gain: torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3) * x,
]


@pytest.mark.parametrize("seed", range(len(GATES)))
def test_a_norm_and_a_gate_in_any_spelling_become_one_call(device, seed):
    draw = random.Random(seed)
    depth, width, leading = draw.randint(16, 70), draw.randint(16, 30), [(1,), (2, 1), (1, 1), (1,), (2, 8), (3,)][seed]

    def function(x, gain, w, b):
        gate, up = GATES[seed](NORMS[seed % 5](x, gain), w, b)
        return ACTIVATIONS[seed % 5](gate) * up

    inputs = signed([(*leading, depth), (depth,), (2, width, depth), (2, width)], torch.float32, device)
    sites, left = check(function, inputs)
    assert (sites, set(left) - {"select"}) == (1, set())


@pytest.mark.parametrize(
    ("function", "left"),
    [
        pytest.param(lambda x, g, w: ((y := rms(x, g)) @ w, y), "mean", id="a norm with another reader"),
        pytest.param(lambda x, g, w: (y := rms(x, g)) + y @ w, "mean", id="a norm that is the residual"),
        pytest.param(lambda x, g, w: rms(x.view(2, 2, 8), g[:8]).view(2, 16) @ w, "mean", id="a norm of each head"),
        pytest.param(lambda x, g, w: rms(x, x) @ w, "mean", id="a gain for each row"),
        pytest.param(lambda x, g, w: F.layer_norm(x, x.shape) @ w, "native_layer_norm", id="a norm of all rows"),
    ],
)
def test_other_norms_stay_outside(device, function, left):
    assert left in check(function, signed([(2, 16), (16,), (16, 16)], torch.float32, device))[1]


def test_of_two_products_that_are_summed_the_later_takes_the_sum(device):
    inputs = signed([(2, 16), (2, 16), (16, 16), (16, 16)], torch.float32, device)
    assert check(lambda x, y, w, v: x @ w + y @ v + x, inputs) == (2, [])


def test_under_autocast_weights_are_read_in_fp32(device):
    def function(x, gain, w):
        narrow = torch.float16 if x.dtype == torch.float32 else x.dtype
        return F.linear(rms(x, gain).to(narrow), w.to(narrow))

    assert check(function, signed([(2, 1, 24), (24,), (16, 24)], torch.float32, device)) == (1, [])


@pytest.mark.parametrize(("rows", "place"), [(1, 2), (2, 0), (2, 1), (2, 5)])
def test_infinities_reach_what_they_reach_in_eager(device, rows, place):
    inputs = signed(layer_shapes(rows, 20, 17, 16), torch.float32, device)
    inputs[place].view(-1)[-1] = torch.inf
    check(lambda *tensors: torch.cat([*layer(*tensors), tensors[0]], -1), inputs)


def test_many_rows_and_rows_that_vary_are_left_alone():
    assert edit_for(few_rows, [describe(trace(torch.mm, signed([(17, 16), (16, 16)], torch.float32, "cpu")))]) is None
    assert edit_for(few_rows, [describe(traced(torch.mm, [("batch", 16), (16, 16)], "cpu", batch=3))]) is None


@pytest.mark.parametrize(
    ("function", "early"),
    [
        pytest.param(lambda x, w, v: x.sin() @ w, [True], id="held"),
        pytest.param(lambda x, w, v: x @ w, [False], id="the call's first kernel"),
        pytest.param(lambda x, w, v: x.sin() @ w.cos(), [False], id="computed"),
        pytest.param(lambda x, w, v: (x.sin() @ w, x.cos() @ v.cos()), [False] * 2, id="the same pattern"),
        pytest.param(lambda x, w, v: (x.sin() @ w, w.mul_(2))[0], [False], id="written"),
    ],
)
def test_only_weights_that_no_kernel_can_be_writing_are_loaded_before_the_wait(function, early):
    module = trace(function, signed([(1, 16), (16, 16), (16, 16)], torch.float32, "cpu"))
    for node in module.graph.find_nodes(op="placeholder")[1:]:
        node.meta["weight"] = True
    graph = describe(module)
    assert [site.constants["early"] for site in edit_for(few_rows, [graph]).sites_in(graph)] == early


def test_a_traced_launch_overlaps_nothing(device, monkeypatch):
    x, weight = signed([(1, 16), (16, 16)], torch.float32, device)
    inputs = [x, weight.T]  # for which a GPU has no tiles to choose among
    edit = edit_for(few_rows, [graph := describe(trace(torch.mm, inputs))])
    monkeypatch.setattr(load_source(edit.source), "_overlapping", lambda _: {"DEPENDENT": True, "launch_pdl": True})
    with launches_traced(Configurations({})):
        traced_call = make_fx(replacement(edit, *edit.sites_in(graph)), tracing_mode="fake")(*inputs)
    assert_close(traced_call(*inputs)[0], torch.mm(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(1, 2048, 8192, 512), (8, 2048, 8192, 512), (13, 896, 4864, 131)])
def test_every_tile_at_real_sizes(sizes, dtype, tile):
    assert check(layer, signed(layer_shapes(*sizes), dtype, "cuda"), tile=tile) == (3, [])
