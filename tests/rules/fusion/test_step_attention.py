"""The rule for attention over a cache, and whole decode steps. fp16 stands for bf16 in the interpreter."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.compiler.in_place import write_in_place
from kernelopt.ir.recipe import Recipe
from kernelopt.rules.fusion import few_rows, step_attention
from kernelopt.runtime.module import optimized_module
from kernelopt.verify.static import objection
from tests.compiler.replay import Function, graphs_of
from tests.kernels.step_cases import decoder_step, edit_for, rms, rotated, step, step_inputs
from tests.rules.contexts import GPU, context
from tests.test_real_models import Worker

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


def copies(inputs, dtype=None):
    return [x.to(dtype, copy=True) if dtype and x.is_floating_point() else x.clone() for x in inputs]


def edited(function, inputs, *rules, clears_cache=True):
    module = trace(function, inputs)
    for rule in rules or [step_attention]:
        edit = edit_for(rule, [graph := describe(module)], clears_cache)
        assert objection(edit, "replace") is None
        apply_edit(module, edit, edit.sites_in(graph))
    write_in_place(module)
    return module


def work_of(graph):
    return [op.kind[:4] for op in graph.ops if "." in op.target and not op.is_view]


def check(function, inputs):
    """Holds the result and the inputs afterwards to a few times eager's error. Gives the ops that are left."""
    module, runs = edited(function, inputs), []
    for call, dtype in ((module, None), (function, None), (function, torch.float64)):
        own = copies(inputs, dtype)
        runs.append([call(*own), *own])
    for ours, eager, truth in zip(*runs, strict=True):
        assert_close(ours.isnan(), eager.isnan())
        error, reference = ((each.double() - truth.double()).nan_to_num().abs().max() for each in (ours, eager))
        assert error <= max(3 * reference, 2e-6 * truth.double().nan_to_num().abs().max())
    return work_of(describe(module))


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((2, 2, 3, 40, 24), torch.float16), ((2, 1, 1, 300, 80), torch.float32), ((1, 1, 2, 2100, 8), torch.float16)],
)
def test_a_step_is_one_call_that_writes_in_place(device, sizes, dtype):
    assert check(step, step_inputs(*sizes, dtype, device)) == ["edit"]


def by_halves(x, cos, sin):
    low, high = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([low * cos - high * sin, sin * low + cos * high], 3)


