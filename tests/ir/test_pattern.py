import random

import msgspec
import pytest
import torch
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Pattern, Site, matches, patterns_of
from kernelopt.ir.recipe import Recipe, overlap
from tests.compiler.replay import edit_of, pattern_of, site_of

X = torch.randn(4, 4)


def graph_of(function, *inputs):
    return describe(trace(function, inputs or [X]))


def found(pattern, function, *inputs):
    return [site.ops for site in matches([pattern], graph_of(function, *inputs))]


def scaled_sine(x):
    return x.sin() * 2


SCALED_SINE = pattern_of(graph_of(scaled_sine), "sin", "mul")


def test_a_pattern_matches_every_occurrence_whatever_surrounds_it():
    sites = found(SCALED_SINE, lambda x: scaled_sine(scaled_sine(x.exp().sin()).cos()) + 1)
    assert sites == [("sin_1", "mul"), ("sin_2", "mul_1")]


def test_a_pattern_matches_after_it_was_stored():
    assert found(msgspec.json.decode(msgspec.json.encode(SCALED_SINE), type=Pattern), scaled_sine) == [("sin", "mul")]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.sin() * 3, X),
        (lambda x: x.cos() * 2, X),
        (lambda x: (sine := x.sin()) * 2 + sine, X),
        (scaled_sine, X[:3]),
        (scaled_sine, X.t()),
        (scaled_sine, X.double()),
    ],
)
def test_a_near_miss_is_no_match(function, x):
    assert found(SCALED_SINE, function, x) == []


def test_a_value_that_the_pattern_reads_twice_must_be_one_value():
    square, product = pattern_of(graph_of(lambda x: x @ x), "mm"), pattern_of(graph_of(lambda x: x @ x.sin()), "mm")
    assert found(square, lambda x: x @ x.sin()) == []
    assert found(product, lambda x: x @ x) == [("mm",)]


@pytest.mark.parametrize(
    ("mask", "count"),
    [
        (lambda x: torch.ones(4, 4).tril() == 0, 1),
        (lambda x: torch.ops.aten.slice(torch.ones(4, 4), 0, 0, 2**63 - 1).tril() == 0, 1),
        (lambda x: torch.ones(5, 4)[1:].tril() == 0, 0),
        (lambda x: torch.ones(4, 4).tril(1) == 0, 0),
        (lambda x: torch.ones(4, 4).triu() == 0, 0),
        (lambda x: x == 0, 0),
    ],
)
def test_a_mask_must_be_made_as_the_one_that_was_verified(mask, count):
    causal = pattern_of(graph_of(lambda x: x.masked_fill(torch.ones(4, 4).tril() == 0, 0)), "masked_fill")
    assert len(found(causal, lambda x: x.exp().masked_fill(mask(x), 0))) == count


def test_a_formula_of_the_sizes_matches_whatever_its_symbols_are_called():
    def padded(name, formula):
        like = TensorType((5, 13), (13, 1), "float32", "cpu", (None, name))
        out = TensorType((5, 16), (16, 1), "float32", "cpu", (None, f"{name} + {formula}"))
        args = {"self": {"ref": "x"}, "pad": [0, {"size": formula, "example": 3}]}
        return Graph("", (Op("x", "input", {}, like), Op("pad", "aten.constant_pad_nd.default", args, out)))

    graph = padded("s16", "8 - (Mod(s16, 8))")
    patterns = patterns_of([graph], [Site("", ("pad",), ("x",), ("pad",))])
    others = padded("s4", "8 - (Mod(s4, 8))"), padded("s4", "4 - (Mod(s4, 4))"), padded("s4", "8 - (Mod(s16, 8))")
    assert [len(matches(patterns, each)) for each in (graph, *others)] == [1, 1, 0, 0]


def test_a_constant_index_must_hold_the_same_values():
    pattern = pattern_of(graph_of(lambda x: x.index_select(0, torch.tensor([0, 1]))), "index_select")
    assert found(pattern, lambda x: x.exp().index_select(0, torch.tensor([0, 1])))
    assert not found(pattern, lambda x: x.index_select(0, torch.tensor([1, 0])))


def test_equal_sites_make_one_pattern_and_the_larger_comes_first():
    graph = graph_of(lambda x: scaled_sine(scaled_sine(x.sin())))
    sites = [site_of(graph, "sin"), site_of(graph, "sin_1", "mul"), site_of(graph, "sin_2", "mul_1")]
    patterns = patterns_of([graph], sites)
    assert [len(pattern.ops) for pattern in patterns] == [2, 1]
    assert matches(patterns, graph) == sites


def test_a_region_with_several_roots_is_not_matched_where_one_feeds_another():
    pair = pattern_of(graph_of(lambda x, y: (x.sin(), y.cos()), X, X + 1), "sin", "cos")
    assert found(pair, lambda x: x.sin().exp().cos()) == []


def test_two_regions_that_would_each_need_the_result_of_the_other_are_not_both_matched():
    graph = graph_of(lambda x: (x.sin().exp(), x.cos().tan()))
    patterns = [pattern_of(graph, "sin", "tan"), pattern_of(graph, "cos", "exp")]
    assert [len(matches(some, graph)) for some in (patterns[:1], patterns[1:], patterns)] == [1, 1, 1]


@pytest.mark.parametrize("seed", range(40))
def test_replacing_all_matches_of_a_region_by_itself_changes_no_result(seed):
    choose = random.Random(seed)
    steps = [(choose.choice("sca"), choose.randrange(place + 1), choose.randrange(place + 1)) for place in range(14)]

    def function(x):
        values = [x]
        for kind, first, second in steps:
            a, b = values[first], values[second]
            values.append(a.sin() if kind == "s" else a.cos() if kind == "c" else a + b)
        return values[-5:]

    regions = [
        (lambda x, y: (x.sin(), y.cos()), "lambda x, y: (x.sin(), y.cos())", ("sin", "cos")),
        (lambda x, y: (x.sin(), x + y), "lambda x, y: (x.sin(), x + y)", ("sin", "add")),
        (lambda x, y: x.cos() + y, "lambda x, y: x.cos() + y", ("cos", "add")),
    ]
    module = trace(function, [X])
    for region, expression, ops in regions:
        edit = edit_of(expression, pattern_of(graph_of(region, X, X + 1), *ops))
        apply_edit(module, edit, edit.sites_in(describe(module)))
    assert_close(module(X), function(X))


def test_a_revision_takes_the_place_of_its_edit_and_other_edits_stay():
    first, second = edit_of("torch.sin", SCALED_SINE), edit_of("torch.cos", pattern_of(graph_of(torch.sin), "sin"))
    revised = edit_of("torch.exp", SCALED_SINE)
    assert Recipe("default", (first,)).extended(second).extended(revised).edits == (revised, second)
    assert overlap(first, second)
    assert not overlap(first, edit_of("torch.sin", pattern_of(graph_of(torch.cos), "cos")))
