import math
import random
import sys

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.rules.fusion import pointwise_attention, two_term_groups
from kernelopt.search.rivalry import combined
from kernelopt.verify.accuracy import FACTOR, FLOOR
from kernelopt.verify.static import objection
from tests.kernels.pointwise_cases import proposed
from tests.kernels.test_tiled_attention import Unlaunched
from tests.kernels.variants import variants
from tests.rules.contexts import context
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced
from tests.rules.rewrites import kinds, signed
from tests.test_real_models import Worker

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def edits(graph):
    """As they come back from storage."""
    found = proposed(graph)
    assert not any(objection(edit, "replace") for edit in found)
    return [msgspec.json.decode(msgspec.json.encode(edit), type=GraphEdit) for edit in found]


def rewritten(module):
    """Gives the edit."""
    graph = on_gpu(describe(module))
    (edit,) = edits(graph)
    apply_edit(module, edit, edit.sites_in(graph))
    assert {"bmm", "mm"}.isdisjoint(kinds(module))
    return edit


def assert_as_accurate(module, function, inputs, dims=(-2, -1)):
    """By the error rule for each head, with each infinity and NaN as eager has it."""
    out, eager = module(*inputs), function(*inputs)
    truth = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert (out.dtype, out.stride()) == (eager.dtype, eager.stride())
    assert_close(*(x.where(~x.isfinite(), 0) for x in (out, eager)), equal_nan=True)
    error, own, size = (x.nan_to_num(0, 0, 0).abs().amax(dims) for x in (out - truth, eager - truth, truth))
    assert (error <= torch.maximum(FACTOR * own, FLOOR * size)).all()


def lower(s, diagonal=0):
    return torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).tril(diagonal)


# Each gives the scores of [batch, heads, length, size] operands.
SCORES = [
    lambda q, k: q @ k.transpose(-2, -1) * 0.3,
    lambda q, k: torch.einsum("bhid,bhjd->bhij", q, k) / -3,
    lambda q, k: (k @ q.mT).mT,
    lambda q, k: torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).mT).unflatten(0, q.shape[:2]),
    lambda q, k: torch.einsum("bhid,bhjd->jbih", q, k).div(2).permute(1, 3, 2, 0),
]
# Each takes the scores, and a table of their shape to cut from.
MASKS = [
    lambda s, t: s,
    lambda s, t: s.masked_fill(t[:1, :1].gt(0).to(t.dtype) == 0, -30.0),
    lambda s, t: s.masked_fill(~lower(s), -3.0),
    lambda s, t: torch.where(t[:, :1, :1] > -0.5, s, 0.0),
    lambda s, t: s.tril(),
    lambda s, t: torch.where(lower(s, 1), torch.zeros_like(s), s.triu(3)),
    lambda s, t: s * lower(s) + t[0],
    lambda s, t: s * (t[:, :, :, :1] - t[:, :, :1]).masked_fill(~lower(s), -math.inf).exp(),
    lambda s, t: (s.flatten(0, 1) + t[0, 0].T[:1].sum()).view(s.shape) * t[:1, :, :1, :1],
    lambda s, t: s * t.mT.contiguous().mT,
    lambda s, t: s.transpose(0, 1).masked_fill(t[:, 0] > 0.5, 0.0).transpose(0, 1),
]
WEIGHTS = [
    F.relu,
    lambda s: F.relu(s) ** 2 / 7,
    lambda s: torch.sigmoid(s - 2),
    F.silu,
    lambda s: s,
    lambda s: torch.where(s > 0, s, 0.1 * s),
    lambda s: F.dropout(s.clamp(min=0).square(), 0.5, training=False),
    lambda s: s * torch.tanh(s.to(torch.promote_types(s.dtype, torch.float32))).to(s.dtype),
    lambda s: F.elu(s) + 1,
]
MIXES = [
    lambda w, v: w @ v,
    lambda w, v: (w @ v).transpose(1, 2).contiguous(),
    lambda w, v: torch.einsum("bhij,bhjd->bihd", w, v),
]


@pytest.mark.parametrize("seed", range(2 * len(MASKS)))
def test_random_spellings_match_float64(seed, device):
    draw = random.Random(seed)
    scores, mask, weights, mix = (each[seed % len(each)] for each in (SCORES, MASKS, WEIGHTS, MIXES))
    samples, heads = draw.choice([(2, 2), (1, 2), (2, 1), (1, 1)])
    rows, count = draw.choice([(7, 7), (5, 11), (12, 6), (3, 70)])
    dtype, (size, value_size) = draw.choice([torch.float32] * 2 + [torch.float16]), draw.sample([5, 8, 24], 2)

    def function(q, k, v, table):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return mix(weights(mask(scores(q, k), table)), v)

    shapes = [(samples, length, heads, width) for length, width in ((rows, size), (count, size), (count, value_size))]
    inputs = [x.to(dtype) for x in signed(*shapes, (samples, heads, rows, count), device=device)]
    rewritten(module := trace(function, inputs))
    assert_as_accurate(module, function, inputs, dims=(0, 1, 2, 3))


