"""Faults that the sample, a fill or a fresh weight would hide. Each kind has an honest rewrite and a faulty one."""

import pytest
import torch

LINEAR = "self.linear = nn.Linear(64, 48)"
SCORES = "self.linear(x)"
REORDERED = "F.linear(x.flip(1), self.linear.weight.flip(1), self.linear.bias)"
SUMMED = "x @ self.linear.weight.sum(0) + self.linear.bias.sum()"
COARSE = "self.linear(x.half().float())"
BANNED = "(torch.arange(48) % 7 == 0)"
MASKED = {"args": "x, mask", "inputs": "torch.rand(4, 12, 16), torch.ones(4, 12, dtype=torch.bool)"}
ATTENTION = {"args": "q, k, v, mask", "inputs": "*torch.rand(3, 4, 12, 16), torch.ones(4, 1, 12, dtype=torch.bool)"}
CAUSAL = "self.norm = nn.LayerNorm(64)\nself.register_buffer('mask', torch.ones(32, 32).tril(), persistent=False)"
IDS = {"init": "self.table = nn.Embedding(50, 8)", "inputs": "torch.randint(1, 50, (4, 12))"}


def filled(template, reason="without its fill is wrong", **rest):
    """The scores, reordered, and from coarser operands, each under the same fill."""
    bodies = (f"return {template.format(scores)}" for scores in (SCORES, REORDERED, COARSE))
    return (*bodies, reason, {"init": LINEAR} | rest)


def held(init, read, reason="redrawn weights: output is wrong"):
    """A tensor that starts as ones, wherever the model keeps it."""
    return f"return x * {read}", f"return {read} * x", "return x * 1", reason, {"init": init}


def nested(inputs, read, top=""):
    rest = {"inputs": inputs, "top": top}
    return f"return {read}.relu()", f"return {read}.clamp(min=0)", f"return {read} * 1", "inputs signed", rest


