import functools
import math
import random
import sys
from unittest import mock

import msgspec
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.recipe import GraphEdit
from kernelopt.rules.fusion import attention_kernels, fused_attention
from kernelopt.rules.matching.attention import attentions
from kernelopt.rules.proposal import whole_source
from kernelopt.verify.static import objection
from tests.kernels.variants import variants
from tests.rules.contexts import GPU, call, context, product_calls
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced
from tests.rules.rewrites import kinds, signed
from tests.test_real_models import SIZES, Worker, tokens

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
aten = torch.ops.aten
LOWEST = torch.finfo(torch.float32).min
TILED, VENDOR, WIDE = "tiled attention", "attention's own arguments", "two-term attention"
# Arithmetic so slow that the kernels pay on tiny tensors.
SLOW = replace(GPU, flops_per_ms={"float32": 1e-5, "half": 1.0})


def edits(graph, hardware=SLOW):
    """By name, as they come back from storage, if each fused op or product were slow."""
    fused = [op for op in graph.ops if "attention" in op.kind or op.kind == "bmm"]
    calls = [call("attention", 1e9, arguments=tuple(graph.by_name[name].type for name in op.operands)) for op in fused]
    found = [each.edit for each in attention_kernels.propose(context([graph], calls, hardware=hardware))]
    assert not any(objection(edit, "replace") for edit in found)
    return {edit.name: msgspec.json.decode(msgspec.json.encode(edit), type=GraphEdit) for edit in found}


def rewritten(module, name=TILED, hardware=SLOW):
    """Gives the constants of the one pattern."""
    graph = on_gpu(describe(module))
    edit = edits(graph, hardware)[name]
    apply_edit(module, edit, edit.sites_in(graph))
    (pattern,) = edit.patterns
    return pattern.constants


def positions(x):
    return torch.arange(x.shape[-2], device=x.device)


def square(x):
    return torch.ones(x.shape[-2], x.shape[-2], device=x.device)


def packed(x, start=0):
    """As transformers tells the sequences in one row apart."""
    ids = (positions(x) + start)[None].expand(x.shape[0], -1)
    numbers = (torch.diff(ids, prepend=ids[:, :1] - 1) != 1).cumsum(-1)
    sample = torch.arange(x.shape[0], device=x.device)[:, None, None, None]
    row, column = positions(x)[None, None, :, None], positions(x)[None, None, None]
    return (ids[sample, column] <= ids[sample, row]) & (numbers[sample, row] == numbers[sample, column])


def padding(x):
    return (x[:, :1, None, :, 0] > -0.5) | (positions(x) == 0)


# Whether each is causal, and whether a mask is left that is the same for all queries (True) or not (False).
MASKS = {
    "positions": (lambda x: positions(x)[:, None] >= positions(x), True, None),
    "strict": (lambda x: ~(positions(x)[None] > positions(x).view(-1, 1)), True, None),
    "tril": (lambda x: square(x).tril() != 0, True, None),
    "triu": (lambda x: square(x).bool().triu(1).logical_not(), True, None),
    "transposed": (lambda x: square(x).triu().bool().T, True, None),
    "packed": (lambda x: packed(x, 3), True, None),
    "causal and padded": (lambda x: packed(x) & padding(x), True, True),
    "padded": (lambda x: (positions(x)[:, None] >= 0) & padding(x), False, True),
    "shifted": (lambda x: square(x).tril(1).bool(), False, False),
    "upper": (lambda x: square(x).triu().bool(), False, False),
    "window": (lambda x: square(x).tril().triu(-2).bool(), True, False),
    "prefix": (lambda x: square(x).tril().bool() | (positions(x) < 2), False, False),
    "padded queries": (lambda x: square(x).tril().bool() & padding(x).mT, True, False),
    "from data": (lambda x: (x[:, :1, :, :1] - x[:, :1, None, :, 0]) >= 0, False, False),
    "positions from data": (lambda x: (ids := padding(x).cumsum(-1)) <= ids.mT, False, False),
    "positions with a gap": (lambda x: positions(x)[:, None] >= positions(x) + positions(x), False, False),
}  # fmt: skip
REPEATS = [
    lambda x: x.repeat_interleave(2, 1),
    lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2),
    lambda x: torch.stack([x, x], 2).flatten(1, 2),  # these two stay outside
    lambda x: x.repeat(1, 2, 1, 1),
]
FORMS = [
    lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen),
    lambda q, k, v, seen: F.scaled_dot_product_attention(
        q, k, v, torch.where(~seen, LOWEST, 0.0).to(q.dtype), scale=0.2
    ),
    lambda q, k, v, seen: (q @ k.mT / 3).masked_fill(~seen, -1e9).softmax(-1) @ v,
    lambda q, k, v, seen: (q @ k.transpose(2, 3) + torch.where(seen, 0.0, -1e9)).softmax(-1) @ v,
]


