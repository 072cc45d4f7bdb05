import re

import torch
from msgspec.structs import replace
from torch import nn
from torch.export import Dim

from kernelopt.agents.profiler import Profile
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, GraphEdit, KernelEdit, Recipe
from kernelopt.report.html_charts import axis
from kernelopt.report.html_diff import changes
from kernelopt.result import EditSummary, LlmUsage, RoleUsage
from kernelopt.search.log import SearchLog
from kernelopt.store.files import read_json, write_json
from tests.report.finished_runs import COUNTERS, ProfiledTeam, Rewrite, campaign_of, finish
from tests.runtime.delivered import Verified
from tests.search.scripted_team import Idea, ScriptedTeam

HOSTILE = "</pre></title><script>alert(1)</script><img src=x onerror=\"alert('2')\">{{ 7 * 7 }}"


def test_the_baselines_interval_is_scaled_for_the_other_modes_and_the_page_says_so(page, won):
    text = page(won).text
    assert "3.00x against default, the fastest stock mode" in text
    assert "default 10 ms, the baseline 3.00x 2.90 to 3.10 eager 20 ms 6.00x 5.80 to 6.20" in text
    assert "For the other modes it is scaled" in text


def test_a_fallback_shows_its_cause_and_not_the_rejected_candidates_interval(page, lost):
    text = page(lost).text.partition("Search tree")[0]
    assert "No gain over default" in text
    assert "performance_gate" in text
    assert "0.80x best candidate, not delivered" in text
    assert "0.80 to 0.80" not in text


def test_time_by_call_is_shown_before_and_after_with_the_vendor_share_and_ceiling(page, won):
    text = page(won).text
    assert "Before 10 ms After 7 ms" in text
    assert "Before Vendor share 60%, ceiling 1.43x" in text
    assert "After Vendor share 86%, ceiling 1.00x" in text
    assert f"{COUNTERS[0].memory:.0f}% memory, of peak" in text


class LayeredTeam(ScriptedTeam):
    async def profile(self, setup, recipe, counters):
        layer = Call(0, "vendor", "mm", (), (), (), ("wide",), 0.25, 1, 0)
        head = Call(0, "vendor", "mm", (), (), (), ("narrow",), 2.0, 1, 0)
        return Profile(DispatchMap((), (*[layer] * 32, head), {}), None, 1.0)


def test_the_calls_of_repeated_layers_share_one_row(page, tmp_path):
    text = page(finish(tmp_path / "layers", LayeredTeam([]))).text
    assert "mm 32 calls, vendor library, near-optimal, floor 8 ms 8 ms 80%" in text
    assert "mm call 32, vendor library, memory-bound, floor 1 ms 2 ms 20%" in text


def test_the_tree_nests_candidates_and_links_each_to_its_details(page, won):
    found = page(won)
    assert (
        "default stock 1.00x 1 a 2.00x 5 b delivered final 3.00x 3.00x 2 b 1.50x 3 wrong failed gate 3 - 4 slow 0.50x"
        in found.text
    )
    links = {attributes["href"] for tag, attributes in found.elements if tag == "a"}
    assert len(links) == 5
    assert links == {f"#{attributes['id']}" for _, attributes in found.elements if "id" in attributes}


def test_each_gate_is_shown_as_passed_failed_or_not_reached(page, won):
    text = page(won).text
    assert "3. model level failed 4. performance not reached It is wrong on negative inputs." in text
    assert "4. performance slower 0.50x" in text
    assert "Final, in fresh workers 1. static passed passed" in text


def test_a_gate_that_was_skipped_is_not_shown_as_passed(page, lost):
    search_log = read_json(lost.search, SearchLog, "search")
    root, child = search_log.entries
    unchecked = replace(child, verdict=replace(child.verdict, model_checked=False))
    write_json(lost.search, replace(search_log, entries=(root, unchecked)))
    assert "3. model level not run" in page(lost).text


