import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelopt.cli.main import app
from kernelopt.record import FORMAT_VERSION
from tests.report.finished_runs import Page


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the command would keep pytest's signals
    return lambda *arguments: CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_the_command_writes_into_one_run_or_beside_several(command, won, lost, tmp_path):
    assert command("won").stdout.strip() == str(won.report)
    assert command("won", "lost").stdout.strip() == str(tmp_path / "report.html")
    assert command("lost", "--out", "pages/lost.html").exit_code == 0
    titles = [Page(path).within("h1") for path in (won.report, Path("report.html"), Path("pages/lost.html"))]
    assert titles == [["net.py"], ["won, lost"], ["net.py"]]


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("result.json", None, "has not finished"),
        ("run.json", None, "holds no run"),
        ("search.json", None, "there is no search.json"),
        ("result.json", ('"outcome"', '"come out"'), "is damaged"),
        ("result.json", ('"speedup": ', '"speedup": -'), "is damaged"),
        ("search.json", ('"parent": "', '"parent": "x'), "has no parent"),
        ("search.json", (f'"format_version": {FORMAT_VERSION}', '"format_version": 99'), "newer KernelOpt"),
    ],
)
def test_an_unfinished_or_damaged_run_is_bad_input(command, won, name, edit, words):
    path = won.path / name
    path.write_text(path.read_text().replace(*edit)) if edit else path.unlink()
    ended = command(won.path)
    assert (ended.exit_code, words in ended.stderr, won.report.exists()) == (2, True, False)


@pytest.mark.parametrize(("out", "words"), [("won", "is a folder"), ("won/run.json/page.html", "Choose another file")])
def test_a_target_that_cannot_be_written_is_bad_input(command, won, out, words):
    ended = command("won", "--out", out)
    assert (ended.exit_code, words in ended.stderr) == (2, True)
