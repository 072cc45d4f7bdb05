"""Measure how a campaign scales with the beam, the devices and the problems, on SIMULATED devices.

    python -m benchmarks.scaling [planning] [throughput] [growth] [mixed] [--small]

Ray, the actors, the leases and the stored files are real. The workers only sleep, and the LLM is
a script on loopback, so these figures say nothing of any GPU. Run it on an idle machine.
"""

import argparse
import contextlib
import itertools
import json
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import psutil

from benchmarks.simulation.command import Command, Event, events_of
from benchmarks.simulation.nodes import Nodes, plain_environment, running_cluster
from benchmarks.simulation.problem import Behaviour
from kernelopt.ir.plan import Direction
from kernelopt.workers.environment import usable_cores
from tests.llm import answers
from tests.llm.server import KEY, Request, Server

Figures = dict[str, Any]
REPLY_SECONDS = 2.0
_BUSY = Behaviour(compile_seconds=0.1, check_seconds=0.01, timing_seconds=0.2)
_IN_FLIGHT = "in_flight = 2"  # enough to keep a device busy, with few Coordinators to start
_SMALL = Behaviour(compile_seconds=2, check_seconds=0.02, timing_seconds=0.08, peak_gib=0.25)
# It books 42 to 66 of the device's 80 GiB. Its checks take ten times as long, and its timings four times.
_LARGE = Behaviour(compile_seconds=2, check_seconds=0.2, timing_seconds=0.32, peak_gib=10)


@dataclass
class Campaign:
    problems: int
    events: list[Event]
    command_seconds: float
    peak_mib: dict[str, float]

    def named(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]

    @property
    def seconds(self) -> float:
        """From the first problem's start in its Coordinator to the last one's end."""
        return max(e["time"] for e in self.named("problem_done")) - min(e["time"] for e in self.named("started"))

    def seconds_until_done(self, numbers: range) -> float:
        """From the first problem's start in its Coordinator to the end of the last of these."""
        ended = {event["run"]: event["time"] for event in self.named("problem_done")}
        return max(ended[_name(number)] for number in numbers) - min(e["time"] for e in self.named("started"))

    def lease_seconds(self, numbers: range) -> float:
        """For which one of these problems held leases, on average."""
        names = set(map(_name, numbers))
        return sum(lease["end"] - lease["start"] for lease in self.named("lease") if lease["run"] in names) / len(names)


def _name(number: int) -> str:
    return f"p{number:03}"


def run(nodes: Nodes, behaviours: Sequence[Behaviour], config: str, *options: str) -> Campaign:
    problems = len(behaviours)
    with tempfile.TemporaryDirectory() as name:
        models, out, settings = (Path(name, part) for part in ("models", "out", "settings.toml"))
        for number, behaviour in enumerate(behaviours):
            behaviour.write(models / f"{_name(number)}.py")
        settings.write_text(config)
        arguments = ("--out", out, "--effort", "quick", "--config", settings, "--ray-address", nodes.address, *options)
        environment = plain_environment(nodes.home) | {"ANTHROPIC_API_KEY": KEY}
        peaks, began = {"driver": 0.0, "command": 0.0}, time.monotonic()
        with Command("bench", models, *arguments, environment=environment) as command:

            def has_ended() -> bool:
                for which, process in (("driver", command.driver), ("command", command.process)):
                    with contextlib.suppress(psutil.Error):
                        peaks[which] = max(peaks[which], process.memory_info().rss / 2**20 if process else 0)
                return command.process.poll() is not None

            command.until(has_ended, patience=3600)
            if command.result()["summary"]["all"]["outcomes"]["optimized"] != problems:
                raise SystemExit(f"Not every problem was solved:\n{command.stderr}")
        return Campaign(problems, events_of(out), time.monotonic() - began, peaks)


def planning(small: bool) -> Figures:
    """The first iteration has only the stock model to plan on, so it is left out. The slowest other counts."""
    figures = {}
    with running_cluster(1) as nodes:
        for width in (4, 8 if small else 32):
            with _planner(width) as server:
                llm = ("--llm", "anthropic", "--llm-base-url", server.url, "--no-rules", "--memory", "off")
                config = f"[search]\niterations = 3\nbeam = {width}\nplans = {width}"
                campaign = run(nodes, [Behaviour()], config, *llm)
            full = [
                ended["time"] - began["time"]
                for began, ended in zip(campaign.named("planning_began"), campaign.named("planning_ended"), strict=True)
                if began["beam"] == ended["plans"] == width
            ]
            if not full:
                raise SystemExit(f"No iteration had a full beam of {width}.")
            figures[width] = {"plans": width, "seconds": max(full), "seconds_by_iteration": full}
    narrow, wide = figures.values()
    return {"reply_seconds": REPLY_SECONDS, "by_beam": figures, "ratio": wide["seconds"] / narrow["seconds"]}


