import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.convolutions import LAYERS
from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.compiler.precision import round_to_tf32
from kernelopt.rules.algebra import pool_through_layer, sum_through_convolution
from kernelopt.rules.fusion import depthwise_convolution, implicit_gemm_convolution
from kernelopt.verify.static import objection
from tests.rules.contexts import GPU, call, context
from tests.rules.measured import on_gpu
from tests.rules.rewrites import signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def proposed(rule, module, ms=1.0, device="cuda", hardware=GPU, neighbours=(), **setting):
    """What the rule proposes if the graph lies on this device and each convolution takes `ms`."""
    graph, replace = describe(module), msgspec.structs.replace
    ops = tuple(replace(op, type=replace(op.type, device=device)) if op.type else op for op in graph.ops)
    calls = [
        call("convolution", ms, arguments=(graph.operand(op, "input").type, graph.operand(op, "weight").type))
        for op in graph.of_kind("convolution")
    ]
    calls = [*neighbours, *calls, *neighbours]
    return list(rule.propose(context([replace(graph, ops=ops)], calls, hardware=hardware, **setting)))


def check(rule, function, inputs, **tolerances):
    """Apply the edit, compare with float64, and give the kinds of the ATen ops that are left."""
    module = trace(function, inputs)
    # Slow memory makes fusion pay even on tiny tensors.
    (proposal,) = proposed(rule, module, hardware=msgspec.structs.replace(GPU, bytes_per_ms=1e5))
    assert objection(proposal.edit, "replace") is None
    apply_edit(module, proposal.edit, proposal.edit.sites_in(on_gpu(describe(module))))
    exact = function(*(value.double().cpu() for value in inputs))
    tolerances = {"rtol": 1e-4, "atol": 1e-4} | tolerances
    assert_close(module(*inputs), exact, check_dtype=False, check_device=False, equal_nan=True, **tolerances)
    return [op.kind for op in describe(module).ops if op.target.startswith("aten.")]


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shapes: [round_to_tf32(torch.randn(shape, generator=generator)).to(device) for shape in shapes]


POINTWISE = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.hardsigmoid, F.hardswish, F.silu, F.mish, F.softplus),
    *(torch.sigmoid, torch.tanh, torch.neg, torch.abs),
    lambda y: F.gelu(y.clamp(-1e4, 1e4)),  # torch's own answers for infinities differ between its code paths
    lambda y: F.gelu(y.clamp(min=-1e4), approximate="tanh"),
    lambda y: F.softplus(y, beta=-2, threshold=5),
    lambda y: F.softplus(y).tanh(),
    lambda y: F.softplus(y, beta=2).tanh(),
    lambda y: F.softplus(y, threshold=0.1).tanh(),
    lambda y: (z := F.softplus(-y)).tanh() + z,
    lambda y: y.clamp_max(9).exp(),
    lambda y: (1 - y).clamp_min(-torch.inf).sub(2, alpha=3) / 7,
    lambda y: torch.maximum(y, y * 0.5).clone(),
]


def test_every_pointwise_op_matches_torch_from_tiny_values_to_infinities(device):
    sizes = torch.cat([torch.logspace(-8, 3, 50), torch.tensor([0, 0.34, 0.36, 0.54, 0.56, torch.inf, torch.nan])])
    x, ones = torch.stack([sizes, -sizes])[None].to(device), torch.ones(2, 1, 1, device=device)

    def function(x, weight):
        return [op(F.conv1d(x, weight, groups=2)) for op in POINTWISE]

    assert check(depthwise_convolution, function, [x, ones], rtol=2e-6, atol=3e-7) == []


def test_tanh_keeps_its_relative_accuracy_near_zero(device):
    inputs = [torch.logspace(-20, 1, 110, device=device).view(1, 2, -1), torch.ones(2, 1, 1, device=device)]
    check(depthwise_convolution, lambda x, w: F.conv1d(x, w, groups=2).tanh(), inputs, rtol=1e-6, atol=0)


