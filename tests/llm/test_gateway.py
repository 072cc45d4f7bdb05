import base64
import socket
import threading

import pytest

from kernelopt.errors import InputError
from kernelopt.llm.accounts import usage_of
from tests.llm.answers import asked, dollars, idea, role_of
from tests.llm.scripted_device import Script
from tests.llm.server import Answer, Error

PATIENCE = 30  # seconds; only a failing test waits so long


def test_calls_fill_the_concurrency_limit_and_never_pass_it(ask, server):
    full = threading.Barrier(3, timeout=PATIENCE)
    server.respond, server.delay = lambda request: Answer("{}", pause=full.wait), 0.05
    assert [reply.text for reply in ask(12, llm={"concurrency": 3})] == ["{}"] * 12
    assert server.most_at_once == 3


def test_a_password_and_a_token_reach_the_server_and_are_kept_out_of_its_errors(ask, server, tmp_path):
    server.key = base64.b64encode(b"me:dummy/password").decode()
    server.respond = lambda request: Error(400, message=f"dummy/password {request.authorization} {request.path}")
    (reply,) = ask(llm_base_url=server.url.replace("//", "//me:dummy%2Fpassword@") + "/proxy?token=dummy-token")
    assert {request.path for request in server.requests} == {"/proxy/v1/messages?token=dummy-token"}
    assert "*** Basic *** /proxy/v1/messages?***" in reply.detail
    assert "dummy" not in (tmp_path / "llm/p0-1.json").read_text()


@pytest.mark.parametrize("stored", ["http://***@127.0.0.1:9", "http://127.0.0.1:9?***"])
def test_a_stored_address_that_lacks_its_secret_is_asked_for_again(ask, stored):
    with pytest.raises(InputError, match="Give the whole address again with --llm-base-url"):
        ask(llm_base_url=stored)


def test_the_first_request_goes_alone_until_its_reply_begins(ask, server):
    everyone = threading.Barrier(5, timeout=PATIENCE)  # so the others do not wait for its end
    server.respond, server.delay = lambda request: Answer("{}", pause=everyone.wait), 0.3
    assert [reply.failure for reply in ask(5)] == [None] * 5
    assert server.timeline[:3] == ["arrived", "began", "arrived"]
    assert [bool(request.usage["cache_read_input_tokens"]) for request in server.requests] == [False, *[True] * 4]


def test_requests_are_streamed_cached_and_held_to_a_schema(search, server):
    server.respond = Script([idea("wrong 0")])
    search(llm={"effort": "low"}, search={"retries": 1})
    planner, _, retry = (request.body for request in server.requests)
    for body, field in ((planner, "plans"), (retry, "source")):
        assert (body["stream"], body["output_config"]["effort"]) == (True, "low")
        assert body["system"][-1]["cache_control"] == {"type": "ephemeral"}
        form = body["output_config"]["format"]
        assert (form["type"], form["schema"]["required"]) == ("json_schema", [field])
        assert form["schema"]["additionalProperties"] is False
    assert ["cache_control" in message["content"][-1] for message in retry["messages"]] == [False, False, True]


def test_each_role_has_its_own_model_and_price(search, server):
    server.respond = Script([idea("a 2")])
    models = {"planner_model": "claude-opus-5-6", "summarizer_model": "local", "prices": {"local": [1, 3]}}
    usage = search(llm=models, search={"iterations": 2}).result.llm
    expected = {"planner": "claude-opus-5-6", "executor": "claude-sonnet-5-6", "summarizer": "local"}
    assert {(role_of(request), request.body["model"]) for request in server.requests} == set(expected.items())
    assert {request.body["model"] for request in server.preflights} == set(expected.values())
    for role, prices in {"planner": (4, 20), "executor": (2, 10), "summarizer": (1, 3)}.items():
        assert usage.by_role[role].dollars == pytest.approx(dollars(asked(server, role), *prices))


@pytest.mark.parametrize("budget", [0.005, 0.08, 0.25, 0.5])
@pytest.mark.parametrize("breaks", [None, "end"])
def test_concurrent_calls_of_the_greatest_length_stay_within_the_budget(
    ask, server, settings, tmp_path, budget, breaks
):
    answer = Answer("{}", thinking="Hm. " * 9999, output_tokens=10_000, breaks=breaks)
    server.respond, server.delay = lambda request: answer, 0.02
    replies = ask(16, budget_usd=budget, llm={"max_tokens": 10_000})
    assert replies[-1].failure == "budget"
    assert budget - 0.015 < dollars(server.requests) <= budget  # a call needs room for 1,000 tokens
    assert usage_of(tmp_path, settings().llm).dollars == pytest.approx(dollars(server.requests))


def test_a_spent_budget_delivers_the_best_so_far_and_a_larger_one_goes_on(search, server):
    script = Script([idea(f"plan {gain}") for gain in (2, 3, 4, 5)])
    server.respond = lambda request: Answer(script(request), output_tokens=8000)
    limits = {"llm": {"max_tokens": 8000}}
    first = search(budget_usd=0.3, **limits)
    assert (first.delivered, first.result.llm.failures) == (["plan 3"], {"budget": 2})
    assert first.result.llm.dollars == pytest.approx(dollars(server.requests))
    again = search(budget_usd=0.3, **limits)
    assert (again.delivered, again.result.llm) == (["plan 3"], first.result.llm)
    assert dollars(server.requests) <= 0.3

    more = search(budget_usd=1, **limits)
    assert (more.delivered, more.result.llm.failures) == (["plan 5"], {})
    assert more.result.llm.dollars == pytest.approx(dollars(server.requests))
    assert len(server.requests) == 6  # a plan, four edits, and the try that the budget cut off


def test_a_budget_too_small_for_a_plan_is_the_cause(search, server):
    result = search(budget_usd=0.001).result
    assert (result.outcome, result.cause, result.llm.dollars, server.requests) == ("fallback", "budget", 0, [])


def test_a_local_server_needs_no_key(ask, server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    server.key = "none"
    assert ask()[0].text == "{}"


def test_no_connection_suggests_the_relay(ask):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"no connection to 127\.0\.0\.1.*--llm relay"):
            ask(llm_base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
