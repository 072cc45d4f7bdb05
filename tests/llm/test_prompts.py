"""The prompts for each kind of plan, on wrappers that Inductor wrote for a GPU."""

import re

import pytest

from kernelopt.agents.prompt_text import tf32_convolutions
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.graph import Graph
from tests.llm.answers import asked, idea
from tests.llm.scripted_device import Script, module

CONV = {"wrapper": "conv_groupnorm_pool"}


def signature(request):
    return re.search(r"Define `def (.*?)`", request.text)[1]


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ("mlp_block", ["1. vendor `mm` x2: 4 ms (40%)", "Vendor calls take 40%", "def triton_poi_fused_addmm_gelu_1("]),
        ("conv_groupnorm_pool", ["2. vendor `convolution`", "Fusible runs: 3+4+5."]),
    ],
)
def test_the_planner_sees_the_model_the_device_the_calls_and_the_counters(search, server, wrapper, expected):
    server.respond = Script()
    search(on={"wrapper": wrapper})
    (request,) = server.requests
    everywhere = [
        "the source of the model",
        "132 multiprocessors",
        "3000 GB/s",
        "mm = aten.mm.default(self=x, mat2=w)  # float32[4096, 1024]",
        "UncoalescedGlobalAccess (87%, global)",
        "at most 10 times the reference's own",
        "Convolutions that may use TF32: none.",
        "# Guidelines",
    ]
    assert [words for words in everywhere + expected if words not in request.text] == []
    assert not any(word in request.text for word in ("inductor_meta", "cudnn_benchmark", "cublaslt"))


@pytest.mark.parametrize(("graphs", "expected"), [("a", "`conv`"), ("ba", "`conv` of graph 1")])
def test_the_convolutions_that_may_use_tf32_are_named(graphs, expected):
    dispatch = DispatchMap(tuple(Graph(name, ()) for name in graphs), (), {}, None, (("a", "conv"),))
    assert tf32_convolutions(dispatch) == [expected]


def test_a_graph_plan_gets_its_whole_region_and_a_signature(search, server):
    server.respond = Script([idea("region 2", "graph", ["mm", "exp"])])
    assert search().result.edits[0].kind == "graph"
    (request,) = asked(server, "executor")
    assert signature(request) == "replacement(x, w)"
    assert re.findall(r"^(\w+) = aten", request.text, re.MULTILINE) == ["mm", "gelu", "exp"]
    assert "- `w`: float32[4096, 1024] strides [1024, 1] (a live weight)" in request.text
    assert "# Triton 3.6.0" in request.system


def test_a_kernel_plan_gets_its_source_its_arguments_and_only_its_own_counters(search, server):
    server.respond = Script([idea("kernel 2")])
    assert search().result.edits[0].kind == "kernel"
    (request,) = asked(server, "executor")
    assert signature(request) == "launch(in_ptr0, in_ptr1, in_ptr2, out_ptr2, xnumel, r0_numel)"
    assert "@triton.jit\ndef triton_per_fused_native_layer_norm_0(" in request.text
    assert re.findall(r"\(buffer (.*)\)", request.text) == ["arg2_1", "arg0_1", "arg1_1", "buf3"]
    assert "- `r0_numel`: 1024\n" in request.text
    assert re.findall(r"^(\w+): .* speed of light", request.text, re.MULTILINE) == [
        "triton_per_fused_native_layer_norm_0"
    ]


def test_a_fusible_group_gets_every_kernel_and_which_buffers_they_share(search, server):
    server.respond = Script([idea("fused 2", "kernel", [3, 4], "fusion")])
    run = search(on=CONV)
    (request,) = asked(server, "executor")
    assert run.device.examined[0].edits[0].kernels == tuple(call.kernel for call in run.device.dispatch.calls[3:5])
    assert re.findall(r"^def triton_\w+_(\d)\(", request.text, re.MULTILINE) == ["2", "3"]
    buffers = dict(re.findall(r"- `(\w+)`: .*\(buffer (.*)\)", request.text))
    assert buffers["k0_out_ptr0"] == buffers["k1_in_ptr1"] == "buf3"
    assert (buffers["k0_in_ptr0"], buffers["k1_in_out_ptr0"]) == ("buf2", "buf2 -> buf6")
    assert "Later calls read: buf6." in request.text


def test_a_dispatch_plan_needs_no_code_and_still_gives_a_lesson(search, server):
    server.respond = Script([idea("layout", "dispatch", ["channels_last"])])
    assert search(on=CONV, search={"iterations": 2}).result.edits[0].kind == "dispatch"
    assert asked(server, "executor") == []
    assert "ran at 1.1 times its former speed" in asked(server, "summarizer")[0].text
    later = asked(server, "planner")[1].text
    assert "- Edit 0 (dispatch): layout" in later
    assert "- (memory_format) We learnt from layout. [1.10x]" in later


@pytest.mark.parametrize(("kind", "target"), [("kernel", [2]), ("graph", ["gelu"])])
def test_a_revision_gets_the_present_code_and_its_contract_and_displaces_it(search, server, kind, target):
    server.respond = Script([idea("draft 2", kind, target)], [idea("better 3", "revise", [0])])
    run = search(search={"iterations": 2})
    assert (run.delivered, run.result.speedup) == (["better 3"], pytest.approx(3))
    draft, revision = asked(server, "executor")
    assert signature(revision) == signature(draft)
    for request in (revision, *asked(server, "summarizer")):
        assert module(2, "draft 2") in request.text
    assert "We learnt from draft 2." in revision.text
