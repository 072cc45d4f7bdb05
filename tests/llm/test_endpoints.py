"""What endpoints refuse, and what they charge."""

import functools
import importlib.util
import sys

import anthropic
import pytest

from kernelopt.errors import InputError
from kernelopt.llm import endpoints
from kernelopt.llm.accounts import dollars_spent, usage_of
from tests.llm.answers import dollars, idea
from tests.llm.scripted_device import Script
from tests.llm.server import KEY, Answer, Error

needs_botocore = pytest.mark.skipif(not importlib.util.find_spec("botocore"), reason="needs the bedrock extra")


def bad_request(message):
    return Error(400, "invalid_request_error", message)


def is_structured(request):
    return "format" in request.body.get("output_config", {})


@pytest.mark.parametrize(
    ("error", "message", "requests"),
    [
        (bad_request("No chat template."), r"HTTP 400: No chat template\. Check --llm-model.* end in /v1", 2),
        (Error(403, message="Model access is off."), r"rejected the key \(HTTP 403: Model access is off", 1),
        (Error(404, message="No route."), r"knows no model claude-sonnet-5-6 \(HTTP 404: No route", 1),
        (bad_request("Your credit balance is too low."), r"too low\. Raise the spend limit", 1),
        (Error(500, message="Out of memory."), r"HTTP 500: Out of memory\. Try again", 3),
    ],
)
def test_the_preflight_fails_with_the_servers_reason(search, server, tmp_path, error, message, requests):
    server.objection = lambda request: error
    with pytest.raises(InputError, match=f"^--llm anthropic cannot be used: .*{message}"):
        search()
    assert (len(server.refused), (tmp_path / "run").exists()) == (requests, False)


def test_the_preflight_waits_for_a_server_that_is_loading(ask, server):
    server.objection = lambda request: None if server.refused else Error(503, message="Loading model")
    assert (ask()[0].text, len(server.preflights)) == ("{}", 1)


def test_the_preflight_has_the_shape_of_a_real_request(ask, server):
    ask(llm={"effort": "low"})

    def shape(request):
        body, output = request.body, request.body["output_config"]
        settings = [body[key] for key in ("model", "max_tokens", "stream")]
        return request.path, set(body), settings, set(body["system"][0]), output["effort"], output["format"]["type"]

    assert [*map(shape, server.preflights)] == [*map(shape, server.requests)] != []


@pytest.mark.parametrize("reason", ["output_config.format: Extra inputs", "Policy violated.", "Bad: {max_tokens: 1}"])
def test_refused_structured_output_is_left_out_from_then_on(search, server, reason):
    server.respond = Script([idea("a 2")])
    server.objection = lambda request: bad_request(reason) if is_structured(request) else None
    run = search(llm={"effort": "low"})
    assert (run.delivered, run.result.llm.failures) == (["a 2"], {})
    assert {request.turns[0] for request in server.refused} == {server.preflights[0].turns[0]}
    sent = [(request.body["output_config"], request.body["max_tokens"]) for request in server.requests]
    assert sent == [({"effort": "low"}, 32_000)] * 2


def test_a_schema_that_is_refused_after_the_preflight_is_left_out_too(ask, server):
    server.respond = lambda request: bad_request("Too complex.") if is_structured(request) else "{}"
    assert (ask()[0].text, [*map(is_structured, server.requests)]) == ("{}", [True, False])


def test_another_rejection_does_not_switch_structured_output_off(ask, server):
    server.respond = lambda request: bad_request("Too long.") if request.turns == ["Task 0."] else "{}"
    assert [reply.failure for reply in ask(2, llm={"concurrency": 1})] == ["rejected", None]
    assert is_structured(server.requests[-1])


@pytest.mark.parametrize(
    ("status", "wording", "fitted"),
    [
        (400, "maximum context length is 8192 tokens and your request has 3000 input tokens", 5192),
        (400, "maximum context length is 8192 tokens. You requested more (3000 in the messages, 9 besides)", 5192),
        (400, "maximum context length is 8192 tokens, and your prompt contains at least 1 input tokens", 4000),
        (500, "max_tokens cannot be greater than max_model_len", 4000),
    ],
)
def test_max_tokens_is_lowered_until_it_fits_the_context(ask, server, status, wording, fitted):
    refusal = Error(status, message=wording)
    server.objection = lambda request: refusal if 3000 + request.body["max_tokens"] > 8192 else None
    assert ask()[0].text == "{}"
    assert [(request.body["max_tokens"], is_structured(request)) for request in server.requests] == [(fitted, True)]


def test_a_reply_that_fills_the_context_is_cut_off_and_no_matter_of_budget(ask, server):
    server.objection = lambda request: bad_request("max_tokens") if request.body["max_tokens"] > 1000 else None
    server.respond = lambda request: Answer("{}", output_tokens=2000)
    assert ask(budget_usd=1)[0].failure == "cut_off"


@pytest.mark.parametrize(
    "error",
    [
        Error(400, "exceed_context_size_error", "The request exceeds the available context size."),
        bad_request("The maximum context length is 2048 tokens and your request has 3000 input tokens."),
    ],
)
def test_a_prompt_that_fills_the_context_is_rejected_with_the_fix(search, server, error):
    server.respond = lambda request: error
    run = search()
    assert (run.result.outcome, run.result.llm.failures, len(server.requests)) == ("fallback", {"rejected": 1}, 2)
    (event,) = run.logged("llm")
    assert (error.message in event["detail"], "larger context" in event["fix"]) == (True, True)
    assert any("rejected 1 requests" in step.text for step in run.result.next_steps)