def test_a_kernel_edit_is_set_against_inductors_kernel_without_its_heuristics(page, tmp_path):
    source = "@triton.jit\ndef fused(x):\n    y = load_wide(x)\n    store(y)"
    found = page(finish(tmp_path / "run", ProfiledTeam([Rewrite("wide", 2.0, kernel="k", source=source)])))
    assert (found.within("del"), found.within("ins")) == (["    y = load(x)"], ["    y = load_wide(x)"])


def test_a_new_triton_file_is_set_against_the_original(page, tmp_path):
    team = ScriptedTeam([Rewrite("wide", 2.0, kernel=WHOLE_FILE[0], source="import triton\nBLOCK = 512\n")])
    found = page(finish(tmp_path / "run", team, text="import triton\nBLOCK = 64\n", changed={"language": "triton"}))
    assert (found.within("del"), found.within("ins")) == (["BLOCK = 64"], ["BLOCK = 512"])
    assert "2.00x against the file's own Triton kernels" in found.text


def test_a_graph_edit_is_set_against_the_ops_that_it_replaces():
    graph = Graph("g", (Op("x", "input", {}), Op("relu", "aten.relu.default", {"0": {"ref": "x"}})))
    edit = GraphEdit("clamp", "rule", "def run(x): ...", "run", pinned=(Site("g", ("relu",), ("x",), ("relu",)),))
    (change,) = changes(Recipe("default"), Recipe("default", (edit,)), [DispatchMap((graph,), (), {})], "", 100)
    assert change.lines == [("removed", "relu = aten.relu.default(x)"), ("added", "def run(x): ...")]
    edit = GraphEdit("clamp", "rule", edit.source, "run", patterns_of([graph], edit.pinned))
    (change,) = changes(Recipe("default"), Recipe("default", (edit,)), [], "", 100)
    assert change.lines == [("removed", "relu_0 = aten.relu.default(input0)"), ("added", "def run(x): ...")]


def test_a_revision_is_set_against_the_old_source_and_inherited_edits_are_left_out():
    parent = Recipe("default", (DispatchEdit("graph", "rule", "cuda_graph"), KernelEdit("v1", "llm", "a\nb", ("k",))))
    (change,) = changes(parent, parent.extended(KernelEdit("v2", "llm", "a\nc\nd", ("k",))), [], "", 3)
    assert (change.basis, change.hidden) == ("revision", 1)
    assert change.lines == [("same", "a"), ("removed", "b"), ("added", "c")]


def test_the_cost_is_given_by_role_and_an_unknown_price_is_not_zero(page, tmp_path):
    roles = {"planner": RoleUsage(2, 30_000, 0.25), "executor": RoleUsage(5, 90_000, None)}
    changed = {"llm": LlmUsage(7, 120_000, None, roles), "wall_seconds": 150.0, "gpu_seconds": 42.0}
    text = page(finish(tmp_path / "run", ScriptedTeam([]), changed=changed)).text
    assert "2.5 min wall time 42 s GPU time" in text
    assert "planner 2 30,000 $0.25 executor 5 90,000 price unknown total 7 120,000 price unknown" in text


def test_remembered_edits_are_named_with_their_origins(page, tmp_path):
    used = Provenance("1a", "first", "<i>old.py", "anthropic", "a-model", "GPU A", "2026-01-02", 2.0)
    changed = {"edits": (EditSummary("graph", "fused", "memory", used),), "remembered": (used, replace(used, id="2b"))}
    text = page(finish(tmp_path / "run", ScriptedTeam([Idea("fused", 2.0)]), changed=changed)).text
    assert "'fused' was written by a-model (anthropic) for <i>old.py in the run first, on 2026-01-02" in text
    assert "tried, and not delivered: 2b" in text


