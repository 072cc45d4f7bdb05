"""A campaign in the terminal: what each device is doing, and the summary at the end."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kernelopt.report.progress import Event, activity_for, line_for, with_estimate
from kernelopt.report.summary import THRESHOLDS, CampaignResult, Summary
from kernelopt.report.terminal import show_fields
from kernelopt.report.time_left import TimeLeft, about, campaign_span

_MILESTONES = ("started", "prepared", "iteration", "verifying")


@dataclass
class _Working:
    """A problem that has a device."""

    device: str
    began: float
    doing: str = "Waiting for room on the device"
    left: TimeLeft = field(default_factory=TimeLeft)


class CampaignProgress:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._devices: dict[str, str] = {}
        self._working: dict[str, _Working] = {}
        self._problems = self._ended = self._paused = 0
        self._abreast = 1
        self._took: list[float] = []  # the seconds of each problem that has finished since the command began
        self._live = Live(self, console=self.console, transient=True)

    def __enter__(self) -> "CampaignProgress":
        self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._live.stop()

    def __call__(self, event: Event) -> None:
        name, problem, now = event["event"], event.get("run", ""), time.monotonic()
        if name == "campaign_started":
            self._problems, self._ended = event["problems"], event["problems"] - event["pending"]
        elif name == "device_joined":
            self._devices[event["device"]] = event["hardware"]
        elif name == "device_lost":
            self._devices.pop(event["device"], None)
        elif name == "problem_started":
            self._working[problem] = _Working(event["device"], now)
            self._abreast = max(self._abreast, len(self._working))
        elif name.startswith("problem_"):
            work = self._working.pop(problem, None)
            self._ended += name in ("problem_done", "problem_failed")
            self._paused += name == "problem_waiting"
            if work and name == "problem_done":
                self._took.append(now - work.began)
        elif work := self._working.get(problem):
            work.left.note(event, now)
            before, work.doing = work.doing, activity_for(event) or work.doing
            if name in _MILESTONES and work.doing != before:
                self._say_plainly(with_estimate(f"{problem}: {work.doing}", about(work.left.span(now))))
        self._announce(event)
        if name in ("problem_done", "problem_failed") and self._problems:
            self._say_plainly(self._overall(now))

    def _say_plainly(self, line: Text) -> None:
        """Without a terminal there is no table, so its main changes are lines."""
        if not self.console.is_interactive:
            self.console.print(line)

    def _overall(self, now: float) -> Text:
        running = [(now - work.began, work.left.span(now)) for work in list(self._working.values())]
        waiting = max(self._problems - self._ended - self._paused - len(running), 0)
        estimate = about(campaign_span(self._took, running, waiting, self._abreast))
        return with_estimate(f"{self._ended} of {self._problems} finished", estimate)

    def _announce(self, event: Event) -> None:
        match event["event"]:
            case "device_joined":
                line: str | None = f"{event['device']}: {event['hardware']}"
            case "problem_done":
                line = f"{event['run']}: {event['outcome']}, " + (event["cause"] or f"{event['speedup']:.2f}x")
            case "problem_failed":
                label = "keeps its earlier result" if event["kept"] else "error"
                line = f"{event['run']}: {label}: {event['error'].splitlines()[0][:400]}"
            case "problem_waiting":
                line = f"{event['run']}: waits for relayed answers"
            case "device_lost" | "device_unusable" | "problem_restarted" | "waiting_for_device":
                line = line_for(event)
            case _:
                line = None
        if line:
            self.console.print(Text(line))

    def __rich__(self) -> Table | Text:
        """The display's own thread calls this, so it goes through copies of what events change."""
        devices, working, now = list(self._devices), dict(self._working), time.monotonic()
        if not devices:
            return Text("Starting workers")
        table = Table(
            "device",
            "problem",
            "doing",
            "",
            box=None,
            pad_edge=False,
            caption=self._overall(now),
            caption_justify="left",
        )
        for device in devices:
            own = [
                (problem, work.doing, about(work.left.span(now)))
                for problem, work in working.items()
                if work.device == device
            ]
            for index, (problem, doing, left) in enumerate(own or [("", "idle", "")]):
                table.add_row(
                    "" if index else device, Text(problem), Text(doing, no_wrap=True, overflow="ellipsis"), left
                )
        return table


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _fast_p(threshold: float, summary: Summary) -> str:
    share = summary.fast_p.get(f"{threshold:g}")
    return "-" if share is None else f"{share:.0%}"


_FIGURES: dict[str, Callable[[Summary], object]] = {
    "Problems": lambda summary: summary.problems,
    "Geomean against the best stock mode": lambda summary: _times(summary.geomean),
    "  without degenerate problems": lambda summary: _times(summary.geomean_without_degenerate),
    "  against default torch.compile": lambda summary: _times(summary.geomean_vs["default"]),
    "  against max-autotune": lambda summary: _times(summary.geomean_vs["max-autotune"]),
    "  the same without CUDA graphs": lambda summary: _times(summary.geomean_vs["max-autotune-no-cudagraphs"]),
    "Optimized": lambda summary: summary.outcomes["optimized"],
    "Matched": lambda summary: summary.outcomes["matched"],
    "Fallback": lambda summary: summary.outcomes["fallback"],
    "Error": lambda summary: summary.outcomes["error"],
    **{f"fast_{p:g} (against eager)": functools.partial(_fast_p, p) for p in THRESHOLDS},
}


def show_campaign(console: Console, campaign: CampaignResult, directory: Path) -> None:
    table = Table("", box=None, pad_edge=False)
    for level in campaign.summary:
        table.add_column(level if level == "all" else f"level {level}", justify="right")
    for name, figure in _FIGURES.items():
        table.add_row(name, *(str(figure(summary)) for summary in campaign.summary.values()))
    console.print(table)
    overall = campaign.summary["all"]
    for name, count in overall.histogram.items():
        console.print(f"{name:>9}x {count:4} {'#' * -(-40 * count // overall.problems)}".rstrip())
    where = f"On {', '.join(campaign.devices)}. " if campaign.devices else ""
    show_fields(
        console,
        Text(f"{where}A problem with no verified gain counts as 1.0."),
        [
            ("No gain", ", ".join(f"{cause} {count}" for cause, count in overall.causes.items())),
            ("Not timed", ", ".join(f"{mode} on {count}" for mode, count in overall.not_timed.items() if count)),
            (
                "Wall time",
                f"{campaign.wall_seconds:.0f} s, or {campaign.wall_seconds / overall.problems:.0f} s a problem",
            ),
            ("GPU time", f"{overall.gpu_seconds:.0f} s" if overall.gpu_seconds else None),
            ("LLM", f"${overall.dollars:.2f}" if overall.dollars else None),
            ("Results", f"{directory / 'result.json'}, results.csv and report.html"),
        ],
    )
