import math
import random

import msgspec
import pytest
import torch
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.kernels.strided_products import strided_product
from kernelopt.rules.fusion import pointwise_attention, strided_products
from kernelopt.search.rivalry import combined
from kernelopt.verify.accuracy import FACTOR, FLOOR
from tests.kernels.strided_cases import proposed
from tests.rules.contexts import GPU, context, product_calls
from tests.rules.measured import on_gpu
from tests.rules.ranges import traced
from tests.rules.rewrites import kinds, signed

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def rewritten(function, inputs):
    """By the edit as it comes back from storage."""
    module = trace(function, inputs)
    (edit,) = proposed(graph := on_gpu(describe(module)))
    edit = msgspec.json.decode(msgspec.json.encode(edit), type=GraphEdit)
    apply_edit(module, edit, edit.sites_in(graph))
    assert "bmm" not in kinds(module)
    return module


def assert_as_accurate(module, function, inputs):
    """By the error rule, with each infinity and NaN as float64 has it."""
    out, eager, truth = module(*inputs), function(*inputs), function(*(x.double() for x in inputs))
    assert (out.shape, out.dtype) == (eager.shape, eager.dtype)
    assert_close(*(x.double().where(~x.isfinite(), 0) for x in (out, truth)), equal_nan=True)
    error, own, size = (x.nan_to_num(0, 0, 0).abs().max() for x in (out - truth, eager - truth, truth))
    assert error <= max((FACTOR if out.dtype == torch.float32 else 2) * own, FLOOR * size)


def laid_out(draw, shape, device):
    """With its dimensions in any order in memory, and at times with gaps."""
    order, gap = draw.sample(range(len(shape)), len(shape)), draw.choice([0, 0, 3])
    whole = torch.randn([shape[dim] + gap * (dim == order[-1]) for dim in order], device=device)
    return whole[..., gap:].permute([order.index(dim) for dim in range(len(shape))])


def shuffled(draw, names):
    return "".join(draw.sample(names, len(names)))


def random_einsum(draw, device):
    """Two operands and at times a factor, in any order, of which one may be broadcast along a batch."""
    batch, rows, columns, depth = (
        "abc"[: draw.randint(1, 3)],
        *(own[: draw.randint(1, 2)] for own in ("ij", "mn", "kl")),
    )
    sizes = {name: draw.randint(2, 3) for name in "abcjnl"} | {"a": 2, "c": draw.randint(1, 2)}
    sizes |= {"i": draw.choice([1, 5, 24]), "m": draw.choice([1, 8, 19]), "k": draw.choice([2, 8, 21, 50])}
    terms = [batch + rows + depth, batch + columns + depth]
    if draw.random() < 0.5:
        terms.insert(draw.randint(0, 2), shuffled(draw, draw.choice(terms))[:2])
    terms, lone = [shuffled(draw, term) for term in terms], draw.choice("bx")
    shapes = [[1 if (name, place) == (lone, 1) else sizes[name] for name in term] for place, term in enumerate(terms)]
    equation, gain = f"{','.join(terms)}->{shuffled(draw, batch + rows + columns)}", draw.choice([None, None, -0.3])

    def function(first, *others):
        return torch.einsum(equation, first * gain if gain else first, *others).contiguous()

    return function, [laid_out(draw, shape, device) for shape in shapes]


@pytest.mark.parametrize("seed", range(24))
def test_any_einsum_on_any_layout(device, seed):
    function, inputs = random_einsum(random.Random(seed), device)
    if seed % 4 == 3:
        inputs = [x.half() for x in inputs]
    assert_as_accurate(rewritten(function, inputs), function, inputs)


def heads(a, b):
    return (a.transpose(1, 2) @ b.transpose(1, 2)).transpose(1, 2).flatten(2)


def scaled(a, factor, b):
    return torch.einsum("bihk,bkhj->bihj", a * factor, b).contiguous()


