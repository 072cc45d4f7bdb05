"""Edits change the result on purpose, from a sine to a cosine, so that a value shows which code ran."""

import threading

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

from kernelopt.errors import KernelOptWarning, UnverifiedCall
from kernelopt.ir.recipe import KernelEdit
from kernelopt.rules.proposal import whole_source
from kernelopt.runtime.outer_trace import is_traced
from tests.runtime.delivered import ROWS, Net, Verified

pytestmark = pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
both_exporters = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])


class Parent(nn.Module):
    def __init__(self, child, by_forward=False):
        super().__init__()
        self.child, self.by_forward = child, by_forward

    def forward(self, x):
        return (self.child.forward(x * 1) if self.by_forward else self.child(x=x * 1)) * 1


WRAPPERS = {"alone": lambda module: module, "called": Parent, "by its forward": lambda module: Parent(module, True)}


@pytest.fixture
def x():
    return torch.randn(5, 4)


def cosine(x, model=None, dynamic=False, autocast=None, **options):
    verified = Verified(model or Net(), x, dynamic=dynamic, autocast=autocast)
    return verified.model, verified.module(verified.edit("torch.cos", "sin"), **options)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_outer_compile_keeps_the_edits_and_the_guards(wrapper, x):
    model, module = cosine(x)
    compiled = torch.compile(WRAPPERS[wrapper](module), backend="eager")
    assert_close(compiled(x), model.linear(x).cos())
    model.linear.register_forward_hook(lambda layer, inputs, output: output * 2)
    assert_close(compiled(x), model.linear(x).cos())
    with pytest.warns(KernelOptWarning, match="differ in shape"):
        assert_close(compiled(x[:2]), model(x[:2]))


def test_a_compile_without_graph_breaks_says_that_it_loses_the_edits(x):
    model, module = cosine(x)
    with pytest.warns(KernelOptWarning, match="drop fullgraph=True"):
        assert_close(torch.compile(Parent(module), backend="eager", fullgraph=True)(x), model(x))


def test_a_call_keeps_its_edits_while_another_thread_compiles(x):
    model, module = cosine(x)
    module(x)
    seen = []

    def backend(graph, inputs):
        thread = threading.Thread(target=torch.no_grad()(lambda: seen.extend([is_traced(), module(x)])))
        thread.start()
        thread.join()
        return graph.forward

    torch.compile(lambda y: y + 1, backend=backend)(x)
    assert_close(seen, [False, model.linear(x).cos()])


@both_exporters
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_export_holds_the_edits_and_the_models_own_weights(wrapper, strict, x):
    model, module = cosine(x)
    root = WRAPPERS[wrapper](module)
    program = export(root, (x,), strict=strict)
    assert_close(program.module()(x), model.linear(x).cos())
    assert program.state_dict.keys() == root.state_dict().keys()


@both_exporters
def test_an_export_runs_the_modules_hooks(strict, x):
    model, module = cosine(x)
    module.register_forward_hook(lambda own, inputs, output: output + 1)
    assert_close(export(Parent(module), (x,), strict=strict).module()(x), model.linear(x).cos() + 1)


@both_exporters
def test_an_export_of_a_range_may_be_symbolic_or_static(strict, x):
    model, module = cosine(x, dynamic=ROWS)
    symbolic = export(module, (x,), dynamic_shapes={"x": {0: Dim("n", max=30)}}, strict=strict).module()
    for rows in (1, 2, 30):
        assert_close(symbolic(other := torch.randn(rows, 4)), model.linear(other).cos())
    assert_close(export(module, (x,), strict=strict).module()(x), model.linear(x).cos())


@pytest.mark.parametrize(
    ("verified", "shapes", "why"),
    [
        ({}, {0: Dim("n", max=30)}, "verified for one value only"),
        ({"dynamic": ROWS}, {0: Dim("n", max=41)}, "rows may leave the verified range"),
        ({"dynamic": ROWS}, {0: Dim.AUTO}, "rows may leave the verified range"),
        ({"dynamic": ROWS, "least": 40}, {0: Dim("n", max=30)}, "40 elements or more"),
        ({"autocast": "bf16"}, None, "under bf16 autocast"),
    ],
)
def test_an_export_beyond_what_was_verified_is_the_stock_model(verified, shapes, why, x):
    model, module = cosine(x, **verified)
    with pytest.warns(KernelOptWarning, match=why):
        assert_close(export(module, (x,), dynamic_shapes=(shapes,)).module()(x), model(x))


def test_an_export_with_gradients_warns_or_refuses(x):
    (model, module), refusing = cosine(x), cosine(x, on_miss="error")[1]
    with torch.enable_grad():
        with pytest.warns(KernelOptWarning, match="no_grad"):
            assert_close(export(module, (x,)).module()(x), model(x))
        with pytest.raises(UnverifiedCall, match="no_grad"):
            export(refusing, (x,))


def test_an_export_under_the_verified_autocast_holds_its_casts(x):
    model, module = cosine(x, autocast="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        program, expected = export(module, (x,)), model.linear(x).cos()
    assert_close(program.module()(x), expected)


@pytest.mark.usefixtures("interpreted_loop_bounds")
def test_an_export_holds_the_launches_of_a_triton_edit(device):
    model, x = Net().to(device), torch.randn(5, 4, device=device)
    verified = Verified(model, x, dynamic=ROWS)
    source = whole_source("split_matmul") + "\nentry = lambda bias, a, b, **rest: matmul(a, b, -bias, **rest)\n"
    constants = {"block_m": 16, "block_n": 16, "num_warps": 4, "varying": ["m"]}
    module = verified.module(verified.edit(source, "addmm", constants=lambda op: constants))
    program = export(module, (x,), dynamic_shapes=ROWS)
    assert not any("kernelopt" in str(node.target) for node in program.graph.nodes)
    for rows in (1, 7, 40):
        x = torch.randn(rows, 4, device=device)
        assert_close(program.module()(x), (x @ model.linear.weight.T - model.linear.bias).sin())


def test_an_export_goes_on_without_the_edits_that_it_cannot_hold(x):
    verified = Verified(model := Net(), x, dynamic=ROWS)
    branching = verified.edit("lambda b, x, w: x @ w + b if len(x) > 9 else b + x @ w", "addmm", name="two forms")
    module = verified.module(branching, verified.edit("torch.cos", "sin"), KernelEdit("launch", "llm", "", ("hash",)))
    with pytest.warns(KernelOptWarning, match=r"two forms \(it has no one form.*; launch \(it changes kernels"):
        program = export(module, (x,), dynamic_shapes=ROWS)
    assert_close(program.module()(x), model.linear(x).cos())


def test_tracing_for_an_export_leaves_the_models_state_alone(x):
    class Counting(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, module = cosine(x, Counting())
    before = model.calls
    with pytest.warns(KernelOptWarning, match="changes its attribute calls"):
        assert_close(export(module, (x,)).module()(x), model.linear(x).sin())
    assert model.calls in (before, before + 1)  # the exporter itself may leave its one call
