import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from kernelopt.report.campaign import CampaignProgress
from kernelopt.report.progress import Progress
from kernelopt.report.time_left import campaign_span


@pytest.fixture
def play(monkeypatch):
    """Gives each event to a display at its own time, and returns the plain lines that it printed."""

    def play(progress, *events):
        progress.console = Console(file=io.StringIO(), force_terminal=False, width=200)
        for at, name, fields in events:
            for module in ("progress", "campaign"):
                monkeypatch.setattr(f"kernelopt.report.{module}.time", SimpleNamespace(monotonic=lambda at=at: at))
            progress({"event": name, **fields})
        return progress.console.file.getvalue().splitlines()

    return play


def drawn(progress):
    console = Console(file=io.StringIO(), width=200)
    console.print(progress)
    return " ".join(console.file.getvalue().split())


def test_plain_lines_say_what_runs_and_give_an_estimate_once_there_is_one(play):
    assert play(
        Progress(),
        (0, "started", {}),
        (50, "time_left", {"search": 270, "closing": 32}),
        (110, "plan", {"name": "tiles"}),
        (111, "plan", {"name": "tiles"}),
        (150, "search_ended", {}),
        (150, "verifying", {"recipe": "tiles"}),
    ) == [
        "Running the reference, and testing the check",
        "Compiling, checking and timing: tiles (about 30 s to 4 min left)",
        "Verifying tiles (about 30 s left)",
    ]


def test_the_spinner_counts_down_and_drops_an_estimate_that_has_run_out(play):
    progress = Progress()
    play(progress, (0, "time_left", {"search": 0, "closing": 60}), (0, "verifying", {"recipe": "a"}), (40, "lease", {}))
    assert drawn(progress) == "Verifying a (about 20 s left)"
    play(progress, (70, "lease", {}))
    assert drawn(progress) == "Verifying a"


def test_a_campaign_is_estimated_from_the_problems_that_it_has_finished(play):
    progress = CampaignProgress()
    play(
        progress,
        (0, "campaign_started", {"problems": 7, "pending": 6}),
        (0, "device_joined", {"device": "gpu0", "hardware": "H100"}),
        *((0, "problem_started", {"run": run, "device": "gpu0"}) for run in "ab"),
    )
    assert drawn(progress).endswith("1 of 7 finished")
    assert play(
        progress,
        (110, "time_left", {"run": "b", "search": 0, "closing": 70}),
        (110, "verifying", {"run": "b", "recipe": "tiles"}),
        (120, "problem_done", {"run": "a", "outcome": "optimized", "cause": None, "speedup": 2.0}),
    ) == ["b: Verifying tiles (about 70 s left)", "a: optimized, 2.00x", "2 of 7 finished (about 4 min left)"]
    assert "gpu0 b Verifying tiles about 60 s left" in drawn(progress)


def test_a_campaign_lasts_as_long_as_its_slowest_problem_and_has_no_estimate_once_all_are_overdue():
    assert campaign_span([100], [(90, None), (10, None)], 0, 8) == (90, 90)
    assert campaign_span([100], [(150, None)], 0, 8) is None
    assert campaign_span([100], [], 0, 8) is None