SPELLINGS = {
    "heads": (heads, [(2, 9, 3, 16), (2, 16, 3, 8)]),
    "repeated heads": (lambda a, b: heads(a, b.repeat_interleave(2, 2)), [(2, 9, 4, 16), (2, 16, 2, 8)]),
    "broadcast batches": (torch.matmul, [(2, 1, 9, 16), (3, 16, 8)]),
    "one tensor twice": (lambda x: heads(x, x.transpose(1, 3)), [(2, 8, 3, 16)]),
    "a chain": (
        lambda a, b, c: heads(c, heads(a, b).view(2, 16, 3, 8)),
        [(2, 16, 3, 16), (2, 16, 3, 8), (2, 8, 3, 16)],
    ),
    "a factor of rows": (scaled, [(2, 9, 3, 20), (2, 9, 3, 1), (2, 20, 3, 8)]),
    "a factor of the depth": (scaled, [(2, 9, 3, 20), (20,), (2, 20, 3, 8)]),
    "a factor with no dimension": (scaled, [(2, 9, 3, 20), (), (2, 20, 3, 8)]),
    "a divisor": (lambda a, b: heads(a, b / 7), [(2, 9, 3, 16), (2, 16, 3, 8)]),
    "several tiles": (heads, [(1, 70, 2, 140), (1, 140, 2, 66)]),
    "a shallow depth": (
        lambda a, b: torch.einsum("bhzc,bchpn->bzhpn", a, b).flatten(1),
        [(2, 2, 3, 3), (2, 3, 2, 5, 8)],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_copy_and_no_factor_is_left(device, name):
    function, shapes = SPELLINGS[name]
    module = rewritten(function, inputs := signed(*shapes, device=device))
    assert {"clone", "mul", "div"}.isdisjoint(kinds(module))
    assert_as_accurate(module, function, inputs)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        pytest.param(lambda a, b: heads(y := a * b[:, :1, :, :1], b) + y.sum(), "mul", id="a factor with two readers"),
        pytest.param(lambda a, b: heads(a / b[:, :1, :, :1], b), "div", id="a tensor that divides"),
        pytest.param(lambda a, b: heads(a * (b[:, :1, :, :1] > 0), b), "mul", id="a factor of another type"),
        pytest.param(lambda a, b: heads(a * 1e20 * 1e-39, b), "mul", id="a number under fp32's normal range"),
        pytest.param(lambda a, b: heads(a.div(2, rounding_mode="floor"), b), "div", id="a division that rounds"),
        pytest.param(lambda a, b: heads(a.transpose(1, 2).reshape(a.shape), b), "clone", id="an uneven reshape"),
    ],
)
def test_what_the_kernel_cannot_take_stays_outside(device, function, kept):
    module = rewritten(function, inputs := signed((2, 10, 3, 16), (2, 16, 3, 8), device=device))
    assert kept in kinds(module)
    assert_as_accurate(module, function, inputs)


@pytest.mark.parametrize(("depth", "dtype"), [(3, torch.float32), (20, torch.float32), (20, torch.float16)])
@pytest.mark.parametrize("place", range(3))
def test_infinities_and_nan_reach_what_they_reach_in_the_model(device, place, depth, dtype):
    inputs = [x.to(dtype) for x in signed((2, 9, 2, depth), (2, 9, 2, 1), (2, depth, 2, 8), device=device)]
    inputs[0][0].abs_(), inputs[2][0].abs_()  # so that a row's infinite factor gives no `inf - inf`
    for at, value in (((0, 1, 0), math.inf), ((0, 2, 1), -math.inf), ((1, 0, 0), math.nan), ((1, 2, 1), math.inf)):
        inputs[place][at][-1] = value
    assert_as_accurate(rewritten(scaled, inputs), scaled, inputs)


@pytest.mark.parametrize("scales", [(1e-30, 1e30), (3e38, 1e-30), (1e-30, 3e38)])
def test_fp32_keeps_its_range(device, scales):
    shapes = (2, 9, 2, 20), (2, 20, 2, 8)
    inputs = [torch.rand(shape, device=device) * scale for shape, scale in zip(shapes, scales, strict=True)]
    assert_as_accurate(rewritten(heads, inputs), heads, inputs)


@pytest.mark.parametrize("far", range(3))
def test_offsets_pass_32_bits(device, far, tmp_path):
    """Only the pages of the sparse file that are touched take memory."""
    count, strides = 2**31 + 2**10, [2**30 if dim == far else 3**dim for dim in range(3)]
    whole = torch.from_file(str(tmp_path / "sparse"), True, count, dtype=torch.half) if device == "cpu" else None
    whole = torch.empty(count, dtype=torch.half, device=device) if whole is None else whole
    a, b = whole.as_strided((3, 3, 3), strides), torch.randint(-9, 9, (3, 3, 3), device=device).half()
    a.copy_(b.flip(0))
    axes = [[[dim, 3, 1]] for dim in range(3)]
    operands = [{"parts": [[place, axes]], "gain": 1.0} for place in range(2)]
    result = {"shape": [3, 3, 3], "strides": [9, 3, 1], "axes": axes}
    assert torch.equal(strided_product(a, b, operands=operands, result=result, tile=[4, 4, 1]), b.flip(0) @ b)


def at_real_size(function, shapes, dtype=torch.float32, measured=None, **setting):
    graph = on_gpu(describe(trace(function, [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes])))
    return context([graph], product_calls(graph, measured) if measured else [], **setting)


HEADS = [(1024, 64, 12, 48), (1024, 48, 12, 32)]
DENSE = [(4096, 48, 96), (4096, 96, 256)]


