import random

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.library_models import MODELS, Scale
from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.algebra import unread_rows
from tests.rules.contexts import context
from tests.rules.ranges import drawn, traced
from tests.rules.rewrites import SLOW, proposed, signed
from tests.test_real_models import Worker

SHAPES = [("B", "L", 8), (8, 8), (8,)]
EXAMPLE = {"B": 3, "L": 7}


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def attended(x, w, b, **options):
    return F.scaled_dot_product_attention(heads(x @ w), heads(x), heads(x), **options).transpose(1, 2).flatten(2)


STEPS = [
    F.linear,
    lambda x, w, b: torch.einsum("blk,ok->blo", x, w),
    lambda x, w, b: (w @ x.mT).mT,
    lambda x, w, b: F.linear(x.transpose(0, 1).contiguous(), w).transpose(0, 1),
    lambda x, w, b: x + F.gelu(F.layer_norm(x, (8,), b), approximate="tanh"),
    lambda x, w, b: x * x.double().pow(2).mean(-1, keepdim=True).rsqrt().float(),
    lambda x, w, b: torch.cat([-x[..., 4:], x[..., :4]], -1).clamp(max=float("inf")),
    lambda x, w, b: torch.mul(*x.chunk(2, -1)).softmax(-1) @ w[:4],
    attended,
    lambda x, w, b: attended(x, w, b, attn_mask=(x @ x.mT)[:, None]),
    lambda x, w, b: ((x @ w) @ x.mT).softmax(-1) @ x,
]
CUTS = [lambda x: x[:, 0], lambda x: x[:, -1], lambda x: x[:, -1:], lambda x: x[:, 1:3], lambda x: x[:, -2:]]


def applied(module):
    graph = describe(module)
    (proposal,) = unread_rows.propose(context([graph], hardware=SLOW))
    edit = msgspec.json.decode(msgspec.json.encode(proposal.edit), type=GraphEdit)
    apply_edit(module, edit, edit.sites_in(graph))
    return module


def work(module):
    return sum(op.tensor.numel for op in describe(module).of_kind("mm", "addmm", "bmm"))


@pytest.mark.parametrize("seed", range(16))
def test_any_chain_gives_the_same_rows_with_less_work(seed):
    draw = random.Random(seed)
    steps, cut = [STEPS[seed % len(STEPS)], *draw.choices(STEPS[:8], k=2)], draw.choice(CUTS)

    def function(x, w, b):
        for step in steps:
            x = step(x, w, b)
        return cut(x @ w)

    has_range = seed % 4 == 0
    module = traced(function, SHAPES, **EXAMPLE) if has_range else trace(function, drawn(SHAPES, "cpu", EXAMPLE))
    before = work(module)
    assert work(applied(module)) < before / 2
    inputs = drawn(SHAPES, "cpu", {"B": 2, "L": 12} if has_range else EXAMPLE)
    assert_close(module(*inputs), function(*inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cut", CUTS)
def test_a_causal_flag_is_dropped_only_for_the_last_row(cut):
    def function(x, w, b):
        return cut(attended(x, w, b, is_causal=True) @ w)

    inputs = drawn(SHAPES, "cpu", EXAMPLE)
    assert_close(applied(trace(function, inputs))(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).softmax(1)[:, 0],
        lambda x, w: (x @ w).cumsum(1)[:, -1],
        lambda x, w: F.layer_norm(x @ w, (6, 8))[:, 0],
        lambda x, w: (x @ w).reshape(3, 8, 6)[:, 0],
        lambda x, w: ((y := x @ w)[:, 0], y),
        lambda x, w: (x @ w)[:, ::3],
        lambda x, w: (x @ w)[:, 1:],
    ],
    ids=["softmax", "scan", "norm", "reshape", "read whole", "strided", "most rows"],
)
def test_rows_that_are_mixed_or_read_stay(function):
    inputs = signed((3, 6, 8), (8, 8))
    graph = describe(trace(function, inputs))
    sites = [site for each in proposed(unread_rows, function, inputs) for site in each.edit.sites_in(graph)]
    assert not any(graph.by_name[name].is_vendor for site in sites for name in site.ops)


@pytest.mark.parametrize("name", ["vit", "qwen2", "gpt2"])
def test_a_last_block_keeps_only_its_keys_and_values_and_passes_the_gates(name, tmp_path):
    model, inputs = MODELS[name](Scale(tiny=True))
    worker = Worker(model.eval(), [inputs], tmp_path)
    (graph,) = worker.graphs()
    (proposal,) = unread_rows.propose(context([graph], hardware=SLOW))
    kinds = [graph.by_name[op].kind for site in proposal.edit.sites_in(graph) for op in site.ops]
    assert any("attention" in kind for kind in kinds)
    assert sum(kind.endswith("mm") for kind in kinds) == {"vit": 4, "qwen2": 5, "gpt2": 3}[name]
    verdict = worker.verdict(proposal.edit)
    assert (verdict.reason, verdict.model_checked) == ("", True)
