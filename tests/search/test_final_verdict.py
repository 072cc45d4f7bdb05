import pytest

from kernelopt.ir.recipe import Recipe
from tests.search.scripted_team import Idea, ScriptedTeam, steps_of


def test_the_claimed_speedup_is_the_second_timing_not_the_one_that_won(search):
    assert search(ScriptedTeam([Idea("a", 2.0, final_gain=1.6)])).result.speedup == pytest.approx(1.6)


@pytest.mark.parametrize(
    "flaw", [{"fails_in": "final"}, {"final_gain": 0.8}, {"final_gain": 1.01}, {"final_gain": 1.7}]
)
def test_the_runner_up_is_delivered_when_the_best_fails_its_final(search, flaw):
    team = ScriptedTeam([Idea("a", 3.0, kernel="k", **flaw), Idea("b", 2.0, kernel="k"), Idea("c", 1.5, kernel="k")])
    result, recipe, _ = search(team)
    assert (result.outcome, result.speedup, recipe.label) == ("optimized", pytest.approx(2.0), "default + b")
    assert steps_of(team, "final") == ["a", "b"]


def test_a_runner_up_that_does_no_better_in_its_own_final_is_not_delivered(search):
    team = ScriptedTeam([Idea("a", 3.0, 1.7, kernel="k"), Idea("b", 2.0, 1.2, kernel="k"), Idea("c", 1.5, kernel="k")])
    result, recipe, _ = search(team)
    assert (result.speedup, recipe.label) == (pytest.approx(1.7), "default + a")
    assert steps_of(team, "final") == ["a", "b"]


@pytest.mark.parametrize(("final_gain", "finals"), [(3.0, ["a"]), (2.0, ["a", "b"])])
def test_a_baseline_that_has_become_faster_calls_for_no_runner_up(search, final_gain, finals):
    ideas = [Idea("a", 3.0, final_gain, kernel="k"), Idea("b", 2.9, kernel="k")]
    team = ScriptedTeam(ideas, final_stock_share=0.75)
    assert search(team).result.speedup == pytest.approx(0.75 * max(final_gain, 2.9))
    assert steps_of(team, "final") == finals


def test_beating_the_default_mode_is_no_win_when_eager_is_faster_still(search):
    result, recipe, _ = search(ScriptedTeam([Idea("a", 1.5)], stock_ms={"eager": 5.0, "default": 10.0}))
    assert (result.outcome, result.baseline_mode, recipe) == ("fallback", "eager", Recipe("eager"))
    assert result.measured_speedup == pytest.approx(0.75)


def test_a_disturbed_survey_does_not_inflate_the_speedups_against_other_modes(search):
    team = ScriptedTeam([Idea("a", 2.0)], disturbed=[{"eager": 90.0, "default": 25.0}])
    assert search(team).result.speedup_vs == pytest.approx({"default": 2.0, "eager": 4.0})
    assert (team.measured.count("survey"), steps_of(team, "final")) == (2, ["a"])


@pytest.mark.parametrize(("gain", "outcome", "speedup"), [(3.0, "optimized", 1.5), (1.5, "fallback", 0.75)])
def test_a_disturbed_survey_does_not_leave_a_slower_mode_as_the_baseline(search, gain, outcome, speedup):
    stock_ms = {"eager": 5.0, "default": 10.0}
    run = search(ScriptedTeam([Idea("a", gain)], stock_ms, disturbed=[{"eager": 30.0, "default": 25.0}]))
    assert (run.result.outcome, run.result.baseline_mode, run.result.baseline_ms) == (
        outcome,
        "eager",
        pytest.approx(5),
    )
    assert run.result.measured_speedup == pytest.approx(speedup)
    resumed = ScriptedTeam([Idea("a", gain)], stock_ms)
    assert (search(resumed), resumed.measured) == (run, [])


def test_a_new_baseline_gives_no_second_chance_to_a_finalist_that_failed(search):
    ideas = [Idea("wrong", 9.0, kernel="k", fails_in="final"), Idea("right", 3.0, kernel="k")]
    team = ScriptedTeam(ideas, {"eager": 5.0, "default": 10.0}, disturbed=[{"eager": 30.0, "default": 25.0}])
    assert search(team).recipe.label == "default + right"
    assert steps_of(team, "final") == ["wrong", "right", "right"]


@pytest.mark.parametrize("second", [{"eager": 26.0, "default": 40.0}, {"eager": 20.0}])
def test_a_second_survey_that_is_slower_still_or_lacks_the_baseline_changes_nothing(search, second):
    team = ScriptedTeam([Idea("a", 2.0)], disturbed=[{"eager": 50.0, "default": 25.0}, second])
    result = search(team).result
    assert (result.baseline_mode, result.speedup, team.measured.count("survey")) == ("default", pytest.approx(2.0), 2)


def test_a_survey_within_the_usual_drift_is_taken_once(search):
    team = ScriptedTeam([Idea("a", 2.0)], disturbed=[{"eager": 24.0, "default": 12.0}])
    search(team)
    assert team.measured.count("survey") == 1
