"""A campaign in the terminal: what each device is doing, and the summary at the end."""

from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kernelopt.report.progress import Event, activity_for, line_for
from kernelopt.report.summary import CampaignResult, Summary
from kernelopt.report.terminal import show_fields


class CampaignProgress:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._devices: dict[str, str] = {}
        self._working: dict[str, tuple[str, str]] = {}  # each problem's device, and what it is doing
        self._finished = 0
        self._live = Live(Text("Starting workers"), console=self.console, transient=True)

    def __enter__(self) -> "CampaignProgress":
        self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._live.stop()

    def __call__(self, event: Event) -> None:
        name, problem = event["event"], event.get("run", "")
        if name == "device_joined":
            self._devices[event["device"]] = event["hardware"]
        elif name == "device_lost":
            self._devices.pop(event["device"], None)
        elif name == "problem_started":
            self._working[problem] = (event["device"], "Waiting for room on the device")
        elif name.startswith("problem_"):
            self._working.pop(problem, None)
            self._finished += name in ("problem_done", "problem_failed")
        elif problem in self._working and (activity := activity_for(event)):
            self._working[problem] = (self._working[problem][0], activity)
        else:
            return self._announce(event)
        self._announce(event)
        self._live.update(self._table())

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

    def _table(self) -> Table:
        table = Table(
            "device",
            "problem",
            "doing",
            box=None,
            pad_edge=False,
            caption=f"{self._finished} finished",
            caption_justify="left",
        )
        for device in self._devices:
            own = [(problem, doing) for problem, (where, doing) in self._working.items() if where == device]
            for index, (problem, doing) in enumerate(own or [("", "idle")]):
                table.add_row("" if index else device, Text(problem), Text(doing, no_wrap=True, overflow="ellipsis"))
        return table


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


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
    "fast_1 (against eager)": lambda summary: _share(summary.fast_p["1"]),
    "fast_2 (against eager)": lambda summary: _share(summary.fast_p["2"]),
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
