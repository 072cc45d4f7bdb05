"""Which recipes go through which gates, and what their verdicts mean for the tree."""

import contextlib
import math
from collections.abc import Callable, Sequence
from itertools import islice

import structlog
from msgspec.structs import replace

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.graph import Graph
from kernelopt.ir.recipe import Edit, Recipe
from kernelopt.measure.speed import MARGIN, Speed
from kernelopt.rules.settings import cuda_graph
from kernelopt.search.plan_execution import announce, may_take_cuda_graph
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.time_budget import OutOfBudget
from kernelopt.search.tree import Node, Tree
from kernelopt.verify.gates import Verdict
from kernelopt.waiting import settled

log = structlog.get_logger()
FINALISTS = 3
_UNSTEADY_WIDTH = MARGIN**2  # the margin, each way
_HOST_MS_A_CALL, _HOST_MS_AN_OP = 0.5, 0.05  # several times what a busy host takes


class Gating:
    """Sends the leader and the finalists through the remaining gates, and records verdicts in the tree."""

    def __init__(self, steps: StoredSteps, tree: Tree) -> None:
        self.steps, self.tree = steps, tree
        self.verdicts: dict[str, Verdict] = {}
        self.finals: list[tuple[Recipe, Verdict]] = []
        self.graphs: Sequence[Graph] = ()  # the stock model's, unfolded where that was done

    def record(self, parent: Node, recipe: Recipe, verdict: Verdict) -> Node:
        self.verdicts.setdefault(recipe.id, verdict)  # an earlier one may hold gate 3's finding
        if verdict.failed_gate or not verdict.speed:
            return self.tree.add(Node(recipe, parent))
        return self.tree.add(Node(recipe, parent, verdict.speed.speedup, verdict.speed.interval[0]))

    async def _attempt(self, parent: Node, recipe: Recipe) -> Node:
        verdict = await self.steps.examine(recipe, "search", None)
        announce("candidate", recipe, verdict)
        return self.record(parent, recipe, verdict)

    async def combine(self, allowed: Callable[[Recipe], bool]) -> None:
        for combination in self.tree.combinations(allowed, self.graphs):
            await self._attempt(*combination)

    async def replay_if_host_bound(self, node: Node, before: DispatchMap) -> None:
        """Tries a rule's edit that gained nothing as a CUDA graph, if its kernels alone would give a new best.

        `before` has its parent's calls. An edit that gained is profiled, and then offered a graph by that rule.
        """
        parent, speed, setup = node.parent, self.verdicts[node.recipe.id].speed, self.steps.setup
        if not (parent and speed and 0 < node.score <= MARGIN * parent.score) or setup.facts.interface.dimensions:
            return
        if node.recipe.wants_cuda_graph or not may_take_cuda_graph(setup, node.recipe):
            return
        recipe = parent.recipe.extended(cuda_graph.EDIT).extended(node.edit)
        if self.tree.equal_to(recipe) or not _is_short(speed, len(before.calls)):
            return
        to_beat = min(cuda_graph.busy_ms(before), speed.baseline_ms / self.tree.best().score) / MARGIN
        busy = cuda_graph.busy_ms(await self.steps.calls_of(node.recipe))
        if 0 < busy < min(cuda_graph.MOSTLY_BUSY * speed.ms, to_beat):
            await self._attempt(parent, recipe)

    def store_leaders(self) -> None:
        """A run that resumes under lower limits may not come to them again, and must not lose them."""
        own = [(node.score, node.recipe) for node in self.tree.finalists() if node.score > 1]
        earlier = [each for each in self.steps.leaders() if each[1].id not in self.tree.nodes]
        self.steps.store_leaders(tuple(sorted([*own, *earlier], key=lambda each: -each[0])[:FINALISTS]))

    async def restore_leaders(self, root: Node, allowed: Callable[[Edit], bool]) -> None:
        for _, recipe in self.steps.leaders():
            if recipe.id not in self.tree.nodes and all(map(allowed, recipe.edits)):
                with contextlib.suppress(OutOfBudget):
                    await self._attempt(root, recipe)

    async def leader_holds(self) -> bool:
        """Whether the best recipe passes gates 1 to 3 of its final verdict, which `verify_finalists` then reuses."""
        if (node := self.tree.best()).score <= 1 or not node.recipe.edits:
            return True
        log.info("verifying", recipe=node.recipe.label)
        final = await self.steps.examine(node.recipe, "final", 0.0)
        if not final.failed_gate or final.our_fault:
            return True
        self.verdicts[node.recipe.id] = replace(final, speed=self.verdicts[node.recipe.id].speed)
        announce("candidate", node.recipe, final)
        node.speedup = None
        return False

    async def settle_leader(self, bar: float, allowed: Callable[[Recipe], bool]) -> None:
        """Combine the wins, and put the one candidate that would become the new best through gate 3.

        If it fails, any unchecked edit may be at fault, so all that beat the old best are checked, and combined anew.
        """
        while True:
            await self.combine(allowed)
            unchecked = [node for node in self.tree.viable() if node.score > bar and not self._is_checked(node)]
            if (leader := self.tree.best()) not in unchecked or await self._check(leader):
                return
            await settled(*(self._check(node) for node in unchecked if node is not leader))

    def _is_checked(self, node: Node) -> bool:
        return self.verdicts[node.recipe.id].model_checked

    async def _check(self, node: Node) -> bool:
        timed, checked = self.verdicts[node.recipe.id], await self.steps.examine(node.recipe, "none", 0.0)
        seconds = timed.device_seconds + checked.device_seconds
        self.verdicts[node.recipe.id] = replace(checked, speed=timed.speed, device_seconds=seconds)
        if checked.failed_gate:
            announce("candidate", node.recipe, checked)
            node.speedup = None
        return not checked.failed_gate

    async def verify_finalists(self) -> None:
        """All four gates again in fresh workers, so that picking the best does not inflate its figure."""
        await self.steps.team.abandon()
        await self._hold_finals()
        if await self.steps.correct_survey([*self.verdicts.values(), *(verdict for _, verdict in self.finals)]):
            self.finals = [(recipe, verdict) for recipe, verdict in self.finals if verdict.failed_gate]
            await self._hold_finals()

    async def _hold_finals(self) -> None:
        gates = self.steps.settings.gates
        worth_it, longest_ms = 1 / MARGIN if gates.performance else 0.0, math.inf
        ranked = [node for node in self.tree.finalists() if not self._has_final(node)]
        waiting, reserves = ranked[:FINALISTS], iter(ranked[FINALISTS:])
        while waiting:
            node = waiting.pop(0)
            if node.score < worth_it or self._has_final(node) or self._searched_ms(node) > longest_ms:
                continue
            if self._has_passed_final() and not self.steps.admits_runner_up(node.recipe):
                continue
            log.info("verifying", recipe=node.recipe.label)
            verdict = await self.steps.examine(node.recipe, "final", 0.0)
            announce("final", node.recipe, verdict)
            self.finals.append((node.recipe, verdict))
            if verdict.failed_gate and not verdict.our_fault and not self._is_checked(node):
                waiting += islice(reserves, 1)  # it was never a true finalist, as when a budget cut the checks short
            if verdict.speed and not verdict.failed_gate:
                if not gates.performance:
                    break
                if verdict.speed.wins_by(gates.least_speedup):
                    # The outside clock can cut a gain to below a runner-up's, as when the host is the limit.
                    worth_it = max(worth_it, MARGIN * verdict.speed.speedup)
                    # A baseline that has run faster since cuts every runner-up's gain alike.
                    longest_ms = min(longest_ms, verdict.speed.ms / MARGIN)
                elif verdict.speed.passes:
                    worth_it = max(worth_it, gates.least_speedup)
                if verdict.speed.is_by_outside_clock and node.recipe.wants_cuda_graph:
                    waiting = [other for other in waiting if other.recipe.wants_cuda_graph]  # the rest launch more
                elif verdict.speed.is_by_outside_clock or self._may_wait_for_host(verdict.speed):
                    waiting[:0] = await self._under_cuda_graph(node)

    def _searched_ms(self, node: Node) -> float:
        speed = self.verdicts[node.recipe.id].speed
        return speed.ms if speed else 0.0

    def _may_wait_for_host(self, speed: Speed) -> bool:
        """Whether its rounds disagree, in a call that is short for its ops. Without a graph their number is unknown."""
        ops = sum(len(graph.ops) for graph in self.graphs)
        return speed.width > _UNSTEADY_WIDTH and (not ops or _is_short(speed, ops))

    def _has_passed_final(self) -> bool:
        return any(not verdict.failed_gate and verdict.speed and verdict.speed.passes for _, verdict in self.finals)

    def _has_final(self, node: Node) -> bool:
        return any(recipe.id == node.recipe.id for recipe, _ in self.finals)

    async def _under_cuda_graph(self, node: Node) -> list[Node]:
        """The search can miss that the host is the limit, or that it is so only in its slower moments."""
        recipe = node.recipe.extended(cuda_graph.EDIT)
        if not may_take_cuda_graph(self.steps.setup, node.recipe):
            return []
        try:
            return [self.tree.equal_to(recipe) or await self._attempt(node, recipe)]
        except OutOfBudget:
            return []


def _is_short(speed: Speed, ops: int) -> bool:
    """Whether a host could take as long to launch so many."""
    return speed.ms < _HOST_MS_A_CALL + ops * _HOST_MS_AN_OP
