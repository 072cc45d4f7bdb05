"""A run's search.json as a tree of candidates, cut to what one page has room for."""

from dataclasses import dataclass, field

from kernelopt.errors import InputError
from kernelopt.ir.recipe import Edit
from kernelopt.report.html_diff import Change, changes
from kernelopt.report.html_subjects import Problem, damaged
from kernelopt.search.log import Entry, SearchLog
from kernelopt.search.plan_execution import excuse
from kernelopt.store.files import read_json
from kernelopt.verify.gates import Verdict
from kernelopt.workload.spec import LiveWorkload


@dataclass(frozen=True)
class Extent:
    """How much is shown of each problem."""

    whole: bool  # every candidate in full, or only the delivered one and those that led to it
    candidates: int  # in the tree, beside those
    calls: int
    lines: int  # of one diff


def extent_for(problems: int) -> Extent:
    """250 problems come to some 5 MB."""
    return Extent(True, 10_000, 16, 800) if problems <= 10 else Extent(False, 6, 4, 40)


@dataclass(eq=False)
class Candidate:
    number: int  # in the order tried; 0 for a stock mode
    entry: Entry
    parent: "Candidate | None"
    delivered: bool
    children: list["Candidate"] = field(default_factory=list)
    changes: list[Change] | None = None  # None where there is no room for its details

    @property
    def new_edits(self) -> list[Edit]:
        inherited = {edit.id for edit in self.parent.entry.recipe.edits} if self.parent else set()
        return [edit for edit in self.entry.recipe.edits if edit.id not in inherited]

    @property
    def name(self) -> str:
        return " + ".join(edit.name for edit in self.new_edits) if self.parent else self.entry.recipe.label

    def excuse(self, verdict: Verdict) -> str:
        return excuse(self.new_edits, verdict)

    @property
    def lineage(self) -> list["Candidate"]:
        """Itself first, and its root last."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def failure(self) -> Verdict | None:
        return next(
            (verdict for verdict in (self.entry.verdict, self.entry.final) if verdict and verdict.failed_gate), None
        )


@dataclass(frozen=True)
class Search:
    search_log: SearchLog
    roots: list[Candidate]
    candidates: list[Candidate]  # those in the tree, without the roots
    hidden: int
    delivered: Candidate | None  # None where a stock mode is delivered


def search_of(problem: Problem, extent: Extent, forgiving: bool) -> Search | str:
    """With `forgiving`, the reason why it cannot be read: one problem's files must not cost a campaign its report."""
    try:
        return _read(problem, extent)
    except InputError:
        if forgiving:
            return "This problem's search.json or run.json is missing or damaged, so its search is not shown."
        raise


def _read(problem: Problem, extent: Extent) -> Search:
    search_log = read_json(problem.run.search, SearchLog, "search record")
    workload = problem.run.read_request().workload
    original = "" if isinstance(workload, LiveWorkload) else next(iter(workload.source.texts.values()), "")
    nodes: dict[str, Candidate] = {}
    tried: list[Candidate] = []
    for entry in search_log.entries:
        if entry.parent is not None and entry.parent not in nodes:
            raise damaged(problem.run.search, f"candidate {entry.id} has no parent")
        parent = None if entry.parent is None else nodes[entry.parent]
        nodes[entry.id] = Candidate(len(tried) + 1 if parent else 0, entry, parent, entry.id == search_log.delivered)
        tried += [nodes[entry.id]] if parent else []
    if not nodes:
        raise damaged(problem.run.search, "it has no entries")
    delivered = next((node for node in tried if node.delivered), None)
    lineage = delivered.lineage if delivered else []
    fastest = sorted(tried, key=lambda node: -(node.entry.speedup or 0))[: extent.candidates]
    kept = {ancestor for node in (*lineage, *fastest) for ancestor in node.lineage}
    shown = [node for node in tried if node in kept]
    for node in shown:
        assert node.parent
        node.parent.children.append(node)
        if extent.whole or node in lineage:
            maps = [older.entry.profile.dispatch for older in node.parent.lineage if older.entry.profile]
            node.changes = changes(node.parent.entry.recipe, node.entry.recipe, maps, original, extent.lines)
    return Search(
        search_log, [node for node in nodes.values() if not node.parent], shown, len(tried) - len(shown), delivered
    )
