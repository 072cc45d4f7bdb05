"""Whatever the service does to one request, the search ends with the best verified result."""

import asyncio
import re

import pytest

from kernelopt.report.progress import line_for
from tests.llm.answers import asked, code, dollars, idea, lesson, role_of
from tests.llm.scripted_device import WRONG, Script, module, plan_name
from tests.llm.server import Answer, Error

GOOD = code(module(3))
PASSING = {
    "429": Error(429, "rate_limit_error", retry_after="0.01"),
    "529": Error(529, "overloaded_error"),
    "error in mid-stream": Answer(GOOD, breaks="error"),
    "early end": Answer(GOOD, breaks="end"),
    "lost connection": Answer(GOOD, breaks="connection"),
    "schema not enforced": Answer(GOOD, stop_reason="schema_enforcement_failed"),
}
UNUSABLE = {
    "cut off": (Answer(GOOD[:30], stop_reason="max_tokens"), "cut off at the length limit"),
    "cut off while thinking": (Answer("", stop_reason="max_tokens"), "cut off at the length limit"),
    "prose": (Answer("I would use larger tiles."), "not one JSON object"),
    "no JSON": (Answer("Done."), "there is no JSON in it"),
    "endless brackets": (Answer('{"a":' + "[" * 100_000, output_tokens=9), "nested too deeply"),
    "blank": (Answer("\n"), "not one JSON object"),
    "half a character": (Answer("\ud83d"), "not one JSON object"),
    "other fields": (Answer('{"code": "pass"}'), "missing required field `source`"),
    "bad syntax": (Answer(code("def launch(:")), "does not parse"),
    "forbidden import": (Answer(code(module(3) + "import os")), "imports os"),
    "wrong code": (Answer(code(module(0))), WRONG),
}
REJECTIONS = {
    "context window": (Answer(GOOD, stop_reason="model_context_window_exceeded"), 1),
    "400": (Error(400, "invalid_request_error"), 2),  # with structured output, and without
}
SPEND_LIMITS = {
    "429": Error(429, "rate_limit_error", code="enforced_spend_limit_reached", retry_after="1"),
    "400": Error(400, "invalid_request_error", "Your credit balance is too low."),
    "402": Error(402, "billing_error"),
}


@pytest.fixture
def troubled(server):
    """Of two plans, the better one's code meets the fault, so many times. Gives the requests for that code."""

    def troubled(fault, times=100):
        script, met = Script([idea("safe 2"), idea("bold 3")]), []

        def respond(request):
            if role_of(request) == "executor" and plan_name(request) == "bold 3":
                met.append(request)
                if len(met) <= times:
                    return fault
            return script(request)

        server.respond = respond
        return met

    return troubled


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_passing_fault_is_recorded_and_the_same_request_sent_again(search, troubled, fault):
    met = troubled(fault, times=1)
    run = search()
    assert (run.delivered, run.result.llm.calls, run.result.llm.failures) == (["bold 3"], 4, {})
    assert [request.body for request in met] == [met[0].body] * 2
    assert [event["failure"] for event in run.logged("llm") if event["failure"]] == ["unavailable"]


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_lasting_fault_costs_one_plan_which_a_resumed_run_takes_up(search, troubled, server, fault):
    met = troubled(fault, times=3)
    result = search().result
    assert (result.outcome, result.speedup, len(met)) == ("optimized", pytest.approx(2), 3)
    assert result.llm.failures == {"unavailable": 1}
    assert "no usable reply: unavailable 1" in result.reason
    resumed = search()
    assert (resumed.delivered, resumed.result.llm.failures, len(server.requests)) == (["bold 3"], {}, 6)


@pytest.mark.parametrize(("header", "wait"), [("7", 7), ("86400", 60)])
def test_retry_after_is_obeyed_up_to_a_minute(search, troubled, monkeypatch, header, wait):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *result: waits.append(seconds) or sleep(0, *result))
    troubled(Error(429, "rate_limit_error", retry_after=header), times=1)
    assert search().delivered == ["bold 3"]
    assert max(waits) == wait