def reading(function, *shapes):
    (found,) = attentions(describe(trace(function, signed(*shapes))))
    return found


@pytest.mark.parametrize("name", MASKS)
def test_only_what_the_graph_proves_becomes_an_argument(name):
    make, causal, one_row = MASKS[name]

    def function(x):
        return FORMS[0](x, x + 1, x + 2, make(x))

    for graph in (
        describe(trace(function, signed((2, 2, 6, 8)))),
        describe(traced(function, [("B", 2, "L", 8)], B=3, L=6)),
    ):
        (found,) = attentions(graph.with_formulas())
        assert (found.causal, found.mask and not found.mask_by_query, found.biases) == (causal, one_row, [])


@pytest.mark.parametrize("seed", range(len(MASKS)))
def test_random_spellings_match_float64(seed, device):
    draw = random.Random(seed)
    make, form, repeat = list(MASKS.values())[seed][0], FORMS[seed % 4], REPEATS[seed // 4]
    finish = draw.choice(
        [lambda y: y, lambda y: y.transpose(1, 2).contiguous(), lambda y: y.transpose(1, 2).flatten(2)]
    )
    prepare = draw.choice([lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2).contiguous()])

    def function(q, k, v):
        q, k, v = map(prepare, (q, k, v))
        return finish(form(q, repeat(k), repeat(v), make(q)))

    length = draw.randint(5, 12)
    inputs = signed((2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 8), device=device)
    module = trace(function, inputs)
    (found,) = attentions(describe(module))
    assert found.operands[1].shape[1] == (2 if seed < 8 else 4)
    rewritten(module)
    assert not any("softmax" in kind or "attention" in kind for kind in kinds(module))
    out, eager = module(*inputs), function(*inputs)
    seen = make(prepare(inputs[0])).any(-1).all()  # or else fp32 rounds away the scores under a fill
    assert_close(out, function(*(x.double() for x in inputs)).float() if seen else eager, rtol=1e-5, atol=1e-5)
    assert out.stride() == eager.stride()


def one_projection(x, bias):
    q, k, v = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in x.split(16, 2))
    table = (bias[:, None] - bias).permute(2, 0, 1)
    return (
        F.scaled_dot_product_attention(q, k, v, torch.where(padding(x[:, None] + 0), table, LOWEST))
        .transpose(1, 2)
        .flatten(2)
    )


def grouped(x):
    q, k = x.transpose(1, 2), x[:, :, :2].transpose(1, 2) * 0.5
    return F.scaled_dot_product_attention(q, REPEATS[1](k), REPEATS[1](k + 1), packed(q))


def two_biases(x, bias):
    table = (bias[:, None] - bias).permute(2, 0, 1)
    return ((x @ (x + 1).mT + table + x[:, :1, None, :, 0]) / 2).softmax(-1) @ (x + 2)


def cached(q, k):
    return F.scaled_dot_product_attention(q, k, k + 1, padding(k))


RANGES = {
    "one projection": (one_projection, [("B", "L", 48), ("L", 2)], TILED),
    "grouped": (grouped, [("B", "L", 4, 8)], TILED),
    "two biases": (two_biases, [("B", 2, "L", 8), ("L", 2)], TILED),
    "windows": (lambda x, *rest: windows(x.flatten(0, 1), *rest), [("B", 2, 7, 48), (2, 1, 1), (7,), (2, 7, 7)], TILED),
    "one query": (cached, [("B", 2, 1, 8), ("B", 2, "L", 8)], TILED),
    "wide": (lambda x: F.scaled_dot_product_attention(x, x + 1, x + 2), [("B", 1, "L", 136)], WIDE),
}


