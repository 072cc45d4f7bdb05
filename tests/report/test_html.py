import asyncio
import re
import shutil
import signal
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from structlog.testing import capture_logs
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

from kernelopt.agents.profiler import Profile
from kernelopt.cli.main import app
from kernelopt.config import resolve
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, GraphEdit, KernelEdit, Recipe
from kernelopt.measure import ncu
from kernelopt.record import FORMAT_VERSION
from kernelopt.report.html import write_report
from kernelopt.report.html_charts import axis
from kernelopt.report.html_diff import changes
from kernelopt.report.summary import Row, summarize
from kernelopt.result import EditSummary, LlmUsage, RoleUsage
from kernelopt.search.log import SearchLog
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.campaign import CampaignDirectory, CampaignRequest
from kernelopt.store.files import read_json, write_json
from kernelopt.store.run import RunDirectory, RunRequest
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.discovery import Listing
from kernelopt.workload.spec import FileWorkload, SourceFile
from tests.runtime.delivered import Verified
from tests.search.scripted_team import Idea, ScriptedTeam

HOSTILE = "</pre></title><script>alert(1)</script><img src=x onerror=\"alert('2')\">{{ 7 * 7 }}"
KERNEL = "@heuristics(size=8)\n@triton.jit\ndef fused(x):\n    y = load(x)\n    store(y)"
COUNTERS = ncu.distill((Path(__file__).parents[1] / "recorded" / "ncu_four_kernels.csv").read_text())


@dataclass
class Rewrite(Idea):
    source: str = "pass"

    @property
    def edit(self):
        return KernelEdit(self.name, "llm", self.source, (self.kernel or self.name,))


@dataclass
class ProfiledTeam(ScriptedTeam):
    """A 6 ms vendor call, and a 4 ms kernel that any edit brings down to 1 ms."""

    counters: tuple = field(default=COUNTERS[:1])

    async def profile(self, setup, recipe, counters):
        kind, ms = ("edit", 1.0) if recipe.edits else ("triton", 4.0)
        calls = (
            Call(0, "vendor", "addmm", (), (), (), (), 6.0, 1, 0),
            Call(0, kind, self.call[1], (), (), (), (), ms, 1, 0, "k"),
        )
        return Profile(DispatchMap((), calls, {"k": KERNEL}), None, 1.0, self.counters)


class Page(HTMLParser):
    """`text` is what a reader sees, with the sign for times as an x."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(path.read_text())
        self.text = " ".join(" ".join(text for tag, text in self.pieces if tag != "style").split())
        self.text = self.text.replace("\N{MULTIPLICATION SIGN}", "x").replace(" ,", ",")

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append((self.elements[-1][0] if self.elements else "", data))

    def within(self, wanted):
        return [text for tag, text in self.pieces if tag == wanted and text.strip()]


def finish(path, team, name="net.py", text="", changed=None, **settings):
    run, workload = RunDirectory(path), FileWorkload(SourceFile(name, {name: text}), ".")
    order = RunRequest(workload, resolve(memory="off", **settings))
    coordinator = Coordinator(StoredSteps(team, Snapshot(run.snapshot), workload, order.settings))
    with capture_logs():
        result, _ = asyncio.run(coordinator.optimize())
    run.write_request(order)
    write_json(run.search, coordinator.search_log)
    write_json(run.result, replace(result, **changed or {}))
    return run


def campaign_of(path, runs, **settings):
    """`runs` has a finished run, or an error's text, for each problem."""
    campaign, rows = CampaignDirectory(path), []
    for name, run in runs.items():
        listing = Listing(name, name.partition("/")[0] if name[0].isdigit() else None, "")
        if isinstance(run, str):
            rows.append(Row(listing, None, run))
        else:
            shutil.copytree(run.path, campaign.run_of(listing).path)
            rows.append(Row(listing, run.read_result()))
    campaign.write_campaign(CampaignRequest(tuple(row.listing for row in rows), resolve(**settings)))
    write_json(campaign.result, summarize(rows, 600.0))
    return campaign


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)


