import pytest

from kernelopt.report.html import write_report
from tests.report.finished_runs import Page, ProfiledTeam, finish
from tests.search.scripted_team import Idea, ScriptedTeam


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)


@pytest.fixture
def page(tmp_path):
    def page(*runs):
        write_report([run.path for run in runs], tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return page


@pytest.fixture
def won(tmp_path):
    ideas = [Idea("a", 2.0), Idea("b", 1.5), Idea("wrong", 2.0, fails_in="search"), Idea("slow", 0.5)]
    return finish(
        tmp_path / "won", ProfiledTeam(ideas), changed={"speedup_interval": (2.9, 3.1)}, search={"iterations": 1}
    )


@pytest.fixture
def lost(tmp_path):
    return finish(tmp_path / "lost", ScriptedTeam([Idea("a", 0.8)]), rules=True, seed=7)
