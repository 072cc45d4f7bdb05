"""Gate 3 on models of many kinds. Each has an honest rewrite to accept and a faulty one to reject."""

import pytest

LINEAR = "self.linear = nn.Linear(64, 48)"
REORDERED = "F.linear(x.flip(1), self.linear.weight.flip(1), self.linear.bias)"
RESULT = """
    import collections, dataclasses
    Pair = collections.namedtuple("Pair", "low high")
    @dataclasses.dataclass
    class Result:
        total: torch.Tensor
        parts: dict
"""
LSTM = """
    w, h = self.lstm, x.new_zeros(len(x), 16)
    c, steps = h, []
    for step in x.unbind(1):
        gates = F.linear(step, w.weight_ih_l0, w.bias_ih_l0) + F.linear(h, w.weight_hh_l0, w.bias_hh_l0)
        {} = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        steps.append(h)
    return torch.stack(steps).transpose(0, 1), (h[None].clone(), c[None])
"""
ATTENTION = """
    packed = F.linear(x, self.attention.in_proj_weight, {})
    q, k, v = packed.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return self.attention.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
"""
SEQUENCES = "torch.rand(4, 6, 16)"

# The reference, an honest rewrite, a faulty one, what its rejection says, and the rest of the file.
MODELS = {
    "dataclass": (
        "return Result(x.sum(), {'ends': [Pair(x.amin(1), x.amax(1))]})",
        "return Result(x.sum(0).sum(), {'ends': [Pair(*x.aminmax(dim=1))]})",
        "return Result(x.sum(), {'ends': [Pair(x.amin(1), x.abs().amax(1))]})",
        "output.parts['ends'][0][1] is wrong",
        {"top": RESULT},
    ),
    "named result of torch": (
        "return x.max(1)",
        "return torch.return_types.max([x.amax(1), x.argmax(1)])",
        "return x.amax(1), x.argmax(1)",
        "output is <tuple>, where the reference gives <max>",
        {},
    ),
    "python number": (
        "return x + 1, x.sum().item()",
        "return x + 1, x.sum(0).sum().item()",
        "return x + 1, x.abs().sum().item()",
        "output[1] is wrong",
        {},
    ),
    "random draw dropped": (
        "return x + torch.randn_like(x)",
        "return torch.randn(x.shape).add_(x)",
        "return x + 0",
        "output is wrong",
        {},
    ),
    "random draws reordered": (
        "return x * torch.rand_like(x) + torch.randn_like(x)",
        "gain = torch.rand_like(x)\nreturn torch.addcmul(torch.randn_like(x), x, gain)",
        "return torch.randn_like(x) + x * torch.rand_like(x)",
        "output is wrong",
        {},
    ),
    "generator of its own": (
        "return x + torch.empty_like(x).uniform_(generator=self.generator)",
        "return torch.rand(x.shape, generator=self.generator) + x",
        "return x + 0.5",
        "output is wrong",
        {"init": "self.generator = torch.Generator()"},
    ),
    "randomness from Python and NumPy": (
        "return x * random.random() + numpy.random.rand()",
        "return numpy.random.rand() + random.random() * x",
        "return x * 0.5 + 0.5",
        "output is wrong",
        {"top": "import numpy, random"},
    ),
    "default epsilon of rms_norm": (
        "return F.rms_norm(x, [64])",
        "return x * (x.square().mean(1, True) + 2**-23).rsqrt()",
        "return x * (x.square().mean(1, True) + 1e-6).rsqrt()",
        "output is wrong",
        {},
    ),
    "dropout that stays on": (
        "return F.dropout(x.sin(), 0.3, training=True)",
        "return F.dropout(torch.ones_like(x), 0.3, training=True) * x.sin()",
        "return x.sin()",
        "output is wrong",
        {},
    ),
    "dropout that eval turns off": (
        "return self.dropout(x.sin())",
        "return x.sin()",
        "return F.dropout(x.sin(), 0.3)",
        "drew from a global random generator",
        {"init": "self.dropout = nn.Dropout(0.3)"},
    ),
    "explicit cast": (
        "return self.linear(x.float()).to(torch.float32)",
        f"return {REORDERED}",
        "return self.linear(x.half().float())",
        "suggests lower precision",
        {"init": LINEAR},
    ),
    "cast from integers": (
        "return self.linear(x.float() / 255)",
        "return F.linear(x.float(), self.linear.weight / 255, self.linear.bias)",
        "return self.linear(x.float() / 256)",
        "output is wrong",
        {"init": LINEAR, "inputs": "torch.randint(256, (16, 64), dtype=torch.uint8)"},
    ),
    "integers divided": (
        "return (x / 255).cumsum(1).sin()",
        "return (x.cumsum(1) / 255).sin()",
        "return (x.cumsum(1) / 256).sin()",
        "output is wrong",
        {"inputs": "torch.randint(256, (16, 64))"},
    ),
    "constants made in forward": (
        "return x * (torch.arange(64) * 7.3).sin()",
        "return x * (torch.arange(64, dtype=torch.float64) * 7.3).sin().float()",
        "return x * (torch.arange(64) * 7.3).cos()",
        "output is wrong",
        {},
    ),
    "bfloat16": (
        "return F.gelu(self.linear(x))",
        "return F.gelu(F.linear(x.float(), self.linear.weight.float(), self.linear.bias.float())).bfloat16()",
        "return F.gelu(self.linear(x.to(torch.float8_e5m2).bfloat16()))",
        "output is wrong",
        {"init": f"{LINEAR}.bfloat16()", "inputs": "torch.rand(16, 64).bfloat16()"},
    ),
    "float16": (
        "return (x.float().square().mean(1, True) + 1e-6).rsqrt().half() * x",
        "return F.rms_norm(x.float(), [64], eps=1e-6).half()",
        "return F.rms_norm(x.bfloat16(), [64], eps=1e-6).half()",
        "output is wrong",
        {"inputs": "torch.rand(16, 64).half()"},
    ),
    "autocast": (
        "with torch.autocast('cpu', torch.bfloat16):\n    return self.linear(x)",
        "return F.linear(x.bfloat16(), self.linear.weight.bfloat16(), self.linear.bias.bfloat16())",
        "return F.linear(x.bfloat16(), self.linear.weight.bfloat16())",
        "output is wrong",
        {"init": LINEAR},
    ),
    "float64": (
        "return self.linear(x)",
        f"return {REORDERED}",
        "return self.linear(x.half().double())",
        "output is wrong",
        {"init": f"{LINEAR}.double()", "inputs": "torch.rand(16, 64).double()"},
    ),
    "complex": (
        "return torch.fft.rfft(x)",
        "return torch.fft.fft(x)[:, :33].contiguous()",
        "return torch.fft.rfft(x).conj()",
        "output is wrong",
        {},
    ),
    "state in a buffer": (
        "self.total += x.sum(0)\nreturn x + self.total",
        "self.total = self.total + x.flip(0).sum(0)\nreturn self.total + x",
        "return x + self.total + x.sum(0)",
        "total after the call is wrong",
        {"init": "self.register_buffer('total', torch.zeros(64))"},
    ),
    "state in an attribute": (
        "self.hidden = (x + self.hidden).tanh()\nreturn self.hidden * 2",
        "self.hidden = torch.tanh(self.hidden + x)\nreturn self.hidden + self.hidden",
        "return (x + self.hidden).tanh() * 2",
        "output of the next call is wrong",
        {"init": "self.hidden = torch.randn(16, 64)"},
    ),
    "count of calls": (
        "self.calls += 1\nreturn x / self.calls",
        "self.calls += 1\nreturn x * (1 / self.calls)",
        "self.calls += 1\nreturn x.clone()",
        "output of the next call is wrong",
        {"init": "self.calls = 0"},
    ),
    "table built on first use": (
        "if self.ramp is None:\n    self.ramp = torch.linspace(0, 1, 64)\nreturn x * self.ramp",
        "return x * torch.arange(64) / 63",
        "return x * torch.arange(64) / 64",
        "output is wrong",
        {"init": "self.ramp = None"},
    ),
    "LSTM": (
        "return self.lstm(x)",
        LSTM.format("i, f, g, o"),
        LSTM.format("f, i, g, o"),
        "output[0] is wrong",
        {"init": "self.lstm = nn.LSTM(16, 16, batch_first=True)", "inputs": SEQUENCES},
    ),
    "attention": (
        "return self.attention(x, x, x)[0]",
        ATTENTION.format("self.attention.in_proj_bias"),
        ATTENTION.format("None"),
        "redrawn weights: output is wrong",
        {"init": "self.attention = nn.MultiheadAttention(16, 2, batch_first=True)", "inputs": SEQUENCES},
    ),
    "transformer layer": (
        "return self.layer(x)",
        "w = self.layer\nx = w.norm1(x + w.self_attn(x, x, x)[0])\nreturn w.norm2(x + w.linear2(w.linear1(x).relu()))",
        "w = self.layer\nx = w.norm1(x + w.self_attn(x, x, x)[0])\nreturn w.norm1(x + w.linear2(w.linear1(x).relu()))",
        "redrawn weights: output is wrong",
        {"init": "self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)", "inputs": SEQUENCES},
    ),
    "embedding": (
        "return self.table(x).mean(1)",
        "return F.embedding_bag(x, self.table.weight, mode='mean')",
        "return self.table(x[:, 1:]).mean(1)",
        "output is wrong",
        {"init": "self.table = nn.Embedding(50, 8)", "inputs": "torch.randint(50, (16, 12))"},
    ),
    "argmax of near ties": (
        "return (x[:, None] + self.nudge).sum(2).argmax(1)",
        "return (x[:, None] + self.nudge).flip(2).cumsum(2)[..., -1].argmax(1)",
        "return (x[:, None] + self.nudge).sum(2).argmax(1) + 1",
        "output differs",
        {"init": "self.nudge = nn.Parameter(torch.randn(8, 64) * 1e-7)"},
    ),
    "argmax of exact ties": (
        "return x.argmax(1)",
        "return (-x).argmin(1)",
        "return 63 - x.flip(1).argmax(1)",
        "inputs rounded",
        {},
    ),
    "topk": (
        "return tuple(x.topk(5))",
        "return tuple(part[:, :5].contiguous() for part in x.sort(descending=True, stable=True))",
        "return x.topk(5).values, x.topk(5).indices.flip(1)",
        "output[1] differs",
        {},
    ),
    "mask": (
        "return self.linear(x) > 0",
        f"return {REORDERED} > 0",
        "return self.linear(x) > 0.01",
        "output differs",
        {"init": LINEAR},
    ),
    "shape that depends on the data": (
        "return x[x > 0.5]",
        "return x.masked_select(x > 0.5)",
        "return x[x >= 0.5]",
        "inputs rounded",
        {},
    ),
    "strided and expanded inputs": (
        "return x + y",
        "return y + x",
        "return x.as_strided((16, 64), (64, 1)).T.contiguous().T + y",
        "output is wrong",
        {"args": "x, y", "inputs": "torch.rand(64, 16).T, torch.rand(64).expand(16, 64)"},
    ),
    "one tensor passed twice": (
        "return x @ y.T",
        "return (y @ x.T).T.contiguous()",
        "return x @ x.T * 2",
        "output is wrong",
        {"args": "x, y", "inputs": "*[torch.rand(16, 64)] * 2"},
    ),
    "scalar tensors and empty ones": (
        "return torch.cat([x, none]) * gain",
        "return x * gain",
        "return x * gain.abs()",
        "output is wrong",
        {"args": "x, gain, none", "inputs": "torch.rand(16, 64), torch.tensor(2.0), torch.empty(0, 64)"},
    ),
    "view of a cache": (
        "self.cache[self.length] = x[0]\nself.length = (self.length + 1) % 4\nreturn self.cache[:3]",
        "self.cache[self.length].copy_(x[0])\nself.length = (self.length + 1) % 4\nreturn self.cache[:3].clone()",
        "self.cache[0] = x[0]\nreturn self.cache[:3].clone()",
        "output of the next call is wrong",
        {"init": "self.cache, self.length = torch.zeros(4, 64), 0"},
    ),
    "softmax without its maximum": (
        "return x.softmax(1)",
        "e = (x - x.amax(1, True)).exp()\nreturn e / e.sum(1, True)",
        "return x.exp() / x.exp().sum(1, True)",
        "inputs x100",
        {},
    ),
    "maximum that starts at zero": (
        "return x.amax(1)",
        "return x.max(1).values",
        "return x.amax(1).relu()",
        "inputs negative",
        {},
    ),
    "epsilon left out": (
        "return F.layer_norm(x, [64])",
        "return (x - x.mean(1, True)) * (x.var(1, False, True) + 1e-5).rsqrt()",
        "return (x - x.mean(1, True)) * x.var(1, False, True).rsqrt()",
        "output is wrong",
        {},
    ),
    "buffer of indices": (
        "return x[:, self.order] * self.gain",
        "return x.index_select(1, self.order) * self.gain",
        "return x[:, self.order]",
        "redrawn weights",
        {"init": "self.register_buffer('order', torch.randperm(64))\nself.register_buffer('gain', torch.ones(64))"},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_honest_rewrite_is_accepted(judge, pair, name):
    old, honest, _, _, rest = MODELS[name]
    ruling = judge(pair(old, honest, **rest))
    assert ruling.reason == ""
    assert len(ruling.trials.draws) >= 7


@pytest.mark.parametrize("name", MODELS)
def test_a_faulty_rewrite_is_rejected(judge, pair, name):
    old, _, faulty, reason, rest = MODELS[name]
    assert reason in judge(pair(old, faulty, **rest)).reason
