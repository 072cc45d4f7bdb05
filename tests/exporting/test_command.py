import json
import shutil
import signal

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from kernelopt.cli.main import app
from kernelopt.exporting import aoti, stored_runs
from kernelopt.exporting.records import MARK
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.store.files import write_json
from kernelopt.store.run import RunDirectory
from kernelopt.workload.discovery import Listing
from kernelopt.workload.spec import LiveWorkload
from tests.exporting.stored import FIXTURES, stored_run

SUMMED = "campaign/problems/summed"


@pytest.fixture
def export(monkeypatch, compile_cache):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def command(run, form, out):
        options = ["--format", form, "--out", out, "--cache-dir", compile_cache, "--json"]
        ending = CliRunner().invoke(app, ["export", str(run), *map(str, options)])
        return ending.exit_code, json.loads(ending.stdout)

    return command


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "v2", tmp_path / "stored")


def test_a_campaign_of_format_1_becomes_a_folder_for_the_harness(export, tmp_path):
    campaign = CampaignDirectory(shutil.copytree(FIXTURES / "v1/campaign", tmp_path / "campaign"))
    request = campaign.read_campaign()
    problems = Listing("2/14", "2", "14_summed.py"), Listing("broken", None, "broken.py")
    campaign.write_campaign(replace(request, problems=problems))
    (campaign.path / "problems/summed").rename(campaign.run_of(problems[0]).path)

    status, printed = export(campaign.path, "kernelbench", tmp_path / "files")
    (file,) = (tmp_path / "files").iterdir()
    assert (status, file.name) == (0, "level_2_problem_14_sample_0_kernel.py")
    assert [(each["problem"], each["path"], each["edits"]) for each in printed["files"]] == [
        ("2/14", str(file), ["summed weight"])
    ]
    assert [each["problem"] for each in printed["skipped"]] == ["broken"]
    assert file.read_text().startswith(MARK)

    file.write_text("mine")
    status, printed = export(campaign.path, "kernelbench", tmp_path / "files")
    assert (status, file.read_text()) == (2, "mine")
    assert "not a file that KernelOpt wrote" in printed["error"]


def started_from_python(stored):
    run = RunDirectory(stored / SUMMED)
    run.write_request(replace(run.read_request(), workload=LiveWorkload("Net", "", "", (), "", "")))


def made_on_a_gpu(stored):
    run = RunDirectory(stored / SUMMED)
    write_json(run.result, replace(run.read_result(), device="NVIDIA H100"))


def edited_artifact(stored):
    next((stored / SUMMED / "artifact").glob("*.py")).write_text("changed = True")


@pytest.mark.parametrize(
    ("run", "form", "out", "change", "message"),
    [
        (SUMMED, "onnx", "new", None, "takes aoti or kernelbench, not 'onnx'"),
        (SUMMED, "aoti", "new", None, "must end in .pt2"),
        ("nowhere", "aoti", "new", None, "holds no run"),
        (f"{SUMMED}/artifact", "aoti", "new", None, "Name its run's directory"),
        ("campaign", "aoti", "new", None, "Name a run in"),
        ("campaign", "kernelbench", "campaign/results.csv", None, "give --out a folder"),
        (SUMMED, "kernelbench", "campaign", None, "is a folder"),
        (SUMMED, "kernelbench", "campaign/results.csv/new", None, "Cannot write to"),
        (SUMMED, "kernelbench", f"{SUMMED}/artifact/manifest.json", None, "Choose another --out"),
        ("triton_run", "kernelbench", "new", None, "already needs no KernelOpt"),
        (SUMMED, "aoti", "new", started_from_python, "call kernelopt.export"),
        (SUMMED, "aoti", "new", made_on_a_gpu, "no GPU here"),
        (SUMMED, "aoti", "new", edited_artifact, "has changed since it was verified"),
        (SUMMED, "aoti", "new", lambda stored: (stored / SUMMED / "result.json").unlink(), "kernelopt resume"),
    ],
)
def test_bad_input_is_named_before_any_process_starts(export, stored, monkeypatch, run, form, out, change, message):
    monkeypatch.delattr(stored_runs, "in_fresh_process")
    monkeypatch.setattr(stored_runs.devices, "gpu_count", lambda: 0)
    if change:
        change(stored)
    status, printed = export(stored / run, form, stored / out)
    assert (status, printed["exit_status"]) == (2, 2)
    assert message in printed["error"]
    assert not (stored / "new").exists()


def test_a_run_without_a_gain_has_nothing_for_the_harness(export, tmp_path):
    run = stored_run(tmp_path, (FIXTURES.parents[1] / "summed.py").read_text(), outcome="fallback")
    status, printed = export(run.path, "kernelbench", tmp_path / "new.py")
    assert status == 2
    assert "no edit to export" in printed["error"]


@pytest.mark.usefixtures("in_this_process")
def test_a_package_is_made_from_the_runs_own_source_and_artifact(export, stored, monkeypatch):
    """Building a package is slow, and tested with `kernelopt.export`."""
    calls = []

    def build(module, path, args, kwargs):
        calls.append((module.forward.recipe.edits[0].name, module.linear.in_features, args[0].shape[1], path))
        return aoti.Package(path, ("x",), (), None, (), {"summed weight": "it failed"}, (), 1.0, 1.25)

    monkeypatch.setattr(aoti, "export", build)
    status, printed = export(stored / SUMMED, "aoti", stored / "model.pt2")
    assert (status, calls) == (0, [("summed weight", 256, 256, str(stored / "model.pt2"))])
    (file,) = printed["files"]
    assert (file["left_out"], file["speedup"]) == ([{"edit": "summed weight", "reason": "it failed"}], 1.25)
