import asyncio
import io
from dataclasses import dataclass

import pytest
from msgspec.structs import replace
from rich.console import Console
from structlog.testing import capture_logs

from kernelopt.config import resolve
from kernelopt.report.html import write_report
from kernelopt.report.progress import line_for
from kernelopt.report.terminal import show_diagnosis, show_verdict
from kernelopt.search.diagnosis import diagnose
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.gates import Verdict
from tests.report.test_html import Page, Rewrite, finish
from tests.search.scripted_team import Idea, ScriptedTeam
from tests.search.test_next_steps import FILE, PRODUCT, Team

WHY = "Compiling or launching raised EditError: the graph uses as_strided."


@dataclass
class Unfit(ScriptedTeam):
    """The edit "unfit" fails gate 1."""

    when: str = "search"

    async def examine(self, setup, examination):
        if examination.timing == self.when and "unfit" in examination.spec.recipe.label:
            return Verdict(1, WHY)
        return await super().examine(setup, examination)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)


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
