"""What a release stored opens whole in every later one. The fixtures come from real runs, and are never rewritten.

Each campaign ran on a CPU with a scripted LLM, and each Triton run on an H100. Their paths were made neutral.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernelopt
from kernelopt.agents.profiler import Profile
from kernelopt.ir.lesson import Lesson
from kernelopt.llm.transcript import Transcript
from kernelopt.measure.baselines import Baselines
from kernelopt.measure.roofline import Hardware
from kernelopt.report.html import write_report
from kernelopt.search.log import SearchLog
from kernelopt.store import experience
from kernelopt.store.artifact import read_artifact
from kernelopt.store.files import read_json
from kernelopt.store.run import RunDirectory
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.calibration import Prepared
from kernelopt.verify.gates import Verdict

FIXTURES = Path(__file__).parent / "fixtures"
SUMMED = "campaign/problems/summed"
STEPS = {
    "hardware": Hardware,
    "prepare": Prepared,
    "baselines": Baselines,
    "profile": Profile,
    "recall": tuple[Lesson, ...],
    "search": Verdict,
    "none": Verdict,
    "final": Verdict,
}


@pytest.fixture(params=sorted(folder.name for folder in FIXTURES.iterdir()))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", [SUMMED, "triton_run"])
def test_a_run_is_read_and_reported_and_its_steps_are_found_again(stored, name):
    run = RunDirectory(stored / name)
    result, snapshot = run.read_result(), Snapshot(run.snapshot)
    assert run.read_request().workload.hash == result.source_hash
    for key in json.loads(run.snapshot.read_text())["steps"]:
        kind = STEPS[key.split("/")[1] if "/" in key else key]
        assert snapshot.get(key, kind) is not None
    _, recipe = read_artifact(run.artifact)
    assert snapshot.holds(f"final/{recipe.id}")
    assert read_json(run.search, SearchLog, "search").delivered == recipe.id
    write_report([run.path], run.report)
    assert f"{result.speedup:.2f}" in run.report.read_text()


def test_a_finished_campaign_resumes_to_the_same_results(stored):
    before = json.loads((stored / "campaign/result.json").read_text())
    command = [sys.executable, "-m", "kernelopt", "resume", stored / "campaign", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    broken, summed = json.loads(done.stdout)["problems"]
    assert broken["error"]
    assert summed.items() >= before["problems"][1].items()


@pytest.mark.filterwarnings("ignore:This artifact was verified and timed on")
def test_an_artifact_still_applies(stored):
    run, names = RunDirectory(stored / SUMMED), {}
    exec(run.read_request().workload.source.texts["summed.py"], names)
    model, (x,) = names["Model"]().eval(), names["get_inputs"]()
    with torch.no_grad():
        fast = kernelopt.load(run.artifact, model, strict=True)
        torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("*.py", "return", "return 2 *"),
        ("manifest.json", "addmm", "mm"),
        ("manifest.json", '"constants": {}', '"constants": {"scale": 2}'),
        ("manifest.json", '"torch": "2', '"torhc": "2'),
        ("manifest.json", '"frozen"', '"frzoen"'),
        ("manifest.json", "\n}", ', "edits_by_case": [[7]]}'),
    ],
)
def test_a_changed_artifact_is_refused(stored, pattern, old, new):
    (file,) = (stored / SUMMED / "artifact").glob(pattern)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(kernelopt.InputError, match=r"has changed since|is damaged"):
        kernelopt.load(stored / SUMMED, torch.nn.Identity())


@pytest.mark.filterwarnings("ignore:This artifact was verified and timed on")
def test_a_process_wide_setting_of_format_1_is_left_out_and_the_other_edits_stay(tmp_path):
    folder = shutil.copytree(FIXTURES / "v1" / SUMMED / "artifact", tmp_path / "artifact")
    _, before = read_artifact(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    setting = {"kind": "dispatch", "name": "cuBLASLt", "origin": "rule", "setting": "cublaslt"}
    manifest |= {"edits": [setting, *manifest["edits"]], "edits_by_case": [[0, 1]]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.warns(kernelopt.KernelOptWarning, match="leaves out 'cuBLASLt'"):
        migrated, recipe = read_artifact(folder)
    assert (recipe, migrated.edits_by_case) == (before, ((0,),))


def test_an_artifact_that_went_through_windows_is_unchanged(stored):
    before = read_artifact(folder := stored / SUMMED / "artifact")
    for file in folder.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_artifact(folder) == before


def test_stored_replies_are_found_again_by_their_prompts(stored):
    transcript = Transcript(stored / SUMMED)
    entries = transcript.entries()
    assert len(entries) == RunDirectory(stored / SUMMED).read_result().llm.calls == 3
    assert all(entry.reply and transcript.get(entry.prompt.id) == entry for entry in entries)


def test_lessons_are_recalled(stored):
    (file,) = (stored / "memory").glob(f"{'?' * 16}/*.json")
    past = json.loads(file.read_text())
    lessons = experience.recall(stored / "memory", past["device"], past["pattern"])
    assert [lesson.text.partition(" [")[0] for lesson in lessons] == ["Sum the weight first, and the bias with it."]
