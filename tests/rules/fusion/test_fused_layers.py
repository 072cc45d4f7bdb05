import ast
import random
from collections import Counter

import msgspec
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit, replacement
from kernelopt.compiler.hand_over import handed_over
from kernelopt.compiler.instrumented import InstrumentedBackend
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.rules.fusion import fused_layers
from kernelopt.rules.proposal import kernel_source, whole_source
from kernelopt.runtime.cuda_graph import CudaGraphs
from kernelopt.verify.static import objection
from tests.compiler import traced_cases
from tests.kernels.variants import variants
from tests.rules.contexts import GPU
from tests.rules.fusion.test_convolutions import proposed
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
HAS_TMA = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9
# Slow arithmetic makes shifted rows pay even on tiny tensors.
SHIFTING = replace(GPU, flops_per_ms={"float32": 1e9, "tf32": 1e6, "half": 1e12}, multiprocessors=1)
GATHERING = replace(GPU, capability=(8, 0))
HOPPER = SHIFTING if HAS_TMA else GATHERING


def edited(module, hardware=HOPPER, **setting):
    """Applies the edit, and gives its sites and the kinds of the ATen ops that are left."""
    (proposal,) = proposed(fused_layers, module, hardware=hardware, **setting)
    assert objection(proposal.edit, "replace") is None
    sites = handed_over(module, proposal.edit.sites_in(on_gpu(describe(module))))
    apply_edit(module, proposal.edit, sites)
    return sites, [op.kind for op in describe(module).ops if op.target.startswith("aten.")]


def check(function, inputs, tolerance=2e-5, **setting):
    module = trace(function, inputs)
    strides = describe(module).ops[-2].tensor.strides
    found = edited(module, **setting)
    exact = function(*(value.double().cpu() for value in inputs))
    for _ in range(1 + 2 * inputs[0].is_cuda):  # the third call runs from a tape
        result = module(*inputs)
        assert_close(result.cpu().double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())
    assert all(size == 1 or a == b for size, a, b in zip(result.shape, result.stride(), strides, strict=True))
    return found


def normal(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def inverted_residual(x, first, wide, deep, narrow, gain):
    x = F.max_pool2d(F.conv2d(x, first, padding=2, dilation=2).relu(), 3, 2, 1)
    y = F.relu6(F.conv2d(F.conv2d(x, wide).tanh(), deep, padding=1, groups=24))
    return (x + F.batch_norm(F.conv2d(y, narrow), gain, gain * gain + 1, gain, gain)).relu()


NETWORK = [(2, 3, 6, 5), (16, 3, 3, 3), (24, 16, 1, 1), (24, 1, 3, 3), (16, 24, 1, 1), (16,)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)])
def test_layers_hand_their_results_over_channels_last(dtype, tolerance, device):
    sites, left = check(inverted_residual, normal(device, *NETWORK, dtype=dtype), tolerance)
    assert left == ["mul", "add"]
    assert [(site.constants["layers"][0]["kind"], site.constants["layout"]) for site in sites] == [
        *[(kind, "channels_last") for kind in ("narrow", "windows", "gathered", "windows")],
        ("gathered", "either"),
    ]


def test_a_result_that_another_op_reads_keeps_its_layout(device):
    def function(x, weight):
        y = F.conv2d(x, weight).relu()
        return F.conv2d(y, weight).view(-1).cumsum(0) + y.view(-1).sin()

    sites, _ = check(function, normal(device, (2, 16, 3, 3), (16, 16, 1, 1)))
    assert [site.constants["layout"] for site in sites] == ["either", "either"]


NORMS = [
    lambda y, c: F.instance_norm(y) / 2,
    lambda y, c: F.instance_norm(y, weight=c, bias=c, eps=0.1).relu(),
    lambda y, c: F.silu(F.group_norm(y, 2, c, c)),
    lambda y, c: F.group_norm(y + 100, 1),
    lambda y, c: F.gelu(y).mean(tuple(range(2, y.ndim))),
    lambda y, c: F.adaptive_avg_pool2d(y.relu(), 1) if y.ndim == 4 else y.mean(-1, keepdim=True),
]


