"""An LLM's verified edit is kept, and later runs try it with no LLM."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from rich.console import Console

from kernelopt.ir.graph import TensorType
from kernelopt.report.terminal import show_result
from kernelopt.store import kept_edits
from kernelopt.verify.gates import Verdict
from kernelopt.workers.client import is_trusted
from tests.llm import scripted_device
from tests.llm.answers import asked, idea
from tests.llm.scripted_device import WORKLOAD, Script, ScriptedDevice
from tests.llm.test_search import CONFIGS

FUSED = idea("fused 2", "graph", ["gelu", "exp"], "fusion")
SMALL = TensorType((64, 32), (32, 1), "float32", "cuda")


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "memory"


@pytest.fixture
def kept(memory):
    return lambda: list(kept_edits.read(memory, pytest.fail).values())


@pytest.fixture
def teach(search, server, memory):
    def teach(*ideas, run="taught", **changes):
        server.respond = Script(ideas)
        return search(run, **{"memory": str(memory)} | changes)

    return teach


@pytest.fixture
def later(search, memory, monkeypatch):
    """A run with no LLM, on smaller tensors."""
    runs = itertools.count()

    def later(run=None, tensor=SMALL, **changes):
        with monkeypatch.context() as patch:
            patch.setattr(scripted_device, "TENSOR", tensor)
            return search(run or f"later-{next(runs)}", **{"memory": str(memory), "llm": "builtin"} | changes)

    return later


@pytest.fixture
def failing(monkeypatch):
    """Makes the device give a verdict to the examinations that meet a condition."""
    examine = ScriptedDevice.examine

    def failing(verdict, condition=lambda examination: True):
        async def examine_or_fail(self, setup, examination):
            passed = await examine(self, setup, examination)
            return verdict if condition(examination) else passed

        monkeypatch.setattr(ScriptedDevice, "examine", examine_or_fail)

    return failing


def test_a_delivered_edit_wins_on_another_model_at_other_sizes_and_names_its_origin(teach, later, kept, server):
    assert [event["name"] for event in teach(FUSED).logged("edit_kept")] == ["fused 2"]
    (origin,), requests = [each.provenance for each in kept()], len(server.requests)
    run = later(on={"ops": ("tanh", "gelu", "exp", "relu"), "device": "GPU B"})
    (edit,) = run.result.edits
    assert (run.result.outcome, run.result.speedup, len(server.requests)) == ("optimized", pytest.approx(2), requests)
    assert (edit.origin, edit.provenance, run.result.remembered) == ("memory", origin, (origin,))
    assert (origin.run, origin.problem, origin.provider) == ("taught", WORKLOAD.name, "anthropic")
    assert origin.llm == asked(server, "executor")[0].body["model"]
    assert not any(is_trusted(recipe, WORKLOAD) for recipe in run.device.examined)
    assert len(kept()) == 1
    with (console := Console()).capture() as shown:
        show_result(console, run.result, None)
    assert "fused 2 (graph edit, from memory)" in shown.get()
    assert f"written by {origin.llm} (anthropic) for {WORKLOAD.name} in the run taught" in shown.get()


def test_a_kernel_edit_is_tried_only_where_the_same_kernel_runs(teach, later, monkeypatch):
    teach(idea("tiled 2"))
    assert later().delivered == ["tiled 2"]
    recorded = scripted_device.recorded_map

    def other_kernels(*arguments):
        dispatch = recorded(*arguments)
        return replace(dispatch, calls=dispatch.calls[1:])

    monkeypatch.setattr(scripted_device, "recorded_map", other_kernels)
    assert later().device.examined == []


def test_only_edits_that_pass_a_final_verdict_are_kept(teach, kept, failing):
    failing(Verdict(3, "Wrong."), lambda exam: exam.timing == "final" and "best 4" in exam.spec.recipe.label)
    ideas = [idea(name, "graph", ["gelu"]) for name in ("best 4", "second 3", "never final 2", "wrong 0")]
    assert teach(*ideas, search={"retries": 0}).delivered == ["second 3"]
    assert [each.edit.name for each in kept()] == ["second 3"]


@pytest.mark.parametrize(
    ("ideas", "changes"),
    [
        ([idea("no gain 1", "graph", ["gelu"])], {}),
        ([idea("setting", "dispatch", ["cuda_graph"])], {}),
        ([FUSED], {"gates": {"accuracy": "paper"}}),
        ([FUSED], {"gates": {"performance": False}}),
    ],
)
def test_what_is_no_verified_gain_of_an_llms_code_is_not_kept(teach, kept, ideas, changes):
    assert teach(*ideas, **changes).result.candidates == 1
    assert kept() == []


@pytest.mark.parametrize("changes", [{"memory": "off"}, {"memory": "run"}, {"config": CONFIGS / "paper.toml"}])
def test_the_default_memory_is_neither_written_nor_read_where_the_settings_say_so(teach, later, tmp_path, changes):
    (defaults := tmp_path / "defaults.toml").write_text("rules = false\nsearch = { iterations = 1, beam = 1 }")
    changes = {"config": defaults, "memory": None} | changes
    assert teach(idea("tiled 2"), **changes).delivered == ["tiled 2"]
    assert not (tmp_path / "home/.cache/kernelopt/memory").exists()
    teach(idea("tiled 2"), run="by default", config=defaults, memory=None)
    assert later(config=defaults, memory=None).delivered == ["tiled 2"]
    assert later(**changes).device.examined == []


@pytest.mark.parametrize(("gate", "timing"), [(1, "search"), (2, "search"), (3, "none"), (3, "final")])
def test_an_edit_that_fails_elsewhere_is_tried_once_and_is_no_fault_of_the_model(teach, later, failing, gate, timing):
    teach(FUSED)
    without = later(memory="off").result
    stages = ("search", "none", "final")
    failing(Verdict(gate, "It assumes 1024 columns."), lambda exam: exam.timing in stages[stages.index(timing) :])
    run = later(search={"iterations": 3})
    assert len({recipe.id for recipe in run.device.examined}) == run.result.candidates == 1
    assert (run.result.outcome, run.result.cause) == ("fallback", without.cause)
    assert run.result.reason.endswith("The remembered edit 'fused 2' does not apply to this model.")
    assert all(event["excuse"] == "does not apply" for event in run.events if event.get("failed_gate"))


def test_a_fault_of_ours_on_a_remembered_edit_does_not_end_the_run(teach, later, failing):
    teach(FUSED)
    failing(Verdict(1, "KernelOpt failed.", our_fault=True))
    assert "1 of the candidates could not be judged" in later().result.reason


def test_code_that_assumes_its_sizes_still_serves_where_they_recur(teach, later, failing, monkeypatch):
    teach(FUSED)
    recorded, old = scripted_device.recorded_map, scripted_device.chain("gelu", "exp")

    def with_both_sizes(name, graph):
        return replace(recorded(name, graph), graphs=(graph, replace(old, fingerprint="old")))

    monkeypatch.setattr(scripted_device, "recorded_map", with_both_sizes)
    failing(Verdict(2, "Wrong."), lambda exam: len(exam.spec.recipe.edits[0].patterns) == 2)
    run = later()
    assert (run.result.candidates, run.delivered) == (2, ["fused 2"])


def test_an_edit_that_needs_another_is_tried_once_that_is_in_place(search, server, later, memory, monkeypatch):
    profile = ScriptedDevice.profile

    async def changed_by_edits(self, setup, recipe, counters):
        found, graph = await profile(self, setup, recipe, counters), scripted_device.chain("mm", "erf")
        return replace(found, dispatch=replace(found.dispatch, graphs=(graph,))) if recipe.edits else found

    monkeypatch.setattr(ScriptedDevice, "profile", changed_by_edits)
    server.respond = Script([FUSED], [idea("then 3", "graph", ["erf"])])
    search(memory=str(memory), search={"iterations": 2})
    assert later(search={"iterations": 2}).delivered == ["fused 2", "then 3"]


def test_the_static_gate_and_the_vendor_setting_hold_for_kept_code(teach, later, kept, memory):
    teach(idea("product 2", "graph", ["mm"]))
    assert later().delivered == ["product 2"]
    assert later(vendor="keep").device.examined == []
    (sound,) = kept()
    shutil.rmtree(memory)
    kept_edits.keep(memory, replace(sound, edit=replace(sound.edit, source=f"{sound.edit.source}import os\n")))
    assert later().device.examined == []


def test_an_iteration_tries_as_many_kept_edits_as_plans_and_the_best_first(teach, later, tmp_path, memory):
    for gain in (2, 4, 3):
        teach(idea(f"fused {gain}", "graph", ["gelu"]), run=f"taught-{gain}", memory=str(tmp_path / str(gain)))
        shutil.copytree(tmp_path / str(gain), memory, dirs_exist_ok=True)
    assert [event["name"] for event in later(search={"plans": 2}).logged("plan")] == ["fused 4", "fused 3"]


def test_an_llm_may_improve_on_a_remembered_edit_and_is_not_asked_about_it(teach, kept, server):
    teach(FUSED)
    server.requests.clear()
    run = teach(idea("better 3", "graph", ["gelu", "exp"]), run="again")
    assert (run.result.candidates, run.delivered, len(run.result.remembered)) == (2, ["better 3"], 1)
    assert (len(asked(server, "executor")), len(asked(server, "summarizer"))) == (1, 1)
    assert [each.edit.name for each in kept()] == ["better 3", "fused 2"]


def test_a_resumed_run_decides_alike_whatever_memory_has_gained_or_lost(teach, later, memory):
    assert later("before").delivered == []
    teach(FUSED)
    assert later("before").delivered == []
    first = later("after")
    shutil.rmtree(memory)
    resumed = later("after")
    assert (resumed.result.edits, resumed.device.examined) == (first.result.edits, [])
    assert resumed.delivered == ["fused 2"]


def test_resuming_does_not_bring_back_an_edit_that_was_removed(teach, kept, memory):
    teach(FUSED)
    shutil.rmtree(memory / "edits")
    assert (teach().delivered, kept()) == (["fused 2"], [])


def test_an_empty_memory_costs_no_candidate_and_is_not_made(later, memory):
    run = later()
    assert (run.device.examined, run.logged("memory_unusable"), memory.exists()) == ([], [], False)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: text.replace("GAIN = 2", "GAIN = 9"), "has been changed"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "from a newer KernelOpt"),
    ],
)
def test_a_damaged_file_is_named_passed_over_and_never_replaced(teach, later, memory, damage, said):
    teach(FUSED)
    (path,) = (memory / "edits").iterdir()
    path.write_text(damaged := damage(path.read_text()))
    run = later()
    (warning,) = run.logged("memory_unusable")
    assert (run.device.examined, said in warning["why"], str(path) in warning["why"]) == ([], True, True)
    assert (teach(FUSED, run="again").delivered, path.read_text()) == (["fused 2"], damaged)


def test_a_memory_that_cannot_be_written_costs_no_result_and_is_written_on_resuming(teach, kept, memory):
    memory.write_text("mine")
    run = teach(FUSED)
    assert (run.delivered, memory.read_text()) == (["fused 2"], "mine")
    assert "Cannot write to" in run.logged("memory_unusable")[-1]["why"]
    memory.unlink()
    teach()
    assert len(kept()) == 1


def test_writers_side_by_side_lose_nothing_and_show_a_reader_no_half_file(teach, kept, memory):
    teach(FUSED)
    (first,) = kept()

    def keep_and_read(number):
        kept_edits.keep(memory, replace(first, edit=replace(first.edit, source=f"# {number}\n" * 1000)))
        return len(kept())

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(keep_and_read, range(24))) == 25
