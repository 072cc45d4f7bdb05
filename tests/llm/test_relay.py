"""Answers that a person or a coding agent writes as files."""

import os

import pytest

from kernelopt.errors import AwaitingRelay
from tests.llm.answers import code, idea, plans
from tests.llm.scripted_device import WRONG, module

SOURCE = module(2)
FORMS = {
    "bare": code(SOURCE).encode(),
    "among prose": f"Here it is: {code(SOURCE)} Good luck.".encode(),
    "fenced": f"Here it is.\n```json\n{code(SOURCE)}\n```\n".encode(),
    "a block of Python": f"```python\n{SOURCE}```".encode(),
    "both": f'```json\n{{"notes": "None."}}\n```\n\n```python\n{SOURCE}```\n'.encode(),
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
