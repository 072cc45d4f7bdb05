"""Live progress on standard error, from a run's events."""

import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

import structlog
from rich.console import Console
from rich.text import Text

from kernelopt.report.time_left import TimeLeft, about
from kernelopt.text import shortened

Event = dict[str, Any]


def _verdict(event: Event) -> str:
    if event["failed_gate"]:
        finding = event.get("excuse") or f"failed gate {event['failed_gate']}"
        return f"{finding}: {shortened(event['reason'].splitlines()[0], 200)}"
    return f"{event['speedup']:.2f}x"


def line_for(event: Event) -> str | None:
    """What stays on the screen."""
    match event["event"]:
        case "prepared":
            return f"{event['problem']} on {event['device']}"
        case "baselines":
            return "Stock: " + ", ".join(f"{mode} {ms:.3g} ms" for mode, ms in event["ms"].items())
        case "survey_disturbed":
            return f"{event['mode']} now takes {event['since']:.3g} ms, so the stock modes are timed again"
        case "iteration":
            return f"Iteration {event['number']}"
        case "no_counters":
            return f"Going on with timings and the roofline alone: {event['why']}"
        case "llm" if event["failure"]:
            fix = f". {event['fix']}" if event.get("fix") else ""
            return f"  The {event['role']} got no usable reply ({event['failure']}): {event['detail'].rstrip('.')}{fix}"
        case "plans_refused":
            more = f" (and {len(event['why']) - 1} more)" if len(event["why"]) > 1 else ""
            return f"  A plan cannot be used: {shortened(event['why'][0], 200)}{more}"
        case "no_edit":
            return f"  {event['plan']}: {shortened(event['why'], 200)}"
        case "memory_unusable":
            return f"Memory: {event['why']}"
        case "edit_kept":
            return f"Memory: '{event['name']}' is kept as {event['id']}, for later runs to try"
        case "device_lost":
            return f"{event['device']} was lost; its work moves to another"
        case "device_unusable":
            return f"{event['device']} is left out: {event['why']}"
        case "waiting_for_device":
            return f"Waiting for the cluster to have a free {event['kind']} device"
        case "problem_restarted":
            return f"{event['run']} restarts from its snapshot: {event['why']}"
        case "rule_failed":
            return f"  KernelOpt's rule {event['rule']} failed, and is passed over: {shortened(event['error'], 200)}"
        case "meltdown":
            return f"  The search is going in circles; barred for now: {', '.join(event['barred'])}"
        case "candidate":
            return f"  {event['recipe']}: {_verdict(event)}"
        case "final":
            return f"All gates, in fresh workers: {event['recipe']}: {_verdict(event)}"
    return None


def activity_for(event: Event) -> str | None:
    """What is running."""
    return {
        "actor_started": "Starting workers" if event.get("actor") == "Device" else None,
        "started": "Running the reference, and testing the check",
        "prepared": "Compiling and timing",
        "checked": "Compiling and timing the stock modes",
        "stock_compiled": f"Compiling and timing the stock modes ({event.get('mode')} is ready)",
        "iteration": "Profiling the beam",
        "planning_began": "Planning",
        "plan": f"Compiling, checking and timing: {event.get('name')}",
        "verifying": f"Verifying {event.get('recipe')}",
    }.get(event["event"])


def send_events_to(listener: Callable[[Event], None]) -> None:
    """For a command that does its work in its own process."""

    def deliver(_logger: Any, _level: str, event: Any) -> Any:
        listener(event)
        raise structlog.DropEvent

    structlog.configure(processors=[deliver])


def with_estimate(text: str, estimate: str) -> Text:
    return Text.assemble(text, (f" ({estimate})" if estimate else "", "dim"))


class Progress:
    """On a terminal, a spinner says what is running. Elsewhere each change of that is a line."""

    def __init__(self, shown: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self._activity, self._left = "Starting up", TimeLeft()
        self._status = self.console.status(self)

    def __rich__(self) -> Text:
        """Drawn afresh at each turn of the spinner, so that the estimate counts down between events."""
        return with_estimate(self._activity, about(self._left.span(time.monotonic())))

    def __enter__(self) -> "Progress":
        self._status.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._status.stop()

    def __call__(self, event: Event) -> None:
        self._left.note(event, time.monotonic())
        if line := line_for(event):
            self.console.print(Text(line))
        if (activity := activity_for(event)) and activity != self._activity:
            self._activity = activity
            if not self.console.is_interactive:
                self.console.print(self.__rich__())
