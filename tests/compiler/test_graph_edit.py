import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import EditError, apply_edit
from kernelopt.compiler.instrumented import extract
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import GraphEdit
from tests.compiler.replay import Function, edit_of, graphs_of, loaded, pattern_of, site_of

TRITON = """
import torch
import triton
import triton.language as tl

@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < count) * factor, index < count)

def entry(x, factor):
    if factor == 1:
        return x
    result = torch.empty(x.shape, device=x.device)
    scale[(1,)](x.contiguous(), result, x.numel(), factor, BLOCK=16)
    return result
"""


def chain(x):
    first = x.sin()
    return first.cos() + first


def edited(function, expression, *ops, x):
    module = trace(function, [x])
    site = site_of(describe(module), *ops)
    apply_edit(module, edit_of(expression), [site])
    return module


@pytest.mark.parametrize(
    ("ops", "inputs", "outputs", "message"),
    [
        (("tan",), ("exp",), ("tan",), "no op named tan"),
        (("cos",), (), ("cos",), "reads sin, which is not among its inputs"),
        (("sin", "cos"), ("exp",), ("cos",), "sin is read outside the region"),
        (("sin", "add"), ("exp", "cos"), ("sin", "add"), "cos depends on the region itself"),
        (("cos",), ("sin",), ("cos", "exp"), "exp is among the outputs, but not in the region"),
        ((), (), (), "no outputs"),
        (("rand_like",), ("add",), ("rand_like",), "rand_like cannot be replaced"),
        (("sort",), ("rand_like",), ("sort",), "sort is not a tensor"),
    ],
)
def test_a_bad_region_is_refused_and_the_graph_left_alone(ops, inputs, outputs, message):
    module = trace(lambda x: torch.rand_like(chain(x.exp())).sort()[0], [torch.randn(3)])
    before, site = describe(module), Site("", ops, inputs, outputs)
    with pytest.raises(EditError, match=message):
        apply_edit(module, edit_of("lambda *inputs: inputs[0]"), [site])
    assert describe(module) == before


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("lambda x: x[:2]", r"returns float32\[2\]"),
        ("lambda x: x.double()", "returns float64"),
        ("lambda x: (x, x)", "returns 2 values, not 1"),
        ("lambda x: None", "returns a NoneType"),
        ("lambda x: x.cos_()", "writes to one of its inputs"),
        ("lambda x: torch.rand_like(x)", "draws random numbers"),
    ],
)
def test_a_bad_replacement_is_refused(expression, message):
    with pytest.raises(EditError, match=message):
        edited(chain, expression, "cos", x=torch.randn(3))


def test_an_extracted_region_computes_what_it_did_in_the_graph():
    x = torch.randn(3)
    module = trace(chain, [x])
    assert_close(extract(module, site_of(describe(module), "cos", "add"))(x), (x.cos() + x,))


def test_torch_code_is_inlined_with_its_constants():
    x = torch.randn(3)
    module = edited(chain, "lambda x: x * torch.tensor([1.0, 2.0, 3.0])", "cos", x=x)
    assert_close(module(x), x.sin() * torch.tensor([2.0, 3.0, 4.0]))
    assert [op.kind for op in describe(module).of_kind("cos", "mul")] == ["mul"]


def test_a_region_with_two_outputs_may_have_a_reader_in_its_middle():
    x = torch.randn(3)
    module = edited(lambda x: x.sin().exp() + x.cos(), "lambda x: (x * 2, x * 3)", "sin", "cos", x=x)
    assert_close(module(x), (x * 2).exp() + x * 3)


def test_a_result_gets_the_strides_that_a_later_view_needs():
    x = torch.randn(3, 3)
    assert_close(edited(lambda x: x.sin().view(-1), "lambda x: (x * 2).t()", "sin", x=x)(x), (x * 2).t().flatten())


def test_attention_without_dropout_can_be_replaced_and_can_replace():
    x = torch.randn(1, 2, 4, 8)
    module = trace(lambda x: F.scaled_dot_product_attention(x, x, x), [x])
    graph = describe(module)
    site = site_of(graph, *(op.name for op in graph.ops[1:-1]))
    apply_edit(module, edit_of("lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, -x)"), [site])
    assert_close(module(x), -F.scaled_dot_product_attention(x, x, x))


def test_one_site_may_read_the_output_of_another():
    model, x = Function(lambda x: x.sin().cos()), torch.randn(3)
    (graph,) = graphs_of(model, x)
    edit = edit_of("lambda x, by: x + by", pattern_of(graph, "sin", by=1), pattern_of(graph, "cos", by=10))
    assert_close(loaded(model, [edit], x)(x), x + 11)


def test_two_sites_that_share_a_trace_stay_two_inputs_of_a_later_edit():
    model, x, y = Function(lambda x, y: x.sin() - y.sin()), torch.randn(3), torch.randn(3)
    first = edit_of("torch.cos", pattern_of(graphs_of(model, x, y)[0], "sin"))
    second = edit_of("lambda a, b: a - 2 * b", pattern_of(graphs_of(model, x, y, edits=[first])[0], "sub"))
    assert_close(loaded(model, [first, second], x, y)(x, y), x.cos() - 2 * y.cos())