@pytest.mark.parametrize(
    ("function", "shapes", "setting"),
    [
        pytest.param(heads, HEADS, {}, id="copies"),
        pytest.param(heads, HEADS, {"dtype": torch.bfloat16}, id="copies in 16 bits"),
        pytest.param(torch.bmm, DENSE, {"measured": 0.6}, id="measured far from the floor"),
    ],
)
def test_it_promises_less_than_the_time_that_is_spent(function, shapes, setting):
    (proposal,) = strided_products.propose(view := at_real_size(function, shapes, **setting))
    copied = sum(2 * op.tensor.numel * 4 for op in view.dispatch.graphs[0].of_kind("clone"))
    assert 0 < proposal.saving_ms < GPU.memory_ms(copied) + setting.get("measured", 0) * 0.7


def attention(q, k, v, weights=lambda scores: scores.softmax(-1)):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (weights(q @ k.mT) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("function", "shapes", "setting"),
    [
        pytest.param(torch.bmm, DENSE, {}, id="no copy and no measured time"),
        pytest.param(torch.bmm, DENSE, {"measured": 0.3}, id="near the floor"),
        pytest.param(torch.bmm, [(8, 16, 16)] * 2, {"measured": 0.005, "ms": 0.01}, id="one launch's time"),
        pytest.param(lambda a, b: heads(a.relu(), b.relu()).sum(), HEADS, {}, id="copies that Inductor fuses"),
        pytest.param(heads, [(4, 2048, 4, 2048)] * 2, {}, id="large matrices"),
        pytest.param(heads, [(4, 2048, 4, 2048)] * 2, {"dtype": torch.float16}, id="large matrices in 16 bits"),
        pytest.param(heads, [(2, 16, 2, 2**17), (2, 2**17, 2, 16)], {}, id="too few programs"),
        pytest.param(heads, HEADS, {"dtype": torch.float64}, id="float64"),
        pytest.param(heads, HEADS, {"dtype": torch.int32}, id="integers"),
        pytest.param(heads, HEADS, {"hardware": msgspec.structs.replace(GPU, capability=(7, 5))}, id="no TF32"),
        pytest.param(heads, [(1024, 64, 12, 0), (1024, 0, 12, 32)], {}, id="empty"),
        pytest.param(attention, [(512, 64, 8, 32)] * 3, {"measured": 1.0}, id="attention"),
        pytest.param(lambda *x: attention(*x, torch.relu), [(512, 64, 8, 32)] * 3, {"measured": 1.0}, id="no softmax"),
    ],
)
def test_where_it_must_not_fire(function, shapes, setting):
    assert not list(strided_products.propose(at_real_size(function, shapes, **setting)))


def test_it_leaves_a_range_of_shapes_alone():
    module = traced(heads, [("batch", *shape[1:]) for shape in HEADS], batch=1024)
    assert proposed(on_gpu(describe(module))) == []


def test_a_copy_that_gathers_scattered_elements_is_kept():
    def function(a, b):
        return torch.einsum("bikh,bkhj->bhij", a, b)

    view = at_real_size(function, [(1024, 64, 48, 12), (1024, 48, 12, 32)], measured=1.0)
    (proposal,), (graph,) = strided_products.propose(view), view.dispatch.graphs
    (site,) = proposal.edit.sites_in(graph)
    assert [op.name in site.ops for op in graph.of_kind("clone")] == [False, True]


def test_it_shares_a_recipe_with_an_attention_rule():
    def function(q, k, v):
        return attention(q, k, v, torch.relu), heads(k.transpose(1, 3), v)

    view = at_real_size(function, [(512, 64, 8, 32)] * 3, measured=1.0)
    (ours,), (theirs,), graphs = strided_products.propose(view), pointwise_attention.propose(view), view.dispatch.graphs
    (site,), (rival,) = ours.edit.sites_in(*graphs), theirs.edit.sites_in(*graphs)
    assert set(site.ops).isdisjoint(rival.ops)
    assert len(combined(Recipe("default", (theirs.edit,)), ours.edit, graphs).edits) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bclhn,bhcl,bclhp->bchpn", [(256, 2, 64, 8, 16), (256, 8, 2, 64), (256, 2, 64, 8, 64)]),
        ("bhzc,bchpn->bzhpn", [(256, 8, 3, 3), (256, 3, 8, 64, 16)]),
        ("bnk,bnd->bdk", [(512, 100, 32), (512, 100, 512)]),
        ("bihk,bjhk->bijh", [(32, 77, 6, 1001), (32, 130, 6, 1001)]),
        ("bhk,bkhj->bhj", [(64, 12, 300), (64, 300, 12, 40)]),
    ],
)
def test_real_sizes(equation, shapes, dtype):
    def function(*operands):
        return torch.einsum(equation, *operands).contiguous()

    inputs = [x.to(dtype) for x in signed(*shapes, device="cuda")]
    inputs[0].view(-1)[5], inputs[-1].view(-1)[-1] = math.inf, math.nan
    assert_as_accurate(rewritten(function, inputs), function, inputs)