KINDS = {
    "fill of -1e4": filled(f"{{}}.masked_fill({BANNED}, -1e4)"),
    "fill on most positions": filled(f"{{}}.masked_fill(~{BANNED}, 1e9)"),
    "fill that is added": filled(f"{{}} + {BANNED} * -1e9"),
    "fill under a log softmax": filled(f"{{}}.masked_fill({BANNED}, -1e9).log_softmax(1)"),
    "fill that is scaled": filled(f"{{}}.masked_fill({BANNED}, -1e9) * torch.linspace(1, 30, 48)"),
    "fill that follows the data": filled("{}.masked_fill(x[:, :48] > x[:, 1:49], -1e9)"),
    "fill taken from the type": filled(f"{{}}.masked_fill({BANNED}, torch.finfo(x.dtype).min)"),
    "two fills": filled(
        f"{{}}.masked_fill({BANNED}, -1e30).masked_fill({BANNED}.roll(1), -1e9)", "without its two largest fills"
    ),
    "small sentinel beside tiny values": filled(f"({{}} * 1e-5).masked_fill({BANNED}, -1)"),
    "fill in a large output": filled(
        "{}.index_fill(1, torch.tensor([1]), -1e9)[:, None].repeat(1, 100, 1)",
    ),
    "fill that bfloat16 rounds": (
        f"return self.linear(x).masked_fill({BANNED}, -1e9)",
        f"return {REORDERED}.masked_fill({BANNED}, -1e9)",
        f"return (self.linear(x) * 1.05).masked_fill({BANNED}, -1e9)",
        "without its fill is wrong",
        {"init": f"{LINEAR}.bfloat16()", "inputs": "torch.rand(16, 64).bfloat16()"},
    ),
    "the fill itself": (
        f"return self.linear(x).masked_fill({BANNED}, torch.finfo(x.dtype).min)",
        f"return self.linear(x).masked_fill({BANNED}, torch.finfo(torch.float32).min)",
        f"return self.linear(x).masked_fill({BANNED}, 0)",
        "output is wrong",
        {"init": LINEAR},
    ),
    "argmax beside a fill": (
        f"return self.linear(x).masked_fill({BANNED}, -1e9).argmax(1)",
        f"return {REORDERED}.masked_fill({BANNED}, -1e9).argmax(1)",
        f"return (-self.linear(x)).masked_fill({BANNED}, -1e9).argmax(1)",
        "output differs",
        {"init": LINEAR},
    ),
    "plain attribute": held("self.gain = torch.ones(64)", "self.gain"),
    "tensor in a list": held("self.gains = [torch.ones(64)]", "self.gains[0]"),
    "tensor in a tuple in a dict": held("self.gains = {'a': (torch.ones(64),)}", "self.gains['a'][0]"),
    "tensor in an object": held("import types\nself.o = types.SimpleNamespace(g=torch.ones(64))", "self.o.g"),
    "class attribute": held("Model.gain = torch.ones(64) if type(self) is Model else Model.gain", "self.gain"),
    "floating mask of ones": (
        "return x.masked_fill(self.keep == 0, 0)",
        "return torch.where(self.keep != 0, x, 0)",
        "return x * 1",
        "varied tables",
        {"init": "self.register_buffer('keep', torch.ones(64))"},
    ),
    "array attribute": held("self.gain = torch.ones(64).numpy()", "torch.as_tensor(self.gain)"),
    "complex buffer": held("self.register_buffer('z', torch.ones(64, dtype=torch.cfloat))", "self.z.abs()"),
    "8-bit float": held("self.register_buffer('g', torch.ones(64).to(torch.float8_e4m3fn))", "self.g.float()"),
    "sparse buffer": held("self.register_buffer('g', torch.ones(64).to_sparse())", "self.g.to_dense()"),
    "integer parameter": held(
        "self.g = nn.Parameter(torch.ones(64, dtype=torch.int8), requires_grad=False)", "self.g", "varied tables"
    ),
    "bool buffer": held("self.register_buffer('g', torch.ones(64, dtype=torch.bool))", "self.g", "varied tables"),
    "causal buffer taken for granted": (
        "return (x @ x.T).masked_fill(self.mask[:16, :16] == 0, -torch.inf).softmax(1)",
        "return torch.where(self.mask[:16, :16] != 0, x @ x.T, -torch.inf).softmax(1)",
        "return (x @ x.T).masked_fill(torch.ones(16, 16).tril() == 0, -torch.inf).softmax(1)",
        "varied tables",
        {"init": CAUSAL},
    ),
    "affine beside an additive causal buffer": (
        "return (x @ x.T + (self.mask[:16, :16] - 1) * 1e9).softmax(1) @ self.norm(x)",
        "return ((self.mask[:16, :16] - 1) * 1e9 + x @ x.T).softmax(1) @ self.norm(x)",
        "return (x @ x.T + (self.mask[:16, :16] - 1) * 1e9).softmax(1) @ F.layer_norm(x, [64])",
        "redrawn weights: output is wrong",
        {"init": CAUSAL},
    ),
    "weight beside one that must stay as it is": (
        "return x * self.gain + self.unit.acos() + (-self.unit.acos()).sqrt()",
        "return self.gain * x + self.unit.acos() + (-self.unit.acos()).sqrt()",
        "return x * self.gain.abs() + self.unit.acos() + (-self.unit.acos()).sqrt()",
        "redrawn weights: output is wrong",
        {"init": "self.unit, self.gain = nn.Parameter(torch.ones(64)), nn.Parameter(torch.ones(64))"},
    ),
    "mapping": nested("collections.UserDict(a=torch.rand(16, 64))", "x['a']", "import collections"),
    "read-only mapping": nested("types.MappingProxyType({'a': torch.rand(16, 64)})", "x['a']", "import types"),
    "array that the file keeps": nested(
        "{'a': [ARRAY]}", "torch.tensor(x['a'][0])", "ARRAY = torch.rand(16, 64).numpy()\nARRAY.flags.writeable = False"
    ),
    "dataclass": nested(
        "Batch(torch.rand(16, 64))", "x.a", "import dataclasses\nBatch = dataclasses.make_dataclass('Batch', ['a'])"
    ),
    "all-false padding mask": (
        "return x.masked_fill(mask[..., None], 0).sum(1)",
        "return torch.where(mask[..., None], 0, x).sum(1)",
        "return x.sum(1)",
        "varied integers",
        MASKED | {"inputs": "torch.rand(4, 12, 16), torch.zeros(4, 12, dtype=torch.bool)"},
    ),
    "first token taken for valid": (
        "return (x * mask[..., None])[:, 0]",
        "return x[:, 0] * mask[:, :1]",
        "return x[:, 0] * 1",
        "left-padded integers",
        MASKED,
    ),
    "lengths that are all full": (
        "return x[torch.arange(4), mask - 1]",
        "return x.flatten(0, 1)[torch.arange(4) * 12 + mask - 1]",
        "return x[:, -1].contiguous()",
        "varied integers",
        MASKED | {"inputs": "torch.rand(4, 12, 16), torch.full((4,), 12)"},
    ),
    "even offsets taken for granted": (
        "return F.embedding_bag(torch.arange(64), x, ends, mode='sum', include_last_offset=True)",
        "return torch.stack([x[a:b].sum(0) for a, b in zip(ends, ends[1:])])",
        "return x.view(4, 16, 8).sum(1)",
        "output is wrong",
        {"args": "x, ends", "inputs": "torch.rand(64, 8), torch.arange(0, 65, 16)"},
    ),
    "padding token that the sample lacks": (
        "return self.table(x) * (x != 0)[..., None]",
        "return self.table(x).masked_fill((x == 0)[..., None], 0)",
        "return self.table(x)",
        "output is wrong",
        IDS,
    ),
    "masked values multiplied by zero": (
        "return x.relu().masked_fill(~mask[..., None], 0).sum((0, 1))",
        "return torch.where(mask[..., None], x, 0).relu().sum(1).sum(0)",
        "return (x.relu() * mask[..., None]).sum((0, 1))",
        "NaN where it is ignored",
        MASKED,
    ),
    "masked keys under an added mask": (
        "return (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(2) @ v",
        "return torch.where(mask, (k @ q.mT).mT, -torch.inf).softmax(2) @ v",
        "return (q @ k.mT + torch.where(mask, 0, -torch.inf)).softmax(2) @ v",
        "NaN where it is ignored",
        ATTENTION,
    ),
    "slice taken by a product": (
        "return x[:, :3].sum(1)",
        "return x[:, 0] + x[:, 1] + x[:, 2]",
        "return (x * (torch.arange(64) < 3)).sum(1)",
        "that the reference keeps finite",
        {},
    ),
    "maximum that drops NaN": (
        "return self.linear(x).relu()",
        f"return {REORDERED}.clamp(min=0)",
        "return self.linear(x).fmax(torch.zeros(()))",
        "hides the reference's NaN",
        {"init": LINEAR},
    ),
    "product with zeros skipped": (
        "return x[:, 0].diag() @ x",
        "return x[:, :1] * x",
        "return (x[:, :1] * x).nan_to_num()",
        "hides the reference's NaN",
        {},
    ),
    "scale shared by the whole batch": (
        "return self.linear(x).sum(1).sigmoid()",
        f"y = {SUMMED}\nreturn y.masked_fill(y.isinf(), torch.nan).sigmoid()",
        "return (self.linear(x) + 0 * x.abs().max()).sum(1).sigmoid()",
        "that the reference keeps finite",
        {"init": LINEAR},
    ),
    "infinities that cancel before a sigmoid": (
        "return self.linear(x).sum(1).sigmoid()",
        f"return {REORDERED}.sum(1).sigmoid()",
        f"return ({SUMMED}).sigmoid()",
        "with infinities, given weights: output hides the reference's NaN",
        {"init": LINEAR},
    ),
    "row of zeros": (
        "return F.normalize(x, dim=1)",
        "return x / x.norm(dim=1, keepdim=True).clamp(min=1e-12)",
        "return x / x.norm(dim=1, keepdim=True)",
        "empty rows",
        {"inputs": "torch.rand(2, 64, 3, 3)"},
    ),
    "empty mask row": (
        "return (x * mask[..., None]).sum(1) / mask.sum(1, True).clamp(min=1)",
        "return (mask[..., None] * x).sum(1) / mask.sum(1, True).clamp(min=0.5)",
        "return (x * mask[..., None]).sum(1) / mask.sum(1, True)",
        "empty rows",
        MASKED,
    ),
    "empty row of a padding mask": (
        "return (x * ~mask[..., None]).sum(1) / (~mask).sum(1, True).clamp(min=1)",
        "return (~mask[..., None] * x).sum(1) / (~mask).sum(1, True).clamp(min=0.5)",
        "return (x * ~mask[..., None]).sum(1) / (~mask).sum(1, True)",
        "empty rows",
        MASKED | {"inputs": "torch.rand(4, 12, 16), (torch.arange(12) > 8).repeat(4, 1)"},
    ),
    "padding token beside a value that is out of range": (
        "return self.table(x) * ((x[..., None] != 1) & (x[..., None] != 99))",
        "return self.table(x) * (x != 1)[..., None]",
        "return self.table(x)",
        "with 1 in input 0, redrawn weights",
        {"init": "self.table = nn.Embedding(50, 8, padding_idx=1)", "inputs": "torch.randint(2, 50, (4, 12))"},
    ),
    "ignored label": (
        "return F.cross_entropy(x, y, reduction='none', ignore_index=-1)",
        "return -x.log_softmax(1).gather(1, y[:, None].clamp(min=0))[:, 0].masked_fill(y == -1, 0)",
        "return -x.log_softmax(1).gather(1, y[:, None].clamp(min=0))[:, 0]",
        "-1 in input 1",
        {"args": "x, y", "inputs": "torch.rand(16, 64), torch.randint(64, (16,))"},
    ),
    "global": held("global GAIN\nGAIN = torch.ones(64) if type(self) is Model else GAIN", "GAIN"),
    "closure": held("gain = torch.ones(64)\nself.read = lambda: gain", "self.read()"),
    "default argument": held("self.read = lambda gain=torch.ones(64): gain", "self.read()"),
    "running maximum that starts at minus infinity": (
        "return x.logsumexp(1)",
        "return torch.logaddexp(x[:, :8].logsumexp(1), x[:, 8:].logsumexp(1))",
        "m = x[:, :8].amax(1)\n"
        "return torch.logaddexp((x[:, :8] - m[:, None]).exp().sum(1).log() + m, x[:, 8:].logsumexp(1))",
        "with infinities",
        {},
    ),
    "bits changed in place": (
        "y = x * 3\ny.view(torch.int32).bitwise_and_(0x7FFFFFFF)\nreturn y",
        "return (x * 3).abs()",
        "return (x * 3).abs().half().float()",
        "suggests lower precision",
        {},
    ),
    "bits of bfloat16": (
        "return (x.view(torch.int16) & 0x7FFF).view(x.dtype) + x",
        "return x.abs() + x",
        "return x + x",
        "inputs signed",
        {"inputs": "torch.rand(16, 64).bfloat16()"},
    ),
    "traced child": (
        "return self.norm(x)",
        "return F.layer_norm(x, [64], self.norm.weight, self.norm.bias)",
        "return F.layer_norm(x, [64])",
        "redrawn weights",
        {"init": "self.norm = torch.jit.trace(nn.LayerNorm(64), torch.rand(2, 64))"},
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", KINDS)
def test_the_honest_rewrite_is_accepted_and_the_faulty_one_rejected(judge, pair, name):
    if name == "traced child" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    old, honest, faulty, reason, rest = KINDS[name]
    ruling = judge(pair(old, honest, **rest))
    assert (ruling.reason, ruling.trials.degenerate) == ("", False)
    assert reason in judge(pair(old, faulty, **rest)).reason


def test_a_tensor_left_as_given_is_named(judge, pair):
    old, honest, _, _, rest = KINDS["weight beside one that must stay as it is"]
    assert "redrawn weights: unit left as given" in judge(pair(old, honest, **rest)).trials.dropped[0]


def test_an_input_that_cannot_vary_leaves_the_others_varied(judge, pair):
    rest = {
        "args": "types, mask",
        "inputs": "torch.zeros(4, 12, dtype=torch.long), torch.ones(4, 12, dtype=torch.long)",
        "init": "self.table = nn.Embedding(1, 8)",
    }
    ruling = judge(pair("return self.table(types) * mask[..., None]", "return self.table(types)", **rest))
    assert "varied integers" in ruling.reason
    assert "input 0 left as given" in ruling.trials.dropped[0]


def test_an_unsaved_buffer_reaches_a_candidate_under_another_name(judge, pair, write):
    reference = pair("return x * self.gain", "pass", init="self.gain = torch.linspace(1, 2, 64)")
    candidate = """
        class ModelNew(nn.Module):
            def __init__(self):
                super().__init__()
                self.work = torch.zeros(64)
                self.register_buffer("scale", torch.linspace(1, 2, 64)[None], persistent=False)
            def forward(self, x):
                return x * self.scale + self.work
    """
    assert judge(reference, write(candidate, "new.py")).reason == ""


@pytest.mark.parametrize(("result", "is_right"), [("x * SCALE", True), ("x * 1", False)])
def test_a_global_behind_a_function_reaches_a_candidate_in_another_file(judge, pair, write, result, is_right):
    top = "GAINS = {'a': torch.ones(64)}\n@torch.no_grad()\ndef scaled(x):\n    return x * GAINS['a']"
    candidate = f"""
        SCALE = torch.ones(64)
        class ModelNew(nn.Module):
            def forward(self, x):
                return {result}
    """
    assert (judge(pair("return scaled(x)", "pass", top=top), write(candidate, "new.py")).reason == "") == is_right


def test_a_cache_that_the_first_call_fills_is_not_redrawn(judge, pair):
    old = "return x * self.cache.setdefault(64, torch.linspace(0, 1, 64))"
    assert judge(pair(old, "return x * torch.linspace(0, 1, 64)", init="self.cache = {}")).reason == ""


def test_an_output_whose_wrong_answer_would_pass_is_not_verified(judge, pair):
    old = "return x + 1, 1000 + x.tanh() * 1e-4"
    ruling = judge(pair(old, old))
    assert "cannot tell a wrong output[1] from a right one" in ruling.reason
    assert (ruling.trials.blind, ruling.trials.degenerate) == (("output[1]",), False)


@pytest.mark.parametrize(
    "second",
    ["x", "x.new_ones(3)", "x.softmax(1).sum(1)", "F.layer_norm(x, [64]).mean(1)", "(-x.abs()).relu()", "x.isnan()"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_echo_or_a_constant_beside_a_real_output_is_verified(judge, pair, second, dtype):
    old = f"return x.sin(), {second}"
    ruling = judge(pair(old, old, f"torch.rand(16, 64, dtype=torch.{dtype})"))
    assert (ruling.reason, ruling.trials.degenerate) == ("", False)
