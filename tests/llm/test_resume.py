"""What `resume` and `relay` do about requests that failed. The driver is never started."""

import asyncio
import json
import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelopt import campaigns, runs
from kernelopt.cli.main import app
from kernelopt.config import resolve
from kernelopt.errors import InputError, KernelOptWarning
from kernelopt.llm.gateway import Gateway
from kernelopt.llm.transcript import Transcript
from kernelopt.store.run import RunDirectory

FIXTURES = Path(__file__).parents[1] / "store" / "fixtures"


def amend(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.fixture(params=["v1", "v2"])
def campaign(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param / "campaign", tmp_path / "campaign")


@pytest.fixture
def run(campaign):
    return campaign / "problems" / "summed"


@pytest.fixture
def resume(monkeypatch):
    """Gives the job that the command would have started, if any."""
    jobs = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for door in (runs, campaigns):
        monkeypatch.setattr(door, "launch", lambda job, *_: jobs.append(job))
        monkeypatch.setattr(door, "write_report", lambda *_: None)

    def resume(*arguments, status=0):
        jobs.clear()
        ended = CliRunner().invoke(app, ["resume", *map(str, arguments)])
        assert ended.exit_code == status, ended.output
        return ended.output if status else next(iter(jobs), None)

    return resume


def test_a_rejection_that_a_release_stored_is_asked_again(run, settings, server):
    path = next((run / "llm").glob("*plan*"))
    rejection = {"text": "", "blocks": [], "failure": "rejected", "detail": "400", "model": "claude-sonnet-5-6"}
    amend(path, lambda entry: entry.update(reply=rejection))
    prompt = Transcript(run).get(path.stem).prompt
    for _ in range(2):
        assert asyncio.run(Gateway(settings()).ask(run, prompt)).text == "{}"
    assert len(server.requests) == 1


def test_resume_takes_the_llm_options_and_keeps_them(run, resume, tmp_path):
    (config := tmp_path / "mended.toml").write_text("[llm]\nmax_tokens = 2000")
    options = ("--llm-model", "small", "--llm-base-url", "http://127.0.0.1:9", "--config", config)
    for job in (resume(run, "--llm", "anthropic", *options), resume(run)):
        llm = job.settings.llm
        assert (llm.provider, llm.model, llm.base_url, llm.max_tokens) == ("anthropic", "small", options[3], 2000)
    config.write_text("seed = 1")
    assert "was started with seed = 0, not 1" in resume(run, "--config", config, status=2)
    config.write_text("timing.rounds = 50")
    assert "was started with timing.rounds = 3, not 50" in resume(run, "--config", config, status=2)


@pytest.mark.parametrize("whole", [False, True], ids=["a run", "a campaign"])
def test_options_that_the_preflight_refuses_are_not_kept(campaign, run, resume, monkeypatch, whole):
    def refuse(*_):
        raise InputError("The server answered 400.")

    def requests():
        return [path.read_bytes() for path in (campaign / "campaign.json", run / "run.json")]

    amend(run / "result.json", lambda result: result["llm"].update(failures={"rejected": 1}))
    before = requests()
    monkeypatch.setattr(campaigns if whole else runs, "launch", refuse)
    assert "answered 400" in resume(campaign if whole else run, "--llm", "bedrock", status=2)
    assert requests() == before


def test_a_missing_memory_is_warned_of_only_where_no_llm_could_fill_it(tmp_path, recwarn):
    runs.warn_of_no_memory(resolve(memory=str(tmp_path)))
    runs.warn_of_no_memory(resolve(memory="off"))
    runs.warn_of_no_memory(resolve(memory=str(tmp_path / "new"), llm="relay"))
    assert not recwarn
    with pytest.warns(KernelOptWarning, match="There is no memory at .*typo"):
        runs.warn_of_no_memory(resolve(memory=str(tmp_path / "typo")))


def test_an_address_without_its_scheme_is_told_what_it_lacks(run, resume):
    assert "starts with http://" in resume(run, "--llm-base-url", "127.0.0.1:9", status=2)


def test_another_provider_does_not_inherit_the_address_or_the_model(run, resume):
    resume(run, "--llm", "anthropic", "--llm-model", "small", "--llm-base-url", "http://127.0.0.1:9")
    llm = resume(run, "--llm", "bedrock").settings.llm
    assert (llm.provider, llm.model, llm.base_url) == ("bedrock", "claude-sonnet-5-6", None)
    assert RunDirectory(run).read_request().settings.llm == llm


@pytest.mark.parametrize(("failure", "goes_on"), [("rejected", True), ("spend_limit", True), ("refusal", False)])
def test_a_campaign_takes_up_finished_problems_whose_requests_may_now_be_answered(
    campaign, run, resume, failure, goes_on
):
    amend(run / "result.json", lambda result: result["llm"].update(failures={failure: 1}))
    job = resume(campaign, "--llm-model", "small")
    assert (job is not None and "summed" in job.runs and job.settings.llm.model == "small") == goes_on


def test_a_campaign_of_rules_alone_goes_on_once_it_has_an_llm(campaign, run, resume):
    amend(run / "result.json", lambda result: result["settings"]["llm"].update(provider="builtin"))
    assert resume(campaign, "--llm", "builtin") is None
    assert list(resume(campaign, "--llm", "claude-code").runs) == ["summed"]


def test_a_finished_campaign_goes_on_with_other_limits_to_its_search(campaign, resume, tmp_path):
    assert resume(campaign, "--llm", "builtin") is None
    (config := tmp_path / "longer.toml").write_text("search.iterations = 9")
    assert resume(campaign, "--config", config).settings.search.iterations == 9