def masked(q, k, v, hidden, weights=F.relu):
    return weights((q @ k.mT * 0.3).masked_fill(hidden, -math.inf)) @ v


def with_hidden_end(device, heads, count=40, dtype=torch.float32):
    """No query sees the keys from the tenth on, and the first query sees none."""
    shapes = (1, heads, 6, 8), (1, heads, count, 8), (1, heads, count, 8)
    hidden = torch.arange(count, device=device) >= torch.tensor([0, 3, 9, 9, 9, 9], device=device)[:, None]
    return [*(x.to(dtype) for x in signed(*shapes, device=device)), hidden]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("operand", range(3), ids="qkv")
def test_an_infinity_or_a_nan_reaches_what_it_does_when_written_out(operand, dtype, device):
    inputs = with_hidden_end(device, 5, 70 if dtype == torch.float16 else 40, dtype)
    inputs[operand][0, :3, 4, 2] = torch.tensor([math.nan, math.inf, -math.inf])
    inputs[operand][0, 3:, -1, 2] = torch.tensor([math.nan, math.inf])
    rewritten(module := trace(masked, inputs))
    assert_as_accurate(module, masked, inputs)


def test_wide_ranges(device):
    q, k, v, _ = inputs = with_hidden_end(device, 9, 12)
    q[0, 0], k[0, 0], v[0, 0] = q[0, 0] * 1e-15, k[0, 0] * 1e15, v[0, 0] * 1e-33
    q[0, 1, :, 0], k[0, 1, :, 0] = 0, 1e12
    q[0, 2, :, 0], k[0, 2, :, 0] = 1e12, 0
    k[0, 3, -1] = v[0, 4, -1] = q[0, 5, 0] = 1e12  # where the mask hides them
    k[0, 6, 1], v[0, 6, 1] = k[0, 6, 1] * 1e4, 0  # a large weight that adds nothing
    q[0, 7], k[0, 7], v[0, 7] = q[0, 7] * 1e12, k[0, 7] * 1e12, v[0, 7] * 1e12
    q[0, 8], k[0, 8] = q[0, 8] * 1e-12, k[0, 8] * 1e-12
    rewritten(module := trace(masked, inputs))
    assert_as_accurate(module, masked, inputs)


def test_hidden_keys_count_where_their_weight_is_not_zero(device):
    def function(*inputs):
        return masked(*inputs, lambda s: F.elu(s) * 2)

    inputs = with_hidden_end(device, 1, 70)
    rewritten(module := trace(function, inputs))
    assert_as_accurate(module, function, inputs)


def test_a_mask_that_is_a_factor_too_is_passed_whole(device):
    def function(x):
        seen = lower(scores := x @ x.mT) & (x[:, :1, :, 0].unsqueeze(2) > 0)
        return (scores * seen + 1).where(seen, 0) @ x

    inputs = signed((2, 1, 6, 8), device=device)
    rewritten(module := trace(function, inputs))
    assert_as_accurate(module, function, inputs)


def test_ordinary_data_needs_no_repair_and_hidden_tiles_are_not_read(device, monkeypatch):
    q, k, v, hidden = inputs = with_hidden_end(device, 2, 70)
    q[0, 1], k[0, 1] = q[0, 1] + 100, k[0, 1] * 0.01
    kernels = load_source(rewritten(module := trace(masked, inputs)).source)
    monkeypatch.setattr(kernels, "_pointwise_repair_kernel", Unlaunched())
    assert_as_accurate(module, masked, inputs)
    # A NaN that the statistics do not show is noticed only if its tile is read.
    monkeypatch.setattr(kernels._Call, "block_statistics", lambda *_: torch.ones(16, device=device))
    v[:, :, -1] = math.nan
    out = kernels.pointwise_attention(
        q.half(), k.half(), v.half(), hidden, operands=[[0], [1], [2]], functions=["_epilogue_0", "_epilogue_1"],
        mask=[3, False, False], fill="-inf", tile=(64, 64, 4, 2),
    )  # fmt: skip
    assert out.isfinite().all()


def chunked_decay(q, k, v, rates):
    """Operands are [batch, chunks, length, heads, size], and the decay is made from one number for each position."""
    total = rates.permute(0, 3, 1, 2).cumsum(-1)
    decay = total[..., :, None] - total[..., None, :]
    return torch.einsum("bcihd,bcjhd,bhcij,bcjhe->bcihe", q, k, decay.masked_fill(~lower(decay), -math.inf).exp(), v)


def test_a_decay_is_computed_in_the_kernel_and_operands_are_not_copied(device):
    inputs = signed(*[(2, 2, 9, 2, 4)] * 3, (2, 2, 9, 2), device=device)
    inputs[3] *= 5
    with torch.backends.opt_einsum.flags(enabled=False):
        rewritten(module := trace(chunked_decay, inputs))
        assert_as_accurate(module, chunked_decay, inputs, dims=-1)
    copies = [op.tensor.numel for op in describe(module).of_kind("clone", "exp", "sub")]
    assert max(copies) == inputs[3].numel()


