from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from kernelopt.compiler.capture import describe, trace
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import Recipe
from kernelopt.rules import catalog
from kernelopt.rules.fusion import two_term_matmul
from kernelopt.rules.inductor import long_row
from kernelopt.rules.proposal import kernel_source
from kernelopt.rules.settings import cuda_graph, memory_format
from kernelopt.rules.settings.idle_settings import has_idle_setting
from tests.compiler.replay import setting
from tests.rules.contexts import GPU, call, context
from tests.rules.measured import on_gpu
from tests.rules.ranges import any_range

CPU = replace(GPU, kind="cpu", capability=None)
FIRST = TensorType((8, 3, 4, 4), (48, 16, 4, 1), "float32", "cuda")
LAST = replace(FIRST, strides=(48, 1, 12, 3))
SHORT_SOFTMAX = (Path(__file__).parents[1] / "recorded" / "kernels" / "softmax.txt").read_text()
LONG_SOFTMAX = SHORT_SOFTMAX.replace("301", "65536")


def settings(rule, view):
    return [proposal.edit.setting for proposal in rule.propose(view)]


def linear(size=4096, dtype="float32", device="cuda", alpha=1):
    kind = TensorType((size, size), (size, 1), dtype, device)
    arguments = {"self": {"ref": "bias"}, "mat1": {"ref": "x"}, "mat2": {"ref": "w"}, "alpha": alpha, "beta": 1}
    inputs = [Op(name, "input", {}, kind) for name in ("bias", "x", "w")]
    return Graph("print", (*inputs, Op("addmm", "aten.addmm.default", arguments, kind)))


def convolution(kind, tf32=("convolution",), **options):
    graph = Graph("print", (Op("convolution", "aten.convolution.default", {}, kind),))
    return context([graph], [call("convolution", 1.0, arguments=(kind,))], tf32=tf32, **options)


def reduction(source, ms=2.0, **options):
    return context(
        calls=[call("softmax", ms, "triton", moved=3 * 10**9, kernel="hash")], kernels={"hash": source}, **options
    )


def test_a_cuda_graph_is_proposed_for_the_time_that_kernels_leave_idle():
    (proposal,) = cuda_graph.propose(context(calls=[call("mm", 0.203)]))
    assert proposal.edit.setting == "cuda_graph"
    assert proposal.saving_ms == pytest.approx(0.8)


@pytest.mark.parametrize(
    "options", [{"ms": 0.21}, {"hardware": CPU}, {"mode": "reduce-overhead", "edits": (setting("contiguous"),)}]
)
def test_no_cuda_graph_for_a_busy_device_a_cpu_or_a_recorded_recipe(options):
    assert settings(cuda_graph, context(calls=[call("mm", 0.203)], **options)) == []


@pytest.mark.parametrize(
    ("kind", "mode", "expected"),
    [
        (FIRST, "default", ["channels_last"]),
        (LAST, "default", ["contiguous"]),
        (LAST, "eager", ["channels_last"]),
        (TensorType((8, 3, 4), (12, 4, 1), "float32", "cuda"), "default", []),
    ],
)
def test_image_convolutions_are_offered_the_format_that_they_do_not_have(kind, mode, expected):
    assert settings(memory_format, convolution(kind, mode=mode)) == expected