def test_a_depthwise_convolution_takes_in_batch_norm_and_tensors_for_each_channel(normal):
    def function(x, weight, bias, mean, root, gain, shift):
        y = F.batch_norm(F.conv2d(x, weight, bias, padding=1, groups=3), mean, root * root, gain, bias)
        return F.prelu(y * torch.sigmoid(y), gain) + shift

    inputs = normal((2, 3, 3, 7), (3, 1, 2, 3), *[(3,)] * 4, ())
    assert check(depthwise_convolution, function, inputs) == ["mul", "view"]


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        pytest.param(lambda y, c: F.max_pool2d(F.leaky_relu(y) * c, 2), [], id="max pool"),
        pytest.param(lambda y, c: F.avg_pool2d(y, (3, 2)).tanh(), ["tanh"], id="average pool"),
        pytest.param(lambda y, c: y.min(-2)[0], [], id="minimum over rows"),
        pytest.param(lambda y, c: (y - c).sum(1), [], id="sum over channels"),
        pytest.param(lambda y, c: (y * 30).logsumexp(1, keepdim=True), [], id="logsumexp over channels"),
        pytest.param(lambda y, c: (y * 30).softmax(1), [], id="softmax over channels"),
        pytest.param(lambda y, c: y.log_softmax(-y.ndim + 1), [], id="log-softmax over channels"),
        pytest.param(lambda y, c: y.softmax(2), ["_softmax"], id="softmax over rows"),
        pytest.param(lambda y, c: y.logsumexp(2), ["logsumexp"], id="logsumexp over rows"),
        pytest.param(lambda y, c: F.avg_pool2d(y, 2, stride=1), ["avg_pool2d"], id="overlapping windows"),
        pytest.param(lambda y, c: F.avg_pool2d(y, 2, ceil_mode=True), ["avg_pool2d"], id="partial windows"),
        pytest.param(lambda y, c: F.avg_pool2d(y, 2, padding=1), ["avg_pool2d"], id="padded pool"),
        pytest.param(lambda y, c: y.max(2)[1], ["max"], id="indices"),
        pytest.param(lambda y, c: y + c.flatten(), ["view", "add"], id="a value for each column"),
        pytest.param(lambda y, c: (y.relu(), y), ["relu"], id="second reader"),
        pytest.param(lambda y, c: y.div(64, rounding_mode="floor"), ["div"], id="rounded division"),
        pytest.param(lambda y, c: y - y.mean((0, 2, 3), keepdim=True), ["mean", "sub"], id="own mean"),
    ],
)
def test_what_follows_a_convolution_is_fused_only_where_that_is_exact(normal, tail, left):
    inputs = normal((2, 3, 8, 7), (5, 3, 2, 3), (5,), (5, 1, 1))
    assert check(implicit_gemm_convolution, lambda x, w, b, c: tail(F.conv2d(x, w, b), c), inputs) == left


def test_one_edit_replaces_a_transposed_convolution_and_the_one_that_reads_it(normal):
    def function(x, first, second):
        return F.conv1d(F.conv_transpose1d(x, first, stride=2, output_padding=1).relu(), second, padding=1)

    inputs = normal((2, 3, 9), (3, 4, 3), (2, 4, 3))
    assert check(implicit_gemm_convolution, function, inputs) == []


def convolved(x, filters, groups=1, dtype=torch.float32):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in (x, filters)]
    return trace(lambda x, weight: F.conv2d(x, weight, groups=groups), inputs)


@pytest.mark.parametrize(
    ("rule", "other", "filters", "groups", "fast_ms"),
    [
        (depthwise_convolution, implicit_gemm_convolution, (256, 1, 3, 3), 256, 0.15),
        (implicit_gemm_convolution, depthwise_convolution, (256, 256, 3, 3), 1, 1.0),
    ],
)
def test_the_rules_leave_alone_what_they_cannot_speed_up(rule, other, filters, groups, fast_ms):
    shape = (64, 256, 56, 56)
    module = convolved(shape, filters, groups)
    assert 0 < proposed(rule, module, ms=10)[0].saving_ms < 10
    assert proposed(rule, module, ms=fast_ms) == []
    assert proposed(rule, module, ms=10, device="cpu") == []
    assert proposed(other, module, ms=10) == []
    assert proposed(rule, convolved(shape, filters, groups, torch.float64), ms=10) == []


@pytest.mark.parametrize(
    ("dtype", "setting", "expected"),
    [
        (torch.float32, {}, ["fma", "fma"]),
        (torch.float32, {"tf32": ["convolution_1"]}, ["fma", "tf32"]),
        (torch.float32, {"precision": "tf32"}, ["tf32", "tf32"]),
        (torch.float16, {}, ["tf32", "tf32"]),
    ],
)
def test_tf32_is_used_only_where_stock_used_it_or_the_user_allows_it(dtype, setting, expected):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((8, 3, 64, 64), (3, 3, 3, 3))]
    module = trace(lambda x, weight: F.conv2d(F.conv2d(x, weight), weight), inputs)
    (proposal,) = proposed(implicit_gemm_convolution, module, **setting)
    assert [pattern.constants["arithmetic"] for pattern in proposal.edit.patterns] == expected


H100 = msgspec.structs.replace(GPU, bytes_per_ms=3.15e9, flops_per_ms={"float32": 5.2e10, "tf32": 4e11, "half": 7.6e11})


def benchmarked(name):
    layer = LAYERS[name]
    return trace(layer.stock, [torch.empty(shape, device="meta") for shape in (layer.x, layer.filters)])