@pytest.mark.parametrize("asked", ["claude-sonnet-5-6", "small"])
@pytest.mark.parametrize("served", ["small.gguf", "Small-Claude-Distill"])
def test_a_local_server_costs_nothing_and_no_budget_stops_it(search, server, asked, served):
    server.respond, server.model = Script([idea("a 2")]), served
    run = search(llm_model=asked, budget_usd=1e-6)
    assert (run.delivered, run.result.llm.calls, run.result.llm.dollars) == (["a 2"], 2, 0)


@pytest.mark.parametrize(
    ("served", "prices", "price"), [("claude-opus-5-6", {}, (4, 20)), ("small", {"alias": [1, 3]}, (1, 3))]
)
def test_a_local_proxy_for_claude_or_a_given_price_is_billed(ask, server, tmp_path, served, prices, price):
    server.model = served
    ask(llm={"model": "alias", "prices": prices})
    assert dollars_spent(tmp_path) == pytest.approx(dollars(server.requests, *price))


def test_a_distant_model_with_no_price_has_no_dollars_and_takes_no_budget(search, server, monkeypatch):
    monkeypatch.setattr(endpoints, "is_local", lambda host: False)
    server.respond = Script([idea("a 2")])
    usage = search(llm_model="distant").result.llm
    assert (usage.calls, usage.dollars) == (2, None)
    with pytest.raises(InputError, match="needs the price of distant"):
        search("other", llm_model="distant", budget_usd=1)
    assert len(server.requests) == 2


def test_calls_with_no_price_do_not_hide_the_others_from_a_budget(ask, server, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoints, "is_local", lambda host: False)
    ask(1, llm_model="distant")
    ask(2)
    assert usage_of(tmp_path, settings().llm).dollars is None
    assert dollars_spent(tmp_path) == pytest.approx(dollars(server.requests[1:]))


def test_which_hosts_are_local():
    local = ["127.0.0.1", "::1", "localhost", "10.1.2.3", "192.168.0.9", "gpu-node", "llm.team.svc.cluster.local"]
    assert [*filter(endpoints.is_local, [*local, "api.anthropic.com", "llm.example.com", "8.8.8.8"])] == local


@pytest.fixture
def vertex(monkeypatch):
    """Given a token, the client looks for no Google credentials."""
    client = functools.partial(anthropic.AsyncAnthropicVertex, access_token=KEY)
    monkeypatch.setattr(anthropic, "AsyncAnthropicVertex", client)
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "ours")
    return functools.partial(monkeypatch.setenv, "CLOUD_ML_REGION")


@pytest.mark.parametrize(("region", "factor"), [("global", 1), ("here", 1.1)])
def test_vertex_is_reached_by_its_own_path_at_its_regions_price(ask, server, vertex, tmp_path, region, factor):
    vertex(region)
    assert ask(llm="vertex")[0].text == "{}"
    (request,) = server.requests
    models = f"/projects/ours/locations/{region}/publishers/anthropic/models"
    assert request.path == f"{models}/claude-sonnet-5-6:streamRawPredict"
    assert dollars_spent(tmp_path) == pytest.approx(factor * dollars([request]))


def test_a_budget_holds_at_regional_prices(ask, server, vertex):
    vertex("here")
    server.respond = lambda request: Answer("{}", output_tokens=10_000)
    ask(8, llm="vertex", llm_max_tokens=10_000, budget_usd=0.5)
    assert 0.48 < 1.1 * dollars(server.requests) <= 0.5


def test_a_price_that_the_user_gave_is_not_raised_for_a_region(ask, server, vertex, tmp_path):
    vertex("here")
    ask(llm="vertex", llm_prices={"claude-sonnet-5-6": [1, 3]})
    assert dollars_spent(tmp_path) == pytest.approx(dollars(server.requests, 1, 3))


@pytest.fixture
def bedrock(monkeypatch):
    """Given a region and a bearer token, the client looks for no AWS credentials."""
    monkeypatch.setenv("AWS_REGION", "here")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)


@needs_botocore
@pytest.mark.parametrize(
    ("model", "profile", "price"),
    [
        (None, "global.anthropic.claude-sonnet-5-6", (2, 10)),
        ("us.anthropic.claude-opus-5-6", "us.anthropic.claude-opus-5-6", (4.4, 22)),
    ],
)
def test_bedrock_is_asked_for_an_inference_profile_at_its_price(ask, server, bedrock, tmp_path, model, profile, price):
    assert ask(llm="bedrock", llm_model=model)[0].text == "{}"
    paths = [request.path for request in (*server.preflights, *server.requests)]
    assert paths == [f"/model/{profile}/invoke-with-response-stream"] * 2
    assert dollars_spent(tmp_path) == pytest.approx(dollars(server.requests, *price))


def test_bedrock_without_its_extra_is_refused_before_any_request(ask, server, bedrock, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(InputError, match="needs the bedrock extra"):
        ask(llm="bedrock")
    assert server.requests == server.preflights == []
