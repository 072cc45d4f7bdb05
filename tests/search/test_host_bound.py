import math

import msgspec
import pytest

from kernelopt.agents.profiler import Profile
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.graph import Graph, Op
from kernelopt.measure.speed import compare
from tests.search.scripted_team import Idea, ScriptedTeam, steps_of


def test_under_vendor_keep_no_finalist_is_tried_as_a_cuda_graph(search):
    assert search(ScriptedTeam([Idea("a", 10.0)], host_ms=4.0), vendor="keep").recipe.label == "default + a"


@pytest.mark.parametrize(("host_ms", "label"), [(0.0, "default + a"), (4.0, "default + a + CUDA graph")])
def test_a_winner_that_the_host_holds_back_is_tried_as_a_cuda_graph(search, host_ms, label):
    team = ScriptedTeam([Idea("a", 10.0, kernel="k"), Idea("b", 5.0, kernel="k")], host_ms=host_ms)
    result, recipe, _ = search(team)
    assert (recipe.label, result.speedup) == (label, pytest.approx(10.0))
    assert "b" not in steps_of(team, "final")


class LaunchingTeam(ScriptedTeam):
    """An idea's gain is that of its kernels. Without a CUDA graph, a call with it takes `launch_ms` at least."""

    launch_ms = 0.0

    def _busy_ms(self, recipe):
        return self.stock_ms[recipe.mode] / math.prod(idea.gain for idea in self.ideas if idea.edit in recipe.edits)

    async def examine(self, setup, examination):
        verdict, recipe = await super().examine(setup, examination), examination.spec.recipe
        ms = max(self._busy_ms(recipe), 0 if recipe.wants_cuda_graph else self.launch_ms)
        return msgspec.structs.replace(verdict, speed=compare([[self.stock_ms["default"]]] * 3, [[ms]] * 3))

    async def profile(self, setup, recipe, counters):
        (call,) = (await super().profile(setup, recipe, counters)).dispatch.calls
        return Profile(DispatchMap((), (msgspec.structs.replace(call, ms=self._busy_ms(recipe)),), {}))


@pytest.mark.parametrize(
    ("stock_ms", "gain", "launch_ms", "label", "candidates", "profiles"),
    [
        (0.3, 2.0, 0.4, "default + CUDA graph + a", 2, 2),
        (0.3, 0.8, 0.0, "default", 1, 2),  # its kernels are the slower ones
        (0.3, 1.0, 0.4, "default", 1, 2),  # a graph would only win back what it lost
        (30.0, 0.8, 0.0, "default", 1, 1),  # too long a call for the host to matter
    ],
)
def test_a_rules_edit_that_loses_only_by_the_host_is_tried_as_a_cuda_graph(
    search, stock_ms, gain, launch_ms, label, candidates, profiles
):
    team = LaunchingTeam([Idea("a", gain, is_graph_edit=True)], stock_ms={"default": stock_ms})
    team.launch_ms = launch_ms
    assert search(team, iterations=1).recipe.label == label
    assert (len(steps_of(team, "search")), len(steps_of(team, "profile"))) == (candidates, profiles)


def test_where_the_host_holds_back_even_a_cuda_graph_no_recipe_without_one_follows(search):
    team = ScriptedTeam([Idea("a", 10.0, kernel="k"), Idea("b", 5.0, kernel="k")], host_ms=4.0, replay_ms=3.0)
    assert search(team).recipe.label == "default + a + CUDA graph"
    assert steps_of(team, "final") == ["a", "a"]


@pytest.mark.parametrize(("stall", "label"), [(1.01, "default + a"), (1.3, "default + a + CUDA graph")])
def test_a_winner_whose_final_rounds_disagree_is_tried_as_a_cuda_graph(search, stall, label):
    team = ScriptedTeam([Idea("a", 3.0)], host_stall=stall)
    result, recipe, _ = search(team)
    assert (recipe.label, result.speedup) == (label, pytest.approx(3.0, rel=0.01))
    assert len(steps_of(team, "search")) == len(recipe.edits)


@pytest.mark.parametrize(("ops", "trials"), [(4, 1), (100, 2)])
def test_noise_is_put_down_to_the_host_only_in_a_call_that_is_short_for_its_ops(search, ops, trials):
    graph = Graph("g", tuple(Op(f"relu{place}", "aten.relu.default", {}) for place in range(ops)))
    search(team := ScriptedTeam([Idea("a", 3.0, noise=1.05)], graphs=(graph,)))
    assert len(steps_of(team, "search")) == trials


def test_noise_that_a_cuda_graph_does_not_cure_costs_one_trial(search):
    team = ScriptedTeam([Idea("a", 3.0, noise=1.05)])
    assert search(team).recipe.label == "default + a"
    assert (steps_of(team, "search"), steps_of(team, "final")) == (["a", "a"], ["a"])
