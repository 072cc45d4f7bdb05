import asyncio
import io
from dataclasses import dataclass

import pytest
from msgspec.structs import replace
from rich.console import Console
from structlog.testing import capture_logs

from kernelopt.config import resolve
from kernelopt.measure.small_calls import with_stock
from kernelopt.report.html import write_report
from kernelopt.report.progress import line_for
from kernelopt.report.terminal import show_diagnosis, show_verdict
from kernelopt.search.diagnosis import diagnose
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.gates import Verdict
from tests.report.finished_runs import Page, Rewrite, finish
from tests.search.scripted_team import Idea, ScriptedTeam
from tests.search.test_next_steps import FILE, PRODUCT, RANGE, Team

WHY = "Compiling or launching raised EditError: the graph uses as_strided."
LATE = "The process was still compiling after 180 s (limits.compile_seconds), and was killed."


@dataclass
class Unfit(ScriptedTeam):
    """The edit "unfit" fails gate 1."""

    when: str = "search"
    overdue: bool = False

    async def examine(self, setup, examination):
        if examination.timing == self.when and "unfit" in examination.spec.recipe.label:
            return Verdict(1, LATE, overdue=True) if self.overdue else Verdict(1, WHY)
        return await super().examine(setup, examination)


@pytest.fixture
def shown(tmp_path, capsys):
    """A search's result, its verdict in the terminal, and the text of its report."""

    def shown(team, **settings):
        run = finish(tmp_path / "run", team, **settings)
        show_verdict(run.read_result(), run)
        write_report([run.path], run.report)
        return run.read_result(), capsys.readouterr().err, Page(run.report).text

    return shown


def steps_for(team, folder):
    return StoredSteps(team, Snapshot(folder / "snapshot"), FILE, resolve(memory="off"))


def test_a_win_with_no_edit_as_of_generations_loop_alone_has_no_error_ratio(tmp_path, capsys):
    won = finish(tmp_path, ScriptedTeam([Idea("a", 2.0)])).read_result()
    show_verdict(replace(won, edits=(), error_ratio=None, eager_error_ratio=None), None)
    shown = capsys.readouterr().err
    assert shown.startswith("optimized: 2.00x") and "Error ratio" not in shown


def test_the_verdict_goes_to_standard_error_and_names_only_a_folder_that_is_kept(tmp_path, capsys):
    run = finish(tmp_path, ScriptedTeam([Idea("a", 2.0)]))
    show_verdict(run.read_result(), run)
    kept = capsys.readouterr()
    show_verdict(run.read_result(), None)
    temporary = capsys.readouterr()
    assert (kept.out, temporary.out) == ("", "")
    assert kept.err.startswith("optimized: 2.00x")
    assert kept.err.splitlines()[:-2] == temporary.err.splitlines()[:-2]
    assert str(run.artifact) in kept.err
    assert ".save(" in temporary.err
    assert str(tmp_path) not in temporary.err


def test_next_steps_are_in_the_result_the_terminal_and_the_report(shown):
    result, terminal, report = shown(Team())
    assert len(result.next_steps) == 2
    assert all(step.text in terminal and step.text in report for step in result.next_steps)


def test_a_rule_that_does_not_apply_is_no_failure_anywhere(shown):
    result, terminal, report = shown(Unfit([Idea("unfit", 2.0)], call=("vendor", "convolution")))
    assert result.cause == "conv_dominant"
    assert "The rule 'unfit' does not apply to this model." in terminal
    assert "unfit does not apply" in report
    assert WHY in report
    assert not any(word in (terminal + report).lower() for word in ("fail", "correctness"))


def test_a_rule_that_missed_its_deadline_is_not_said_to_be_unfit(shown):
    result, terminal, report = shown(Unfit([Idea("unfit", 2.0)], overdue=True))
    assert result.reason.endswith("The rule 'unfit' missed a deadline.")
    assert "unfit missed a deadline" in report
    assert "does not apply" not in terminal + report
    assert result.next_steps[0].topic == "limits" and LATE in result.next_steps[0].text


def test_a_wrong_value_beside_it_is_still_the_cause(shown):
    result, terminal, report = shown(Unfit([Idea("unfit", 2.0), Idea("wrong", 2.0, fails_in="search")]))
    assert result.cause == "correctness"
    assert "default + wrong failed gate 3" in terminal
    assert "wrong failed gate 3" in report
    assert "unfit does not apply" in report


