"""An executor that is told how fast its correct code ran, and tries to do better in the same conversation."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from kernelopt.agents.profiler import Profile
from kernelopt.errors import AwaitingRelay
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.measure import ncu, speed
from kernelopt.measure.edit_counters import EditCounters
from kernelopt.verify.gates import Verdict
from kernelopt.workers.protocol import KernelUse
from tests.llm import scripted_device
from tests.llm.answers import asked, code, idea, plans, role_of
from tests.llm.scripted_device import RECORDED, STOCK_MS, WRONG, Script, module

PAPER = Path(__file__).parents[2] / "configs/paper.toml"
TWICE = {"improvements": 2}


class MappingDevice(scripted_device.ScriptedDevice):
    """An edit's call stands in place of call 0, which took 2 ms, and is faster by the edit's gain."""

    maps = counts = True

    async def examine(self, setup, examination):
        verdict = await super().examine(setup, examination)
        if verdict.failed_gate or examination.diagnosed is None or not self.maps:
            return verdict
        edit, (first, *others) = examination.spec.recipe.edits[examination.diagnosed], self.dispatch.calls
        own = replace(first, kind="edit", name=edit.name, kernel=None, ms=first.ms / verdict.speed.speedup)
        kernels = (KernelUse("mine", "BLOCK=512, num_warps=4", 255, 12, 4096),)
        return replace(verdict, dispatch=replace(self.dispatch, calls=(own, *others)), kernels=kernels)

    async def profile(self, setup, recipe, counters):
        if recipe.edits and not self.maps:
            return Profile(DispatchMap((), (), {}), "It hung.")
        return await super().profile(setup, recipe, counters)

    async def countcalls(self, setup, recipe, calls):
        assert calls == (0,)
        self.counted += 1
        report = (RECORDED / "ncu_four_kernels.csv").read_text().replace("column_sum", "mine")
        return EditCounters(ncu.distill(report)) if self.counts else EditCounters((), "ncu failed")


@pytest.fixture(autouse=True)
def mapping_device(monkeypatch):
    monkeypatch.setattr(scripted_device, "ScriptedDevice", MappingDevice)


class Versions(Script):
    """The executor's answers have these gains, in turn. None is an empty source."""

    def __init__(self, *gains):
        super().__init__([idea("tiles")])
        self.gains = gains

    def __call__(self, request):
        if role_of(request) != "executor":
            return super().__call__(request)
        gain = self.gains[len(request.turns) // 2]
        return code("" if gain is None else module(gain))


def told(server):
    return asked(server, "executor")[-1].turns[2::2]


def test_the_executor_gets_its_time_the_originals_the_floor_its_registers_and_its_counters(search, server):
    server.respond = Versions(2, 4, 5)
    assert search(search=TWICE).result.speedup == pytest.approx(5)
    first, second = told(server)
    for words in (
        "ran at 2 times its former speed.",
        "the region now takes 1 ms, and the original took 2 ms. Its floor is 0.0333 ms",
        "- triton `triton_per_fused_native_layer_norm_0` x1: 2 ms",
        "- edit `tiles` x1: 1 ms",
        "`mine` (BLOCK=512, num_warps=4): 255 registers a thread, 12 words spilled, 4 KiB",
        "UncoalescedGlobalAccess (87%, global)",
    ):
        assert words in first
    assert "ran at 4 times its former speed, against 2 with your best earlier version" in second


@pytest.mark.parametrize(
    ("gains", "limits", "best"),
    [
        pytest.param((3, 2, 1.5), TWICE, 3, id="slower versions"),
        pytest.param((2, None), TWICE, 2, id="it has no more ideas"),
        pytest.param((2, 2), TWICE, 2, id="it repeats itself"),
        pytest.param((2, 0, None), TWICE, 2, id="it gives a wrong version up"),
        pytest.param((2, 0, 3, 4), TWICE, 4, id="a correction is no improvement"),
        pytest.param((0, 2, 0), TWICE | {"retries": 1}, 2, id="versions share the retries"),
        pytest.param((None, 2), {"improvements": 0}, 2, id="no source is no first answer"),
        pytest.param((20,), TWICE, 20, id="too little is left to gain"),
    ],
)
def test_the_conversation_ends_within_its_limits_and_the_best_version_is_kept(search, server, gains, limits, best):
    server.respond = Versions(*gains)
    assert search(search=limits).result.speedup == pytest.approx(best)
    assert len(asked(server, "executor")) == len(gains)


def test_a_wrong_improvement_comes_back_with_the_reason_and_a_way_out(search, server):
    server.respond = Versions(2, 0, None)
    search(search=TWICE)
    assert WRONG in told(server)[1]
    assert "empty `source`" in told(server)[1]


def test_only_the_best_version_is_learnt_from_and_built_on(search, server):
    server.respond = Versions(2, 4, 3)
    search(search=TWICE | {"iterations": 2, "beam": 4})
    (lesson,) = asked(server, "summarizer")
    assert module(4) in lesson.text
    times = [re.search(r"a call takes (\S+) ms", request.text)[1] for request in asked(server, "planner")[1:]]
    assert sorted(times) == ["10", "2.5"]


@pytest.mark.parametrize(("broken", "lost"), [("maps", "region now takes"), ("counts", "Nsight Compute")])
def test_a_diagnostic_that_fails_costs_only_its_own_lines(search, server, monkeypatch, broken, lost):
    monkeypatch.setattr(MappingDevice, broken, False)
    server.respond = Versions(2, 3, None)
    assert search(search=TWICE).result.speedup == pytest.approx(3)
    assert "ran at 2 times" in told(server)[0]
    assert lost not in told(server)[0]


def test_a_resumed_run_asks_and_measures_nothing_again(search, server):
    server.respond = Versions(2, 4, 3)
    search(search=TWICE)
    requests = len(server.requests)
    again = search(search=TWICE)
    assert again.result.speedup == pytest.approx(4)
    assert (len(server.requests), again.device.examined, again.device.counted) == (requests, [], 0)


def relayed(search, tmp_path, answers, /, **options):
    for answer in answers:
        with pytest.raises(AwaitingRelay):
            search(llm="relay", **options)
        places = (Path(str(path).replace(".request.", ".answer.")) for path in tmp_path.rglob("*.request.md"))
        (place,) = (place for place in places if not place.exists())
        place.write_text(answer)
        os.utime(place, (0, 0))  # a young file is given time to settle
    return place


def test_the_relay_carries_the_conversation(search, tmp_path):
    place = relayed(search, tmp_path, (plans(idea("tiles")), code(module(2)), code(module(3)), code("")), search=TWICE)
    last = Path(str(place).replace(".answer.", ".request.")).read_text()
    assert re.findall(r"region now takes (\S+) ms", last) == ["1", "0.667"]
    assert search(llm="relay", search=TWICE).result.speedup == pytest.approx(3)


def test_a_relayed_result_does_not_wait_for_the_last_lessons(search, tmp_path):
    options = {"search": TWICE, "memory": str(tmp_path / "memory")}
    relayed(search, tmp_path, (plans(idea("tiles")), code(module(2)), code("")), **options)
    assert search(llm="relay", **options).result.speedup == pytest.approx(2)
    assert any("2.00x faster" in path.read_text() for path in (tmp_path / "memory").rglob("*.json"))


@pytest.mark.parametrize("has_finished", [False, True])
def test_lower_limits_end_a_run_and_lose_none_of_its_gain(search, tmp_path, has_finished):
    answers = plans(idea("tiles")), code(module(0)), code(module(2)), code(module(3))
    limits = TWICE | {"retries": 1}
    relayed(search, tmp_path, (*answers, *[code("")] * has_finished), search=limits)
    with contextlib.nullcontext() if has_finished else pytest.raises(AwaitingRelay):
        search(llm="relay", search=limits)
    assert search(llm="relay", search={"retries": 0, "improvements": 0}).result.speedup == pytest.approx(3)
    assert search(llm="builtin").delivered == []


def test_the_papers_executor_stops_at_its_first_correct_answer(search, server):
    server.respond = Versions(2, 4)
    assert search(config=PAPER).result.speedup == pytest.approx(2)
    (request,) = asked(server, "executor")
    assert not re.search("improve it|our kernels", request.system)


class HostBoundDevice(MappingDevice):
    """Without a CUDA graph, a call with an edit takes the host 12 ms. Its kernels take 10 ms over the edit's gain."""

    refuses_graphs = False

    async def examine(self, setup, examination):
        recipe, verdict = examination.spec.recipe, await super().examine(setup, examination)
        if recipe.wants_cuda_graph:
            return Verdict(2, "The edit 'CUDA graph' never ran.") if self.refuses_graphs else verdict
        calls = (replace(self.dispatch.calls[0], kind="edit", ms=verdict.speed.ms),)
        slowed = speed.compare([[STOCK_MS]] * 3, [[12.0]] * 3)
        return replace(verdict, speed=slowed, dispatch=verdict.dispatch and replace(self.dispatch, calls=calls))


@pytest.mark.parametrize(
    ("gain", "refuses_graphs", "delivered", "graphs"),
    [(2, False, ["CUDA graph", "tiles"], 2), (2, True, [], 1), (0.95, False, [], 0)],
    ids=["the host hides a gain", "it cannot be recorded", "its kernels are slower too"],
)
def test_an_edit_that_waits_for_the_host_is_timed_as_a_cuda_graph(
    search, server, monkeypatch, gain, refuses_graphs, delivered, graphs
):
    monkeypatch.setattr(HostBoundDevice, "refuses_graphs", refuses_graphs)
    monkeypatch.setattr(scripted_device, "ScriptedDevice", HostBoundDevice)
    monkeypatch.setattr("kernelopt.agents.planner.plan_from_rules", lambda _: ())
    server.respond = Versions(gain)
    found = search(rules=True, search={"improvements": 0, "iterations": 1}, timing={"modes": ["default"]})
    assert found.delivered == delivered
    assert sum(recipe.wants_cuda_graph for recipe in found.device.examined) == graphs


def test_a_remembered_edits_calls_are_mapped_once(search, server, monkeypatch, tmp_path):
    server.respond, memory = Versions(2, None), str(tmp_path / "memory")
    search(memory=memory)
    profiled, profile = [], MappingDevice.profile

    def noting(self, setup, recipe, counters):
        profiled.extend(recipe.edits)
        return profile(self, setup, recipe, counters)

    monkeypatch.setattr(MappingDevice, "profile", noting)
    monkeypatch.setattr("kernelopt.agents.planner.plan_from_rules", lambda _: ())
    found = search("later", llm="builtin", rules=True, memory=memory, timing={"modes": ["default"]})
    assert ("tiles" in found.delivered, profiled) == (True, [])
