import copy
import dataclasses
import math

import msgspec
import pytest
import torch
from torch import nn

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.recipe import Recipe
from kernelopt.kernels.encoder_layer import encoder_layer
from kernelopt.rules import catalog
from kernelopt.rules.algebra import unfold_encoder, unread_rows
from kernelopt.rules.fusion import fused_attention
from kernelopt.verify.accuracy import FACTOR, FLOOR
from kernelopt.verify.static import vendor_objection
from tests.compiler.replay import Function, graphs_of
from tests.in_process import CPU, LiveProblem
from tests.rules.contexts import GPU, context
from tests.rules.rewrites import kinds, proposed, rewritten
from tests.runtime.delivered import Verified

OP = "_transformer_encoder_layer_fwd"
SAMPLES, LENGTH, WIDTH, HEADS = 3, 6, 16, 2
PADDING = torch.arange(LENGTH) >= torch.tensor([[6], [2], [0]])  # the last sample sees no key
FUTURE = torch.ones(LENGTH, LENGTH).triu(1)
MASKS = {
    "none": (None, None),
    "one for all": (FUTURE.bool(), 0),
    "padding": (torch.zeros(PADDING.shape).masked_fill(PADDING, -math.inf), 1),
    "broadcast, of a mild value": ((0.5 * FUTURE).expand(SAMPLES, HEADS, -1, -1), 2),
    "for each head": (torch.arange(SAMPLES * HEADS * LENGTH**2).view(SAMPLES, HEADS, LENGTH, LENGTH) % 5 == 0, 2),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def layer_op(mask_type=None, gelu=False, norm_first=False):
    def function(x, *rest):
        settings = (gelu, norm_first, 1e-3)
        return getattr(torch, OP)(
            x, x.shape[2], HEADS, *rest[:4], *settings, *rest[4:12], *rest[12:] or [None], mask_type
        )

    return function


def operands(mask=None, device="cpu"):
    weights = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), (WIDTH,), (24, WIDTH), (WIDTH, 24)]
    pairs = [torch.randn(shape, device=device) / 2 for weight in weights for shape in (weight, weight[:1])]
    return [torch.randn(SAMPLES, LENGTH, WIDTH, device=device), *pairs, *([] if mask is None else [mask.to(device)])]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(("gelu", "norm_first"), [(False, False), (True, True)])
def test_the_unfolded_layer_computes_what_the_op_does(name, gelu, norm_first, device):
    mask, mask_type = MASKS[name]
    function, inputs = layer_op(mask_type, gelu, norm_first), operands(mask, device)
    module = rewritten([unfold_encoder], function, inputs)
    assert OP not in kinds(module)
    truth = function(*(each.double() for each in inputs[:13]), *inputs[13:])
    ours, eager = module(*inputs), function(*inputs)
    assert torch.equal(ours.isnan(), truth.isnan())
    assert truth.isnan().any() == (name == "padding")
    error, reference, magnitude = (each.nan_to_num().abs().max() for each in (ours - truth, eager - truth, truth))
    assert error <= max(FACTOR * reference, FLOOR * magnitude)


def test_in_fp16_scores_do_not_overflow_where_the_ops_do_not():
    inputs = [each.half() for each in operands()]
    inputs[1].zero_()
    inputs[2].fill_(100)  # so that each score is 80,000 before its factor
    settings = {"heads": HEADS, "mask_type": None, "gelu": False, "norm_first": False, "eps": 1e-3}
    torch.testing.assert_close(encoder_layer(*inputs, **settings), layer_op()(*inputs), rtol=0.02, atol=0.02)


def changed(graph, **args):
    ops = (msgspec.structs.replace(op, args=op.args | args) if op.kind == OP else op for op in graph.ops)
    return msgspec.structs.replace(graph, ops=tuple(ops))


def moved(graph, device):
    replace = msgspec.structs.replace
    return replace(graph, ops=tuple(replace(op, type=op.type and replace(op.type, device=device)) for op in graph.ops))


def test_it_does_not_fire_where_the_ops_meaning_is_not_known():
    def fires(graph, autocast=False):
        return bool(list(unfold_encoder.propose(dataclasses.replace(context([graph]), autocast=autocast))))

    graph = describe(trace(layer_op(1), operands(PADDING)))
    assert fires(graph)
    assert fires(moved(graph, "cuda"), autocast=True)  # the op is then there only if the model turns autocast off
    assert not fires(graph, autocast=True)
    assert not fires(moved(graph, "xpu"))
    assert not any(fires(changed(graph, mask_type=other)) for other in (None, 0, 2))


