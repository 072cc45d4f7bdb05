import contextlib
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.export import Dim

from kernelopt.compiler import module_marks
from kernelopt.ir.recipe import GraphEdit, KernelEdit, Recipe
from kernelopt.measure.call_times import dispatch_map
from kernelopt.rules.algebra import sum_through_linear
from kernelopt.runtime.module import optimized_module
from kernelopt.workers.protocol import MapDispatch
from tests.compiler.replay import edit_of, graphs_of, pattern_of, setting
from tests.in_process import LiveProblem


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.dense, self.act, self.breaks = nn.Linear(8, 8), nn.Tanh(), breaks

    def forward(self, x):
        x = self.dense(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.act(x)


class Total(nn.Module):
    def forward(self, x):
        return x.sum(-1)


def stack(name="layer", **options):
    encoder = nn.Sequential()
    encoder.add_module(name, nn.Sequential(Block(**options), Block(**options)))
    return encoder.eval()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def calls_of(model, x, *edits):
    module = optimized_module(model, Recipe("default", edits))
    module(x)
    return dispatch_map(module.forward.backend.programs, lambda: module(x), x.is_cuda, contextlib.nullcontext).calls


def named_calls(model, x, *edits):
    return [(call.kind, *call.modules) for call in calls_of(model, x, *edits)]


def two_blocks(name):
    parts = (("vendor", "dense"), ("cpp", "act"))
    return [(kind, f"{name}.{layer}.{part}") for layer in (0, 1) for kind, part in parts]


def test_calls_get_this_models_names_from_what_plain_compile_has_cached_for_another():
    x = torch.randn(4, 8)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(stack("other"))(x)
    counters.clear()
    assert named_calls(stack(), x) == two_blocks("layer")
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (1, 0)


def test_a_program_that_repeated_layers_share_names_them_all():
    calls = named_calls(stack(breaks=True), torch.randn(4, 8))
    assert calls == [("vendor", "layer.0.dense", "layer.1.dense"), ("cpp", "layer.0.act", "layer.1.act")]


def test_an_opaque_edit_is_named_for_all_that_it_replaced_at_its_own_site():
    model, x = stack(), torch.randn(4, 8)
    pattern = pattern_of(graphs_of(model, x)[0], "t", "addmm", "tanh")
    source = "import triton\nentry = lambda weight, bias, x: (x @ weight.T + bias).tanh()\n"
    assert named_calls(model, x, GraphEdit("fused", "llm", source, "entry", (pattern,))) == [
        ("edit", f"layer.{layer}.act", f"layer.{layer}.dense") for layer in (0, 1)
    ]


def test_a_traced_edit_and_a_memory_format_keep_the_names():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.Tanh()).eval(), torch.randn(1, 4, 2, 2)
    edit = edit_of("lambda x: (2 * x).sigmoid() * 2 - 1", pattern_of(graphs_of(model, x)[0], "tanh"))
    assert named_calls(model, x, edit, setting("contiguous")) == [("vendor", "0"), ("cpp", "1")]


def test_a_kernel_that_overwrites_its_own_result_names_every_module_in_it():
    model = nn.Sequential(nn.Embedding(8, 64), nn.Tanh(), nn.LayerNorm(64)).eval()
    assert named_calls(model, torch.arange(4)) == [("cpp", "0", "1", "2")]


def test_marks_leave_the_graph_and_its_fingerprint_as_they_are(monkeypatch):
    x = torch.randn(2, 4, 8)
    marked = graphs_of(stack(), x)
    monkeypatch.setattr(module_marks, "mark_captured", lambda _: None)
    assert graphs_of(stack("other"), x) == marked


def test_an_edited_range_names_its_modules_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 50), Total()), nn.Tanh()).eval()
    problem = LiveProblem(model, [torch.randn(4, 8)], tmp_path, {"input": {0: Dim("batch", min=2, max=9)}})
    recipe = problem.recipe(sum_through_linear, "default")
    calls = problem.session.answer(MapDispatch(recipe)).dispatch.calls
    assert {name for call in calls for name in call.modules} == {"0.0", "0.1", "1"}


@pytest.mark.gpu
def test_triton_kernels_and_a_kernel_edit_name_their_modules():
    model, x = stack().cuda(), torch.randn(4, 8, device="cuda")
    stock = calls_of(model, x)
    kernels = [call for call in stock if call.kind == "triton"]
    # Inductor may move a layer's bias into the kernel that follows it.
    assert [call.modules[0] for call in kernels] == ["layer.0.act", "layer.1.act"]
    assert [call.modules for call in stock if call.kind == "vendor"] == [("layer.0.dense",), ("layer.1.dense",)]
    edit = KernelEdit("nothing", "llm", "def launch(*arguments): ...", (kernels[0].kernel,))
    edited = [call.modules for call in calls_of(model, x, edit) if call.kind == "edit"]
    assert edited == [call.modules for call in kernels]


class Recurrent(nn.Module):
    """Its state has another shape after the first call, which Dynamo compiles anew."""

    def __init__(self):
        super().__init__()
        self.dense, self.hidden = nn.Linear(8, 8), torch.zeros(1, 8)

    def forward(self, x):
        self.hidden = self.dense(x + self.hidden).tanh()
        return self.hidden * 2


def test_a_model_whose_first_call_is_unlike_the_rest_is_mapped_by_the_rest(tmp_path):
    problem = LiveProblem(Recurrent().eval(), [(torch.randn(4, 8),)], tmp_path)
    calls = problem.session.answer(MapDispatch(Recipe("default"))).dispatch.calls
    assert [call.program for call in calls if call.kind == "vendor"] == [1]