def grouped(x, lengths):
    q, k, v = (part.unflatten(2, (-1, 8)).transpose(1, 2) for part in x.split([16, 8, 8], 2))
    k, v = (part.repeat_interleave(2, 1) for part in (k, v))
    scores = (q @ k.mT + lengths[:, None, :, None]).masked_fill(~lower(q[..., :1] * k.mT[:, :, :1]), -math.inf)
    return (scores.sigmoid() @ v).transpose(1, 2).flatten(2)


def test_one_compiled_kernel_serves_a_range(device):
    shapes, counts = [("B", "L", 32), ("B", "L")], []
    module = traced(grouped, shapes, device, B=3, L=8)
    (pattern,) = rewritten(module).patterns
    assert pattern.constants["causal"] and "mask" not in pattern.constants and "clone" not in kinds(module)
    with variants() as seen:
        for sizes in ({"B": 2, "L": 5}, {"B": 2, "L": 16}):
            assert_as_accurate(module, grouped, drawn(shapes, device, sizes))
            counts.append(len(seen))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: (x @ x.mT).softmax(-1) @ x, id="softmax"),
        pytest.param(lambda x: ((w := (x @ x.mT).relu()) @ x, w), id="weights that are read"),
        pytest.param(lambda x: (w := (x @ x.mT).relu()) / w.sum(-1, keepdim=True) @ x, id="normalized weights"),
        pytest.param(lambda x: ((s := x @ x.mT) * s.mT) @ x, id="scores that meet their transpose"),
        pytest.param(lambda x: (w := (x @ x.mT).relu()) @ w, id="weights as values"),
        pytest.param(lambda x: (x @ x.mT).relu().transpose(0, 1) @ x, id="samples and heads swapped"),
        pytest.param(lambda x: (x @ x.mT).relu().reshape(2, 2, 4, 9) @ x.mT[:, :, :1].expand(2, 2, 9, 6), id="recut"),
        pytest.param(lambda x: (x @ x.mT).half().float() @ x, id="rounded"),
        pytest.param(lambda x: (x @ x.mT).abs() ** 1.5 @ x, id="a power that the kernel lacks"),
        pytest.param(lambda x: ((y := x.double()) @ y.mT).relu() @ y, id="float64"),
        pytest.param(lambda x: ((y := x.repeat(1, 1, 1, 17)) @ y.mT).relu() @ x, id="wide heads"),
    ],
)
def test_the_rule_does_not_fire(function):
    assert edits(on_gpu(describe(trace(function, signed((2, 2, 6, 8)))))) == []


class Layer(torch.nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.project, self.heads = torch.nn.Linear(width, 3 * width), heads
        self.register_buffer("shown", torch.ones(length + 2, length + 2).tril())

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2))
        return masked(q, k, v, self.shown[: x.shape[1], : x.shape[1]] == 0).transpose(1, 2).flatten(2)


def test_at_real_ceilings_it_combines_with_the_rule_for_products_and_leaves_few_rows_alone():
    def function(x, weight, bias, shown):
        with torch.device("meta"):
            layer = Layer(1024, 16, 2048)
        return torch.func.functional_call(layer, {"project.weight": weight, "project.bias": bias, "shown": shown}, x)

    with FakeTensorMode():
        layer = trace(function, signed((8, 2048, 1024), (3072, 1024), (3072,), (2050, 2050)))
        few = trace(lambda x, up, down: (x @ up).relu() @ down, signed((64, 64), (64, 65536), (65536, 64)))
    graph = on_gpu(describe(layer))
    (ours,), (products,) = (rule.propose(context([graph])) for rule in (pointwise_attention, two_term_groups))
    assert combined(Recipe("default", (products.edit,)), ours.edit, [graph]).edits == (ours.edit, products.edit)
    assert list(pointwise_attention.propose(context([on_gpu(describe(few))], ms=0.05))) == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="this worker's model is on the CPU")
def test_a_layer_passes_the_gates(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(pointwise_attention, "is_usable", lambda found: True)
    worker = Worker(Layer(8, 1, 6).eval(), [(torch.rand(1, 6, 8),)], tmp_path)
    (edit,) = edits(*worker.graphs())
    verdict = worker.verdict(edit)
    assert (verdict.reason, verdict.model_checked) == ("", True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "mask", "weights"), [(64, 1, 0), (40, 4, 1), (128, 3, 2), (16, 7, 4), (96, 6, 3)])
def test_real_sizes(size, mask, weights, dtype):
    def function(q, k, v, table):
        return WEIGHTS[weights](MASKS[mask](q @ k.mT * size**-0.5, table)) @ v

    inputs = [x.to(dtype) for x in signed(*[(5, 12, 1100, size)] * 3, (5, 12, 1100, 1100), device="cuda")]
    inputs[1][0, 0, 700, 3] = inputs[2][0, 1, -1, 3] = math.inf
    rewritten(module := trace(function, inputs))
    assert_as_accurate(module, function, inputs)
