"""What steers a search by an LLM: meltdowns, vendor rules, lessons and the paper's settings."""

import itertools
import re
from pathlib import Path

import pytest

from tests.llm.answers import asked, idea, plans, role_of
from tests.llm.scripted_device import Script

CONFIGS = Path(__file__).parents[2] / "configs"
LEARNT = "We learnt from a 2. [2.00x]"


def test_a_meltdown_bars_its_directions_even_if_the_planner_insists(search, server):
    circling = [idea(f"tile {gain}", direction=("tiling", "fusion")[gain % 2]) for gain in range(2, 8)]
    server.respond = Script(
        circling,
        [idea("reworded 20"), idea("renamed 21", direction="fusion")],
        [idea("once more 22"), idea("fresh 8", direction="algebra")],
        [idea("allowed again 9")],
    )
    run = search(search={"iterations": 3, "plans": 6})
    first, barred, corrected, last = asked(server, "planner")
    assert [event["barred"] for event in run.logged("meltdown")] == [("tiling", "fusion")]
    assert ["discarded: tiling, fusion." in request.text for request in (first, barred, last)] == [False, True, False]
    assert "'reworded 20': The direction tiling is barred" in corrected.turns[2]
    assert [event["name"] for event in run.logged("plan")][6:] == ["fresh 8", "allowed again 9"]
    assert (len(asked(server, "executor")), run.delivered) == (8, ["allowed again 9"])


@pytest.mark.parametrize(
    ("vendor", "allowed"),
    [
        ("keep", ["kernel 2", "pointwise 2"]),
        ("tune", ["kernel 2", "pointwise 2", "setting"]),
        ("replace", ["kernel 2", "pointwise 2", "setting", "product 2", "round the product 2"]),
    ],
)
def test_plans_outside_the_vendor_setting_reach_neither_executor_nor_device(search, server, vendor, allowed):
    server.respond = Script(
        [
            idea("kernel 2"),
            idea("pointwise 2", "graph", ["gelu"]),
            idea("setting", "dispatch", ["cuda_graph"]),
            idea("product 2", "graph", ["mm"]),
            idea("round the product 2", "graph", ["exp", "gelu"]),
            idea("vendor call as a kernel 2", "kernel", [1]),
        ]
    )
    run = search(vendor=vendor, search={"plans": 6}, on={"ops": ("exp", "mm", "gelu")})
    assert [event["name"] for event in run.logged("plan")] == allowed
    assert {edit.name for recipe in run.device.examined for edit in recipe.edits} == set(allowed)
    assert len(asked(server, "executor")) == len(set(allowed) - {"setting"})


@pytest.mark.parametrize(
    ("kind", "target", "objection"),
    [
        ("graph", ["nothing"], "no op named nothing"),
        ("graph", ["x"], "must read tensors and give tensors"),
        ("graph", [], "must read tensors and give tensors"),
        ("kernel", [0, 2], "must be consecutive"),
        ("kernel", [5], "call numbers, below 5"),
        ("kernel", [-1], "call numbers, below 5"),
        ("dispatch", ["faster"], "must be one of channels_last"),
        ("revise", [0], "has no edit to be the target"),
    ],
)
def test_the_planner_is_told_of_a_target_that_does_not_exist(search, server, kind, target, objection):
    server.respond = Script([idea("lost 9", kind, target)], [idea("found 2")])
    assert search().delivered == ["found 2"]
    assert objection in asked(server, "planner")[1].turns[2]


@pytest.fixture
def recalls(search, server):
    """Whether a new run's first prompt holds the lesson of an earlier run."""
    runs = itertools.count()

    def recalls(**changes):
        server.respond = Script()
        search(f"later-{next(runs)}", **changes)
        return LEARNT in server.requests[-1].text

    return recalls


def test_a_lesson_reaches_later_runs_with_like_ops_on_the_same_device(search, server, recalls, tmp_path):
    memory = str(tmp_path / "memory")
    server.respond = Script([idea("a 2")])
    search(memory=memory)
    assert recalls(memory=memory)
    assert recalls(memory=memory, on={"ops": ("mm", "gelu", "tanh")})
    assert not recalls(memory=memory, on={"ops": ("mm", "relu", "tanh")})
    assert not recalls(memory=memory, on={"device": "GPU B"})
    assert not recalls(memory=str(tmp_path / "elsewhere"))


def test_a_damaged_memory_file_is_passed_over_and_left_alone(search, server, recalls, tmp_path):
    memory = tmp_path / "memory"
    server.respond = Script([idea("a 2")])
    search(memory=str(memory))
    damaged = next(memory.iterdir()) / "0.json"
    damaged.write_text('{"device": ')
    assert recalls(memory=str(memory))
    assert damaged.read_text() == '{"device": '


