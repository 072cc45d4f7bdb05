"""`--llm claude-code` and `--llm codex`, with stand-ins as the only commands on the PATH."""

import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from kernelopt.config import resolve
from kernelopt.doctor.providers import check_providers
from kernelopt.errors import InputError
from kernelopt.llm.accounts import dollars_spent
from kernelopt.llm.exchange import Prompt
from kernelopt.llm.gateway import Gateway
from tests.llm.answers import code, idea, plans
from tests.llm.scripted_device import WRONG, module

COMMANDS = {"claude-code": "claude", "codex": "codex"}
STAND_IN = Path(__file__).with_name("stand_in.py")
PROMPT = Prompt("p", "executor", "Rules.", "Task.", {"type": "object", "properties": {"source": {"type": "string"}}})
GOOD = {"answer": code(module(2))}
both = pytest.mark.parametrize("provider", COMMANDS)


class Agent:
    def __init__(self, folder):
        self.folder = folder
        for command in COMMANDS.values():
            (folder / command).write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{STAND_IN}" {command} "$@"\n')
            (folder / command).chmod(0o755)
        self.will()

    def will(self, **acts):
        usual = {"ready": [{"answer": '{"ready": true}'}], "plans": [{"answer": plans(idea("a"))}], "source": [GOOD]}
        (self.folder / "script.json").write_text(json.dumps(usual | acts))

    @property
    def calls(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("*.call"))]