@pytest.fixture
def page(tmp_path):
    def page(*runs):
        write_report([run.path for run in runs], tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return page


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the command would keep pytest's signals
    return lambda *arguments: CliRunner().invoke(app, ["report", *map(str, arguments)])


@pytest.fixture
def won(tmp_path):
    ideas = [Idea("a", 2.0), Idea("b", 1.5), Idea("wrong", 2.0, fails_in="search"), Idea("slow", 0.5)]
    return finish(
        tmp_path / "won", ProfiledTeam(ideas), changed={"speedup_interval": (2.9, 3.1)}, search={"iterations": 1}
    )


@pytest.fixture
def lost(tmp_path):
    return finish(tmp_path / "lost", ScriptedTeam([Idea("a", 0.8)]), rules=True, seed=7)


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


def test_a_campaign_is_summed_up_by_level_with_errors_counting_as_one(page, won, lost, tmp_path):
    text = page(campaign_of(tmp_path / "all", {"1/1": won, "1/2": lost, "2/1": "It does not import."})).text
    assert "Level 1 Level 2 All Problems 2 1 3 Geomean against the fastest stock mode 1.73x 1.00x 1.44x" in text
    assert "under 1.03x 2 " in text
    assert "2 to 5x 1 " in text
    assert "Causes of no gain Not clearly faster 1" in text
    assert "1/1 optimized a, b 10 → 3.33 3.00x" in text
    assert "2/1 error It does not import." in text


def test_a_campaign_in_which_nothing_ran_can_be_reported_and_compared(page, won, tmp_path):
    campaign = campaign_of(tmp_path / "all", {"1/1": "It does not import."})
    assert "0 optimized 0 matched 0 fallback 1 error" in page(campaign).text
    assert "No problem is in all of them" in page(campaign, won).text


def test_a_model_that_could_not_be_mapped_says_why(page, lost):
    search_log = read_json(lost.search, SearchLog, "search")
    unmapped = Profile(DispatchMap((), (), {}), "it does not compile")
    write_json(lost.search, replace(search_log, entries=(replace(search_log.entries[0], profile=unmapped),)))
    assert "No calls could be timed one by one: it does not compile" in page(lost).text


def test_one_damaged_problem_does_not_cost_a_campaign_its_report(page, won, tmp_path):
    campaign = campaign_of(tmp_path / "all", {"1/1": won, "1/2": won})
    (campaign.path / "problems" / "1_1" / "search.json").write_text("{")
    text = page(campaign).text
    assert (text.count("missing or damaged"), text.count("Search tree")) == (1, 1)


def test_a_campaign_of_250_problems_with_long_sources_stays_small(tmp_path):
    source = "\n".join(f"    value_{line} = tl.load(pointer + {line} * stride, mask=mask)" for line in range(500))
    ideas = [Rewrite(f"idea {n}", 1.1 + n / 10, kernel="k", source=f"{source} # {n}") for n in range(12)]
    run = finish(tmp_path / "run", ProfiledTeam(ideas), search={"plans": 12})
    campaign = campaign_of(tmp_path / "all", {f"1/{number}": run for number in range(250)})
    write_report([campaign.path], campaign.report)
    assert campaign.report.read_text().count("6 slower or rejected candidates are not shown") == 250
    assert campaign.report.stat().st_size < 5e6


def test_a_comparison_lists_only_the_settings_that_differ(page, won, lost):
    text = page(won, lost).text
    assert "What differs Setting won lost seed 0 7 search.iterations 1 5 Cost" in text
    assert "won 3.00x reference lost 1.00x -66.7%" in text


def test_campaigns_are_compared_on_the_problems_that_they_share(page, won, lost, tmp_path):
    elsewhere = finish(tmp_path / "other", ScriptedTeam([Idea("a", 1.5)], device="GPU B"), text="# edited")
    first = campaign_of(tmp_path / "full" / "bench", {"1/1": won, "1/2": lost})
    text = page(first, campaign_of(tmp_path / "part" / "bench", {"1/1": elsewhere})).text
    assert "full/bench 3.00x reference part/bench 1.50x -50.0%" in text
    for warning in ("1 of 2 problems", "different devices", "The source is not the same in all of them for: 1/1"):
        assert warning in text


def test_an_axis_gives_a_gain_and_the_same_loss_equal_lengths():
    scale = axis([0.5, 2.0, None])
    assert ([scale.at(speedup) for speedup in (0.5, 1, 2)], {0.5, 1, 2} <= set(scale.ticks)) == ([4, 50, 96], True)


def test_the_command_writes_into_one_run_or_beside_several(command, won, lost, tmp_path):
    assert command("won").stdout.strip() == str(won.report)
    assert command("won", "lost").stdout.strip() == str(tmp_path / "report.html")
    assert command("lost", "--out", "pages/lost.html").exit_code == 0
    titles = [Page(path).within("h1") for path in (won.report, Path("report.html"), Path("pages/lost.html"))]
    assert titles == [["net.py"], ["won, lost"], ["net.py"]]


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("result.json", None, "has not finished"),
        ("run.json", None, "holds no run"),
        ("search.json", None, "there is no search.json"),
        ("result.json", ('"outcome"', '"come out"'), "is damaged"),
        ("result.json", ('"speedup": ', '"speedup": -'), "is damaged"),
        ("search.json", ('"parent": "', '"parent": "x'), "has no parent"),
        ("search.json", (f'"format_version": {FORMAT_VERSION}', '"format_version": 99'), "newer KernelOpt"),
    ],
)
def test_an_unfinished_or_damaged_run_is_bad_input(command, won, name, edit, words):
    path = won.path / name
    path.write_text(path.read_text().replace(*edit)) if edit else path.unlink()
    ended = command(won.path)
    assert (ended.exit_code, words in ended.stderr, won.report.exists()) == (2, True, False)


@pytest.mark.parametrize(("out", "words"), [("won", "is a folder"), ("won/run.json/page.html", "Choose another file")])
def test_a_target_that_cannot_be_written_is_bad_input(command, won, out, words):
    ended = command("won", "--out", out)
    assert (ended.exit_code, words in ended.stderr) == (2, True)


@torch.no_grad()
def test_an_edit_for_a_range_is_shown_with_the_names_of_its_sizes():
    verified = Verified(nn.Linear(4, 3).eval(), torch.randn(5, 2, 4), dynamic=[{0: Dim("rows", max=40)}])
    edit = verified.edit("lambda x, shape: x.view(shape)", "view")
    (change,) = changes(Recipe("default"), Recipe("default", (edit,)), [], None, 100)
    assert "size=[size1, 4]" in str(change.lines)
