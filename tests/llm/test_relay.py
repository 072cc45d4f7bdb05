"""Answers that a person or a coding agent writes as files."""

import asyncio
import os

import pytest

from kernelopt.errors import AwaitingRelay
from kernelopt.llm.gateway import Gateway
from kernelopt.search.relaying import Relayed, answer_requests
from kernelopt.store.run import RunDirectory, RunRequest
from tests.llm.answers import code, idea, plans, role_of
from tests.llm.scripted_device import WORKLOAD, WRONG, Script, module, plan_name
from tests.llm.server import Error

SOURCE = module(2)
FORMS = {
    "bare": code(SOURCE).encode(),
    "among prose": f"Here it is: {code(SOURCE)} Good luck.".encode(),
    "fenced": f"Here it is.\n```json\n{code(SOURCE)}\n```\n".encode(),
    "a block of Python": f"```python\n{SOURCE}```".encode(),
    "both": f'```json\n{{"notes": "None."}}\n```\n\n```python\n{SOURCE}```\n'.encode(),
    "a bare object, and then the block": f'{{"notes": "None."}}\n```python\n{SOURCE}```\n'.encode(),
    "a block called py": f"```py\n{SOURCE}```".encode(),
    "from Windows": f"```python\n{SOURCE}```\n".replace("\n", "\r\n").encode("utf-16"),
}


@pytest.fixture
def answer(search, tmp_path):
    """Go on until the run waits, and answer its one open request, whose text is returned."""

    def answer(data):
        with pytest.raises(AwaitingRelay):
            search(llm="relay")
        places = {
            path: path.with_name(path.name.replace("request", "answer")) for path in tmp_path.rglob("*.request.md")
        }
        ((request, place),) = (pair for pair in places.items() if not (pair[1].exists() and pair[1].stat().st_size))
        assert place.name in request.read_text()
        place.write_bytes(data)
        os.utime(place, (0, 0))  # a young file is given time to settle
        return request.read_text()

    return answer


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_an_answer_is_understood_in_any_common_form(search, answer, server, data):
    answer(plans(idea("relayed")).encode())
    answer(data)
    run = search(llm="relay")
    assert run.device.examined[0].edits[0].source == SOURCE
    assert (run.delivered, run.result.llm.calls, run.result.llm.dollars) == (["relayed"], 2, 0)
    assert server.requests == server.preflights == []


def test_an_empty_answer_is_waited_for_and_a_wrong_one_comes_back_with_the_reason(search, answer):
    assert answer(b"") == answer(plans(idea("relayed")).encode())
    answer(wrong := code(module(0)).encode())
    correction = answer(FORMS["bare"])
    assert wrong.decode() in correction
    assert WRONG in correction
    assert search(llm="relay").delivered == ["relayed"]


def test_written_answers_are_kept_when_the_run_goes_on_with_a_service(search, answer, server):
    answer(plans(idea("relayed")).encode())
    server.respond = lambda request: code(SOURCE)
    assert (search().delivered, [*map(role_of, server.requests)]) == (["relayed"], ["executor"])


def test_a_rejected_request_waits_without_holding_the_others_up(search, settings, server, tmp_path):
    with pytest.raises(AwaitingRelay):
        search(llm="relay")
    (run := RunDirectory(tmp_path / "run")).write_request(RunRequest(WORKLOAD, settings(llm="relay")))
    script = Script([idea("long 2"), idea("slip 3")])

    def respond(request):
        if role_of(request) == "executor" and plan_name(request) == "long 2":
            return Error(400, message="The prompt is too long.")
        return "A slip." if role_of(request) == "executor" and len(request.turns) == 1 else script(request)

    server.respond = respond
    relayed = asyncio.run(answer_requests([run], Gateway(settings())))
    assert (relayed.answered, len(relayed.waiting), relayed.why) == (3, 1, "HTTP 400: The prompt is too long")
    server.respond = script
    assert asyncio.run(answer_requests([run], Gateway(settings()))) == Relayed(1, [], "")


def test_a_request_that_the_search_no_longer_makes_does_not_wait(search, answer, settings, tmp_path):
    answer(plans(idea("tiles")).encode())
    answer(b"A slip.")
    for retries, count in ((1, 1), (0, 0)):
        own = settings(llm="relay", search={"retries": retries, "iterations": 1})
        (run := RunDirectory(tmp_path / "run")).write_request(RunRequest(WORKLOAD, own))
        assert len(asyncio.run(answer_requests([run], Gateway(own))).waiting) == count
