"""A campaign under test, and what must hold however it was disturbed."""

import contextlib
import json
import time
from collections import Counter

import psutil
import pytest

from benchmarks.simulation.command import Command, events_of
from benchmarks.simulation.nodes import plain_environment
from benchmarks.simulation.problem import Behaviour

STEPS_BEFORE_LATCH = 6  # at least, for each problem on a GPU
_EXIT_SECONDS = 120


class Campaign:
    def __init__(self, folder, commands, home, address):
        self.folder, self.address, self._commands = folder, address, commands
        self.models, self.out, self.latch = folder / "models", folder / "out", folder / "latch"
        self.environment = plain_environment(home)
        self.gains, self.stored, self.started = {}, {}, []

    def add(self, count=1, latched=False, **behaviour):
        """Each problem has a gain of its own. A latched one cannot finish before `release`."""
        for _ in range(count):
            name = f"p{len(self.gains)}"
            self.gains[name] = 2.0 + len(self.gains)
            latch = str(self.latch) if latched else None
            Behaviour(self.gains[name], latch=latch, **behaviour).write(self.models / f"{name}.py")

    def release(self):
        self.latch.touch()

    def bench(self, *options, config="in_flight = 2", **how):
        (self.folder / "settings.toml").write_text(config)
        settings = ("--effort", "quick", "--config", self.folder / "settings.toml")
        return self._start("bench", self.models, "--out", self.out, *settings, *options, **how)

    def resume(self, *options):
        return self._start("resume", self.out, *options)

    def _start(self, *arguments, **how):
        joining = ("--ray-address", self.address) if self.address else ()
        self.started.append(Command(*arguments, *joining, environment=self.environment, **how))
        return self._commands.enter_context(self.started[-1])

    def events(self, name=None, **fields):
        return [event for event in events_of(self.out, name) if fields.items() <= event.items()]

    def steps(self):
        return {
            (snapshot.parent.name, key): value
            for snapshot in self.out.glob("problems/*/snapshot.json")
            for key, value in json.loads(snapshot.read_text())["steps"].items()
        }

    def note_stored(self):
        self.stored = self.steps() | self.stored

    def actors(self, kind=None):
        """Those that are running."""
        found = []
        for event in self.events("actor_started", **{"actor": kind} if kind else {}):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(event["pid"])
                if process.name().startswith("ray::") and is_running(process):
                    found.append(process)
        return found

    def check_finished(self, result):
        """Simulated timings are noisy, so a step that was taken again would have changed."""
        assert [row["problem"] for row in result["problems"]] == list(self.gains)
        assert {row["problem"]: row.get("speedup", row.get("error")) for row in result["problems"]} == pytest.approx(
            self.gains, rel=0.02
        )
        assert sorted(path.parent.name for path in self.out.glob("problems/*/result.json")) == sorted(self.gains)
        assert not list(self.out.glob("problems/*/error.json"))
        assert max(Counter(event["run"] for event in self.events("problem_done")).values()) == 1
        assert max(Counter((event["run"], event["key"]) for event in self.events("step")).values()) == 1
        now = self.steps()
        assert {key: now[key] for key in self.stored} == self.stored
        assert overlaps(self.events("lease")) == []
        self.check_nothing_left()

    def check_nothing_left(self):
        left = {*self.actors(), *(process for command in self.started for process in command.descendants)}
        deadline = time.monotonic() + _EXIT_SECONDS
        while (left := set(filter(is_running, left))) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert [process.cmdline() for process in left] == []


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def overlaps(leases, mode="exclusive"):
    """Each lease of this mode, with every other that its device had granted at the same time."""
    return [
        (lease, other)
        for lease in leases
        if lease["mode"] == mode
        for other in leases
        if other is not lease
        and other["device"] == lease["device"]
        and other["start"] < lease["end"]
        and lease["start"] < other["end"]
    ]