@pytest.mark.parametrize("name", RANGES)
def test_one_compiled_kernel_serves_a_range(name, device):
    function, shapes, edit = RANGES[name]
    module, counts = traced(function, shapes, device, B=3, L=8), []
    constants = rewritten(module, edit)
    assert ("parts" in constants) == (name == "one query")
    assert name == "windows" or "reshape" not in str(constants)
    assert name != "one projection" or {operand[0] for operand in constants["operands"]} == {0}
    with variants() as seen:
        for sizes in ({"B": 2, "L": 5}, {"B": 3, "L": 16}):
            inputs = drawn(shapes, device, sizes)
            assert_close(module(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
            counts.append(len(seen))
    assert counts[0] == counts[1]


def test_an_edit_holds_a_file_once_that_several_of_its_files_import():
    assert whole_source("vendor_attention").count("def _lines(") == 1


def test_only_pytorchs_own_causal_flag_keeps_a_hidden_nan_out(device):
    def flagged(x):
        return F.scaled_dot_product_attention(x, x + 1, x + 2, is_causal=True)

    def masked(x):
        return F.scaled_dot_product_attention(x, x + 1, x + 2, square(x).tril().bool())

    inputs = signed((1, 2, 9, 8), device=device)
    assert ["ignores_hidden" in rewritten(trace(each, inputs)) for each in (flagged, masked)] == [True, False]
    wide = [on_gpu(describe(trace(each, signed((1, 1, 5, 136))))) for each in (flagged, masked)]
    assert [WIDE in edits(graph) for graph in wide] == [False, True]


def test_pytorchs_own_written_out_form_for_grouped_heads(device):
    def function(q, k):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, k + 1, is_causal=True, enable_gqa=True)

    inputs = signed((2, 4, 9, 8), (2, 2, 9, 8), device=device)
    constants = rewritten(module := trace(function, inputs))
    assert constants["causal"] and {"mul", "clone", "bmm"}.isdisjoint(kinds(module))
    assert_close(module(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(lambda x: (positions(x)[:, None] >= 0).expand(2, 1, 9, 9), id="hides nothing"),
        pytest.param(lambda x: padding(x), id="padding"),
        pytest.param(lambda x: x[:, :1, :, :1] * x[:, :1, None, :, 1], id="bias"),
    ],
)
@pytest.mark.parametrize("key_heads", [2, 4])
def test_pytorchs_own_written_out_form_runs_in_sixteen_bits(mask, key_heads, device):
    def function(q, k):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, k + 1, mask(q), enable_gqa=True).transpose(1, 2).contiguous()

    inputs = [each.half() for each in signed((2, 4, 9, 8), (2, key_heads, 9, 8), device=device)]
    rewritten(module := trace(function, inputs))
    assert {"_to_copy", "bmm", "_safe_softmax"}.isdisjoint(kinds(module))
    truth = function(*(each.float() for each in inputs))
    assert module(*inputs).dtype == torch.float16
    assert (module(*inputs) - truth).abs().max() < 3 * (function(*inputs) - truth).abs().max()


def test_operands_stay_wide_where_the_result_does(device):
    def function(q):
        return (q.float() @ (q + 1).float().mT).softmax(-1) @ (q + 2).float()

    inputs = [each.half() for each in signed((2, 4, 9, 8), device=device)]
    rewritten(module := trace(function, inputs))
    assert_close(module(*inputs), function(*inputs))