@pytest.mark.parametrize(("answer", "feedback"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_answer_is_corrected_in_the_same_conversation(search, troubled, answer, feedback):
    met = troubled(answer, times=1)
    assert search().delivered == ["bold 3"]
    question, said, correction = met[1].turns
    assert question == met[0].turns[0]
    assert said.strip()  # the service rejects a blank turn
    assert feedback in correction


@pytest.mark.parametrize(("name", "failures"), [("cut off", {"cut_off": 3}), ("prose", {})])
def test_corrections_end_after_the_set_number_of_retries(search, troubled, name, failures):
    answer, feedback = UNUSABLE[name]
    met = troubled(answer)
    run = search(search={"retries": 2})
    assert (run.delivered, run.result.llm.failures) == (["safe 2"], failures)
    assert [len(request.turns) for request in met] == [1, 3, 5]
    assert [feedback in event["why"] for event in run.logged("no_edit")] == [True] * 3


def test_a_refusal_is_never_retried_or_reworded_even_on_resume(search, troubled):
    met = troubled(Answer(GOOD, stop_reason="refusal"), times=1)
    for run in (search(), search()):
        assert (run.delivered, run.result.llm.failures, len(met)) == (["safe 2"], {"refusal": 1}, 1)
        assert "refusal 1" in run.result.reason


@pytest.mark.parametrize(("fault", "times"), REJECTIONS.values(), ids=REJECTIONS)
def test_a_rejection_is_not_retried_until_a_resume(search, troubled, fault, times):
    met = troubled(fault, times)
    run = search()
    assert (run.delivered, run.result.llm.failures, len(met)) == (["safe 2"], {"rejected": 1}, times)
    resumed = search()
    assert (resumed.delivered, resumed.result.llm.failures, len(met)) == (["bold 3"], {}, times + 1)


def test_a_refusal_to_plan_ends_in_the_stock_model(search, server):
    server.respond = lambda request: Answer("", stop_reason="refusal")
    result = search(search={"iterations": 3}).result
    assert (result.outcome, result.speedup, result.llm.failures) == ("fallback", 1.0, {"refusal": 1})
    assert len(server.requests) == 1


@pytest.mark.parametrize("how", [{"stop_reason": "refusal"}, {"breaks": "end"}], ids=["refusal", "early end"])
def test_the_text_of_a_failed_reply_is_no_lesson(search, server, how):
    script = Script([idea("safe 2")])
    failed = Answer(lesson("Unfinished words."), **how)
    server.respond = lambda request: failed if role_of(request) == "summarizer" else script(request)
    assert search(search={"iterations": 2}).delivered == ["safe 2"]
    later = asked(server, "planner")[1].text
    assert re.search(r"\(tiling\) The evidence was: .*\. 'safe 2' made the model 2.00x faster", later)
    assert "Unfinished" not in later


@pytest.mark.parametrize("fault", SPEND_LIMITS.values(), ids=SPEND_LIMITS)
def test_a_spend_limit_stops_all_requests_until_a_resume(search, server, fault):
    script = Script([idea("safe 2"), idea("bold 3"), idea("late 4")])
    server.respond = lambda request: fault if len(server.requests) == 3 else script(request)
    sizes = {"search": {"iterations": 2}, "llm": {"concurrency": 1}}
    run = search(**sizes)
    assert (run.delivered, len(server.requests)) == (["safe 2"], 3)
    assert run.result.llm.failures == {"spend_limit": 3}  # two edits and a lesson
    resumed = search(**sizes)
    assert (resumed.delivered, resumed.result.llm.failures) == (["late 4"], {})


def test_a_broken_stream_is_paid_for(search, troubled, server):
    troubled(Answer(GOOD, thinking="Hm. " * 1000, breaks="error"), times=1)
    result = search().result
    assert dollars(server.requests) <= result.llm.dollars <= 2 * dollars(server.requests)


def test_the_user_is_told_of_a_planner_that_gives_no_usable_plan(search, server):
    server.respond = lambda request: "I would use larger tiles."
    run = search(search={"retries": 0})
    assert [line_for(event) for event in run.logged("plans_refused")] == [
        "  A plan cannot be used: Your answer is not one JSON object that fits the schema: there is no JSON in it."
    ]
    assert any("Try a stronger LLM" in step.text for step in run.result.next_steps)
