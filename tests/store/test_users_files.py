"""No command replaces a file that KernelOpt did not write, unless the user names it."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelopt.cli.main import app
from kernelopt.store.run import RunDirectory, locked


@pytest.fixture
def command(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "fixtures/v1/triton_run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (("report", "run", "run"), "report.html"),
        (("report", "run"), "run/report.html"),
        (("resume", "run"), "run/report.html"),
        (("resume", "run"), "run/search.json"),
    ],
)
def test_a_file_in_the_way_is_named_and_kept(command, arguments, name):
    Path(name).write_text("mine")
    ended = command(*arguments)
    assert (ended.exit_code, Path(name).read_text()) == (2, "mine")
    assert f"{name} is not a file that KernelOpt wrote" in ended.stderr


def test_a_report_replaces_the_file_that_is_named_and_an_earlier_report(command):
    Path("report.html").write_text("mine")
    assert command("report", "run", "--out", "report.html").exit_code == 0
    assert "KernelOpt" in Path("report.html").read_text()
    assert command("report", "run", "run").exit_code == 0


@pytest.mark.parametrize("task", ["optimize", "bench"])
def test_a_folder_of_the_users_is_left_exactly_as_it_is(command, task):
    Path("mine").mkdir()
    Path("mine/result.json").write_text("mine")
    ended = command(task, "run/artifact/triton_rms_norm.py", "--out", "mine", "--resume")
    assert (ended.exit_code, list(Path("mine").iterdir())) == (2, [Path("mine/result.json")])


def test_a_refused_run_keeps_a_lock_file_of_the_users(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with locked(tmp_path):
        RunDirectory(tmp_path).discard()
    assert (tmp_path / ".lock").read_text() == "mine"