def windows(x, gain, bias, mask, divides=False):
    """Cosine scores with a temperature for each head. The mask has one matrix for each window of an image."""
    q, k, v = x.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    scores = (scores / gain if divides else gain * scores) + bias
    scores = scores.unflatten(0, (-1, len(mask)))
    scores = scores.masked_fill(mask[:, None] > 1, -1e4) if divides else scores + mask[:, None]
    return (scores.flatten(0, 1).softmax(-1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(("divides", "dtype"), [(False, torch.float32), (True, torch.float32), (False, torch.float16)])
def test_a_gain_and_masks_of_five_dimensions(divides, dtype, device):
    function = functools.partial(windows, divides=divides)
    inputs = [each.to(dtype) for each in signed((4, 7, 48), (2, 1, 1), (2, 7, 7), (2, 7, 7), device=device)]
    module = trace(function, inputs)
    assert list(fused_attention.propose(context([describe(module)], hardware=replace(GPU, bytes_per_ms=1.0)))) == []
    constants = rewritten(module)
    assert [final for *_, final in constants["folds"]] == [[4, 1, 7, 7]] and "bmm" not in kinds(module)
    inputs[1][0], inputs[1][1], inputs[0][1, 3, 20] = -0.3, 2.0, math.inf
    truth = function(*(each.double() for each in inputs))
    tolerance = 2e-6 if dtype == torch.float32 else 4e-3
    assert_close(module(*inputs).double(), truth, equal_nan=True, rtol=0, atol=tolerance)


def test_a_gain_that_makes_up_for_the_fill_lets_hidden_keys_count(device):
    def function(q, k, gain):
        return (q @ k.mT * gain).masked_fill(positions(k) > 8, -1e4).softmax(-1) @ (k + 1)

    inputs = [each.abs().to(device) for each in signed((1, 1, 9, 8), (1, 1, 70, 8))] + [torch.tensor(-1e6)]
    rewritten(module := trace(function, inputs))
    assert_close(module(*inputs), (inputs[1][:, :, 9:] + 1).mean(2, keepdim=True).expand(1, 1, 9, 8))


def test_small_products_count_as_they_were_measured():
    with FakeTensorMode():
        shapes = (512, 49, 48), (2, 1, 1), (2, 49, 49), (64, 49, 49)
        graph = on_gpu(describe(trace(windows, [torch.empty(shape) for shape in shapes])))
    calls = product_calls(graph, 0.04)
    assert [len(list(attention_kernels.propose(context([graph], each)))) for each in ([], calls)] == [0, 1]


def test_a_mask_is_computed_only_as_far_as_it_is_read(device):
    for name, shapes in (("packed", []), ("padded", [(2, 1, 1, 6)])):
        module = trace(
            lambda x, name=name: FORMS[0](x, x + 1, x + 2, MASKS[name][0](x)), signed((2, 2, 6, 8), device=device)
        )
        rewritten(module)
        graph = describe(module)
        (op,) = (op for op in graph.ops if op.kind.startswith("edit_"))
        assert [each.shape for name in op.operands if (each := graph.by_name[name].tensor).dtype == "bool"] == shapes


@pytest.mark.parametrize("name", ["packed", "causal and padded"])
def test_wide_heads_with_masks_and_groups(name, device):
    def function(q, k):
        return FORMS[0](q, REPEATS[0](k), REPEATS[0](k + 1), MASKS[name][0](q)).transpose(1, 2).contiguous()

    inputs = signed((1, 4, 5, 136), (1, 2, 5, 136), device=device)
    rewritten(module := trace(function, inputs), WIDE)
    assert_close(module(*inputs), function(*inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["packed", "padded"])
def test_half_precision_goes_to_the_vendors_kernel_with_its_own_arguments(name, device):
    def function(q, k, v):
        k, v = (REPEATS[1](x) if name == "packed" else x.repeat(1, 2, 1, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.where(MASKS[name][0](q), q.new_zeros(()), -65504.0))

    inputs = [x.half() for x in signed((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8), device=device)]
    inputs[1][0, 0, 5, 0] = inputs[2][1, 0, 5, 0] = math.nan
    constants = rewritten(module := trace(function, inputs), VENDOR)
    assert ("causal" in constants, "mask" in constants) == (name == "packed", name == "padded")
    assert VENDOR not in edits(on_gpu(describe(module)))
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as vendor:
        module(*inputs)
    *_, is_causal = vendor.call_args.args
    assert is_causal == (name == "packed")
    assert_close(module(*inputs), function(*inputs), equal_nan=True, rtol=0, atol=4e-3)


def as_on_a_gpu(backend, dtype, **example):
    """What PyTorch makes of a padded encoder's attention there."""

    def function(x, lengths):
        q, k, v = (x.transpose(1, 2) + n for n in range(3))
        seen = (positions(q)[:, None] >= 0) & (lengths > 0)[:, None, None]
        q, k, v = (part.to(dtype) for part in (q, k, v))
        low, zero = (torch.scalar_tensor(n, dtype=dtype, device=x.device) for n in (-65504.0, 0.0))
        bias = torch.where(seen, zero, low)
        if backend == "cudnn":
            return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False)[0]
        bias = aten.slice(F.pad(bias, (0, 8 - q.shape[2] % 8)), -1, 0, q.shape[2]).expand(-1, 12, -1, -1)
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0]

    return traced(function, [("B", "L", 12, 64), ("B", "L")], **example)


@pytest.mark.parametrize(("backend", "dtype"), [("cudnn", torch.bfloat16), ("efficient", torch.float32)])
def test_a_gpus_own_ops_are_replaced_over_a_range_at_real_ceilings(backend, dtype):
    module = as_on_a_gpu(backend, dtype, B=53, L=389)
    graph = on_gpu(describe(module))
    (proposal,) = attention_kernels.propose(context([graph]))
    apply_edit(module, proposal.edit, proposal.edit.sites_in(graph))
    assert proposal.edit.name == TILED and {"where", "constant_pad_nd"}.isdisjoint(kinds(module))
    assert proposal.edit.patterns[0].constants["mask"][1:] == [True, True]


def test_plain_half_precision_attention_leaves_cudnn_only_over_a_range():
    def function(x):
        return aten._scaled_dot_product_cudnn_attention(*((x + n).half() for n in range(3)), None, False)[0]

    with FakeTensorMode():
        fixed = trace(function, [torch.empty(8, 12, 1024, 64)])
    for module, names in ((fixed, set()), (traced(function, [("B", 12, "L", 64)], B=8, L=1024), {TILED, VENDOR})):
        assert {each.edit.name for each in attention_kernels.propose(context([on_gpu(describe(module))]))} == names


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), id="live dropout"),
        pytest.param(lambda x: F.scaled_dot_product_attention(*[x.double()] * 3), id="float64"),
        pytest.param(lambda x: F.scaled_dot_product_attention(x, x, x, scale=-1.0), id="negative scale"),
        pytest.param(
            lambda x: sum(y.sum() for y in aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)), id="totals"
        ),
        pytest.param(
            lambda x: aten._scaled_dot_product_flash_attention(x[:, :, :2], x, x, 0.0, True)[0], id="other triangle"
        ),
        pytest.param(
            lambda x: ((x @ x.mT).masked_fill(padding(x), -1e9) + x[..., :6]).softmax(-1) @ x, id="bias after the fill"
        ),
        pytest.param(lambda x: (x @ x.mT * x[:, :, :1, :6]).softmax(-1) @ x, id="a gain for each key"),
        pytest.param(lambda x: (x[..., :1] / (x @ x.mT)).softmax(-1) @ x, id="division by the scores"),
        pytest.param(lambda x: ((x @ x.mT + x[..., :6]) * x[..., :1]).softmax(-1) @ x, id="gain after a bias"),
    ],
)
def test_the_rule_does_not_fire(function):
    assert edits(on_gpu(describe(trace(function, signed((2, 2, 6, 8)))))) == {}


def test_a_mask_that_is_an_input_or_has_a_mild_fill_stays_live():
    found = reading(lambda x, mask: FORMS[0](x, x + 1, x + 2, mask > 0), (2, 2, 6, 8), (6, 6))
    assert (found.causal, found.mask_by_query) == (False, True)
    found = reading(lambda x: FORMS[0](x, x + 1, x + 2, torch.where(packed(x), 0.0, -5.0)), (2, 2, 6, 8))
    assert (found.causal, found.mask, found.biases[0][0].kind) == (False, None, "where")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this worker's model is on the CPU")
def test_a_library_decoder_passes_the_gates(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(attention_kernels, "is_usable", lambda found: True)
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, use_cache=False)
    worker = Worker(transformers.LlamaModel(config).eval(), [{"input_ids": tokens(1)["input_ids"]}], tmp_path)
    edit = edits(*worker.graphs())[TILED]
    assert edit.patterns[0].constants["causal"] and "mask" not in edit.patterns[0].constants
    verdict = worker.verdict(edit)
    assert (verdict.reason, verdict.model_checked) == ("", True)
