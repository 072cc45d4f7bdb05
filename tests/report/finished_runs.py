import asyncio
import shutil
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

from msgspec.structs import replace
from structlog.testing import capture_logs

from kernelopt.agents.profiler import Profile
from kernelopt.config import resolve
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.recipe import KernelEdit
from kernelopt.measure import ncu
from kernelopt.report.summary import Row, summarize
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.campaign import CampaignDirectory, CampaignRequest
from kernelopt.store.files import write_json
from kernelopt.store.run import RunDirectory, RunRequest
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.discovery import Listing
from kernelopt.workload.spec import FileWorkload, SourceFile
from tests.search.scripted_team import Idea, ScriptedTeam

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