def test_where_the_time_went_is_shown_for_a_run_and_summed_for_a_campaign(page, tmp_path):
    spent = {
        "stage_seconds": {"final": 20.0, "startup": 10.0},
        "lease_seconds": {"timing": 2.0, "verify": 5.0},
        "waiting_seconds": {"memory": 0.2, "lease": 3.0},
    }
    new = finish(tmp_path / "new", ScriptedTeam([]), changed=spent)
    totals_only = {name: {} for name in spent} | {"wall_seconds": 50.0, "gpu_seconds": 7.0}
    old = finish(tmp_path / "old", ScriptedTeam([]), changed=totals_only)
    assert (
        "by stage starting up 10 s final verdict 20 s Leases by purpose verify 5 s timing 2 s "
        "Waiting for a lease 3 s for memory or cores under 1 s"
    ) in page(new).text
    assert "by stage" not in page(old).text
    text = page(campaign_of(tmp_path / "all", {"a": new, "b": new, "c": old})).text
    assert "starting up 20 s final verdict 40 s unrecorded 50 s" in text
    assert "verify 10 s unrecorded 7 s timing 4 s" in text


def test_the_error_is_given_against_the_stock_modes_and_against_eager(page, won):
    assert "1.50 times the stock modes' own error 2.50 times eager's error" in page(won).text


def test_unverified_degenerate_and_missing_modes_are_marked_only_where_they_apply(page, won, tmp_path):
    changed = {"degenerate": True, "missing_modes": {"max-autotune": "missed its deadline"}}
    run = finish(tmp_path / "run", ScriptedTeam([Idea("a", 0.9)]), changed=changed, gates={"performance": False})
    marked, plain = page(run).text, page(won).text
    for mark in ("Unverified.", "Degenerate.", "Not timed: max-autotune: missed its deadline"):
        assert (mark in marked, mark in plain) == (True, False)


def test_hostile_names_and_sources_stay_text_and_nothing_is_fetched(page, tmp_path):
    ideas = [Rewrite(HOSTILE, 2.0, source=HOSTILE)]
    counters = (replace(COUNTERS[0], kernel=HOSTILE, grid=HOSTILE),)
    team = ProfiledTeam(ideas, call=("triton", HOSTILE), device=HOSTILE, counters=counters)
    run = finish(tmp_path / "<img src=x>", team, name=HOSTILE, llm_model=HOSTILE)
    campaign = campaign_of(tmp_path / "campaign", {HOSTILE: run, "broken": HOSTILE})
    for found in (page(run), page(campaign), page(run, campaign)):
        assert HOSTILE in found.within("ins")
        assert {tag for tag, _ in found.elements}.isdisjoint({"script", "img", "link", "iframe"})
        assert all(own.keys().isdisjoint({"src", "onerror"}) for _, own in found.elements)
        assert all(own["href"].startswith("#") for _, own in found.elements if "href" in own)
        assert not re.search(r"url\(|@import", "".join(found.within("style")))


def test_a_password_in_the_base_url_is_not_published(page, tmp_path):
    run = finish(tmp_path / "run", ScriptedTeam([]), llm_base_url="http://me:hunter2@127.0.0.1:9/v1?key=hunter2")
    text = page(run).text
    assert "llm.base_url 127.0.0.1:9 " in text
    assert "hunter2" not in text


def test_a_model_that_could_not_be_mapped_says_why(page, lost):
    search_log = read_json(lost.search, SearchLog, "search")
    unmapped = Profile(DispatchMap((), (), {}), "it does not compile")
    write_json(lost.search, replace(search_log, entries=(replace(search_log.entries[0], profile=unmapped),)))
    assert "No calls could be timed one by one: it does not compile" in page(lost).text


def test_an_axis_gives_a_gain_and_the_same_loss_equal_lengths():
    scale = axis([0.5, 2.0, None])
    assert ([scale.at(speedup) for speedup in (0.5, 1, 2)], {0.5, 1, 2} <= set(scale.ticks)) == ([4, 50, 96], True)


@torch.no_grad()
def test_an_edit_for_a_range_is_shown_with_the_names_of_its_sizes():
    verified = Verified(nn.Linear(4, 3).eval(), torch.randn(5, 2, 4), dynamic=[{0: Dim("rows", max=40)}])
    edit = verified.edit("lambda x, shape: x.view(shape)", "view")
    (change,) = changes(Recipe("default"), Recipe("default", (edit,)), [], None, 100)
    assert "size=[size1, 4]" in str(change.lines)