def test_the_op_is_a_vendor_call():
    (proposal,) = proposed(unfold_encoder, layer_op(), operands())
    assert OP in vendor_objection(proposal.edit, "tune")


def test_the_rules_for_a_gpu_reach_what_it_shows():
    inputs = [torch.empty([16 * size for size in each.shape]) for each in operands()]
    module = trace(lambda *values: layer_op(1)(*values)[:, 0], [*inputs, torch.zeros(inputs[0].shape[:2])])

    def offered():
        slow = msgspec.structs.replace(GPU, flops_per_ms=GPU.flops_per_ms | {"float32": 1e9})
        seen = context([moved(describe(module), "cuda")], ms=1e-4, hardware=slow)
        return {each.edit.name for each in catalog.proposals(seen)}

    assert offered() == {"encoder layers unfolded", "CUDA graph"}
    (proposal,) = unfold_encoder.propose(context([describe(module)]))
    apply_edit(module, proposal.edit, proposal.edit.sites_in(describe(module)))
    assert offered() >= {"two-term products in groups", "tiled attention", "residual sums in their norms"}


def test_only_the_layer_is_hidden_from_a_captured_graph():
    """If a release of torch kept its op for self-attention too, that would need a rule."""
    attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True).eval()
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=True).eval()
    (graph,) = graphs_of(Function(lambda x: layer(attention(x, x, x)[0])), operands()[0])
    assert [op.kind for op in graph.of_kind(OP, "_native_multi_head_attention", "_softmax")] == ["_softmax", OP]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)[:, 0]


def padded(length):
    return torch.randn(SAMPLES, length, WIDTH), torch.arange(length) >= torch.tensor([[length], [2], [4]])


def stacked(model, inputs, *rules):
    """Each rule's edit on the graph that the ones before it leave."""
    edits = ()
    for rule in rules:
        graphs = graphs_of(model, *inputs, edits=edits)
        edits += (next(rule.propose(context(graphs, mode="eager", ms=1e-3, hardware=CPU))).edit,)
    return Recipe("eager", edits)


def test_a_recipe_that_builds_on_it_passes_the_gates_and_is_read_back(tmp_path):
    model, inputs = Classifier().eval(), padded(LENGTH)
    problem = LiveProblem(model, [inputs], tmp_path)
    recipe = stacked(model, inputs, unfold_encoder, unread_rows, fused_attention)
    recipe = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
    verdict = problem.verdict(recipe)
    assert (verdict.failed_gate, verdict.model_checked) == (None, True), verdict.reason
    x, padding = padded(LENGTH)
    truth = copy.deepcopy(model).double()(x.double(), padding)
    torch.testing.assert_close(problem.delivered(recipe)(x, padding), truth.float())


@pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
def test_an_export_keeps_the_unfolding_and_what_builds_on_it():
    model, inputs = Classifier().eval(), padded(LENGTH)
    module = Verified(model, *inputs).module(*stacked(model, inputs, unfold_encoder, unread_rows).edits)
    program = torch.export.export(module, inputs)
    products = [node.meta["val"].shape[0] for node in program.graph.nodes if "addmm" in str(node.target)]
    assert products[-1] == SAMPLES
    x, padding = padded(LENGTH)
    torch.testing.assert_close(program.module()(x, padding), model(x, padding))


def test_gate_2_gives_the_layer_its_real_mask(tmp_path):
    """The mask is floating by then, and a drawn one would hide every key and so every mistake."""
    problem = LiveProblem(Classifier().eval(), [padded(LENGTH)], tmp_path)
    (edit,) = problem.recipe(unfold_encoder).edits
    wrong = msgspec.structs.replace(edit, source=edit.source.replace("size**-0.5", "size**-0.4"))
    verdict = problem.verdict(Recipe("eager", (wrong,)))
    assert (verdict.failed_gate, "different result" in verdict.reason) == (2, True), verdict.reason


def test_one_edit_serves_a_range_of_lengths(tmp_path):
    if getattr(torch.ops.aten, OP).default not in torch._decomp.meta_table:
        pytest.skip("this release of torch cannot trace the op on sizes that vary")
    model, length = Classifier().eval(), torch.export.Dim("length", min=5, max=12)
    problem = LiveProblem(model, [padded(LENGTH)], tmp_path, ({1: length}, {1: length}))
    verdict = problem.verdict(recipe := problem.recipe(unfold_encoder))
    assert verdict.failed_gate is None, verdict.reason
    module = problem.delivered(recipe)
    for x, padding in map(padded, (5, 11)):
        truth = copy.deepcopy(model).double()(x.double(), padding)
        torch.testing.assert_close(module(x, padding), truth.float())
    assert [program.graph.of_kind(OP) for program in module.forward.backend.programs] == [[]]
