"""The tree, and the beam that is chosen from it."""

import pytest

from kernelopt.ir.graph import Op
from kernelopt.ir.pattern import Pattern
from kernelopt.ir.recipe import GraphEdit, KernelEdit, Recipe
from kernelopt.search import beam
from kernelopt.search.tree import Node, Tree


@pytest.fixture
def tree():
    return Tree()


@pytest.fixture
def root(tree):
    return tree.add(Node(Recipe("default"), None, 1.0))


@pytest.fixture
def grow(tree):
    def grow(parent, name, speedup, *, low=None, kernel=None, expansions=0):
        recipe = parent.recipe.extended(KernelEdit(name, "rule", f"# {name}", (kernel or name,)))
        return tree.add(Node(recipe, parent, speedup, low or 0.99 * (speedup or 0), expansions))

    return grow


def test_the_same_edits_in_another_order_are_one_node(tree, root, grow):
    first = grow(grow(root, "a", 1.2), "b", 1.5)
    assert grow(grow(root, "b", 1.3), "a", 9.0) is first
    assert (len(tree.nodes), first.speedup) == (4, 1.5)


def test_a_child_must_gain_beyond_the_noise_to_displace_its_parent(tree, root, grow):
    parent = grow(root, "a", 1.5)
    grow(parent, "tiny", 1.51, low=1.505)
    assert tree.best() is parent
    grow(parent, "noisy", 1.6, low=1.45)
    assert tree.best() is parent
    clear = grow(parent, "clear", 1.7)
    assert tree.best() is clear


def test_finalists_are_the_sound_edited_recipes_best_first(tree, root, grow):
    slow, _, fast = grow(root, "slow", 0.8), grow(root, "wrong", None), grow(root, "fast", 2.0)
    assert tree.finalists() == [fast, slow]


def test_only_wins_on_other_regions_are_combined(tree, root, grow):
    best = grow(root, "a", 2.0)
    grow(root, "rival", 1.8, kernel="a")
    grow(root, "b", 1.3)
    grow(root, "noise", 1.1, low=0.95)
    grow(root, "wrong", None)
    ((parent, recipe),) = tree.combinations()
    assert (parent, recipe.label) == (best, "default + a + b")


def test_a_rules_graph_edit_needs_only_a_measured_gain(tree, root):
    def grow(parent, name, origin, speedup):
        pattern = Pattern((), (Op(name, f"aten.{name}.default", {}, None),), (), (name,))
        recipe = parent.recipe.extended(GraphEdit(name, origin, f"# {name}", "entry", (pattern,)))
        return tree.add(Node(recipe, parent, speedup, 0.9 * speedup))

    best = grow(root, "a", "rule", 2.0)
    for name, origin, speedup in (("small", "rule", 1.02), ("loss", "rule", 0.99), ("guess", "llm", 1.05)):
        grow(root, name, origin, speedup)
    assert tree.combinations()[0][1].label == "default + a + small"
    grow(best, "guess", "llm", 2.03)
    grow(best, "tiny", "rule", 2.01)
    assert tree.best() is best
    assert grow(best, "small", "rule", 2.04) is tree.best()


def test_a_combination_that_failed_is_not_offered_again(tree, root, grow):
    grow(root, "b", 1.3)
    grow(grow(root, "a", 2.0), "b", None)
    assert not tree.combinations()


@pytest.mark.parametrize(("own", "total", "expected"), [(0, 0, 1.5), (0, 10, 3.66792), (3, 10, 2.58396)])
def test_ucb_adds_a_bonus_that_shrinks_with_a_nodes_own_expansions(own, total, expected):
    assert beam.ucb(Node(Recipe("default"), None, 1.5, expansions=own), total) == pytest.approx(expected, abs=1e-5)


def test_the_beam_keeps_the_best_of_each_chain_before_a_second_of_any(tree, root, grow):
    strong, weak = grow(root, "a", 2.0), grow(root, "b", 1.2)
    strongest = grow(strong, "c", 3.0)
    assert beam.select(tree, 1) == [strongest]
    assert beam.select(tree, 4) == [strongest, weak, root, strong]


def test_spare_places_go_to_the_less_explored(tree, root, grow):
    worn = grow(root, "a", 2.0, expansions=8)
    best, fresh = grow(worn, "b", 3.0), grow(worn, "c", 1.9)
    assert beam.select(tree, 3) == [best, root, fresh]


def test_failures_and_large_setbacks_are_not_built_on(tree, root, grow):
    grow(root, "wrong", None)
    grow(root, "slow", 0.85)
    slight = grow(root, "slight", 0.95)
    assert beam.select(tree, 4) == [root, slight]


def test_a_far_faster_child_leads_even_if_its_interval_is_wide(tree, root, grow):
    child = grow(grow(root, "a", 1.38), "b", 1.56, low=1.3)
    assert tree.best() is child
