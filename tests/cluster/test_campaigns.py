"""Which problems a resumed campaign hands to its driver, and how a launch ends. No Ray is started."""

import json
import socket

import msgspec
import pytest

from benchmarks.simulation.problem import Behaviour
from cluster import launch
from cluster.job import Job
from kernelopt import campaigns
from kernelopt.errors import InputError, StorageError
from kernelopt.report.campaign import CampaignProgress
from kernelopt.settings import Llm, Settings
from kernelopt.store.campaign import CampaignDirectory, CampaignRequest
from kernelopt.store.run import Failure, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.discovery import discover


@pytest.fixture
def queued(tmp_path, monkeypatch):
    """The problems that one more `bench --resume` would run. It is interrupted before any does."""
    jobs = []
    monkeypatch.setattr(campaigns, "launch", lambda job, *_: jobs.append(job))

    def queued(**settings):
        jobs.clear()
        request = CampaignRequest(tuple(discover([tmp_path / "models"])), Settings(**settings))
        campaigns.bench(CampaignDirectory(tmp_path / "out"), request, True, None, print)
        return [name for job in jobs for name in job.runs]

    return queued


def test_a_mended_file_stays_queued_until_it_has_run(queued, tmp_path):
    Behaviour().write(model := tmp_path / "models/net.py")
    source = model.read_text()
    model.write_text("class Model(:")
    assert queued() == []
    model.write_text(source)
    assert queued() == ["net"]
    assert queued() == ["net"]


def test_problems_start_by_level_and_then_longest_first(queued, tmp_path):
    for name, padding in {"level10/1_a": 900, "level2/1_a": 0, "level2/2_a": 500, "level1/1_a": 0}.items():
        Behaviour().write(model := tmp_path / f"models/{name}.py")
        model.write_text(model.read_text() + "\n" + "#" * padding)
    assert queued() == ["1/1", "2/2", "2/1", "10/1"]


def test_a_failed_problem_is_tried_again(queued, tmp_path):
    Behaviour().write(tmp_path / "models/net.py")
    queued()
    (listing,) = discover([tmp_path / "models"])
    CampaignDirectory(tmp_path / "out").run_of(listing).write_failure(Failure("A package is missing."))
    assert queued() == ["net"]


def test_other_problems_or_settings_are_refused(queued, tmp_path):
    Behaviour().write(tmp_path / "models/net.py")
    queued()
    with pytest.raises(InputError, match="was started with seed = 0, not 1"):
        queued(seed=1)
    Behaviour().write(tmp_path / "models/other.py")
    with pytest.raises(InputError, match="was started without other"):
        queued()


def test_a_problem_that_cannot_begin_is_named_in_the_terminal(tmp_path, capsys):
    (tmp_path / "broken.py").write_text("class Model(:")
    request = CampaignRequest(tuple(discover([tmp_path])), Settings())
    campaigns.bench(CampaignDirectory(tmp_path / "out"), request, False, None, CampaignProgress())
    assert capsys.readouterr().err.startswith("broken: error: ")


@pytest.mark.parametrize("name", ["result.json", "run.json"])
def test_one_problems_damaged_file_does_not_stop_the_others(queued, tmp_path, name):
    for model in ("hurt", "sound"):
        Behaviour().write(tmp_path / f"models/{model}.py")
    queued()
    (damaged := tmp_path / "out/problems/hurt" / name).write_text("{")
    assert queued() == ["sound"]
    assert f"{damaged} is damaged" in json.loads((tmp_path / "out/result.json").read_text())["problems"][0]["error"]
    damaged.unlink()
    assert queued() == ["hurt", "sound"]


def test_the_campaigns_own_damaged_snapshot_can_be_deleted(queued, tmp_path):
    Behaviour().write(tmp_path / "models/net.py")
    queued()
    (clock := tmp_path / "out/snapshot.json").write_text("{")
    with pytest.raises(InputError, match="only the wall time: delete it"):
        queued()
    clock.unlink()
    assert queued() == ["net"]


@pytest.mark.parametrize("name", ["results.csv", "report.html", "result.json", "problems/net/error.json"])
def test_a_campaign_replaces_no_file_of_the_users(queued, tmp_path, name):
    Behaviour().write(tmp_path / "models/net.py")
    queued()
    (mine := tmp_path / "out" / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not a file that KernelOpt wrote"):
        queued()
    assert mine.read_text() == "mine"


def test_a_campaign_stores_no_password(queued, tmp_path):
    Behaviour().write(tmp_path / "models/net.py")
    queued(llm=Llm(base_url="http://me:dummy-password@127.0.0.1:9/path?key=dummy-token"))
    stored = {file.name: file.read_text() for file in (tmp_path / "out").rglob("*.*")}
    assert all('"http://***@127.0.0.1:9/path?***"' in stored[name] for name in ("campaign.json", "run.json"))
    assert [name for name, text in stored.items() if "dummy" in text] == []


def test_a_changed_import_is_named_and_not_the_file_that_imports_it(queued, tmp_path):
    Behaviour().write(model := tmp_path / "models/net.py")
    model.write_text(f"import sizes\n{model.read_text()}")
    (sizes := model.with_name("sizes.py")).write_text("WIDTH = 1")
    queued()
    Snapshot(tmp_path / "out/problems/net/snapshot.json").put("device/prepare", None)
    sizes.write_text("WIDTH = 2")
    with pytest.raises(InputError, match=r"^sizes\.py has changed since"):
        queued()


def test_an_address_with_no_cluster_is_refused(tmp_path):
    with socket.socket() as unheard, locked(tmp_path) as lock:
        unheard.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unheard.getsockname()[1]}"
        for address, complaint in ((closed, "There is no Ray cluster at"), (f"ray://{closed}", "takes HOST:PORT")):
            with pytest.raises(InputError, match=complaint):
                launch.launch(Job("bench", str(tmp_path), {}, Settings(), address), lock, print)


def test_a_failed_write_in_the_driver_is_still_one_at_the_front_door(tmp_path, monkeypatch):
    ending = {"exit_status": 2, "message": "The disk is full.", "error": "StorageError"}
    (tmp_path / "failing_driver.py").write_text(f"print({msgspec.json.encode(ending).decode()!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(launch, "DRIVER", "failing_driver")
    with locked(tmp_path) as lock, pytest.raises(StorageError, match="The disk is full"):
        launch.launch(Job("bench", str(tmp_path), {}, Settings()), lock, print)


def test_a_campaign_that_is_refused_before_it_begins_leaves_nothing(tmp_path):
    Behaviour().write(model := tmp_path / "models/net.py")
    model.with_name("broken.py").write_text("class Model(:")
    request = CampaignRequest(tuple(discover([model.parent])), Settings(cache_dir=str(model)))
    with pytest.raises(InputError, match="Cannot write the cache"):
        campaigns.bench(CampaignDirectory(tmp_path / "out"), request, False, None, print)
    assert not (tmp_path / "out").exists()
