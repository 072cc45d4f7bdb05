"""The Coordinator: one problem's search, from its baselines to a verified result."""

from typing import Literal

import structlog

from kernelopt.agents.conclusion import Findings, conclude
from kernelopt.agents.executor import Execution
from kernelopt.agents.situation import Situation
from kernelopt.agents.steps import OutOfBudget, Steps
from kernelopt.agents.summarizer import Attempt
from kernelopt.recipe import Recipe
from kernelopt.result import Result
from kernelopt.search import beam, meltdown, memory
from kernelopt.search.memory import Lesson
from kernelopt.search.plan import Direction, Plan
from kernelopt.search.tree import Node, Tree
from kernelopt.verify.client import together
from kernelopt.verify.gates import Verdict
from kernelopt.verify.speed import MARGIN

log = structlog.get_logger()
Stop = Literal["iterations", "no gain", "no plans", "roofline", "budget"]
PATIENCE = 2  # iterations without a gain
FINALISTS = 3


class Coordinator:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.team, self.settings = steps, steps.team, steps.settings
        self.tree = Tree()
        self.verdicts: dict[str, Verdict] = {}
        self.directions: list[Direction] = []
        self.lessons: tuple[Lesson, ...] = ()
        self.out_of_budget = False

    async def optimize(self) -> tuple[Result, Recipe]:
        await self.steps.begin()
        await self.steps.survey()
        root = self._plant()
        stop = await self._search()
        log.info("search_ended", why=stop, tried=len(self.verdicts))
        await self.team.abandon()
        finals = await self._finals()
        profile, analysis = await self.steps.study(root.recipe, self._ms(root), counters=False, budgeted=False)
        searched = [(self.tree.nodes[key].recipe, verdict) for key, verdict in self.verdicts.items()]
        return conclude(self.steps, Findings(searched, finals, profile, analysis, stop == "budget"))

    def _plant(self) -> Node:
        """The default mode compiles soonest, so a faster mode is a second root only if clearly faster."""
        ms, best = self.steps.baselines.ms, self.steps.baselines.best
        modes = [best] if "default" not in ms or ms["default"] > MARGIN * ms[best] else []
        modes += ["default"] if "default" in ms else []
        roots = [self.tree.add(Node(Recipe(mode), None, ms[best] / ms[mode])) for mode in modes]
        return roots[0]

    def _ms(self, node: Node) -> float:
        return self.steps.baselines.ms[self.steps.baselines.best] / node.score

    async def _search(self) -> Stop:
        stalled = 0
        for iteration in range(1, self.settings.search.iterations + 1):
            best = self.tree.best()
            log.info("iteration", number=iteration, best=best.score)
            try:
                situations = await self._study(beam.select(self.tree, self.settings.search.beam))
                if best in situations and situations[best].analysis.at_roofline:
                    return "roofline"
                plans = await self._plan(situations, best)
            except OutOfBudget:
                return "budget"
            if not plans and not situations[next(iter(situations))].barred:
                return "no plans"
            self.directions += [plan.direction for _, plan in plans]
            await self._grow(plans, situations, max(best.score, 1.0))
            if self.out_of_budget:
                return "budget"
            stalled = 0 if self.tree.best().gains_on(best) else stalled + 1
            if stalled == PATIENCE:
                return "no gain"
        return "iterations"

    async def _study(self, nodes: list[Node]) -> dict[Node, Situation]:
        if barred := meltdown.barred(self.directions):
            log.info("meltdown", barred=barred)
            self.directions.clear()  # a bar lasts one iteration
        studies = await together(*(self.steps.study(node.recipe, self._ms(node), counters=False) for node in nodes))
        return {
            node: Situation(self.steps.setup, node.recipe, self._ms(node), profile, analysis, self.lessons, barred)
            for node, (profile, analysis) in zip(nodes, studies, strict=True)
        }

    async def _plan(self, situations: dict[Node, Situation], best: Node) -> list[tuple[Node, Plan]]:
        """The most promising plans over the whole beam, of those that could give a new best."""
        offers = await together(*map(self.team.plan, situations.values()))
        fresh = {
            plan.recipe: (node, plan)
            for node, plans in reversed(list(zip(situations, offers, strict=True)))
            for plan in plans
            if plan.recipe not in self.tree.nodes and node.score * plan.predicted_gain > best.score
        }
        chosen = sorted(fresh.values(), key=lambda pair: -pair[0].score * pair[1].predicted_gain)[
            : self.settings.search.plans
        ]
        for node, plan in chosen:
            node.expansions += 1
            log.info("plan", name=plan.name, on=node.recipe.label, direction=plan.direction, evidence=plan.evidence)
        return chosen

    async def _grow(self, plans: list[tuple[Node, Plan]], situations: dict[Node, Situation], bar: float) -> None:
        """Results join the tree in the order of their plans, so that a resumed run decides alike."""
        tries = await together(*(self._pursue(situations[node], plan, bar) for node, plan in plans))
        attempts = []
        for (parent, plan), tried in zip(plans, tries, strict=True):
            if tried is None:
                continue
            execution, verdict = tried
            gain = None
            if execution.edit and verdict:
                child = self._record(parent, parent.recipe.extended(execution.edit), verdict)
                gain = child.speedup and child.speedup / parent.score
            if memory.is_instructive(gain):
                attempts.append(Attempt(plan, execution.edit, gain, verdict.reason if verdict else execution.problem))
        self.lessons = memory.retain([*self.lessons, *await together(*map(self.team.summarize, attempts))])
        if combination := self.tree.combination():
            parent, recipe = combination
            if verdict := await self._examine(recipe, max(parent.score, 1.0)):
                self._record(parent, recipe, verdict)

    async def _pursue(self, situation: Situation, plan: Plan, bar: float) -> tuple[Execution, Verdict | None] | None:
        """None where the budget ran out first."""
        execution = await self.team.execute(situation, plan)
        if execution.edit is None:
            return execution, None
        verdict = await self._examine(situation.recipe.extended(execution.edit), bar)
        return (execution, verdict) if verdict else None

    async def _examine(self, recipe: Recipe, bar: float) -> Verdict | None:
        try:
            verdict = await self.steps.examine(recipe, "search", bar)
        except OutOfBudget:
            self.out_of_budget = True
            return None
        _announce("candidate", recipe, verdict)
        return verdict

    def _record(self, parent: Node, recipe: Recipe, verdict: Verdict) -> Node:
        self.verdicts[recipe.id] = verdict
        if verdict.failed_gate or not verdict.speed:
            return self.tree.add(Node(recipe, parent))
        return self.tree.add(Node(recipe, parent, verdict.speed.speedup, verdict.speed.interval[0]))

    async def _finals(self) -> list[tuple[Recipe, Verdict]]:
        """All four gates again in fresh workers, so that picking the best does not inflate its figure."""
        finals: list[tuple[Recipe, Verdict]] = []
        for node in self.tree.finalists()[:FINALISTS]:
            passed = any(not verdict.failed_gate and verdict.speed and verdict.speed.passes for _, verdict in finals)
            if node.score < (MARGIN if passed else 1 / MARGIN):
                break
            log.info("verifying", recipe=node.recipe.label)
            verdict = await self.steps.examine(node.recipe, "final", 0.0)
            _announce("final", node.recipe, verdict)
            finals.append((node.recipe, verdict))
            if not verdict.failed_gate and verdict.speed and verdict.speed.wins:
                break
        return finals


def _announce(event: str, recipe: Recipe, verdict: Verdict) -> None:
    speedup = verdict.speed.speedup if verdict.speed else None
    log.info(
        event,
        recipe=recipe.label,
        id=recipe.id,
        speedup=speedup,
        failed_gate=verdict.failed_gate,
        reason=verdict.reason,
    )
