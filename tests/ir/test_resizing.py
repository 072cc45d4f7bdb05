import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from kernelopt.compiler.capture import describe, trace
from kernelopt.ir.pattern import Site, matches, patterns_of
from kernelopt.ir.resizing import Resizer


def graph_of(function, *inputs):
    return describe(trace(function, [torch.randn(each) if isinstance(each, tuple) else each for each in inputs]))


def whole(graph):
    """The pattern of all its ops."""
    names = [op.name for op in graph.ops if op.operands and op.target != "output"]
    return patterns_of([graph], [Site(graph.fingerprint, tuple(names), *graph.boundary(names))])


def resized(patterns, graph):
    """The sites of the exact patterns that are made for the graph."""
    return [site.ops for site in matches(Resizer([graph]).resized(patterns), graph)]


def gated(x, scale):
    left, right = F.layer_norm(x, x.shape[-1:]).chunk(2, -1)
    return (left.sigmoid() * right * scale).reshape(-1, x.shape[-1] // 2)


def rotated(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (gated, [(2, 3, 8), (4,)], [(5, 7, 12), (6,)]),
        (gated, [(1, 3, 8), (4,)], [(5, 7, 12), (6,)]),
        (gated, [(2, 3, 8), (4,)], [(1, 7, 12), (6,)]),
        (rotated, [(2, 8)], [(3, 20)]),
        (lambda x, w: F.conv1d(x, w, groups=len(w)), [(2, 4, 9), (4, 1, 3)], [(3, 6, 8), (6, 1, 3)]),
        (lambda x, row: x * row.repeat(len(x), 1), [(2, 8), (1, 8)], [(3, 5), (1, 5)]),
        (lambda x: F.group_norm(x, 2).relu(), [(2, 4, 3, 3)], [(3, 8, 5, 5)]),
        (lambda x, w: F.linear(x, w).transpose(1, 2).softmax(-1), [(2, 3, 4), (5, 4)], [(6, 7, 8), (9, 8)]),
    ],
)
def test_a_region_is_found_at_other_sizes(function, old, new):
    patterns, graph = whole(graph_of(function, *old)), graph_of(function, *new)
    assert not matches(patterns, graph)
    assert Resizer([graph]).resized(patterns) == whole(graph)


def scaled(x, y):
    return (x * y).sum(1) * 2


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x, y: (x * y).sum(1) * 3, [(5, 6), (5, 6)]),
        (lambda x, y: (x * y).sum(0) * 2, [(5, 6), (5, 6)]),
        (lambda x, y: (x + y).sum(1) * 2, [(5, 6), (5, 6)]),
        (lambda x, y: ((product := x * y).sum(1) * 2, product), [(5, 6), (5, 6)]),
        (scaled, [(5, 6, 7), (5, 6, 7)]),
        (scaled, [(5, 6), (5, 1)]),
        (scaled, [(5, 6), torch.randn(6).expand(5, 6)]),
        (scaled, [(5, 6), torch.randn(6, 5).T]),
        (scaled, [torch.randn(5, 6).half()] * 2),
    ],
    ids=["constant", "dimension", "op", "outside reader", "rank", "broadcast", "expanded", "layout", "dtype"],
)
def test_only_sizes_are_free(function, inputs):
    patterns = whole(graph_of(scaled, (3, 4), (3, 4)))
    assert resized(patterns, graph_of(scaled, (5, 6), (5, 6)))
    assert not resized(patterns, graph_of(function, *inputs))


def test_a_slice_keeps_its_ends():
    patterns = whole(graph_of(lambda x: x[:, :2].exp(), (3, 8)))
    assert resized(patterns, graph_of(lambda x: x[:, :5].exp(), (3, 9)))
    assert not resized(patterns, graph_of(lambda x: x[:, 2:5].exp(), (3, 9)))
    assert not resized(patterns, graph_of(lambda x: x[:, :-1].exp(), (3, 9)))


def test_each_distinct_size_gets_one_pattern_that_serves_all_its_layers():
    patterns = whole(graph_of(lambda x: x.sin() * 2, (3, 4)))
    graph = graph_of(lambda x, y: ((x.sin() * 2).sin() * 2, y.sin() * 2), (3, 4), (5, 6))
    resizer = Resizer([graph])
    assert (len(resizer.resized(patterns)), len(resized(patterns, graph))) == (2, 3)
    assert resizer.unchanged(patterns) == patterns


def test_a_pattern_with_a_rules_constants_matches_only_at_its_own_sizes():
    old = graph_of(torch.sin, (3, 4))
    patterns = (replace(whole(old)[0], constants={"width": 4}),)
    assert Resizer([old]).resized(patterns) == patterns
    assert Resizer([graph_of(torch.sin, (3, 5))]).resized(patterns) == ()


def test_a_mask_of_another_origin_gets_a_pattern_of_its_own():
    """So gate 2 checks the code with that mask."""
    old = graph_of(lambda x: x.masked_fill(x > 0, 1.0), (3, 4))
    patterns = patterns_of([old], [Site(old.fingerprint, ("masked_fill",), *old.boundary(["masked_fill"]))])
    new = graph_of(lambda x: x.masked_fill(x > 0, 1.0).masked_fill(x < -1, 1.0), (5, 6))
    assert len({str(each.origins) for each in Resizer([new]).resized(patterns)}) == 2