def written_out(q, keys, values, mask, fill=-torch.inf):
    keys, values = (each.repeat_interleave(q.shape[1] // keys.shape[1], 1) for each in (keys, values))
    return (q @ keys.mT * 0.3).masked_fill(~mask, fill).softmax(-1) @ values


def fused(q, keys, values, mask):
    return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


PREPARATIONS = [
    lambda x, gain, cos, sin: x,
    lambda x, gain, cos, sin: rotated(x, cos[0, 0], sin[0, 0]),
    lambda x, gain, cos, sin: by_halves(x, cos[..., : len(gain) // 2], sin[..., : len(gain) // 2]),
    lambda x, gain, cos, sin: rotated(F.rms_norm(x.transpose(1, 2), gain.shape, gain, 1e-5), cos, sin).transpose(1, 2),
    lambda x, gain, cos, sin: rms(x.transpose(1, 2), gain).transpose(1, 2),
]


def spelt(prepare, attend=fused, assigns=False):
    def function(q, k, v, keys, values, position, mask, *tables):
        if assigns:
            keys[:, :, position], values[:, :, position] = prepare(k, *tables), v
        else:
            keys.index_copy_(2, position, prepare(k, *tables))
            values.index_copy_(2, position, v)
        return attend(prepare(q, *tables), keys, values, mask)

    return function


@pytest.mark.parametrize("seed", range(len(PREPARATIONS)))
def test_a_step_in_any_spelling_is_one_call(device, seed):
    draw = random.Random(seed)
    sizes = draw.randint(1, 2), draw.randint(1, 2), draw.randint(2, 3), draw.randint(6, 50), 8 * draw.randint(1, 3)
    function = spelt(PREPARATIONS[seed], written_out if seed in (1, 2) else fused, assigns=seed % 2)
    assert set(check(function, step_inputs(*sizes, device=device))) - {"bitw"} == {"edit"}


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(lambda x, g, c, s: x * c + torch.cat([-x[..., :4], x[..., 4:]], -1) * s, id="halves unswapped"),
        pytest.param(lambda x, g, c, s: x * c + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * s, id="alternate"),
        pytest.param(lambda x, g, c, s: x * c - torch.cat([-x[..., 4:], x[..., :4]], -1) * s, id="the other way"),
        pytest.param(lambda x, g, c, s: rotated(x, x.cos(), x.sin()), id="a table for each head"),
        pytest.param(lambda x, g, c, s: F.layer_norm(x, g.shape, g), id="a norm that centres"),
    ],
)
def test_other_preparations_stay_outside(device, prepare):
    assert len(check(spelt(prepare), step_inputs(1, 2, 1, 9, 8, device=device))) > 2


@pytest.mark.parametrize("attend", [fused, written_out, lambda *tensors: written_out(*tensors, fill=-1e35)])
def test_a_sample_may_see_no_key_or_not_its_new_one(device, attend):
    inputs = step_inputs(2, 1, 2, 12, 8, device=device)
    inputs[6][0], inputs[6][1, ..., inputs[5]] = False, False
    inputs[5] -= 12
    check(spelt(PREPARATIONS[0], attend, assigns=True), inputs)


def test_a_score_can_make_up_for_a_mild_fill_and_cudnns_gets_a_proposal_for_that(device):
    inputs = step_inputs(1, 1, 2, 300, 8, device=device)
    inputs[3][0, 0, -1] = 1e6 * inputs[0][0, 0, 0]

    def filled(fill):
        return spelt(PREPARATIONS[0], lambda q, k, v, mask: fused(q, k, v, torch.where(mask, 0.0, fill)))

    assert check(filled(-1e4), inputs) == ["edit"]
    hardware = replace(GPU, kind=device)
    graphs = [describe(trace(filled(-65504.0), inputs))]
    both = list(step_attention.propose(context(graphs, hardware=hardware, clears_cache=True)))
    assert [each.edit.patterns[0].constants["skips"] for each in both] == [True, False]
    graphs = [describe(trace(filled(-65504.0), step_inputs(1, 1, 2, 256, 8, device=device)))]
    (short,) = step_attention.propose(context(graphs, hardware=hardware, clears_cache=True))
    assert not short.edit.patterns[0].constants["skips"]


def test_the_unfilled_part_is_skipped_only_in_our_own_cache(device):
    inputs = step_inputs(1, 2, 1, 300, 8, device=device)
    ours, users = (edited(step, inputs, clears_cache=each) for each in (True, False))
    expected = step(*copies(inputs))
    inputs[4][0, 0, -1, 3] = torch.nan
    assert_close(ours(*copies(inputs)), expected)
    expected[0, 0, 0, 3] = torch.nan
    assert_close([users(*copies(inputs)), step(*inputs)], [expected] * 2, equal_nan=True)


@pytest.mark.parametrize("attend", [fused, written_out])
def test_a_hidden_nan_in_the_filled_part_reaches_what_it_does_in_the_model(device, attend):
    inputs = step_inputs(1, 3, 2, 12, 8, device=device)
    inputs[6][..., 0] = False
    inputs[3][0, 0, 0, 1] = inputs[4][0, 1, 3, 2] = torch.nan
    check(spelt(PREPARATIONS[0], attend), inputs)


def step_outside_the_cache(device):
    inputs = step_inputs(1, 2, 1, 12, 8, device=device)
    module = edited(step, inputs)
    inputs[5] += 6
    module(*inputs).cpu()


def test_a_position_outside_the_cache_is_an_error(device):
    if device == "cpu":
        with pytest.raises(Exception, match="outside the cache"):
            step_outside_the_cache(device)
    else:  # it ruins its process, as PyTorch's own assertion does
        program = f"from {__name__} import step_outside_the_cache as step; step('cuda')"
        assert "CUDA error" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def with_another_reader(q, k, v, keys, *rest):
    return step(q, k, v, keys, *rest) + keys.sum()


def at_two_positions(q, k, v, keys, values, position, mask, *_):
    return fused(q, keys.index_copy_(2, position, k), values.index_copy_(2, position - 1, v), mask)


@pytest.mark.parametrize(
    "function",
    [
        with_another_reader,
        at_two_positions,
        pytest.param(lambda q, k, v, keys, *rest: step(q, k, v, keys.clone(), *rest), id="a copy of the cache"),
    ],
)
def test_the_rule_leaves_other_steps_alone(function):
    assert edit_for(step_attention, [describe(trace(function, step_inputs(1, 2, 1, 9, 8)))]) is None


@pytest.mark.parametrize(
    "function", [with_another_reader, lambda q, k, v, keys, *rest: step(q, k, v, keys.clone(), *rest)]
)
def test_where_a_pattern_meets_a_cache_that_others_read_it_writes_to_a_copy(device, function):
    inputs = step_inputs(1, 2, 1, 9, 8, device=device)
    edit, module = edit_for(step_attention, [describe(trace(step, inputs))]), trace(function, inputs)
    assert apply_edit(module, edit, edit.sites_in(describe(module)))
    write_in_place(module)
    ours = copies(inputs)
    assert_close([module(*ours), *ours], [function(*inputs), *inputs])


@pytest.mark.skipif(torch.cuda.is_available(), reason="this worker runs on the CPU, and needs the interpreter")
def test_the_edit_passes_the_gates_and_gate_2_sees_its_writes(device, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    worker = Worker(Function(step), [tuple(step_inputs(1, 1, 2, 12, 8, device=device))], tmp_path)
    assert not worker.setup.facts.clears_cache
    verdict = worker.verdict(edit := edit_for(step_attention, worker.graphs(), clears_cache=False))
    assert (verdict.reason, verdict.model_checked) == ("", True)
    misplaced = edit.source.replace("tl.store(keys + at *", "tl.store(keys + (at + 1) *")
    assert worker.verdict(replace(edit, source=misplaced)).failed_gate == 2


@torch.no_grad()
def check_decoder(model, inputs, mode, tolerance):
    graphs = graphs_of(model, *copies(inputs))
    module = optimized_module(model, Recipe(mode, tuple(edit_for(rule, graphs) for rule in (few_rows, step_attention))))
    ours = copies(inputs)
    for _ in range(3):  # the last from tapes
        assert_close([module(*ours), *ours], [model(*inputs), *inputs], rtol=tolerance, atol=tolerance)
    assert module.forward.backend.failure is None
    work = work_of(module.forward.backend.programs[0].graph)
    return work[work.index("edit") :]


@pytest.mark.parametrize(("family", "rows"), [("Qwen3", 1), pytest.param("GPT2", 2, marks=pytest.mark.gpu)])
def test_a_decoders_layer_is_five_launches(device, family, rows):
    assert check_decoder(*decoder_step(family, rows, device=device), "eager", 1e-5)[:7] == [*["edit"] * 6, "add"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(1, 8, 4, 256, 64), (8, 8, 2, 4096, 128), (1, 12, 1, 1024, 64), (3, 1, 8, 777, 256)])
def test_real_sizes(sizes, dtype):
    assert check(step, step_inputs(*sizes, dtype, "cuda")) == ["edit"]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8])
def test_a_compiled_decoder_of_real_width(rows):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    model, inputs = decoder_step("Llama", rows, torch.bfloat16, "cuda", 1024, **sizes, head_dim=64)
    assert check_decoder(model, inputs, "default", 0.1)[:6] == ["edit"] * 6
