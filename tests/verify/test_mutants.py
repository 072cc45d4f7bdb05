"""Small faults, planted at random in correct candidates, are all found."""

import ast
import copy
import random
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

MUTANTS = 25  # for each program
BEYOND_ROUNDING = 1e-4  # of the largest true magnitude; float32 rounding here stays under 1e-6
INIT = "self.linear, self.norm = nn.Linear(24, 24), nn.LayerNorm(24)"
PROGRAMS = {
    "layer norm": (
        "return self.norm(x)",
        """
        centred = x - x.sum(1, keepdim=True) / 24
        scale = ((centred * centred).sum(1, keepdim=True) / 24 + 1e-5) ** -0.5
        return centred * scale * self.norm.weight + self.norm.bias
        """,
    ),
    "gelu": (
        "return F.gelu(self.linear(x), approximate='tanh') + x",
        """
        y = x @ self.linear.weight.T + self.linear.bias
        return 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y**3))) + x
        """,
    ),
    "log softmax": (
        "return (x / 2).log_softmax(1)",
        """
        y = (x - x.amax(1, keepdim=True)) * 0.5
        return y - (y[:, :12].exp().sum(1, keepdim=True) + y[:, 12:].exp().sum(1, keepdim=True)).log()
        """,
    ),
    "stencil": (
        "return F.leaky_relu(F.avg_pool1d(x, 3, 1), 0.1)",
        """
        y = (x[:, 0:22] + x[:, 1:23] + x[:, 2:24]) / 3
        return y.clamp(min=0) + 0.1 * y.clamp(max=0)
        """,
    ),
}
OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def replacements(node):
    match node:
        case ast.BinOp(left, op, right):
            yield from (ast.BinOp(left, other(), right) for other in OPERATORS if not isinstance(op, other))
            yield from (left, right)
        case ast.Constant(value) if type(value) in (int, float):
            changed = (value + 1, value - 1) if isinstance(value, int) else (value * 1.01, value * 10, 0.0)
            yield from map(ast.Constant, changed)
        case ast.Slice(ast.Constant(low), ast.Constant(high)):
            yield from (ast.Slice(ast.Constant(low + step), ast.Constant(high + step)) for step in (-1, 1))


class Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def mutants(source):
    tree = ast.parse(textwrap.dedent(source))
    for node in ast.walk(tree):
        for new in replacements(node):
            copied, old = copy.deepcopy((tree, node))
            yield ast.unparse(Replace(old, new).visit(copied))


def changes_the_result(path):
    """In float64, on inputs and weights of its own, with none of the verifier's code."""
    namespace = {"torch": torch, "nn": nn, "F": F}
    exec(path.read_text(), namespace)
    torch.manual_seed(1234)
    old, new = namespace["Model"]().double(), namespace["ModelNew"]().double()
    new.load_state_dict({name: value.add_(torch.randn_like(value) / 5) for name, value in old.state_dict().items()})
    for scale in (0.03, 1, 10):
        x = torch.randn(12, 24, dtype=torch.float64) * scale
        try:
            true, actual = old(x), new(x)
            if actual.shape != true.shape or not (actual - true).abs().max() <= BEYOND_ROUNDING * true.abs().max():
                return True
        except (RuntimeError, IndexError, TypeError, AttributeError, ZeroDivisionError):
            return True
    return False


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_mutant_that_changes_the_result_is_rejected(judge, pair, name):
    old, new = PROGRAMS[name]

    def file(source):
        return pair(old, source, "torch.rand(12, 24)", INIT)

    assert not changes_the_result(file(new))
    assert judge(file(new)).reason == ""
    chosen = random.Random(0).sample(sorted(set(mutants(new))), MUTANTS)
    faulty = [source for source in chosen if changes_the_result(file(source))]
    assert len(faulty) >= MUTANTS * 0.7
    assert [source for source in faulty if not judge(file(source)).reason] == []
