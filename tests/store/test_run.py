import subprocess
import sys

import pytest

from kernelopt.errors import InputError
from kernelopt.store.run import RunDirectory, locked, unused_directory

HOLDER = """\
import pathlib, sys
from kernelopt.store.run import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_run_is_locked_for_exactly_as_long_as_its_writer_lives(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelopt.store.run._LOCK_WAITS", 1)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(InputError, match="Another process is writing"), locked(tmp_path):
            pass
        holder.kill()
    for _ in range(2):
        with locked(tmp_path):
            pass


def test_a_file_in_place_of_the_folder_is_bad_input(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(InputError, match="Choose another place"), locked(tmp_path / "run"):
        pass


def test_runs_of_one_model_get_numbered_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [unused_directory("net") for _ in range(3)] == [tmp_path / f"runs/net{end}" for end in ("", "-2", "-3")]


def test_discarding_a_run_keeps_the_users_hidden_files_and_working_folder(tmp_path, monkeypatch):
    for name in ("plain", "project/.git", "here"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    for name in ("plain", "project", "here"):
        run = RunDirectory(tmp_path / name)
        with locked(run.path):
            run.snapshot.touch()
            run.discard()
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        "here",
        "project",
        "project/.git",
    ]


def test_a_dangling_link_in_place_of_the_runs_folder_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="Choose another place"):
        unused_directory("net")


def test_a_campaign_and_its_problems_exclude_each_other_but_problems_do_not(tmp_path):
    campaign = tmp_path / "campaign"
    one, other, link = campaign / "problems/one", campaign / "problems/other", tmp_path / "link"
    one.mkdir(parents=True)
    (campaign / "campaign.json").touch()
    link.symlink_to(one)
    for writer, intruder in [(campaign, one), (campaign, link), (one, campaign)]:
        with locked(writer), pytest.raises(InputError, match="Another process"), locked(intruder, patient=False):
            pass
    with locked(one), locked(other, patient=False):
        pass
    with locked(campaign, patient=False):
        pass
