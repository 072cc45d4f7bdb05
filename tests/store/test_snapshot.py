import pytest

from kernelopt.errors import InputError
from kernelopt.measure.baselines import Baselines
from kernelopt.store.snapshot import Snapshot

BASELINES = Baselines({"eager": 2.5, "default": 1.25}, {"max-autotune": "too slow"}, 3.0)


@pytest.fixture
def path(tmp_path):
    Snapshot(tmp_path / "snapshot.json").put("gpu/baselines", BASELINES)
    return tmp_path / "snapshot.json"


def test_steps_survive_being_reopened_and_added_to(path):
    Snapshot(path).put("gpu/count", 3)
    snapshot = Snapshot(path)
    assert (snapshot.get("gpu/baselines", Baselines), snapshot.get("gpu/count", int)) == (BASELINES, 3)
    assert snapshot.get("other/baselines", Baselines) is None
    assert (snapshot.holds("baselines"), snapshot.holds("prepare")) == (True, False)


def test_one_changed_digit_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(b":1.25", b":1.26"))
    with pytest.raises(InputError, match="checksum is wrong"):
        Snapshot(path)


def test_wall_time_adds_up_over_processes_without_the_pause_between(tmp_path, monkeypatch):
    now = 100
    monkeypatch.setattr("time.monotonic", lambda: now)
    first = Snapshot(tmp_path / "snapshot.json")
    now = 130
    first.save()
    now = 5000
    second = Snapshot(tmp_path / "snapshot.json")
    now = 5012
    assert second.wall_seconds == 42
