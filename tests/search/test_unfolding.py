from dataclasses import dataclass

import pytest

from tests.search.scripted_team import Idea, ScriptedTeam, steps_of

QUICK = {"iterations": 2}


def graph_edit(name, gain, **rest):
    return Idea(name, gain, is_graph_edit=True, **{"predicted": gain} | rest)


@dataclass
class FoldedTeam(ScriptedTeam):
    """The ideas named in `inside` are offered, and apply, only after the first."""

    inside: tuple[str, ...] = ("products", "attention")

    async def plan(self, context):
        applied = {edit.name for edit in context.recipe.edits}
        hidden = () if "unfolded" in applied else self.inside
        return tuple(plan for plan in await super().plan(context) if plan.name not in {*hidden, *applied})

    async def examine(self, setup, examination):
        names = [edit.name for edit in examination.spec.recipe.edits]
        assert all("unfolded" in names[:place] for place, name in enumerate(names) if name in self.inside), names
        return await super().examine(setup, examination)


def team_of(unfolded, *ideas, fails_in=None, **rest):
    return FoldedTeam(
        [graph_edit("unfolded", unfolded, direction="unfolding", predicted=1.0, fails_in=fails_in), *ideas], **rest
    )


@pytest.mark.parametrize("unfolded", [1.2, 1.0, 0.85, 0.7])
def test_one_iteration_reaches_the_unfolding_with_all_that_it_allows(search, unfolded):
    """At 0.7 neither edit beats the baseline without the other."""
    team = team_of(unfolded, graph_edit("products", 1.4), graph_edit("attention", 1.3))
    result, recipe, _ = search(team, iterations=1)
    assert recipe.label == "default + unfolded + products + attention"
    assert (result.outcome, result.speedup) == ("optimized", pytest.approx(unfolded * 1.4 * 1.3))
    assert steps_of(team, "search") == [
        "unfolded",
        "unfolded+products",
        "unfolded+attention",
        "unfolded+products+attention",
    ]


@pytest.mark.parametrize("stock_ms", [{"eager": 9.0, "default": 10.0}, {"default": 20.0, "reduce-overhead": 10.0}])
def test_it_is_tried_once_on_the_fastest_compiled_mode(search, stock_ms):
    team = team_of(1.0, graph_edit("products", 1.5), stock_ms=stock_ms)
    assert search(team, **QUICK).recipe.label == f"{[*stock_ms][-1]} + unfolded + products"
    assert steps_of(team, "search") == ["unfolded", "unfolded+products"]


@pytest.mark.parametrize(("unfolded", "label"), [(0.9, "default"), (1.02, "default"), (1.2, "default + unfolded")])
def test_alone_it_is_delivered_only_for_a_gain_of_its_own(search, unfolded, label):
    assert search(team_of(unfolded), **QUICK).recipe.label == label


def test_one_that_gains_nothing_is_not_delivered_beside_an_edit_that_does_without_it(search):
    team = team_of(1.005, graph_edit("stem", 1.5))
    assert search(team, iterations=1).recipe.label == "default + stem"
    assert steps_of(team, "search") == ["unfolded", "stem"]


@pytest.mark.parametrize(
    ("products", "edits"), [(1.3, {"unfolded", "products", "stem"}), (1.05, {"stem"})], ids=["pays", "does not"]
)
def test_it_joins_the_wins_outside_it_only_where_its_own_outweigh_its_loss(search, products, edits):
    team = team_of(0.9, graph_edit("products", products, predicted=1.3), graph_edit("stem", 2.0))
    assert {edit.name for edit in search(team, iterations=1).recipe.edits} == edits
    assert ("unfolded+products+stem" in steps_of(team, "search")) == ("unfolded" in edits)


@pytest.mark.parametrize(("unfolded", "fails_in"), [(0.3, None), (1.0, "search")])
def test_nothing_is_built_on_one_that_fails_or_loses_more_than_can_be_won_back(search, unfolded, fails_in):
    team = team_of(unfolded, graph_edit("products", 1.4), fails_in=fails_in)
    assert search(team, **QUICK).recipe.label == "default"
    assert steps_of(team, "search") == ["unfolded"]


def test_a_resumed_search_decides_alike_and_measures_nothing_again(search):
    first, second = (team_of(0.7, graph_edit("products", 1.4), graph_edit("attention", 1.3)) for _ in range(2))
    assert search(first, **QUICK) == search(second, **QUICK)
    assert second.measured == []
