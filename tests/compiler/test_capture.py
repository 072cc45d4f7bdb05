import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelopt.compiler.capture import describe, is_random, trace
from kernelopt.ir.graph import Graph, TensorType
from tests.compiler.replay import Function, graphs_of


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.held = inner

    def forward(self, renamed):
        return self.held(renamed)


def fingerprint(model, x):
    (graph,) = graphs_of(model.eval(), x)
    return graph.fingerprint


def test_norms_and_softmax_are_still_whole():
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.Softmax(-1)).eval()
    (graph,) = graphs_of(model, torch.randn(2, 4, 6))
    kinds = [op.kind for op in graph.ops if op.target.startswith("aten.")]
    assert kinds == ["native_group_norm", "native_layer_norm", "_softmax"]


def test_writes_to_intermediates_become_functional():
    (graph,) = graphs_of(Function(lambda x: x.sin().relu_().add_(1)), torch.randn(3))
    assert [op.kind for op in graph.ops] == ["input", "sin", "relu", "add", "output"]


def test_writes_inside_composite_ops_become_functional_too():
    graph = describe(trace(lambda x, w: x @ w, [torch.randn(3), torch.randn(3, 2)]))
    assert [op.kind for op in graph.ops if op.target.startswith("aten.")] == ["unsqueeze", "mm", "squeeze"]


def test_ops_have_named_arguments_types_and_weights():
    (graph,) = graphs_of(nn.Linear(4, 3).eval(), torch.randn(2, 4))
    (product,) = graph.of_kind("addmm")
    assert product.is_vendor
    assert product.args["alpha"] == 1
    assert product.type == TensorType((2, 3), (3, 1), "float32", "cpu")
    assert [graph.operand(product, name).kind for name in ("self", "mat1", "mat2")] == ["weight", "input", "t"]


def test_a_graph_with_an_infinity_survives_json():
    graph = describe(trace(lambda x: x.masked_fill(x > 0, float("-inf")).double(), [torch.randn(3)]))
    assert msgspec.json.decode(msgspec.json.encode(graph), type=Graph) == graph


def test_the_boundary_is_what_a_region_reads_and_what_is_read_of_it():
    graph = describe(trace(lambda x: (x.exp().sin().cos(), x), [torch.randn(3)]))
    assert graph.boundary(["sin", "cos"]) == (("exp",), ("cos",))


def test_the_fingerprint_survives_wrapping_and_new_weights():
    x = torch.randn(2, 4)
    bare = fingerprint(nn.Linear(4, 3), x)
    assert fingerprint(Holder(nn.Linear(4, 3)), x) == bare
    assert fingerprint(nn.Sequential(Holder(nn.Linear(4, 3))), x + 1) == bare


def test_the_fingerprint_changes_with_shape_stride_type_and_constants():
    x, model = torch.randn(4, 4), Function(lambda x: x * 2)
    prints = [fingerprint(model, value) for value in (x, x[:3], x.t(), x.double())]
    assert len({*prints, fingerprint(Function(lambda x: x * 3), x)}) == 5


@pytest.mark.parametrize(
    ("function", "random"),
    [
        (lambda x: x + torch.rand_like(x), True),
        (lambda x: F.dropout(x, 0.5, training=True), True),
        (lambda x: F.dropout(x, 0.5, training=False), False),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False),
    ],
)
def test_only_ops_that_draw_numbers_are_random(function, random):
    assert any(map(is_random, trace(function, [torch.randn(1, 2, 4, 8)]).graph.nodes)) == random