@pytest.mark.parametrize("hardware", [GPU, H100], ids=["round figures", "H100"])
@pytest.mark.parametrize(
    ("name", "cudnn_ms", "kernel_ms"),
    [("2/27", 9.81, 2.02), ("1/54", 1.83, 0.879), ("2/24", 0.69, 0.272), ("3/4a", 0.418, 0.096), ("3/4b", 0.176, 0.1)],
)
def test_fp32_layers_that_won_on_an_h100_are_proposed_with_room_to_spare(name, cudnn_ms, kernel_ms, hardware):
    module = benchmarked(name)
    (proposal,) = proposed(implicit_gemm_convolution, module, ms=cudnn_ms, hardware=hardware)
    assert proposal.edit.patterns[0].constants["arithmetic"] == (
        "three_tf32" if LAYERS[name].filters[0] > 16 else "fma"
    )
    assert proposal.saving_ms >= 0.9 * (cudnn_ms - kernel_ms)
    assert proposed(implicit_gemm_convolution, module, ms=0.7 * cudnn_ms, hardware=hardware)


def test_a_layer_that_won_on_an_h100_only_as_tf32_is_proposed_only_as_tf32():
    module = benchmarked("3x3")
    assert proposed(implicit_gemm_convolution, module, ms=0.376, hardware=H100, tf32=["convolution"])
    assert not proposed(implicit_gemm_convolution, module, ms=0.376, hardware=H100)


def test_fp32_accuracy_must_pay_for_its_three_products():
    module = convolved((64, 256, 56, 56), (256, 256, 3, 3))
    assert proposed(implicit_gemm_convolution, module, ms=2.0, tf32=["convolution"])
    assert not proposed(implicit_gemm_convolution, module, ms=2.0)


@pytest.mark.parametrize("tf32", [[], ["convolution"]])
@pytest.mark.parametrize(
    ("size", "taps", "function"),
    [
        (64, (3, 5, 5), F.conv_transpose3d),
        (32, (5, 5, 5), lambda x, w: F.max_pool3d(F.conv_transpose3d(x, w, stride=2, padding=2), 2)),
    ],
)
def test_a_transposed_volume_that_cudnn_runs_slowly_is_replaced(size, taps, function, tf32):
    inputs = [torch.empty(shape, device="meta") for shape in ((16, 32, size, size, size), (32, 64, *taps))]
    (proposal,) = proposed(implicit_gemm_convolution, trace(function, inputs), ms=35, tf32=tf32)
    if size == 64 and not tf32:  # its three TF32 products take 15 ms at the device's very peak
        assert proposal.saving_ms == pytest.approx(10.9, abs=0.5)
    else:
        assert proposal.saving_ms > 20


@pytest.mark.parametrize(
    ("rule", "tail"),
    [(pool_through_layer, lambda y: F.avg_pool2d(y, 2)), (sum_through_convolution, lambda y: y.sum(2))],
)
@pytest.mark.parametrize(("tf32", "library"), [([], "ieee_fp32"), (["convolution"], "aten")])
def test_algebra_keeps_a_plain_fp32_convolution_off_tf32(rule, tail, tf32, library, device):
    def function(x, weight, bias):
        return tail(F.conv2d(x, weight, bias, padding=1))

    inputs = signed((4, 32, 16, 16), (32, 32, 3, 3), (32,), device=device)
    module = trace(function, inputs)
    (proposal,) = proposed(rule, module, ms=100, tf32=tf32)
    assert objection(proposal.edit, "replace") is None
    apply_edit(module, proposal.edit, proposal.edit.sites_in(on_gpu(describe(module))))
    assert [op.target for op in describe(module).of_kind("convolution")] == [f"{library}.convolution.default"]
    assert proposed(implicit_gemm_convolution, module)
    exact = function(*(value.double() for value in inputs))
    run = torch.compile(module) if device == "cuda" else module
    assert (run(*inputs) - exact).abs().max() < (2e-3 if tf32 else 1e-5) * exact.abs().max()


@pytest.mark.parametrize(("tf32", "kind"), [([], "convolution"), (["convolution"], "bmm")])
def test_pooled_patches_are_multiplied_only_where_stock_used_tf32(tf32, kind):
    module = trace(lambda x, w: F.avg_pool2d(F.conv2d(x, w), 4), signed((4, 32, 18, 18), (32, 32, 3, 3)))
    (proposal,) = proposed(pool_through_layer, module, ms=100, tf32=tf32)
    apply_edit(module, proposal.edit, proposal.edit.sites_in(on_gpu(describe(module))))
    assert [op.kind for op in describe(module).of_kind("bmm", "convolution")] == [kind]


@pytest.mark.parametrize(("source", "fires"), [("aten.convolution", True), ("aten.cat", False)])
def test_only_a_convolutions_own_layout_copies_count_as_its_time(source, fires):
    copy = msgspec.structs.replace(call("copy", 0.15, "triton"), source_ops=(source,))
    module = convolved((64, 256, 56, 56), (256, 1, 3, 3), 256)
    assert bool(proposed(depthwise_convolution, module, ms=0.15, neighbours=[copy])) == fires
