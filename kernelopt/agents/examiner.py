"""Which recipes go through which gates, and what their verdicts mean for the tree."""

import structlog
from msgspec.structs import replace

from kernelopt.agents.pursuit import announce
from kernelopt.agents.steps import OutOfBudget, Steps
from kernelopt.recipe import Recipe
from kernelopt.rules import cuda_graph
from kernelopt.search.tree import Node, Tree
from kernelopt.verify.gates import Verdict
from kernelopt.verify.speed import MARGIN

log = structlog.get_logger()
FINALISTS = 3


class Examiner:
    def __init__(self, steps: Steps, tree: Tree) -> None:
        self.steps, self.tree = steps, tree
        self.verdicts: dict[str, Verdict] = {}
        self.finals: list[tuple[Recipe, Verdict]] = []

    def record(self, parent: Node, recipe: Recipe, verdict: Verdict) -> Node:
        self.verdicts[recipe.id] = verdict
        if verdict.failed_gate or not verdict.speed:
            return self.tree.add(Node(recipe, parent))
        return self.tree.add(Node(recipe, parent, verdict.speed.speedup, verdict.speed.interval[0]))

    async def attempt(self, parent: Node, recipe: Recipe) -> Node:
        verdict = await self.steps.examine(recipe, "search", None)
        announce("candidate", recipe, verdict)
        return self.record(parent, recipe, verdict)

    async def vet_leader(self, bar: float) -> None:
        """Gate 3, for the one candidate that would become the new best, and for the next if that fails."""
        while (node := self.tree.best()).score > bar and not (timed := self.verdicts[node.recipe.id]).model_checked:
            checked = await self.steps.examine(node.recipe, "none", 0.0)
            seconds = timed.device_seconds + checked.device_seconds
            self.verdicts[node.recipe.id] = replace(checked, speed=timed.speed, device_seconds=seconds)
            if checked.failed_gate:
                announce("candidate", node.recipe, checked)
                node.speedup = None

    async def verify_finalists(self) -> None:
        """All four gates again in fresh workers, so that picking the best does not inflate its figure."""
        gates = self.steps.settings.gates
        await self.steps.team.abandon()
        worth_it = 1 / MARGIN if gates.performance else 0.0
        waiting = self.tree.finalists()[:FINALISTS]
        while waiting:
            if (node := waiting.pop(0)).score < worth_it:
                continue
            log.info("verifying", recipe=node.recipe.label)
            verdict = await self.steps.examine(node.recipe, "final", 0.0)
            announce("final", node.recipe, verdict)
            self.finals.append((node.recipe, verdict))
            if verdict.speed and not verdict.failed_gate:
                if not gates.performance:
                    break
                if verdict.speed.wins_by(gates.least_speedup):
                    # The outside clock can cut a gain to below a runner-up's, as when the host is the limit.
                    worth_it = max(worth_it, MARGIN * verdict.speed.speedup)
                elif verdict.speed.passes:
                    worth_it = max(worth_it, gates.least_speedup)
                if verdict.speed.is_by_outside_clock:
                    waiting[:0] = await self._under_cuda_graph(node)

    async def _under_cuda_graph(self, node: Node) -> list[Node]:
        """The search's CUDA events can miss that the host is the limit, so this may not have been tried."""
        if not (self.steps.settings.rules and self.steps.setup.workload.language == "torch"):
            return []
        recipe = node.recipe.extended(cuda_graph.EDIT)
        if not cuda_graph.could_help(node.recipe, self.steps.setup.hardware) or recipe.id in self.tree.nodes:
            return []
        try:
            return [await self.attempt(node, recipe)]
        except OutOfBudget:
            return []
