"""The edits that memory keeps: offering those of earlier runs to a search, and keeping its own for later ones."""

import asyncio
import datetime
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import structlog
from msgspec.structs import replace

from kernelopt.agents.planning_context import PlanningContext
from kernelopt.errors import InputError
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.plan import Direction, Plan
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import Edit, GraphEdit, KernelEdit, Recipe
from kernelopt.ir.resizing import Resizer
from kernelopt.record import digest
from kernelopt.search.learning import op_kinds
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.tree import Node, Tree
from kernelopt.settings import Gates
from kernelopt.store import kept_edits
from kernelopt.store.experience import are_alike, warn_of_memory
from kernelopt.store.kept_edits import KeptEdit
from kernelopt.store.memory_files import memory_folder
from kernelopt.store.run import PROBLEMS
from kernelopt.verify import static
from kernelopt.verify.gates import Verdict

log = structlog.get_logger()
Code = GraphEdit | KernelEdit
_MOST_RECALLED = 32  # they go into the snapshot, which is written after every step


class RememberedEdits:
    def __init__(self, steps: StoredSteps, tree: Tree) -> None:
        self.steps, self.tree = steps, tree
        self.origins: dict[str, Provenance] = {}  # of the edits that were offered, by their ids in this run
        self._folder = memory_folder(steps.settings) if steps.workload.language == "torch" else None
        self._recalled: tuple[KeptEdit, ...] | None = None
        self._offered: set[tuple[str, str]] = set()  # each kept edit's id, with each region that it was offered for
        self._written: dict[str, tuple[Node, Direction, str]] = {}  # this run's own, with the model that wrote each

    async def recall(self, stock: DispatchMap) -> None:
        """A step of its own, so that a resumed run is not changed by what has been kept or removed since."""
        if (folder := self._folder) and self._recalled is None:
            self._recalled = await self.steps.once(
                "kept edits", tuple[KeptEdit, ...], lambda: asyncio.to_thread(_relevant, folder, stock), budgeted=False
            )

    def plans(self, contexts: Mapping[Node, PlanningContext]) -> list[tuple[Node, Plan]]:
        """Each kept edit on the best recipe that has its region. One that has failed in this run is not tried again."""
        resizers = {node: Resizer(context.profile.dispatch.graphs) for node, context in contexts.items()}
        failed = {self.origins[node.edit.id].id for node in self.tree.nodes.values() if self._is_failure(node)}
        plans: list[tuple[Node, Plan]] = []
        room = self.steps.settings.search.plans
        for kept in self._recalled or ():
            if not room or kept.provenance.id in failed:
                continue
            for node in sorted(contexts, key=self._preference, reverse=True):
                if edits := self._untried(kept, node, contexts[node].profile.dispatch, resizers[node]):
                    plans += [(node, self._offer(kept, edit, contexts[node])) for edit in edits]
                    room -= 1
                    break
        return plans

    def _is_failure(self, node: Node) -> bool:
        return node.speedup is None and node.edit.origin == "memory"

    def _preference(self, node: Node) -> tuple[bool, float]:
        """On a GPU, an edit of eager would run the captured ops one at a time."""
        return node.recipe.mode != "eager" or self.steps.setup.hardware.kind != "cuda", node.score

    def _untried(self, kept: KeptEdit, node: Node, dispatch: DispatchMap, resizer: Resizer) -> list[Code]:
        if any(getattr(edit, "source", None) == kept.edit.source for edit in node.recipe.edits):
            return []
        return [
            edit
            for edit in _fitted(kept.edit, dispatch, resizer)
            if not self._offered.issuperset((kept.provenance.id, region) for region in _regions(edit))
            and edit.id not in self.origins
            and not self.tree.equal_to(node.recipe.extended(edit))
            and not static.objection(edit, self.steps.settings.vendor)
        ]

    def _offer(self, kept: KeptEdit, edit: Code, context: PlanningContext) -> Plan:
        origin, graphs = kept.provenance, context.profile.dispatch.graphs
        self.origins[edit.id] = origin
        self._offered |= {(origin.id, region) for region in _regions(edit)}
        target = (
            tuple(name for site in edit.sites_in(*graphs) for name in site.ops)
            if isinstance(edit, GraphEdit)
            else edit.kernels
        )
        evidence = f"memory holds an edit for this region, {origin}. That run measured {origin.speedup:.2f}x."
        recipe = context.recipe.extended(edit).id
        return Plan(edit.name, "memory", kept.direction, target, evidence, origin.speedup, recipe, edit=edit)

    def note(self, node: Node, edit: Edit, direction: Direction, llm: str) -> None:
        """An LLM has written the edit that `node` adds."""
        self._written.setdefault(edit.id, (node, direction, llm))

    def keep(self, finals: Sequence[tuple[Recipe, Verdict]], delivered: Recipe, stock: DispatchMap) -> None:
        """The LLM's edits that are delivered, and those that gained and then passed a runner-up's final verdict."""
        if not self._folder or self.steps.settings.gates != Gates():
            return
        for recipe, verdict in sorted(finals, key=lambda final: final[0].id != delivered.id):
            if verdict.failed_gate or not verdict.speed or not verdict.speed.passes:
                continue
            for edit in recipe.edits:
                if isinstance(edit, Code) and edit.id in self._written:
                    node = self._written[edit.id][0]
                    if recipe.id == delivered.id or (node.parent and node.gains_on(node.parent)):
                        self._keep(self._folder, edit, verdict.speed.speedup, stock)

    def _keep(self, folder: Path, edit: Code, speedup: float, stock: DispatchMap) -> None:
        """The snapshot notes it, so that resuming does not bring back an edit that the user has removed."""
        snapshot, (_, direction, llm) = self.steps.snapshot, self._written[edit.id]
        if snapshot.holds(step := f"kept/{edit.id}"):
            return
        run, setup = snapshot.path.parent, self.steps.setup
        origin = Provenance(
            id=edit.id,
            run=f"{run.parents[1].name}/{PROBLEMS}/{run.name}" if run.parent.name == PROBLEMS else run.name,
            problem=setup.workload.name,
            provider=setup.settings.llm.provider,
            llm=llm,
            device=setup.hardware.name,
            date=datetime.date.today().isoformat(),
            speedup=speedup,
        )
        builds_on = () if any(_fitted(edit, stock, Resizer(stock.graphs))) else tuple(sorted(op_kinds(stock)))
        try:
            kept_edits.keep(folder, KeptEdit(edit, direction, origin, str(run), builds_on))
        except InputError as error:
            warn_of_memory(str(error))
        else:
            snapshot.put(f"memory/{step}", True)
            log.info("edit_kept", name=edit.name, id=edit.id)