@pytest.mark.parametrize(
    ("groups", "tf32", "expected"),
    [(1, ["convolution"], []), (4, ["convolution"], ["contiguous"]), (1, [], ["contiguous"])],
)
def test_a_layer_that_runs_on_tensor_cores_is_not_offered_channels_first_data(groups, tf32, expected):
    x = torch.empty(8, 32, 20, 20, device="meta").to(memory_format=torch.channels_last)
    weight = torch.empty(32, 32 // groups, 3, 3, device="meta")
    graph = on_gpu(describe(trace(lambda x, weight: torch.conv2d(x, weight, groups=groups), [x, weight])))
    measured = call("convolution", 1.0, arguments=tuple(op.type for op in graph.ops[:2]))
    assert settings(memory_format, context([graph], [measured], tf32=tf32)) == expected


def test_convolutions_that_run_in_plain_fp32_are_not_moved_to_channels_last():
    assert settings(memory_format, convolution(FIRST, tf32=())) == []
    assert settings(memory_format, convolution(FIRST, tf32=(), precision="tf32")) == ["channels_last"]


@pytest.mark.parametrize(("shared_kib", "block_k"), [(227, 64), (99, 32)])
def test_a_large_fp32_product_is_split_with_tiles_that_fit(shared_kib, block_k):
    hardware = replace(GPU, shared_memory_bytes=shared_kib << 10)
    proposal, _ = two_term_matmul.propose(context([linear()], hardware=hardware))
    (site,) = proposal.edit.sites_in(linear())
    assert (site.graph, site.inputs, site.outputs) == ("print", ("x", "w", "bias"), ("addmm",))
    assert site.constants == {"block_k": block_k}
    assert proposal.saving_ms == pytest.approx(1.66, abs=0.01)


def test_tma_is_a_second_choice_on_hopper_only():
    plain, with_tma = two_term_matmul.propose(context([linear()]))
    assert with_tma.edit.patterns[0].constants == plain.edit.patterns[0].constants | {"tma": True}
    assert 0 < with_tma.saving_ms < plain.saving_ms
    assert len(list(two_term_matmul.propose(context([linear()], hardware=replace(GPU, capability=(8, 0)))))) == 1


def first_product(function, *shapes):
    graph = on_gpu(describe(trace(function, [torch.empty(shape, device="meta") for shape in shapes])))
    proposal = next(two_term_matmul.propose(context([graph])))
    return proposal.edit.sites_in(graph)[0], proposal.saving_ms


@pytest.mark.parametrize(
    ("function", "shape", "constants"),
    [
        (lambda a, b: (a @ b).triu(), (4096, 4096), {"triu": 0}),
        (lambda a, b: (a @ b).tril(-3), (2, 3, 2048, 2048), {"tril": -3, "shape": [2, 3, 2048, 2048]}),
    ],
)
def test_a_triangle_is_taken_into_its_product(function, shape, constants):
    site, saving = first_product(function, shape, shape)
    assert site.constants == {"block_k": 64} | constants
    assert site.outputs[0] in constants
    assert saving > first_product(torch.matmul, shape, shape)[1] + 0.3


@pytest.mark.parametrize(
    "function", [lambda a, b: ((c := a @ b).triu(), c), lambda a, b: (a @ b).view(2048, -1).triu()]
)
def test_a_product_that_is_also_read_whole_or_is_reshaped_keeps_its_tiles(function):
    site, _ = first_product(function, (4096, 4096), (4096, 4096))
    assert (site.ops, site.constants) == (("mm",), {"block_k": 64})


def test_only_few_tiles_with_a_long_k_are_split_along_it():
    site, _ = first_product(torch.matmul, (512, 65536), (65536, 512))
    assert site.constants["split_k"] == 8
    assert "split_k" not in first_product(torch.matmul, (1024, 8192), (8192, 8192))[0].constants


def test_a_nearly_empty_last_wave_costs_a_whole_one():
    full, over = (first_product(torch.matmul, (rows, 8192), (8192, 12 * 128))[1] for rows in (11 * 128, 11 * 128 + 1))
    assert over < full - 0.2


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(context([linear(size=256)]), id="small"),
        pytest.param(context([linear(dtype="float16")]), id="half"),
        pytest.param(context([linear(dtype="float64")]), id="double"),
        pytest.param(context([linear(device="cpu")]), id="on the host"),
        pytest.param(context([linear(alpha=2)]), id="scaled"),
        pytest.param(context([linear()], precision="tf32"), id="tf32 allowed"),
        pytest.param(context([linear()], hardware=replace(GPU, capability=(7, 5))), id="old GPU"),
    ],
)
def test_other_products_are_not_split(view):
    assert list(two_term_matmul.propose(view)) == []


def test_a_long_row_gets_distinct_launches_best_guess_first():
    proposals = list(long_row.propose(reduction(LONG_SOFTMAX)))
    assert [proposal.saving_ms for proposal in proposals] == pytest.approx([1, 0.9, 0.81])
    assert {proposal.edit.kernels for proposal in proposals} == {("hash",)}
    assert len({proposal.edit.id for proposal in proposals}) == 3


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(reduction(SHORT_SOFTMAX), id="short row"),
        pytest.param(reduction(LONG_SOFTMAX, graphs=[any_range()]), id="in a range"),
        pytest.param(reduction(LONG_SOFTMAX, ms=1.0), id="at the roofline"),
        pytest.param(reduction(LONG_SOFTMAX, hardware=replace(GPU, multiprocessors=4)), id="row not resident"),
    ],
)
def test_other_reductions_are_left_alone(view):
    assert list(long_row.propose(view)) == []


def test_the_catalog_gathers_the_proposals_of_every_rule():
    directions = {proposal.direction for proposal in catalog.proposals(convolution(FIRST, ms=2.0))}
    assert directions == {"cuda_graph", "memory_format"}
    assert list(catalog.proposals(context(hardware=CPU))) == []


@pytest.mark.parametrize(
    ("kernel", "replaced", "name", "idle"),
    [
        ("implicit_gemm", "ab", "channels_last", True),
        ("depthwise", "ab", "contiguous", True),
        ("implicit_gemm", "a", "channels_last", False),
        ("implicit_gemm", "ab", "cuda_graph", False),
        ("folded_layers", "ab", "channels_last", False),  # it calls the vendor's convolution itself
    ],
)
def test_a_convolution_setting_is_idle_once_no_vendor_convolution_is_left(kernel, replaced, name, idle):
    graph = Graph("print", tuple(Op(op, "aten.convolution.default", {"groups": ord(op)}, FIRST) for op in "ab"))
    sites = [Site("print", (op,), (), (op,)) for op in replaced]
    edit = context([graph]).edit("ours", kernel_source(kernel), "entry", sites)
    assert has_idle_setting(Recipe("default", (setting(name), edit)), [graph]) == idle