def test_an_llms_edit_that_does_not_compile_has_failed(shown):
    result, _, report = shown(Unfit([Rewrite("unfit", 2.0)]))
    assert result.cause == "correctness"
    assert "unfit failed gate 1" in report


def test_a_rule_on_top_of_an_llms_edit_is_judged_as_a_rule(shown):
    _, _, report = shown(Unfit([Rewrite("sound", 2.0), Idea("unfit", 2.0)]))
    assert report.count("unfit does not apply") == 4  # alone and on top, each in the tree and in the list
    assert "failed gate" not in report


def test_a_winner_that_cannot_be_built_again_is_no_correctness_failure(shown):
    result, _, _ = shown(Unfit([Idea("unfit", 2.0)], when="final"))
    assert (result.cause, result.edits) == ("performance_gate", ())
    assert "2.00x in the search, but could not be built again" in result.reason


def test_progress_tells_a_rule_that_does_not_apply_from_a_wrong_value(tmp_path):
    team = Unfit([Idea("unfit", 2.0), Idea("wrong", 2.0, fails_in="search")])
    with capture_logs() as events:
        asyncio.run(Coordinator(steps_for(team, tmp_path)).optimize())
    assert sorted(line_for(event) for event in events if event["event"] == "candidate") == [
        f"  default + unfit: does not apply: {WHY}",
        "  default + wrong: failed gate 3: It is wrong on negative inputs.",
    ]


def test_rows_of_the_profile_and_the_report_name_their_modules(shown, tmp_path):
    layers = [replace(PRODUCT, modules=(f"encoder.layer.{number}.attention",)) for number in range(12)]
    team = Team(calls=(*layers, replace(PRODUCT, name="addmm", modules=("pooler",))))
    console = Console(file=io.StringIO(), width=40)
    with capture_logs():
        diagnosis = asyncio.run(diagnose(steps_for(team, tmp_path)))
    show_diagnosis(console, diagnosis)
    assert diagnosis.calls[3].modules == ("encoder.layer.3.attention",)
    for text in (" ".join(console.file.getvalue().split()), shown(team)[2]):
        assert "in encoder.layer.{0-11}.attention" in text
        assert "addmm in pooler" in text


class LosesWhenSmall(Team):
    async def examine(self, setup, examination):
        verdict = await super().examine(setup, examination)
        return replace(verdict, least_elements=64, speed=with_stock(verdict.speed, [False, True, False], ran=True))


def test_a_range_is_told_with_autocast_each_size_and_those_that_run_stock(shown):
    team = LosesWhenSmall([Idea("a", 2.0)], facts=RANGE, cases=(2.0, 1.0, 4.0))
    result, terminal, report = shown(team, autocast="bf16")
    assert (result.dimensions, result.autocast, result.least_elements) == (RANGE["interface"].dimensions, "bf16", 64)
    terminal = " ".join(terminal.split())
    assert "length 8 1.00x 10 ms -> 10 ms, runs stock length 64 2.00x 10 ms -> 5 ms length 512 4.00x" in terminal
    assert "1.00x runs stock length 64 10 \N{RIGHTWARDS ARROW} 5 ms 2.00x length 512" in report
    for text in (terminal, report):
        assert all(words in text for words in ("length 8 to 512", "bf16", "under 64 elements", "geometric mean"))


def test_a_range_with_no_gain_lists_its_sizes_and_claims_no_times_for_them(shown):
    result, terminal, report = shown(Team(facts=RANGE))
    assert {case.baseline_ms for case in result.cases} == {None}
    assert all("length 8; length 64; length 512" in text and "runs stock" not in text for text in (terminal, report))


def test_fixed_shapes_say_nothing_of_a_range(shown):
    _, terminal, report = shown(ScriptedTeam([Idea("a", 2.0)]))
    assert not any(words in terminal + report for words in ("By size", "Timed at", "Shapes", "the range", "Autocast"))


def test_a_comparison_warns_of_different_ranges(tmp_path):
    runs = [finish(tmp_path / name, team).path for name, team in (("fixed", Team()), ("range", Team(facts=RANGE)))]
    write_report(runs, tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text
    assert "shape range - length 8 to 512" in text
    assert "Their shape ranges differ" in text