@contextlib.contextmanager
def _planner(width: int) -> Iterator[Server]:
    """It offers as many plans as any request asks for, in every direction, so that a bar leaves enough."""
    directions = itertools.cycle(get_args(Direction))

    def respond(request: Request) -> str:
        if answers.role_of(request) == "executor":
            return answers.code(f"def replacement(x):\n    return x @ x  # {uuid.uuid4().hex}\n")
        return answers.plans(*(answers.idea(uuid.uuid4().hex, "graph", ["mm"], next(directions)) for _ in range(width)))

    with Server(respond, REPLY_SECONDS) as server:
        yield server


def throughput(small: bool) -> Figures:
    """Each device has the same number of problems, and each problem the same time under leases."""
    figures = {}
    for gpus in ((1,), (1, 1) if small else (4, 4)):
        with running_cluster(*gpus) as nodes:
            campaign = run(nodes, [_BUSY] * sum(gpus) * (2 if small else 10), _IN_FLIGHT)
        timed = sum(lease["end"] - lease["start"] for lease in campaign.named("lease") if lease["mode"] == "exclusive")
        figures[sum(gpus)] = {
            "problems": campaign.problems,
            "measuring_seconds_a_problem": timed / campaign.problems,
            "problems_a_minute": 60 * campaign.problems / campaign.seconds,
            "problems_a_minute_with_startup": 60 * campaign.problems / campaign.command_seconds,
        }
    one, many = figures.values()
    return {
        "by_devices": figures,
        "ratio": many["problems_a_minute"] / one["problems_a_minute"],
        "ratio_with_startup": many["problems_a_minute_with_startup"] / one["problems_a_minute_with_startup"],
    }


def growth(small: bool) -> Figures:
    """Workers answer at once, so that no sleep hides the cost of coordination."""
    figures = {}
    with running_cluster(1, 1) as nodes:
        for problems in (4, 20) if small else (25, 250):
            campaign = run(nodes, [Behaviour()] * problems, _IN_FLIGHT)
            figures[problems] = {
                "seconds_a_problem": campaign.seconds / problems,
                "driver_peak_mib": campaign.peak_mib["driver"],
                "command_peak_mib": campaign.peak_mib["command"],
            }
    few, many = figures.values()
    return {"by_problems": figures, "ratios": {name: many[name] / few[name] for name in few}}


def mixed(small: bool) -> Figures:
    """Small problems on one device: alone, and listed after large ones that each need over half of its memory."""
    large_count, small_count = (2, 2) if small else (4, 12)
    with running_cluster(1) as nodes:
        alone = run(nodes, [_SMALL] * small_count, "")
        both = run(nodes, [_LARGE] * large_count + [_SMALL] * small_count, "")
    large_ones, small_ones = range(large_count), range(large_count, both.problems)
    return {
        "problems": {"large": large_count, "small": small_count},
        "lease_seconds_a_problem": {"large": both.lease_seconds(large_ones), "small": both.lease_seconds(small_ones)},
        "small_alone_seconds": alone.seconds,
        "small_seconds": both.seconds_until_done(small_ones),
        "large_seconds": both.seconds_until_done(large_ones),
        "ratio": both.seconds_until_done(small_ones) / alone.seconds,
    }


def main() -> None:
    measures = {measure.__name__: measure for measure in (planning, throughput, growth, mixed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(measures)}; by default, all")
    parser.add_argument("--small", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    if unknown := set(options.figures) - set(measures):
        parser.error(f"there is no figure named {', '.join(sorted(unknown))}")
    about = {"simulated": True, "small": options.small, "cores": usable_cores(), "load_before": psutil.getloadavg()[0]}
    print(json.dumps(about | {name: measures[name](options.small) for name in options.figures or measures}, indent=2))


if __name__ == "__main__":
    main()