@pytest.fixture(autouse=True)
def agent(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("STAND_IN", str(folder))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    return Agent(folder)


@pytest.fixture
def settings(settings):
    def without_address(llm=None, **changes):
        stock = settings()
        return resolve(None, replace(stock, llm=stock.llm.without_endpoint()), llm=llm, **changes)

    return without_address


@pytest.fixture
def ask(settings, tmp_path):
    return lambda **changes: asyncio.run(Gateway(settings(**changes)).ask(tmp_path, PROMPT))


@pytest.mark.parametrize(("provider", "dollars"), [("claude-code", pytest.approx(0.03)), ("codex", None)])
def test_a_search_is_planned_corrected_and_paid_for_once_with_no_key(search, agent, server, provider, dollars):
    agent.will(source=[{"answer": code(module(0))}, GOOD | {"notice": "A new version is out.\n"}])
    run = search(llm=provider)
    assert (run.delivered, run.result.llm.calls, run.result.llm.tokens) == (["a"], 3, 375)
    assert run.result.llm.dollars == dollars
    assert [call["field"] for call in agent.calls] == ["ready", "plans", "source", "source"]
    first, retry = (call["input"] for call in agent.calls[2:])
    assert [WRONG in text and code(module(0)) in text for text in (first, retry)] == [False, True]
    assert all(call["files"] == [] and not Path(call["folder"]).exists() for call in agent.calls)
    assert search(llm=provider).delivered == ["a"]
    assert [call["field"] for call in agent.calls[4:]] == ["ready"]
    assert server.requests == server.preflights == []


def test_claude_code_runs_with_no_tools_and_within_what_the_budget_leaves(ask, agent):
    ask(llm="claude-code", llm_effort="low", budget_usd=0.05)
    (call,) = agent.calls
    expected = {"p": True, "tools": "", "strict_mcp_config": True, "no_session_persistence": True, "effort": "low"}
    assert call.items() >= (expected | {"model": "claude-sonnet-5-6", "schema": PROMPT.schema}).items()
    assert float(call["max_budget_usd"]) == 0.05
    assert 4900 < int(call["max_tokens"]) < 5000


def test_codex_runs_its_own_model_with_no_shell_and_gets_strict_schemas(search, agent):
    search(llm="codex")

    def parts(schema):
        inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
        return [schema] * isinstance(schema, dict) + [part for each in inner for part in parts(each)]

    for call in agent.calls:
        assert (call["model"], call["sandbox"], call["ephemeral"]) == (None, "read-only", True)
        assert call["c"] == ["features.shell_tool=false", 'web_search="disabled"']
        objects = [part for part in parts(call["schema"]) if part.get("type") == "object"]
        assert objects
        assert all(part["required"] == [*part["properties"]] and not part["additionalProperties"] for part in objects)
        assert not any("default" in part or ("enum" in part and "type" not in part) for part in parts(call["schema"]))


def test_codex_takes_a_budget_only_with_a_named_model_and_its_price(search, agent):
    with pytest.raises(InputError, match="needs the price of a model that --llm-model names"):
        search(llm="codex", budget_usd=1)
    usage = search(llm="codex", llm_model="named", llm_prices={"named": [1, 5]}, budget_usd=1).result.llm
    assert usage.dollars == pytest.approx(2 * (100 + 0.5 + 5 * 20) / 1e6)
    assert agent.calls[-1]["model"] == "named"


@both
@pytest.mark.parametrize(
    ("act", "message"),
    [
        ({"error": "Not logged in"}, r"Not logged in\. Log in with `\w+ (auth )?login`"),
        ({"error": "API Error: 404 no such model"}, r"no such model\. Check --llm-model"),
        ({"crash": "error: unknown option '--new'"}, r"status 1 .* unknown option '--new'\. Update"),
    ],
)
def test_a_command_that_cannot_answer_is_reported_before_the_search(search, agent, provider, act, message):
    agent.will(ready=[act])
    with pytest.raises(InputError, match=f"--llm {provider} cannot be used: .*{message}"):
        search(llm=provider)
    assert len(agent.calls) == 1


@both
def test_a_missing_command_is_named_by_the_search_and_the_doctor(search, agent, provider):
    def status():
        return next(check.status for check in check_providers() if check.name == provider)

    assert (status(), agent.calls) == ("ok", [])
    with pytest.raises(InputError, match="Leave out --llm-base-url"):
        search(llm=provider, llm_base_url="http://127.0.0.1:9")
    (agent.folder / COMMANDS[provider]).unlink()
    assert status() == "note"
    with pytest.raises(InputError, match=f"no `{COMMANDS[provider]}` on the PATH. Install it"):
        search(llm=provider)


@both
@pytest.mark.parametrize(
    ("error", "failure", "calls"),
    [("API Error: 529 Overloaded", None, 2), ("You've hit your usage limit.", "spend_limit", 1)],
)
def test_only_a_failure_that_may_pass_is_tried_again(ask, agent, provider, error, failure, calls):
    agent.will(source=[{"error": error}, GOOD])
    assert (ask(llm=provider).failure, len(agent.calls)) == (failure, calls)


@both
def test_a_refused_schema_is_left_out(ask, agent, provider):
    agent.will(source=[{"error": "400 Invalid schema for the response format"}, GOOD])
    assert ask(llm=provider).text == GOOD["answer"]
    assert [bool(call["schema"]) for call in agent.calls] == [True, False]


@pytest.mark.parametrize(
    ("fields", "failure"),
    [
        ({"stop_reason": "refusal", "is_error": True}, "refusal"),
        ({"stop_reason": "max_tokens"}, "cut_off"),
        ({"subtype": "error_max_budget_usd", "is_error": True}, "budget"),
    ],
)
def test_claude_codes_other_endings_are_paid_for_and_not_repeated(ask, agent, tmp_path, fields, failure):
    agent.will(source=[GOOD | {"fields": fields}])
    assert (ask(llm="claude-code").failure, len(agent.calls), dollars_spent(tmp_path)) == (failure, 1, 0.01)


@both
def test_a_key_that_the_command_prints_is_not_stored(ask, agent, monkeypatch, tmp_path, provider):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-secret")
    agent.will(source=[{"crash": "It choked on dummy-secret"}])
    assert ask(llm=provider, llm_tries=1).detail.endswith("It choked on ***")
    assert "dummy-secret" not in (tmp_path / "llm/p-1.json").read_text()


def test_a_command_that_hangs_is_ended_with_its_child_and_charged_its_allowance(ask, agent, tmp_path, monkeypatch):
    def once_it_hangs(_seconds, timeout=asyncio.timeout):
        def look():
            limit.reschedule(0) if agent.calls else asyncio.get_running_loop().call_later(0.01, look)

        limit = timeout(None)
        asyncio.get_running_loop().call_soon(look)
        return limit

    monkeypatch.setattr(asyncio, "timeout", once_it_hangs)
    agent.will(source=[{"hang": True}])
    reply = ask(llm="claude-code", llm_tries=1, budget_usd=0.05)
    assert (reply.failure, reply.detail) == ("unavailable", "`claude` gave no answer in 600 s")
    assert dollars_spent(tmp_path) == 0.05
    for pid in agent.calls[0]["pids"]:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # a signal takes a moment
                assert time.time() < psutil.Process(pid).create_time() + 30