@pytest.mark.parametrize("seed", range(12))
def test_any_spelling_of_a_layer_is_one_call(seed, device):
    draw, rank, has_norm = random.Random(seed), 1 if seed % 5 == 4 else 2, seed % 2
    transposed, stride = draw.choice([(False, 1), (True, 1), (False, 1 if has_norm else 2)])
    sizes = ([[260], [18, 18]] if has_norm else [[9], [5, 7]])[rank - 1]
    geometry = {"stride": stride, "padding": draw.randint(0, 1), "dilation": 1 if has_norm else draw.randint(1, 2)}
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    filters = (*((17, 6) if transposed else (6, 17)), *[1, 2][-rank:])
    x, weight, c = normal(device, (2, *sizes, 17), filters, (6,))
    x = draw.choice([x.movedim(-1, 1), x.movedim(-1, 1).contiguous()])
    shape = convolve(x, weight, **geometry).shape
    (other,) = normal(device, draw.choice([shape, (*shape[:2], *[1] * rank)]))
    join = draw.choice([lambda y, r: y + r, lambda y, r: (r + y * 0.5).abs(), lambda y, r: y])

    def function(x, weight, c, other):
        y = join(convolve(x, weight, c, **geometry), other)
        return NORMS[seed // 2](y, c) if has_norm else y

    sites, left = check(function, [x, weight, c, other], hardware=draw.choice([HOPPER, GATHERING]))
    assert len(sites) == 1
    assert set(left) <= {"repeat", "as_strided"}


def branches(x, first, one, three, join=lambda *parts: torch.cat(parts, 1)):
    x = F.conv2d(x, first)
    return join(F.conv2d(x, one).relu(), F.max_pool2d(x, 3, 1, 1), F.conv2d(x, three, padding=1))


BRANCHES = [(2, 3, 4, 3), (16, 3, 1, 1), (5, 16, 1, 1), (16, 16, 3, 3)]


def test_producers_write_straight_into_a_concatenation(device):
    sites, left = check(branches, normal(device, *BRANCHES))
    assert (left, [len(site.constants["layers"]) for site in sites]) == ([], [1, 3])


def test_narrow_producers_do_too(device):
    def fire(x, one, three):
        return torch.cat([F.conv2d(x, one).relu(), F.conv2d(x, three, padding=1).relu()], -3)

    assert check(fire, normal(device, (2, 3, 4, 3), (5, 3, 1, 1), (4, 3, 3, 3)))[1] == []


def left_after(function, shapes):
    module = trace(function, [torch.empty(shape, device="meta") for shape in shapes])
    return edited(module, GATHERING)[1]


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b, c: torch.cat([b, c], 2),
        lambda a, b, c: torch.cat([a, c, c], 1),
        lambda a, b, c: torch.cat([a, c.sin()], 1),
        lambda a, b, c: (torch.cat([a, c], 1), c),
    ],
    ids=["along lines", "twice", "another op's part", "second reader"],
)
def test_other_concatenations_stay(join):
    assert "cat" in left_after(lambda *tensors: branches(*tensors, join), BRANCHES)


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (lambda y, x: y.add(x, alpha=2), "add"),
        (lambda y, x: y + x[:1], "add"),
        (lambda y, x: y + x.double(), "add"),
        (lambda y, x: y.mean((1, 2, 3)), "mean"),
        (lambda y, x: y.mean(3), "mean"),
        (lambda y, x: (F.group_norm(y, 2), y), "native_group_norm"),
        (lambda y, x: F.batch_norm(y, None, None, training=True), "native_batch_norm"),
        (lambda y, x: F.instance_norm(y.view(2, 32, 8, 16)).view(y.shape), "native_batch_norm"),
    ],
)
def test_what_the_kernel_would_compute_otherwise_stays(tail, left):
    assert left in left_after(lambda x, weight: tail(F.conv2d(x, weight), x), [(2, 16, 16, 16), (16, 16, 1, 1)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x, w[:, :16], groups=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=9),
        lambda x, w: F.conv2d(x, w[:, :1], groups=32),
        lambda x, w: F.conv3d(x[..., None].movedim(1, -1).contiguous().movedim(-1, 1), w[:, :1, ..., None], groups=32),
        lambda x, w: F.conv2d(x[:, :3], w[:, :3], dilation=2),
    ],
    ids=["groups", "many phases", "channels-first depthwise", "3D depthwise", "the implicit GEMM's own"],
)
def test_other_convolutions_are_left_alone(function):
    assert not proposed(fused_layers, trace(function, [torch.empty(2, 32, 8, 8), torch.empty(32, 32, 3, 3)]))


@pytest.mark.parametrize(("tf32", "exact"), [([], True), (["convolution"], False)])
def test_one_term_is_used_only_where_stock_used_tf32_and_only_where_it_pays(tf32, exact):
    module = trace(F.conv2d, [torch.empty(shape, device="meta") for shape in ((64, 64, 128, 128), (128, 64, 3, 3))])
    (proposal,) = proposed(fused_layers, module, ms=2, tf32=tf32)
    (layer,) = proposal.edit.patterns[0].constants["layers"]
    assert (layer["kind"], layer["exact"]) == ("shifted", exact)
    assert not proposed(fused_layers, module, ms=0.4, tf32=tf32)