@pytest.mark.parametrize(
    ("memory", "within", "beyond"), [("off", False, False), ("run", True, False), (None, True, True)]
)
def test_the_memory_setting_says_how_far_a_lesson_goes(search, server, recalls, tmp_path, memory, within, beyond):
    (defaults := tmp_path / "defaults.toml").write_text("rules = false\nsearch = { iterations = 2, beam = 1 }")
    server.respond = Script([idea("a 2")])
    search(config=defaults, memory=memory)
    assert (LEARNT in asked(server, "planner")[1].text, bool(asked(server, "summarizer"))) == (within, within)
    assert (tmp_path / "home/.cache/kernelopt/memory").exists() == beyond
    assert recalls(config=defaults) == beyond
    assert not recalls(config=defaults, memory="run")
    assert not recalls(config=defaults, memory="off")


def test_only_clear_gains_losses_and_failures_become_lessons(search, server):
    server.respond = Script([idea(f"a {gain}") for gain in (1.06, 1.04, 0.85, 0.8, 0)])
    search(search={"iterations": 2, "plans": 5, "retries": 0})
    assert re.findall(r"We learnt .* \[(.*)\]", asked(server, "planner")[1].text) == ["1.06x", "0.80x", "failed"]


class Inventive(Script):
    """Each of its eight plans is better than the last. None needs the dispatch map."""

    def __init__(self):
        self.numbers = itertools.count(2)

    def __call__(self, request):
        if role_of(request) != "planner":
            return super().__call__(request)
        wanted = int(re.search(r"Give up to (\d+)", request.text)[1])
        numbers = [number for number in itertools.islice(self.numbers, wanted) if number < 10]
        directions = ("tiling", "fusion", "algebra", "parallelism")
        return plans(*(idea(f"a {number}", "graph", ["gelu"], directions[number % 4]) for number in numbers))


ABLATIONS = {
    "paper": set(),
    "no_beam": {"several recipes"},
    "no_ncu": {"counters read", "counters shown"},
    "no_memory": {"lessons written", "lessons shown", "history shown"},
    "no_performance_gate": {"verified"},
    "not_dispatch_aware": {"dispatch map shown", "kernels shown", "vendor calls kept"},
    "one_iteration": {"iterations", "several recipes", "lessons written", "lessons shown", "history shown"},
}


def test_every_settings_file_is_tested():
    assert {path.stem for path in CONFIGS.glob("*.toml")} == set(ABLATIONS)


@pytest.mark.parametrize(("name", "switched_off"), ABLATIONS.items(), ids=ABLATIONS)
def test_each_ablation_switches_off_its_part_and_no_other(search, server, name, switched_off):
    server.respond = Inventive()
    run = search(config=CONFIGS / f"{name}.toml")
    prompts = "\n".join(request.text for request in server.requests)
    parts = {
        "iterations": len(run.logged("iteration")) > 1,
        "several recipes": sum(entry.prompt.name.startswith("2-plan") for entry in run.entries) > 1,
        "counters read": run.device.counted,
        "counters shown": "speed of light" in prompts,
        "lessons written": asked(server, "summarizer"),
        "lessons shown": "We learnt" in prompts,
        "history shown": "made the model" in prompts,
        "dispatch map shown": "# Dispatch map" in prompts,
        "kernels shown": "tl.load(" in prompts,
        "vendor calls kept": "must not contain a matrix product" in prompts,
        "verified": run.result.verified,
    }
    assert {part for part, on in parts.items() if not on} == switched_off
    assert (run.result.outcome, run.result.baseline_mode) == ("optimized", "max-autotune")
    assert {request.body["model"] for request in server.requests} == {"claude-sonnet-4-6"}
    assert "# Guidelines" not in prompts


def test_only_without_the_performance_gate_is_a_slower_edit_delivered(search, server):
    server.respond = Script([idea("slow 0.5")])
    gated = search("gated", config=CONFIGS / "paper.toml")
    assert (gated.delivered, gated.result.speedup, gated.result.verified) == ([], 1.0, True)
    server.respond = Script([idea("slow 0.5")])
    free = search("free", config=CONFIGS / "no_performance_gate.toml")
    assert (free.delivered, free.result.speedup, free.result.verified) == (["slow 0.5"], pytest.approx(0.5), False)
    assert "unverified" in free.result.reason


@pytest.mark.parametrize(("ideas", "is_said"), [([], True), ([idea("slower 0.5")], False)])
def test_a_result_with_no_gain_says_if_the_llm_gave_no_candidate(search, server, ideas, is_said):
    server.respond = Script(ideas)
    assert ("None of the LLM's answers led to a candidate." in search().result.reason) == is_said
