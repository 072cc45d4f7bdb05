"""Searches on a clock that only the scripted steps move."""

import asyncio
import json
from dataclasses import dataclass

import pytest
from structlog.testing import capture_logs

from kernelopt.config import resolve
from kernelopt.cost import DeviceTime
from kernelopt.errors import DeviceLost
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.time_budget import OutOfBudget, TimeBudget, closing_seconds
from kernelopt.store.snapshot import Snapshot
from tests.search.scripted_team import WORKLOAD, Idea, ScriptedTeam, steps_of

SECONDS = {"prepare": 10, "survey": 30, "profile": 2, "search": 20, "none": 20, "final": 25}
MANY = [Idea(name, 1.5) for name in "abcdefgh"]


class Clock:
    def __init__(self):
        self.now = 1000.0

    def time(self):
        return self.now

    monotonic = time


@dataclass
class SlowTeam(ScriptedTeam):
    clock: Clock | None = None
    final_seconds: float = SECONDS["final"]

    async def _serve(self, step=None):
        await super()._serve(step)
        self.clock.now += (SECONDS | {"final": self.final_seconds})[step.split()[0]] if step else 0


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("kernelopt.store.snapshot.time", clock := Clock())
    return clock


@pytest.fixture
def search(tmp_path, clock):
    def search(team, seconds=None, startup=15, **sizes):
        settings = resolve(budget_minutes=seconds and seconds / 60, search=sizes)
        team.clock, began = clock, clock.now
        clock.now += startup
        steps = StoredSteps(team, Snapshot(tmp_path / "snapshot", began), WORKLOAD, settings)
        with capture_logs() as search.events:
            return asyncio.run(Coordinator(steps).optimize())[0]

    return search


def test_each_second_belongs_to_one_stage_even_where_steps_overlap(search, clock):
    team, began = SlowTeam([Idea("a", 2.0), Idea("b", 1.5)]), clock.now
    result = search(team)
    stages = result.stage_seconds
    assert sum(stages.values()) == result.wall_seconds == clock.now - began
    assert (stages["startup"], stages["prepare"], stages["baselines"]) == (15, 10, 32)  # with the first profile
    assert stages["profile"] == 2 * len(steps_of(team, "profile")[1:])
    assert (stages["search"], stages["final"]) == (20 * len(steps_of(team, "search")), 25)


def test_a_resumed_run_adds_to_its_stages_without_the_pause(search, clock):
    with pytest.raises(DeviceLost):
        search(SlowTeam([Idea("a", 2.0)], lost_at=4))
    clock.now += 5000
    result = search(SlowTeam([Idea("a", 2.0)]), startup=7)
    assert (result.stage_seconds["startup"], result.stage_seconds["baselines"]) == (22, 32)
    assert result.wall_seconds < 200


def test_a_restart_within_one_command_counts_no_second_twice(tmp_path, clock):
    began = clock.now
    for _ in range(3):
        clock.now += 10
        (snapshot := Snapshot(tmp_path / "snapshot", began)).save()
    assert snapshot.stage_seconds == {"startup": 30}


def test_what_an_earlier_release_spent_stays_in_the_totals(search, tmp_path):
    first = search(SlowTeam([Idea("a", 2.0)]))
    stored = json.loads((path := tmp_path / "snapshot").read_text())
    old = {name: stored[name] for name in ("format_version", "wall_seconds", "checksum", "steps")}
    path.write_text(json.dumps(old, separators=(",", ":")))
    snapshot = Snapshot(path)
    snapshot.device_time += DeviceTime({"timing": 2.0}, {"lease": 4.0})
    snapshot.save()
    result = search(SlowTeam([Idea("a", 2.0)]))
    assert (result.stage_seconds["unrecorded"], result.wall_seconds) == (first.wall_seconds, first.wall_seconds + 15)
    assert result.lease_seconds == {"timing": 2.0, "unrecorded": first.gpu_seconds - 2}
    assert (result.gpu_seconds, result.waiting_seconds) == (first.gpu_seconds, {"lease": 4.0})


