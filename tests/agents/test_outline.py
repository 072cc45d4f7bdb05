"""The planner's view of a model with many layers."""

import asyncio
import re

import pytest
import torch

from kernelopt.agents import outline
from kernelopt.agents.call_places import Place, own_calls
from kernelopt.agents.planner import plan_with_llm
from kernelopt.agents.repeats import stretches
from kernelopt.agents.targets import BadTarget, resolve
from kernelopt.compiler.capture import describe, trace
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Reply
from tests.agents.layered import Layers, context_of
from tests.rules.contexts import call


def request(context):
    asked = []

    async def ask(prompt):
        asked.append(prompt.request)
        return Reply('{"plans": []}')

    asyncio.run(plan_with_llm(ask, context, 2))
    return asked[0]


def edit_of(context, *target):
    return resolve(context, Plan("mine", "llm", "fusion", target, "", 2.0)).blank


def folded(model):
    return [(each.ops[0].name, each.period, each.count) for each in stretches(model.dispatch().graphs[0])]


def test_each_stage_is_shown_once_with_its_count_its_modules_and_its_share():
    text = request(context_of(Layers().stage("low", 60, 64).stage("high", 20, 128)))
    assert re.findall(r"^## .*repeated.*", text, re.MULTILINE) == [
        "## `tanh_0..add_59`: 5 ops, repeated 60 times, in low.{0-59}; about 301 ms (75%) in all",
        "## `tanh_60..add_79`: 5 ops, repeated 20 times, in high.{0-19}; about 99 ms (25%) in all",
    ]
    assert re.findall(r"^(mm_\d+) = .*; (.*); 2 ms", text, re.MULTILINE)[:2] == [
        ("mm_0", "low.0.up"),
        ("mm_1", "low.0.down"),
    ]
    assert "mm_50 " not in text
    assert "Left out" not in text
    assert re.search(r"^1\. vendor `mm` x120: 240 ms \(60%\).* In low.{0-59}.up, low.{0-59}.down\.", text, re.MULTILINE)


@pytest.mark.parametrize("target", [("mm_0", "gelu_0"), ("mm_0..add_0",), ("add_0", "tanh_1")])
def test_a_region_of_the_block_that_is_shown_serves_every_layer(target):
    context = context_of(Layers().stage("low", 30, 64))
    shown = re.findall(r"^(\w+) = ", request(context), re.MULTILINE)
    assert {name for item in target for name in item.split("..")} <= set(shown)
    assert len(edit_of(context, *target).sites_in(*context.profile.dispatch.graphs)) == 30 - ("tanh_1" in target)


def test_a_span_takes_in_the_repeats_that_are_not_shown():
    context = context_of(Layers().stage("low", 30, 64))
    (pattern,) = edit_of(context, "tanh_0..add_29").patterns
    assert len(pattern.ops) == 150
    with pytest.raises(BadTarget, match="no op named add_30"):
        edit_of(context, "tanh_0..add_30")


def test_layers_that_are_wired_otherwise_are_no_repeats_of_each_other():
    assert folded(Layers().stage("a", 20, 64))[1] == ("tanh_0", 5, 20)
    counts = [count for _, _, count in folded(Layers().stage("a", 10, 64).stage("b", 10, 64, skip="gelu"))]
    assert max(counts) == 10


def test_a_few_repeats_are_written_out():
    assert folded(Layers().stage("a", 3, 64)) == [("pad_0", 17, 1)]


def test_of_a_long_model_without_repeats_the_cheapest_ops_are_left_out():
    model = Layers()
    for number in range(150):
        model.stage(f"s{number}", 1, 16 + number, ms=50.0 if number == 140 else 2.0)
    text = request(context_of(model))
    assert "; s140.0.up; 50 ms" in text
    assert len(re.findall(r"= aten\.", text)) <= outline.MOST_OPS
    assert re.search(r"Left out for length\. It holds \d+ mm", text)
    assert re.search(r"\[\d+ cheaper calls are left out\]", text)


def test_what_an_edit_took_is_named_and_cannot_be_in_a_region():
    earlier = edit_of(context_of(Layers().stage("low", 30, 64)), "mm_0", "gelu_0")
    context = context_of(Layers().stage("low", 30, 64, edit="mine"), Recipe("default", (earlier,)))
    text = request(context)
    assert "It replaced mm, gelu. Its 30 calls take 30 ms (25%), in low.{0-29}.up." in text
    assert re.search(r"^edit_0 = kernelopt.*; the edit 'mine'; low.0.up; 1 ms$", text, re.MULTILINE)
    with pytest.raises(BadTarget, match="holds edit_0, an edit's own call"):
        edit_of(context, "tanh_0..add_0")


def test_the_planner_hears_of_the_plans_that_the_rules_have():
    model = Layers().stage("low", 2, 4096, ms=4.0)
    assert re.search(r"^- two-term .*\(predicted", request(context_of(model, rules=True)), re.MULTILINE)
    assert "built-in rules have" not in request(context_of(model))


def test_without_the_dispatch_map_no_op_or_block_has_a_time():
    text = request(context_of(Layers().stage("low", 30, 64), search={"dispatch_aware": False}))
    assert "repeated 30 times, in low.{0-29}\n" in text
    assert " ms" not in text.partition("# ATen graph")[2]


def test_no_call_is_guessed_for_ops_that_outnumber_their_calls():
    model = Layers().stage("low", 2, 64).stage("high", 1, 128)
    del model.calls[1]
    assert own_calls(model.dispatch()) == {Place(0, "mm_4"): 6, Place(0, "mm_5"): 7}


def test_products_that_the_compiler_reorders_keep_their_calls_where_their_sizes_differ():
    graph = describe(trace(lambda x, w: (x @ w, x @ x.T), [torch.empty(8, 4), torch.empty(4, 4)]))
    operands = [[graph.by_name[name].type for name in op.operands] for op in graph.of_kind("mm")]
    calls = tuple(call("mm", 1.0, arguments=tuple(each)) for each in reversed(operands))
    assert own_calls(DispatchMap((graph,), calls, {})) == {Place(0, "mm"): 1, Place(0, "mm_1"): 0}


def test_the_executor_is_shown_how_a_fixed_index_is_made_and_not_one_that_the_inputs_affect():
    def function(x):
        fixed, given = torch.arange(4).flip(0).expand(4, 4), x.argsort()
        return x.gather(1, fixed).gather(0, given)

    model = Layers()
    model.dispatch = lambda: DispatchMap((describe(trace(function, [torch.empty(4, 4)])),), (call("mm", 1.0),), {})
    contract = resolve(context_of(model), Plan("mine", "llm", "fusion", ("gather", "gather_1"), "", 2.0)).contract
    assert re.findall(r"^(\w+) = ", contract.partition("you may rely")[2], re.MULTILINE) == ["arange", "flip", "expand"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["h.9.fc1", "h.10.fc1", "h.9.fc2"], "h.{9-10}.fc1, h.9.fc2"),
        (["0.a", "2.a"], "{0,2}.a"),
        (list("abcdef"), "a, b, c, d and 2 more"),
    ],
)
def test_names_that_differ_in_a_number_are_written_as_one(names, expected):
    assert outline.condensed(names) == expected
