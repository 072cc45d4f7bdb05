"""`kernelopt memory`, on a folder that real runs wrote."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from kernelopt.cli.main import app
from kernelopt.store import kept_edits

STORED = Path(__file__).parent / "store/fixtures"


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """The default one, with an edit and two releases' lessons."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for release in ("v1", "v2"):
        shutil.copytree(STORED / release / "memory", tmp_path / "kernelopt/memory", dirs_exist_ok=True)
    return tmp_path / "kernelopt/memory"


@pytest.fixture
def kept(memory):
    (kept,) = kept_edits.read(memory, pytest.fail).values()
    return kept


def command(*arguments, status=0):
    finished = CliRunner().invoke(app, ["memory", *map(str, arguments)])
    assert finished.exit_code == status, finished.output
    return finished


def listed(*options):
    data = json.loads(command("--json", *options).stdout)
    return [[entry["id"] for entry in data[kind]] for kind in ("edits", "lessons")]


def test_the_list_names_each_edits_origin_and_the_lessons(kept):
    text = command().stdout
    assert f"{kept.edit.id}  summed weight (graph edit)\n  Replaces  addmm, sum\n" in text
    assert f"by {kept.provenance.llm} (anthropic) for summed.py" in text
    assert (kept.directory in text, text.count("Sum the weight first"), "def " in text) == (True, 2, False)
    assert text == command("list").stdout


def test_an_edit_is_shown_with_its_region_and_source(kept):
    text = command("show", kept.edit.id[:5]).stdout
    assert ("aten.addmm.default" in text, text.endswith(kept.edit.source), "lessons" in text) == (True, True, False)
    assert json.loads(command("show", kept.edit.id, "--json").stdout)["edits"][0]["source"] == kept.edit.source


def test_what_an_llm_wrote_cannot_steer_the_terminal(memory, kept):
    kept_edits.keep(memory, replace(kept, edit=(edit := replace(kept.edit, source="# \x1b]0;title\x07"))))
    assert command("show", edit.id).stdout.endswith("# ?]0;title?\n")


def test_only_what_is_named_is_removed_and_nothing_if_one_name_is_wrong(kept):
    edits, lessons = listed()
    assert "has the id 'xyz'" in command("remove", kept.edit.id, "xyz", status=2).stderr
    assert listed() == [edits, lessons]
    assert kept.edit.id in command("remove", kept.edit.id, lessons[0]).stdout
    assert listed() == [[], lessons[1:]]


def test_a_removal_in_json_cannot_be_taken_for_a_listing(kept):
    removal = json.loads(command("remove", kept.edit.id, "--json").stdout)
    assert (removal["action"], [entry["id"] for entry in removal["edits"]]) == ("remove", [kept.edit.id])
    assert json.loads(command("--json").stdout)["action"] == "list"


def test_the_start_of_several_ids_is_refused(memory, kept):
    for number in range(17):
        kept_edits.keep(memory, replace(kept, edit=replace(kept.edit, source=f"# {number}")))
    starts = [name[0] for name in listed()[0]]
    assert "Give more of it" in command("remove", max(starts, key=starts.count), status=2).stderr
    assert len(listed()[0]) == 18


def test_removing_all_leaves_every_file_that_is_not_ours_or_is_damaged(memory, kept):
    edited = (memory / f"edits/{kept.edit.id}.json").read_text().replace("sum(0)", "sum(dim=0)")
    others = {"notes.json": "{}", "edits/mine.json": "[1]", "edits/notes.txt": "mine", f"edits/{'0' * 16}.json": edited}
    for name, text in others.items():
        (memory / name).write_text(text)
    warnings = command("remove", "--all").stderr
    assert {str(path.relative_to(memory)): path.read_text() for path in memory.rglob("*.*")} == others
    assert (warnings.count("warning: "), warnings.count("restore it from a copy, or delete it")) == (2, 2)
    assert command().stdout.startswith(f"Nothing is kept in {memory}")


def test_the_folder_is_chosen_as_for_a_run(memory, kept, tmp_path):
    moved = shutil.move(memory.parent, tmp_path / "moved")
    (tmp_path / "settings.toml").write_text(f'memory = "{moved}/memory"')
    assert listed() == [[], []]
    for options in (("--memory", moved / "memory"), ("--cache-dir", moved), ("--config", tmp_path / "settings.toml")):
        assert listed(*options)[0] == [kept.edit.id]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["remove"], "The command is: kernelopt memory [list"),
        (["remove", "abc", "--all"], "The command is"),
        (["show", "--all"], "The command is"),
        (["list", "abc"], "The command is"),
        (["forget"], "The command is"),
        (["remove", ""], "has the id ''"),
        (["--memory", "off"], "Name a folder with --memory DIR"),
        (["--memory", "no/such/folder"], "is not a folder"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_fix(memory, arguments, said):
    before = listed()
    assert said in command(*arguments, status=2).stderr
    assert listed() == before
