import pytest

from kernelopt.errors import DeviceLost, KernelOptError
from kernelopt.ir.recipe import Recipe
from kernelopt.rules.settings import cuda_graph
from kernelopt.search.gating import Gating
from kernelopt.search.tree import Node, Tree
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.gates import Verdict
from tests.search.scripted_team import Idea, ScriptedTeam, steps_of


def test_wins_on_separate_kernels_are_combined_and_gated_again(search):
    team = ScriptedTeam([Idea("a", 2.0), Idea("b", 1.5), Idea("slow", 0.5)])
    result, recipe, _ = search(team, iterations=1)
    assert (result.outcome, result.cause, recipe.label) == ("optimized", None, "default + a + b")
    assert steps_of(team, "search") == ["a", "b", "slow", "a+b"]
    assert steps_of(team, "final") == ["a+b"]
    assert result.speedup_vs == pytest.approx({"default": 3.0, "eager": 6.0})
    assert (result.baseline_ms, result.optimized_ms) == pytest.approx((10, 10 / 3))
    assert (result.candidates, result.gpu_seconds) == (4, len(team.measured))


def test_graph_edits_are_compiled_and_combined_even_where_eager_beats_each_alone(search):
    ideas = [Idea("a", 1.5, is_graph_edit=True), Idea("b", 1.6, is_graph_edit=True)]
    team = ScriptedTeam(ideas, stock_ms={"eager": 10.0, "default": 20.0})
    result, recipe, _ = search(team, iterations=1, plans=2)
    assert (recipe.label, result.speedup) == ("default + b + a", pytest.approx(1.2))


@pytest.mark.parametrize(("gain", "tried"), [(2.9, ["a"]), (1.2, ["a", "b"])])
def test_a_variant_that_promises_far_less_is_tried_only_if_the_other_disappoints(search, gain, tried):
    team = ScriptedTeam([Idea("a", gain, kernel="k", predicted=3.0), Idea("b", 2.0, kernel="k", predicted=2.0)])
    team.plan = only_on_roots(team.plan)
    result, _, _ = search(team, iterations=2)
    assert (steps_of(team, "search"), result.speedup) == (tried, pytest.approx(max(gain, 2.0)))


@pytest.mark.parametrize(
    ("directions", "tried"),
    [(("tiling", "algebra"), ["a", "b"]), (("algebra", "tiling"), ["a"]), (("algebra", "algebra"), ["a"])],
)
def test_algebra_is_tried_even_if_a_kernel_for_the_same_layer_promises_far_more(search, directions, tried):
    ideas = [
        Idea(name, gain, direction=direction, kernel="k", predicted=gain)
        for name, gain, direction in zip("ab", (5.0, 2.0), directions, strict=True)
    ]
    search(team := ScriptedTeam(ideas), iterations=1)
    assert steps_of(team, "search") == tried


@pytest.mark.parametrize(("removes_kernel", "label"), [(True, "default + a + c"), (False, "default + a + c + b")])
def test_a_kernel_edit_is_not_joined_with_an_edit_that_does_away_with_its_kernel(search, removes_kernel, label):
    fusing = Idea("a", 3.0, is_graph_edit=True, removes_kernel=removes_kernel)
    team = ScriptedTeam([fusing, Idea("b", 1.5, kernel="hash"), Idea("c", 2.0, is_graph_edit=True)])
    assert search(team, plans=16, beam=8).recipe.label == label
    assert any({"a", "b"} <= set(step.split("+")) for step in steps_of(team, "search")) != removes_kernel


def only_on_roots(plan):
    async def limited(context):
        return () if context.recipe.edits else await plan(context)

    return limited


def test_an_edit_is_tuned_once_for_its_combinations_and_the_final_verdict_even_after_a_resume(search):
    ideas = [Idea("a", 2.0), Idea("b", 1.5)]
    search(whole := ScriptedTeam(ideas), "whole")
    assert (whole.tunings, steps_of(whole, "final")) == (["a", "b"], ["a+b"])
    first = ScriptedTeam([*ideas[:1], Idea("b", 1.5, fails_in="final", our_fault=True)])
    search(first)
    search(resumed := ScriptedTeam(ideas))
    assert (resumed.tunings, resumed.measured) == ([], ["final a+b"])