def _relevant(folder: Path, stock: DispatchMap) -> tuple[KeptEdit, ...]:
    """Those that match the stock model, and then those that may once other edits have changed it."""
    everything, resizer = kept_edits.read(folder, warn_of_memory).values(), Resizer(stock.graphs)
    matching = [kept for kept in everything if any(_fitted(kept.edit, stock, resizer))]
    later = [kept for kept in everything if kept.builds_on and are_alike(kept.builds_on, op_kinds(stock))]
    return tuple([*matching, *(kept for kept in later if kept not in matching)][:_MOST_RECALLED])


def _fitted(edit: Code, dispatch: DispatchMap, resizer: Resizer) -> Iterator[Code]:
    """The edit for every region that is like its own, and then, if that is fewer, for those of its own sizes.

    So code that assumes its sizes can still serve where they recur.
    """
    edit = replace(edit, origin="memory")
    if isinstance(edit, KernelEdit):
        yield from [edit] * _has_calls(edit, dispatch)
    elif resized := resizer.resized(edit.patterns):
        yield replace(edit, patterns=resized)
        if 0 < len(unchanged := resizer.unchanged(edit.patterns)) < len(resized):
            yield replace(edit, patterns=unchanged)


def _has_calls(edit: KernelEdit, dispatch: DispatchMap) -> bool:
    """A kernel's hash covers its sizes, so a kernel edit matches only the very same."""
    if edit.recurrent_calls:
        return {call.name for call in dispatch.recurrent_calls}.issuperset(edit.recurrent_calls)
    kernels = tuple(call.kernel for call in dispatch.calls)
    return any(kernels[start : start + len(edit.kernels)] == edit.kernels for start in range(len(kernels)))


def _regions(edit: Code) -> list[str]:
    return [digest(part) for part in (edit.patterns if isinstance(edit, GraphEdit) else [edit.kernels])]
