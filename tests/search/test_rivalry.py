import torch

from kernelopt.compiler.capture import describe, trace
from kernelopt.ir.recipe import Recipe
from kernelopt.search.rivalry import combined, varied
from tests.compiler.replay import edit_of, pattern_of

GRAPH = describe(trace(lambda x: x.sin().sin().sin().cos(), [torch.ones(2)]))
EVERY = edit_of("torch.tan", pattern_of(GRAPH, "sin"), name="every")
LAST = edit_of("torch.exp", pattern_of(GRAPH, "sin_2", "cos"), name="last")


def test_an_edit_of_one_site_goes_before_an_edit_of_all_whichever_won():
    for first, second in ((EVERY, LAST), (LAST, EVERY)):
        assert combined(Recipe("default", (first,)), second, [GRAPH]).edits == (LAST, EVERY)


def test_edits_of_the_same_sites_are_rivals():
    assert combined(Recipe("default", (EVERY,)), edit_of("torch.abs", pattern_of(GRAPH, "sin")), [GRAPH]) is None
    assert combined(Recipe("default", (EVERY,)), LAST, []) is None


def test_variants_give_way_to_other_ideas():
    ranked = ["a1", "a2", "a3", "b1", "b2", "c1"]
    assert varied(ranked, lambda _: 1.0, lambda first, second: first[0] == second[0], 4) == ["a1", "b1", "c1", "a2"]