@pytest.mark.parametrize("seconds", [130, 160, 200])
def test_the_wait_is_close_to_the_budget_with_start_up_and_the_final_verdict_in_it(search, seconds):
    result = search(SlowTeam(MANY), seconds, plans=1, iterations=8)
    assert result.outcome == "optimized"
    assert result.wall_seconds == pytest.approx(seconds, abs=25)  # no scripted step can be cut short


def test_a_resumed_run_stops_where_it_stopped_though_the_final_was_quick_unless_its_budget_is_larger(search):
    first = search(SlowTeam(MANY, final_seconds=0), 130, plans=1, iterations=8)
    again = SlowTeam(MANY)
    assert first.wall_seconds < 125
    assert (search(again, 130, startup=0, plans=1, iterations=8).edits, again.measured) == (first.edits, [])
    assert search(again, 300, plans=1, iterations=8).speedup > first.speedup


@pytest.mark.parametrize(
    ("flaw", "seconds", "finals"),
    [
        ({"final_gain": 1.5}, 900, ["a", "b"]),
        ({"final_gain": 1.5}, 300, ["a"]),
        ({"final_gain": 0.5}, 300, ["a", "b"]),
        ({"fails_in": "final"}, 300, ["a", "b"]),
    ],
)
def test_a_runner_up_gets_its_final_if_there_is_time_or_the_best_failed_a_gate(search, flaw, seconds, finals):
    ideas = [Idea("a", 3.0, kernel="k", **flaw), Idea("b", 2.0, kernel="k")]
    result = search(team := SlowTeam(ideas, final_seconds=200), seconds, iterations=1)
    assert (steps_of(team, "final"), result.outcome) == (finals, "optimized")
    assert ("no time for a runner-up" in result.reason) == (finals == ["a"])
    resumed = search(team := SlowTeam(ideas), seconds, startup=1000, iterations=1)
    assert (resumed.edits, resumed.reason, team.measured) == (result.edits, result.reason, [])


@pytest.mark.parametrize(
    ("seconds", "words"), [(40, "40 s is too small even for the baselines"), (60, "60 s left no time to try")]
)
def test_a_budget_that_goes_on_the_baselines_says_so(search, seconds, words):
    result = search(SlowTeam(MANY), seconds)
    assert (result.cause, result.candidates) == ("budget", 0)
    assert words in result.reason
    assert "took 57 s" in result.reason


def test_work_in_flight_is_cut_short_when_the_final_turns_out_to_need_more(tmp_path, clock):
    async def scenario():
        snapshot = Snapshot(tmp_path / "snapshot")
        budget = TimeBudget(snapshot, resolve(budget_minutes=10))
        work = asyncio.create_task(budget.limit(asyncio.sleep(30)))
        await asyncio.sleep(0)
        snapshot.step_seconds["search"] = [700.0]
        budget.revise()
        await work

    with pytest.raises(OutOfBudget):
        asyncio.run(scenario())


def test_the_estimate_rests_on_the_steps_most_like_a_final():
    steps = {"prepare": [8.0], "profile": [1.0, 2.0, 9.0]}
    assert closing_seconds({}) == 0
    assert closing_seconds(steps) == 8 + 6 + 2
    assert closing_seconds(steps := steps | {"search": [30.0, 12.0]}) == 8 + 12 + 2
    assert closing_seconds(steps := steps | {"none": [20.0]}) == 26 + 2
    assert closing_seconds(steps | {"final": [50.0]}) == 50 + 2


@pytest.mark.parametrize(("seconds", "basis"), [(None, "search"), (600, "profile")])
def test_the_time_left_is_announced_only_once_it_has_a_basis(search, seconds, basis):
    search(SlowTeam(MANY), seconds, plans=1, iterations=2)
    names = [event["key"].split("/")[1] if event["event"] == "step" else event["event"] for event in search.events]
    assert names.index("time_left") == names.index(basis) + 1