def in_a_range(x, first, second):
    x = F.conv2d(x, first, padding=1).relu()
    return torch.cat([F.max_pool2d(x, 2), F.conv2d(x, second, stride=2)], 1)


IN_A_RANGE = [("batch", 16, 2, 2), (16, 16, 1, 3), (3, 16, 2, 2)]


def test_one_set_of_kernels_serves_every_batch(device):
    module = traced(in_a_range, IN_A_RANGE, device, batch=7)
    assert edited(module)[1] == []
    counts = []
    with variants() as seen:
        for batch in (3, 1, 16):
            inputs = drawn(IN_A_RANGE, device, {"batch": batch})
            assert_close(
                module(*inputs).double(), in_a_range(*(each.double() for each in inputs)), rtol=1e-4, atol=1e-3
            )
            counts.append(len(seen))
    assert len(set(counts)) == 1


def test_images_whose_size_varies_are_left_alone():
    assert not proposed(fused_layers, traced(F.conv2d, [(2, 16, "height", 8), (16, 16, 3, 3)], height=9))


def on(device, edit):
    return msgspec.json.decode(
        msgspec.json.encode(edit).replace(b'"device":"cuda"', f'"device":"{device}"'.encode()), type=GraphEdit
    )


def test_gate_2_gives_the_edit_the_layout_that_it_runs_on_and_the_model_its_own(device):
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first), second)

    inputs = normal(device, (2, 1, 2, 3), (16, 1, 1, 1), (2, 16, 1, 1))
    (proposal,) = proposed(fused_layers, trace(function, inputs), hardware=GATHERING)
    backend = InstrumentedBackend(Recipe("eager", (on(device, proposal.edit),)), CudaGraphs())
    with torch.no_grad():
        assert_close(torch.compile(function, backend=backend)(*inputs), function(*inputs), rtol=1e-2, atol=1e-2)
    assert backend.failure is None
    first, second = backend.programs[0].regions
    types = second.input_types({})
    assert (first.site.constants["layout"], types[0].strides[1]) == ("channels_last", 1)
    (result,) = second.original(*(torch.empty_strided(like.shape, like.strides, device=device) for like in types))
    assert result.is_contiguous()


@pytest.mark.parametrize("hardware", [HOPPER, GATHERING], ids=["shifted", "gathered"])
def test_one_trace_of_the_launches_serves_other_batches(hardware, device):
    (proposal,) = proposed(fused_layers, traced(in_a_range, IN_A_RANGE, batch=7), hardware=hardware)
    first, second = (replacement(proposal.edit, pattern) for pattern in reversed(proposal.edit.patterns))

    def case(new, batch, length):
        x, *weights = (new(*[batch if size == "batch" else size for size in shape]) for shape in IN_A_RANGE)
        return second(*first(x, weights[0]), weights[1])[0], lambda: in_a_range(x, *weights)

    graph, broken = traced_cases.traced(case, device)
    assert broken is None
    torch.manual_seed(0)
    expected = case(lambda *shape: torch.randn(shape, device=device), 2, 9)[1]()
    torch.manual_seed(0)
    assert_close(graph(2, 9), expected, rtol=1e-2, atol=0.1)


@pytest.mark.parametrize(
    "norm",
    [lambda y, c, gain: F.batch_norm(y, c, c * c, gain), lambda y, c, gain: F.group_norm(y, 1, gain)],
    ids=["batch", "group"],
)
def test_an_infinite_gain_gives_nan_wherever_it_does_in_the_model(norm, device):
    def function(x, weight, c, gain):
        return norm(F.conv2d(x, weight), c, gain)

    inputs = normal(device, (1, 16, 16, 16), (2, 16, 1, 1), (2,), (2,))
    inputs[-1][0] = torch.inf
    edited(module := trace(function, inputs), GATHERING)
    result, nans = module(*inputs).cpu(), function(*(each.cpu() for each in inputs)).isnan()
    assert nans.any()
    assert result[nans].isnan().all()
    assert result[:, 1].isfinite().all()


def test_the_files_that_the_edit_joins_share_no_name():
    nodes = ast.parse(kernel_source("epilogue_ops") + whole_source("fused_layers")).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign)]
    assert [name for name, count in Counter(names).items() if count > 1] == []