def test_a_recipe_is_told_only_of_the_regions_that_passed_in_its_own_parts(search):
    search(team := ScriptedTeam([Idea("a", 2.0), Idea("b", 1.5), Idea("slow", 0.5)]), iterations=1)
    assert (team.passed["search slow"], team.passed["search a+b"]) == ((), ("a", "b"))


def test_what_weaker_gates_stored_is_checked_again_and_timings_are_kept(search, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("kernelopt.search.stored_steps.STRICTNESS", 1)
        first = search(ScriptedTeam([Idea("a", 2.0)])).result
    assert (first.outcome, first.error_ratio, first.eager_error_ratio) == ("optimized", 1.5, 2.5)
    team = ScriptedTeam([Idea("a", 2.0, fails_in="none")])
    assert search(team).result.cause == "correctness"
    assert team.measured == ["prepare", "search a", "final a"]


def test_gate_3_runs_once_where_the_best_of_the_rules_edits_passes_it(search):
    team = ScriptedTeam([Idea("a", 2.0, kernel="k"), Idea("b", 3.0, kernel="k"), Idea("c", 1.5)])
    search(team)
    assert (steps_of(team, "none"), steps_of(team, "final")) == ([], ["b+c"])


def test_a_slower_variant_of_an_edit_is_not_profiled(search):
    team = ScriptedTeam([Idea("a", 2.0, kernel="k"), Idea("b", 3.0, kernel="k"), Idea("c", 1.5)])
    search(team, beam=8)
    assert sorted(steps_of(team, "profile")) == ["default", "default + b", "default + b + c", "default + c"]


def test_a_mode_with_cuda_graphs_is_known_for_the_same_as_that_edit():
    edit, tree = Idea("a", 2.0).edit, Tree()
    node = tree.add(Node(Recipe("reduce-overhead", (edit,))))
    tree.add(Node(Recipe("reduce-overhead")))
    assert tree.equal_to(Recipe("default", (edit, cuda_graph.EDIT))) is node
    assert not tree.equal_to(Recipe("default", (edit,)))
    assert not tree.equal_to(Recipe("default", (cuda_graph.EDIT,)))  # stock records its graphs in another way


def test_once_a_leader_has_failed_gate_3_the_search_goes_on_from_what_passes(search):
    ideas = [Idea("wrong", 3.0, kernel="k", fails_in="none"), Idea("right", 2.0, kernel="k"), Idea("more", 1.5)]
    team = ScriptedTeam(ideas)
    assert {edit.name for edit in search(team, iterations=2).recipe.edits} == {"right", "more"}
    assert steps_of(team, "final")[0] == "wrong+more"
    assert "wrong" not in team.contexts[-1].recipe.label


def test_a_wrong_edit_is_left_out_of_the_combination_that_it_spoilt(search):
    team = ScriptedTeam([Idea("a", 3.0), Idea("b", 2.0), Idea("wrong", 1.5, fails_in="none")])
    assert search(team, iterations=1).recipe.label == "default + a + b"


def test_a_right_recipe_survives_a_budget_that_leaves_wrong_leaders_unchecked(search, monkeypatch):
    monkeypatch.setattr(Snapshot, "wall_seconds", 59.0)
    wrong = [Idea(name, 3.0, fails_in="final") for name in "xyz"]
    team = ScriptedTeam([Idea("good", 2.0), *wrong, Idea("slow", 9.0, hangs=True)])
    result, recipe, stop = search(team, budget_minutes=1, plans=5)
    assert (stop, result.outcome, recipe.label) == ("budget", "optimized", "default + good")


def test_a_gate_3_failure_stands_when_its_recipe_comes_up_again():
    gating, recipe = Gating(None, Tree()), Recipe("default")
    gating.record(None, recipe, Verdict(3, "It is wrong."))
    gating.record(None, recipe, Verdict())
    assert gating.verdicts[recipe.id].failed_gate == 3


def test_gains_that_noise_hides_are_still_tried_together(search):
    team = ScriptedTeam([Idea("a", 2.0, noise=2), Idea("b", 1.8, noise=2)])
    search(team, iterations=2)
    assert "a+b" in steps_of(team, "search")


def test_a_recipe_reached_by_several_routes_is_measured_once(search):
    team = ScriptedTeam([Idea("a", 2.0), Idea("b", 1.5, direction="fusion"), Idea("c", 1.2, direction="algebra")])
    search(team, plans=16, beam=8)
    assert sorted(steps_of(team, "search")) == ["a", "a+b", "a+b+c", "a+c", "b", "b+c", "c"]


def test_an_edit_that_changed_nothing_is_not_extended_with_those_already_tried(search):
    team = ScriptedTeam([Idea("a", 2.0), Idea("same", 1.0, direction="fusion"), Idea("b", 1.0, direction="algebra")])
    search(team, plans=16, beam=8, iterations=2)
    assert sorted(steps_of(team, "search")) == ["a", "a+b", "a+same", "b", "same"]


@pytest.mark.parametrize(
    ("team", "sizes", "stop", "candidates"),
    [
        (ScriptedTeam([Idea(name, 1.5) for name in "abcd"]), {"iterations": 3, "plans": 1}, "iterations", 3),
        (ScriptedTeam([Idea(name, 1.0) for name in "abcd"]), {"plans": 1}, "no gain", 2),
        (ScriptedTeam([Idea("a", 2.0)]), {}, "no plans", 1),
        (ScriptedTeam([Idea("a", 2.0), Idea("b", 2.0)], floor_ms=5), {"plans": 1}, "roofline", 1),
    ],
)
def test_the_search_stops_for_the_right_reason(search, team, sizes, stop, candidates):
    run = search(team, **sizes)
    assert (run.stop, run.result.candidates) == (stop, candidates)


def test_a_budget_cuts_off_a_slow_candidate_and_still_verifies_the_best_so_far(search, monkeypatch):
    monkeypatch.setattr(Snapshot, "wall_seconds", 59.0)  # each step has one second, however busy the machine
    team = ScriptedTeam([Idea("a", 2.0), Idea("slow", 9.0, hangs=True)])
    result, recipe, stop = search(team, budget_minutes=1)
    assert (stop, result.outcome, recipe.label) == ("budget", "optimized", "default + a")
    assert steps_of(team, "final") == ["a"]


def test_a_spent_budget_is_the_cause_and_a_larger_one_goes_on(search):
    team = ScriptedTeam([Idea("a", 2.0)])
    result, _, stop = search(team, budget_minutes=1e-9)
    assert (stop, result.outcome, result.cause, result.candidates) == ("budget", "fallback", "budget", 0)
    assert search(team, budget_minutes=60).result.outcome == "optimized"
    assert team.measured.count("survey") == 1


@pytest.mark.parametrize(
    ("team", "outcome", "cause", "words"),
    [
        (ScriptedTeam([Idea("a", 1.02)]), "matched", "performance_gate", "measured 1.02x"),
        (ScriptedTeam([Idea("a", 0.8)]), "fallback", "performance_gate", "measured 0.80x"),
        (ScriptedTeam([Idea("a", 2, final_gain=1)]), "matched", "performance_gate", "2.00x in the search, but 1.00x"),
        (ScriptedTeam([Idea("a", 2, final_gain=0.5)]), "fallback", "performance_gate", "but 0.50x"),
        (ScriptedTeam([Idea("a", 3, noise=4)], call=("vendor", "mm")), "matched", "performance_gate", "too noisy"),
        (ScriptedTeam([Idea("a", 2, fails_in="search")]), "fallback", "correctness", "wrong on negative inputs"),
        (ScriptedTeam([Idea("a", 2, fails_in="none")]), "fallback", "correctness", "wrong on negative inputs"),
        (ScriptedTeam([Idea("a", 2, fails_in="final")]), "fallback", "correctness", "default + a failed gate 3"),
        (ScriptedTeam([Idea("a", 2)], floor_ms=10), "fallback", "at_roofline", "roofline of 10 ms"),
        (ScriptedTeam([], call=("vendor", "addmm")), "fallback", "gemm_dominant", "100% of the time"),
        (ScriptedTeam([], call=("vendor", "convolution")), "fallback", "conv_dominant", "100% of the time"),
        (ScriptedTeam([], call=("aten", "sort")), "fallback", "no_triton_kernels", "no Triton kernel"),
        (ScriptedTeam([Idea("a", 2)], blind=("output[1]",)), "fallback", "unverifiable", "a wrong output[1]"),
        (ScriptedTeam([]), "fallback", "no_plan", "No plan led to an edit."),
    ],
)
def test_without_a_proven_gain_the_stock_mode_is_delivered_with_the_cause(search, team, outcome, cause, words):
    result, recipe, _ = search(team)
    assert (result.outcome, result.cause) == (outcome, cause)
    assert words in result.reason
    assert (recipe, result.edits, result.speedup, result.optimized_ms) == (Recipe("default"), (), 1.0, 10.0)


def test_a_meltdown_bars_its_direction_for_one_iteration(search):
    team = ScriptedTeam([Idea(name, 1.1) for name in "abcdefg"])
    search(team, plans=6, beam=1, iterations=3)
    assert [context.barred for context in team.contexts] == [(), ("tiling",), ()]


def test_the_planner_gets_the_lessons_of_earlier_iterations(search):
    team = ScriptedTeam([Idea("fast", 2.0), Idea("same", 1.0), Idea("wrong", 2.0, fails_in="search")])
    search(team, beam=1, iterations=2)
    assert [lesson.text for lesson in team.contexts[1].lessons] == [
        "Where scripted, 'fast' made the model 2.00x faster",
        "Where scripted, 'wrong' failed: It failed gate 3 (model level). It is wrong on negative inputs.",
    ]


def test_a_change_within_the_noise_is_told_as_such_and_teaches_nothing(search):
    team = ScriptedTeam([Idea("lucky", 3.0, noise=4), Idea("unlucky", 0.5, noise=4)])
    search(team, beam=1, iterations=2)
    assert team.contexts[1].lessons == ()
    assert [line.partition(", which is within the noise")[0] for line in team.contexts[1].history] == [
        "'lucky' measured 3.00x faster",
        "'unlucky' measured 2.00x slower",
    ]


def test_resuming_after_a_failure_at_any_request_repeats_no_step_and_ends_alike(search, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)  # there are hundreds of snapshots
    ideas = [Idea("a", 2.0), Idea("b", 1.5, fails_in="final"), Idea("c", 1.2, direction="fusion"), Idea("d", 0.7)]
    sizes = {"plans": 2, "beam": 2, "iterations": 3}
    whole = ScriptedTeam(ideas)
    expected = search(whole, **sizes)
    assert whole.requests > 30
    for request in range(whole.requests):
        first, second = ScriptedTeam(ideas, lost_at=request), ScriptedTeam(ideas)
        with pytest.raises(DeviceLost):
            search(first, f"lost-{request}", **sizes)
        assert search(second, f"lost-{request}", **sizes) == expected
        assert sorted(first.measured + second.measured) == sorted(whole.measured)


def test_on_another_model_of_device_everything_is_measured_again(search):
    here, there = ScriptedTeam([Idea("a", 2.0)]), ScriptedTeam([Idea("a", 1.5)], device="GPU B")
    search(here)
    result = search(there).result
    assert (result.device, result.speedup, there.measured) == ("GPU B", pytest.approx(1.5), here.measured)


def test_a_kernel_that_won_alone_and_lost_in_the_model_is_reported_with_both_figures(search):
    result, _, _ = search(ScriptedTeam([Idea("tiled", 0.9, alone=1.4)]))
    assert "'tiled' ran at 1.40x alone, but the model with it at 0.90x." in result.reason


@pytest.mark.parametrize("stage", ["search", "none", "final"])
def test_our_own_fault_is_no_finding_and_a_resumed_run_tries_again(search, stage):
    with pytest.raises(KernelOptError, match="KernelOpt failed"):
        search(ScriptedTeam([Idea("a", 2.0, fails_in=stage, our_fault=True)]))
    assert search(ScriptedTeam([Idea("a", 2.0)])).result.outcome == "optimized"


@pytest.mark.parametrize(("gain", "cause"), [(2.0, None), (0.5, "performance_gate")])
def test_our_own_fault_on_one_candidate_is_told_beside_the_others_result(search, gain, cause):
    team = ScriptedTeam([Idea("a", gain, kernel="k"), Idea("b", 3.0, fails_in="search", kernel="k", our_fault=True)])
    result = search(team).result
    assert result.cause == cause
    assert "1 of the candidates could not be judged. KernelOpt failed." in result.reason
