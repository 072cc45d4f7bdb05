"""The rules that run products in groups. The interpreter cannot multiply bf16, so fp16 stands for it."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.fusion import narrow_products, two_term_groups, two_term_matmul
from kernelopt.verify.static import objection
from tests.compiler import traced_cases
from tests.kernels.product_cases import AMPERE, SLOW, autocast_shapes, block, block_shapes, exported, under_autocast
from tests.kernels.variants import variants
from tests.rules.contexts import GPU, context
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

RULES = {torch.float16: narrow_products, torch.bfloat16: narrow_products, torch.float32: two_term_groups}
both_rules = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
HAS_TMA = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9
MOVES = ("t", "view", "expand", "_unsafe_view", "permute", "clone", "transpose", "unsqueeze")


def proposed(rule, module, hardware=AMPERE):
    return list(rule.propose(context([on_gpu(describe(module))], hardware=hardware)))


def edited(rule, module, tile=None):
    """Applies the first proposal, with TMA if a tile is named. Gives the number of sites, and the ops that are left."""
    if tile and not HAS_TMA:
        pytest.skip("needs compute capability 9")
    edit = proposed(rule, module, SLOW if tile else AMPERE)[0].edit
    assert objection(edit, "replace") is None
    sites = edit.sites_in(on_gpu(describe(module)))
    if tile:
        sites = [replace(s, constants=s.constants | {"tile": tile}) if "tile" in s.constants else s for s in sites]
    apply_edit(module, edit, sites)
    return len(sites), [op.kind for op in describe(module).ops if op.target[:5] == "aten." and op.kind not in MOVES]


def signed(shapes, dtype, device):
    return [(torch.randn(shape, device=device) / (4 if len(shape) == 2 else 1)).to(dtype) for shape in shapes]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_as_accurate(module, function, inputs):
    """Within a few times eager's error against float64, with eager's layout, NaNs and infinities."""
    results = module(*inputs), function(*inputs), function(*(value.double() for value in inputs))
    for ours, eager, truth in zip(*map(listed, results), strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (eager.shape, eager.stride(), eager.dtype)
        finite = eager.isfinite()
        assert_close(ours[~finite], eager[~finite], equal_nan=True)
        error, reference = ((each.double() - truth)[finite].abs().max() for each in (ours, eager))
        assert error <= max(3 * reference, 1e-6 * truth[finite].abs().max())


def check(function, shapes, dtype, device, tile=None):
    inputs = signed(shapes, dtype, device)
    module = trace(function, inputs)
    found = edited(RULES[dtype], module, tile)
    assert_as_accurate(module, function, inputs)
    return found


@pytest.mark.parametrize(
    ("dtype", "tile", "left"),
    [
        (torch.float16, None, ["add", "native_layer_norm"]),
        (torch.float16, "wide", ["add", "native_layer_norm"]),
        (torch.float32, None, []),
        (torch.float32, "tall", []),
    ],
)
def test_a_block_becomes_three_calls(device, dtype, tile, left):
    assert check(block, block_shapes(3, 45, 80, 144, 16), dtype, device, tile) == (3, left)


@pytest.mark.parametrize(("depth", "tile"), [(20, "shallow"), (64, "shallow"), (65, "paired")])
def test_products_of_one_step_give_each_tile_a_program(device, depth, tile):
    shapes = block_shapes(3, 45, depth, 144, 16)
    patterns = proposed(two_term_groups, trace(block, signed(shapes, torch.float32, device)))[0].edit.patterns
    assert sorted(each.constants["tile"] for each in patterns) == sorted([tile, tile, "paired"])
    assert check(block, shapes, torch.float32, device) == (3, [])


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


ACTIVATIONS = [F.silu, F.gelu, tanh_gelu, lambda x: x * torch.sigmoid(1.702 * x), lambda x: x.relu() ** 2]
GATES = [
    lambda x, w, b: (F.linear(x, w[0], b[0]), F.linear(x, w[1])),
    lambda x, w, b: (x @ w[0].T + b[0], x @ w[1].T)[::-1],
    lambda x, w, b: F.linear(x, w.flatten(0, 1), b.flatten()).chunk(2, -1)[::-1],
    lambda x, w, b: (x @ w.view(w.shape[2], -1)).split([len(w[0])] * 2, -1),
    lambda x, w, b: ((y := F.linear(x, w.flatten(0, 1), b.flatten()))[..., : len(w[0])], y[..., len(w[0]) :]),
    lambda x, w, b: [torch.einsum("...d,fd->...f", x, w[0]) + b[0], torch.einsum("...d,fd->...f", x, w[1])],
]


@both_rules
@pytest.mark.parametrize("seed", range(len(GATES)))
def test_a_gate_in_any_spelling_becomes_one_call(device, dtype, seed):
    draw = random.Random(seed)
    unit = 16 if dtype == torch.float16 else 1
    depth, width = (unit * draw.randint(1, 80 // unit) for _ in range(2))
    leading, activation = draw.choice([(67,), (2, 33), (2, 5, 7)]), draw.sample(ACTIVATIONS, 5)[seed % 5]

    def function(x, w, b):
        gate, up = GATES[seed](x, w / 4, b) if seed == 3 else GATES[seed](x, w, b)
        return activation(gate) * up

    shapes = [(*leading, depth), (2, width, depth), (2, width)]
    sites, left = check(function, shapes, dtype, device, "paired" if seed % 2 else None)
    assert (sites, set(left) - {"select", "div"}) == (1, set())


@both_rules
def test_a_residual_is_added_through_a_permute(device, dtype):
    def function(x, w, b, gain, image):
        return image.permute(0, 3, 1, 2) + (gain * (x @ w.T + b)).permute(0, 3, 1, 2)

    assert check(function, [(2, 6, 6, 32), (16, 32), (16,), (16,), (2, 6, 6, 16)], dtype, device) == (1, [])


@both_rules
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bijl,lk->bijk", [(2, 5, 7, 32), (32, 48)]),
        ("bsd,fd->bsf", [(3, 23, 32), (48, 32)]),
        ("bsd,dhk->bshk", [(3, 23, 32), (32, 3, 16)]),
        ("bshk,hkd->bsd", [(3, 23, 2, 16), (2, 16, 48)]),
    ],
)
def test_einsum_with_one_weight_is_a_product_like_any_other(device, dtype, equation, shapes):
    def function(x, w, other):
        return torch.einsum(equation, x, w), torch.einsum(equation, x, other)

    assert check(function, [*shapes, shapes[1]], dtype, device) == (1, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w, v: F.silu(x @ w) * (y @ v),
        lambda x, y, w, v: (F.silu(x @ w) * torch.einsum("bsd,df->bsf", x, v).tanh()).relu(),
        lambda x, y, w, v: (x @ w + (y @ v).relu()) @ w.T + y,
    ],
)
def test_products_whose_epilogues_would_meet_are_all_replaced(device, function):
    _, left = check(function, [(2, 35, 32), (2, 35, 32), (32, 48), (32, 48)], torch.float32, device)
    assert {"mm", "bmm"}.isdisjoint(left)


def test_a_batch_with_a_weight_each_is_no_group():
    assert not proposed(two_term_groups, trace(torch.bmm, [torch.empty(2, 70, 32), torch.empty(2, 32, 32)]))


@both_rules
@pytest.mark.parametrize(
    ("rows", "turned", "is_fused"),
    [((70,), False, True), ((2, 6, 6), True, True), ((3, 32), False, False)],
    ids=["matrix", "image", "of the places, as many as the columns"],
)
def test_a_batch_norm_of_the_columns_joins_the_epilogue(device, dtype, rows, turned, is_fused):
    def function(x, w, mean, variance, gain):
        y = F.linear(x, w)
        return F.batch_norm(y.permute(0, 3, 1, 2) if turned else y, mean, variance, gain, mean).relu(), x @ w

    inputs = signed([(*rows, 32), (32, 32), (32,), (32,), (32,)], dtype, device)
    inputs[3] = inputs[3].abs() + 0.5
    module = trace(function, inputs)
    if proposed(RULES[dtype], module):
        edited(RULES[dtype], module)
    assert any("batch_norm" in op.kind for op in describe(module).ops) != is_fused
    assert_as_accurate(module, function, inputs)


@both_rules
def test_a_detached_copy_does_not_end_the_epilogue(device, dtype):
    def function(x, w):
        y = F.linear(x, w)
        return y.clone().detach() + y * 0.5

    assert check(function, [(70, 32), (16, 32)], dtype, device) == (1, [])


def rms(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize(
    ("norm", "is_fused"),
    [
        (rms, True),
        (lambda x, gain: torch.rsqrt((x * x).mean(2, keepdim=True) + 1e-3) * x, True),
        (lambda x, gain: F.rms_norm(x, gain.shape, gain), True),
        (lambda x, gain: F.layer_norm(x, gain.shape), True),
        (lambda x, gain: F.layer_norm(x, x.shape[1:]), False),
        (lambda x, gain: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), False),
        (lambda x, gain: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), False),
        (lambda x, gain: rms(x, gain[:, None]), False),
        (lambda x, gain: rms(x.sin(), gain), False),
    ],
)
def test_only_a_norm_of_stored_rows_joins_the_split(device, norm, is_fused):
    def function(x, gain, w):
        return norm(x, gain) @ w

    shapes = [(2, 33, 33), (33,), (33, 5)]
    if is_fused:
        assert check(function, shapes, torch.float32, device) == (1, [])
    else:
        (proposal,) = proposed(two_term_groups, trace(function, signed(shapes, torch.float32, device)))
        assert [op.kind for op in proposal.edit.patterns[0].ops] == ["mm"]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, y, w, v: x @ w, id="a lone product"),
        pytest.param(lambda x, y, w, v: (x @ w, y @ v), id="other inputs"),
        pytest.param(lambda x, y, w, v: (x @ w + y).softmax(-1), id="free in the reader's kernel"),
        pytest.param(lambda x, y, w, v: x @ (x @ w), id="a weight that depends on a result"),
        pytest.param(lambda x, y, w, v: x @ w + y.T, id="a residual in another layout"),
        pytest.param(lambda x, y, w, v: x @ w * y[:, :1], id="a factor for each row"),
        pytest.param(lambda x, y, w, v: (x @ w) ** 0.5, id="another power"),
        pytest.param(lambda x, y, w, v: (x @ w).relu().float(), id="a wider result"),
        pytest.param(lambda x, y, w, v: (z := x @ w)[:32].relu() * z[32:], id="halves of the rows"),
        pytest.param(lambda x, y, w, v: (z := x @ w)[:, ::2].relu() * z[:, 1::2], id="alternate columns"),
        pytest.param(lambda x, y, w, v: ((z := x @ w)[:, :32].relu() * z[:, 32:], z), id="a third reader"),
        pytest.param(lambda x, y, w, v: (x[:4] @ w).relu(), id="few rows"),
    ],
)
def test_16_bit_products_that_would_spare_nothing_or_be_wrong_stay_with_cublas(function):
    assert proposed(narrow_products, trace(function, signed([(64, 64)] * 4, torch.float16, "cpu"))) == []


def test_under_autocast_a_group_casts_for_itself_and_other_weights_are_cast_together(device):
    inputs = signed(autocast_shapes(2, 35, 48, 80, 16), torch.float32, device)
    module = trace(under_autocast, inputs)
    assert [each.edit.name for each in proposed(narrow_products, module)][1:] == ["weights cast together"]
    assert edited(narrow_products, module, "wide") == (2, ["addmm"])
    for _ in range(3):  # the last from tapes
        inputs[1].neg_()
        assert_close(module(*inputs), under_autocast(*inputs), rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize(
    ("rule", "depth", "tile"),
    [(narrow_products, 32, "paired"), (two_term_groups, 80, "paired"), (two_term_groups, 32, None)],
)
def test_one_set_of_kernels_serves_a_range_and_new_sizes_come_from_a_tape(device, rule, depth, tile):
    def normed(x, q, k, bias, lone, lone_bias):
        x = F.layer_norm(x, lone_bias.shape, lone_bias)
        return F.linear(x, q, bias).relu(), F.linear(x, k), x

    function = under_autocast if rule is narrow_products else normed
    shapes = autocast_shapes("batch", "length", depth, 48, 16)
    module = traced(function, shapes, device, batch=3, length=29)
    source = load_source(proposed(rule, module, SLOW)[0].edit.source)
    edited(rule, module, tile)
    with variants() as seen, mock.patch.object(source, "_shaped", wraps=source._shaped) as python:
        for batch, length in ((2, 3), (2, 3), (2, 8), (1, 1), (3, 23)):
            python.reset_mock()
            inputs = drawn(shapes, device, {"batch": batch, "length": length})
            assert_close(module(*inputs), function(*inputs), rtol=1e-2, atol=0.2 if rule is narrow_products else 1e-4)
    assert not python.called
    assert len({(name, arguments) for name, arguments, _ in seen}) == 3


@both_rules
@pytest.mark.parametrize("place", range(3))
def test_infinities_and_nans_reach_what_they_reach_in_eager(device, dtype, place):
    def function(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    inputs = signed([(70, 16), (16, 80), (16, 80)], dtype, device)
    inputs[place][-1, -1], inputs[place][2, 3] = torch.inf, torch.nan
    module = trace(function, inputs)
    edited(RULES[dtype], module)
    assert_as_accurate(module, function, inputs)


def outlier_that_meets_zeros(x, gain, w):
    gain[0], w[0] = 1e14, 0


def outlier_among_the_weights(x, gain, w):
    gain[0], w[0] = 0, 1e14


def scaled_lines(x, gain, w):
    x[::2] *= 1e-30
    w[:, ::2] *= 1e30


@pytest.mark.parametrize("widen", [outlier_that_meets_zeros, outlier_among_the_weights, scaled_lines])
@pytest.mark.parametrize("norm", [rms, torch.mul])
def test_fp32_data_too_wide_for_the_split_keeps_its_accuracy_element_by_element(device, norm, widen):
    inputs = x, gain, w = signed([(66, 20), (20,), (20, 6)], torch.float32, device)
    widen(*inputs)
    module = trace(lambda x, gain, w: norm(x, gain) @ w, inputs)
    edited(two_term_groups, module)
    rows = norm(x.double(), gain.double())
    assert ((module(*inputs) - rows @ w.double()).abs() <= 1e-6 * (rows.abs() @ w.double().abs())).all()


def test_fp32_repairs_reach_the_end_of_long_lines_wide_results_and_many_rows(device):
    for shapes in ([(64, 300), (300, 20)], [(64, 2), (2, 1030)], [(330, 2), (2, 3)]):
        a, b = signed(shapes, torch.float32, device)
        (a if len(a) > 64 else b)[-1, -1] = torch.inf
        module = trace(torch.mm, [a, b])
        edited(two_term_groups, module)
        assert_as_accurate(module, torch.mm, [a, b])


def test_gelu_is_within_rounding_over_its_whole_range(device):
    x = torch.linspace(-12, 12, 64 * 16, device=device).view(64, 16)
    x[0], x[-1] = -1e6, 1e6
    inputs = [x, torch.eye(16, device=device)]
    module = trace(lambda x, w: F.gelu(x @ w), inputs)
    assert edited(two_term_groups, module) == (1, [])
    assert ((module(*inputs) - F.gelu(x.double())).abs() <= 4e-7 * x.abs()).all()


def test_fp32_products_that_no_group_takes_run_as_before_in_the_same_edit(device):
    def function(x, w, a):
        return x @ w, (a @ a).triu()

    assert check(function, [(64, 8), (8, 8), (2, 9, 9)], torch.float32, device) == (2, [])


def test_groups_are_tried_before_the_lone_products_which_stay_on_offer():
    module = trace(block, [torch.empty(shape, device="meta") for shape in block_shapes(32, 256, 768, 3072, 768)])
    (groups,), lone = (proposed(rule, module, GPU) for rule in (two_term_groups, two_term_matmul))
    assert len(lone) == 3
    assert groups.saving_ms > max(each.saving_ms for each in lone)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_one_trace_of_the_launches_serves_other_sizes(device, dtype):
    case = exported(dtype, HAS_TMA)
    graph, broken = traced_cases.traced(case, device)
    assert broken is None
    torch.manual_seed(0)
    expected = case(lambda *shape: torch.randn(shape, device=device), 2, 9)[1]()
    torch.manual_seed(0)
    assert_close(graph(2, 9), expected, check_dtype=False, rtol=1e-2, atol=3e-2 if dtype == "float16" else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4, 1024, 896, 4864, 128), (7, 197, 80, 336, 48)])
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        *((torch.bfloat16, tile) for tile in (None, "wide", "paired")),
        *((torch.float32, tile) for tile in (None, "tall", "paired")),
    ],
)
def test_every_tile_at_real_sizes(dtype, tile, sizes):
    inputs = signed(block_shapes(*sizes), dtype, "cuda")
    module = trace(block, inputs)
    assert edited(RULES[dtype], module, tile)[0] == 3
    for _ in range(3):
        assert_as_accurate(module, block, inputs)