def test_an_edit_applies_to_the_ops_of_an_earlier_one_whatever_else_is_applied():
    model, x = Function(chain), torch.randn(3)
    (graph,) = graphs_of(model, x)
    first = edit_of("lambda x: x.exp() * 2", pattern_of(graph, "cos"))
    (after,) = graphs_of(model, x, edits=[first])
    second = edit_of("lambda x: -x", pattern_of(after, after.of_kind("exp")[0].name))
    other = edit_of("lambda x: x.tan()", pattern_of(graph, "sin"))
    assert_close(loaded(model, [first, second], x)(x), -x.sin())
    assert_close(loaded(model, [first, other, second], x)(x), -x.tan())


def test_triton_code_runs_as_one_opaque_op(device):
    model, x = Function(lambda x: x.sin() + 1), torch.randn(3, 4, device=device).t()
    (graph,) = graphs_of(model, x)
    module = loaded(model, [GraphEdit("scale", "llm", TRITON, "entry", (pattern_of(graph, "sin", factor=3.0),))], x)
    assert_close(module(x), x * 3 + 1, check_stride=True)
    after = module.forward.backend.programs[0].graph
    assert after.sole_user(after.ops[0]).target.startswith("kernelopt.edit_")


DIVIDES = "import triton\ndef entry(scale, x):\n    assert scale.device == x.device\n    return x / (3 * scale)\n"


def by_a_host_scalar(x):
    return x / (torch.tensor(4.0).sqrt() * 3) + 1


def test_a_replacement_gets_the_hosts_scalars_on_the_device_of_its_results():
    module = trace(by_a_host_scalar, [torch.empty(5, device="meta")])
    apply_edit(module, GraphEdit("divide", "llm", DIVIDES, "entry", ()), [site_of(describe(module), "mul", "div")])
    (call,) = (node for node in module.graph.nodes if str(node.target).startswith("kernelopt."))
    assert {value.device.type for value in (*(node.meta["val"] for node in call.args), *call.meta["val"])} == {"meta"}


@pytest.mark.parametrize("mode", ["eager", "default"])
def test_a_host_scalar_keeps_its_value_in_a_replacement(mode, device):
    model, x = Function(by_a_host_scalar), torch.randn(5, device=device)
    edit = GraphEdit("divide", "llm", DIVIDES, "entry", (pattern_of(*graphs_of(model, x), "mul", "div"),))
    assert_close((module := loaded(model, [edit], x, mode=mode))(x), x / 6 + 1)
    if mode == "default":  # as an input, the scalar would keep the call out of a CUDA graph
        (program,) = module.forward.backend.programs
        assert set(program.inductor.device_types) == {device}
        assert "arg1_1" not in program.source


def test_a_replacement_may_read_more_tensors_than_an_op_has_arguments(device):
    model = Function(lambda *rows: torch.stack([row.T for row in rows]).sum(0) + 1)
    rows = [torch.randn(3, 4, device=device) for _ in range(70)]
    source = "import triton\ndef entry(*rows):\n    assert rows[-1].stride() == (1, 4)\n    return sum(rows)\n"
    edit = GraphEdit("sum", "llm", source, "entry", (pattern_of(*graphs_of(model, *rows), "stack", "sum_1"),))
    assert_close(loaded(model, [edit], *rows, mode="default")(*rows), model(*rows))


@pytest.mark.parametrize("source", [TRITON, "entry = lambda x, factor: x[:]"], ids=["opaque", "inlined"])
def test_a_fresh_result_does_not_become_an_alias_of_the_input(source):
    model, x = Function(lambda x: x * 1), torch.ones(3)
    (graph,) = graphs_of(model, x)
    edit = GraphEdit("identity", "llm", source, "entry", (pattern_of(graph, "mul", factor=1),))
    loaded(model, [edit], x)(x).zero_()
    assert x.tolist() == [1, 1, 1]


def test_a_write_to_an_input_still_happens_once_and_cannot_be_replaced():
    model, x = Function(lambda x: x.add_(1).sin()), torch.zeros(3)
    (graph,) = graphs_of(model, x.clone())
    assert loaded(model, [edit_of("lambda x: x * 5", pattern_of(graph, "sin"))], x)(x).tolist() == [5, 5, 5]
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(EditError, match="copy_ cannot be replaced"):
        edited(model, "lambda x, y: y", "copy_", "sin", x=x)


def test_an_edit_reaches_both_sides_of_a_graph_break():
    def broken(x):
        y = x.sin() + 1
        torch._dynamo.graph_break()
        return y.sin() * 2

    model, x = Function(broken), torch.randn(3)
    _, second = graphs_of(model, x)
    assert_close(loaded(model, [edit_of("lambda x: -x", pattern_of(second, "sin"))], x)(x), -2 * (1 - x))


def test_a_bare_lstm_has_no_graph_and_still_runs():
    model, x = nn.LSTM(4, 3).eval(), torch.randn(5, 2, 4)
    assert graphs_of(model, x) == []
    assert_close(loaded(model, [], x, mode="default")(x), model(x))
