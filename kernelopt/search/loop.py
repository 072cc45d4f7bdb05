"""The Coordinator: one problem's search, from its baselines to a verified result."""

from collections import Counter
from itertools import cycle, islice
from typing import Literal

import structlog
from msgspec.structs import replace

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.agents.summarizer import Attempt
from kernelopt.ir.plan import Direction, Plan
from kernelopt.ir.recipe import Edit, KernelEdit, Recipe, overlap
from kernelopt.llm.exchange import OUT_OF_MONEY
from kernelopt.measure.speed import MARGIN
from kernelopt.result import Result
from kernelopt.rules.settings.idle_settings import has_idle_setting
from kernelopt.search import beam, meltdown
from kernelopt.search.gating import Gating
from kernelopt.search.learning import Learning
from kernelopt.search.log import Entry, SearchLog
from kernelopt.search.outcome import Findings, conclude
from kernelopt.search.plan_execution import Try, execute_plan, kept
from kernelopt.search.remembered_edits import RememberedEdits
from kernelopt.search.removed_kernels import RemovedKernels
from kernelopt.search.rivalry import FAR_BEHIND, combined, joint_promise, varied
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.time_budget import OutOfBudget
from kernelopt.search.tree import Node, Tree
from kernelopt.verify.gates import Verdict, why_unverifiable
from kernelopt.waiting import settled

log = structlog.get_logger()
Stop = Literal["iterations", "no gain", "no plans", "roofline", "budget", "unverifiable"]
Contexts = dict[Node, PlanningContext]
Plans = list[tuple[Node, Plan]]
Offers = dict[Node, tuple[Plan, ...]]
PATIENCE = 2  # iterations without a gain


class Coordinator:
    search_log: SearchLog  # once the search is done

    def __init__(self, steps: StoredSteps) -> None:
        self.steps, self.team, self.settings = steps, steps.team, steps.settings
        self.tree = Tree()
        self.learning = Learning(steps)
        self.remembered = RememberedEdits(steps, self.tree)
        self.gating = Gating(steps, self.tree)
        self.removed = RemovedKernels(steps, self.tree)
        self.contracts: dict[str, str] = {}
        self.plans: dict[Node, Plan] = {}
        self.studies: dict[Node, tuple[Profile, Analysis]] = {}
        self.directions: list[Direction] = []
        self.refused: set[object] = set()  # recipes and targets; what a model refused is not put to it again
        self.out_of_money = False
        self.trusting = not self.settings.llm.is_on  # that the edits will pass gate 3

    async def optimize(self) -> tuple[Result, Recipe]:
        await self.steps.begin()
        await settled(self._profile_stock(), self.steps.survey())
        root = self._plant()
        try:
            stop: Stop = "unverifiable" if why_unverifiable(self.steps.setup) else await self._search_and_check()
        except OutOfBudget:
            stop = "budget"
        log.info("search_ended", why=stop, tried=len(self.gating.verdicts))
        await self.gating.restore_leaders(root, self._may_deliver)
        await settled(self.learning.conclude(), self.gating.verify_finalists())
        profile, analysis = await self._profile(root, counters=False, budgeted=False)
        searched = [(self.tree.nodes[key].recipe, verdict) for key, verdict in self.gating.verdicts.items()]
        out_of_budget = stop == "budget" or self.out_of_money
        findings = Findings(searched, self.gating.finals, profile, analysis, out_of_budget, self.remembered.origins)
        if (delivered := conclude(self.steps, findings)[1]).edits:
            await self._profile(self.tree.nodes[delivered.id], counters=False, budgeted=False)
        self.remembered.keep(self.gating.finals, delivered, profile.dispatch)
        self.search_log = self._search_log(
            {recipe.id: verdict for recipe, verdict in self.gating.finals}, delivered, stop
        )
        return conclude(self.steps, findings)

    def _may_deliver(self, edit: Edit) -> bool:
        """Under the present settings, an edit from an earlier part of the run."""
        return {"llm": self.settings.llm.is_on, "memory": edit.id in self.remembered.origins}.get(edit.origin, True)

    async def _profile_stock(self) -> None:
        """Beside a GPU the host has cores to spare, and can compile for the first profile and the survey at once."""
        if self.steps.setup.hardware.kind == "cuda":
            await self.steps.study(Recipe("default"), None, self.settings.llm.is_on, budgeted=False)

    async def _profile(self, node: Node, counters: bool, budgeted: bool = True) -> tuple[Profile, Analysis]:
        self.studies[node] = await self.steps.study(node.recipe, self._ms(node), counters, budgeted)
        if node.unfolds or not (node.recipe.edits or self.tree.unfolded):
            self.gating.graphs = self.studies[node][0].dispatch.graphs
        return self.studies[node]

    def _search_log(self, finals: dict[str, Verdict], delivered: Recipe, stop: Stop) -> SearchLog:
        entries = []
        for key, node in self.tree.nodes.items():
            parent, verdicts = (
                node.parent.recipe.id if node.parent else None,
                (self.gating.verdicts.get(key), finals.get(key)),
            )
            entries.append(
                Entry(
                    key,
                    parent,
                    node.recipe,
                    node.speedup,
                    self.plans.get(node),
                    *verdicts,
                    *self.studies.get(node, (None, None)),
                )
            )
        return SearchLog(tuple(entries), delivered.id, stop, self.learning.lessons)

    def _plant(self) -> Node:
        """The default mode compiles soonest, so a faster mode is a second root only if clearly faster."""
        ms, best = self.steps.baselines.ms, self.steps.baselines.best
        modes = [best] if "default" not in ms or ms["default"] > MARGIN * ms[best] else []
        modes += ["default"] if "default" in ms else []
        roots = [self.tree.add(Node(Recipe(mode), None, ms[best] / ms[mode])) for mode in modes]
        return roots[0]

    def _ms(self, node: Node) -> float:
        return self.steps.baselines.ms[self.steps.baselines.best] / node.score

    async def _search_and_check(self) -> Stop:
        """Rules' edits seldom fail gate 3, so it first runs in the best one's final verdict.

        If it fails there, the search starts again from what passes, and checks each iteration's leader.
        """
        stop = await self._search()
        if self.trusting and not await self.gating.leader_holds():
            self.trusting = False
            await self.gating.settle_leader(1.0, self._makes_sense)
            stop = await self._search()
        return stop

    async def _search(self) -> Stop:
        stalled = 0
        for iteration in range(1, self.settings.search.iterations + 1):
            best = self.tree.best()
            self.steps.budget.begin_iteration(iteration)
            log.info("iteration", number=iteration, best=best.score)
            contexts = await self._study(self._beam(), iteration)
            if best in contexts and contexts[best].analysis.at_roofline:
                return "roofline"
            offers = await self._offers(contexts)
            if unfolded := await self._unfold(contexts, offers):
                contexts = await self._study([*dict.fromkeys([*self._beam(), unfolded])], iteration)
                offers, best = await self._offers(contexts), self.tree.best()
            by_rules = self._rule_plans(contexts, offers, best)
            plans = by_rules + self.remembered.plans(contexts) + await self._llm_plans(contexts)
            log.debug("planning_ended", plans=len(plans))
            if not plans and not next(iter(contexts.values())).barred:
                return "no plans"
            await self._grow(plans, contexts, max(best.score, 1.0))
            stalled = 0 if self.tree.best().gains_on(best) else stalled + 1
            if stalled == PATIENCE:
                return "no gain"
        return "iterations"

    def _beam(self) -> list[Node]:
        """Each costs a profile, and rules would offer a slower variant of an edit what they offer the faster."""
        nodes = beam.select(self.tree, self.settings.search.beam, beam.superseded(self.plans))
        if self.settings.llm.is_on:
            return nodes
        return [node for node in nodes if not any(self._is_slower_variant(node, other) for other in nodes)]

    def _is_slower_variant(self, node: Node, other: Node) -> bool:
        if node.parent is not other.parent or node.score >= other.score or not {node, other} <= self.plans.keys():
            return False
        is_same_idea = isinstance(node.edit, KernelEdit) or self.plans[node].direction == self.plans[other].direction
        return is_same_idea and overlap(node.edit, other.edit)

    async def _study(self, nodes: list[Node], iteration: int) -> Contexts:
        if barred := meltdown.barred(self.directions):
            log.info("meltdown", barred=barred)
            self.directions.clear()  # a bar lasts one iteration
        # Only an LLM reads counters, and only for the recipes that it gets to plan on.
        counted = self.settings.search.plans if self.settings.llm.is_on else 0
        # The last iteration's lessons are written meanwhile, so that neither waits for the other.
        profiles = [self._profile(node, rank < counted) for rank, node in enumerate(nodes)]
        await settled(self.learning.learn(), *profiles)
        studies = [self.studies[node] for node in nodes]
        await self.learning.recall(studies[0][0].dispatch)
        await self.remembered.recall(studies[0][0].dispatch)
        log.debug("planning_began", beam=len(nodes))
        return {
            node: PlanningContext(
                self.steps.setup,
                node.recipe,
                profile.dispatch.ms or 1.0 if self.steps.setup.facts.interface.dimensions else self._ms(node),
                profile,
                analysis,
                self.learning.lessons,
                barred,
                iteration,
                self.learning.history,
                {edit.id: self.contracts[edit.id] for edit in node.recipe.edits if edit.id in self.contracts},
                node.score,
            )
            for node, (profile, analysis) in zip(nodes, studies, strict=True)
        }

    async def _offers(self, contexts: Contexts) -> Offers:
        planned = await settled(*map(self.team.plan, contexts.values())) if self.settings.rules else []
        return dict(zip(contexts, planned, strict=False))

    async def _unfold(self, contexts: Contexts, offers: Offers) -> Node | None:
        """Tries a rule's unfolding, once, on the fastest compiled mode. It takes no iteration, as it gains nothing."""
        found = [(node, plan) for node, plans in offers.items() for plan in plans if plan.direction == "unfolding"]
        if not found or any(node.unfolds for node in self.tree.nodes.values()):
            return None
        chosen = max(found, key=lambda offer: (offer[0].recipe.mode != "eager", offer[0].score))
        await self._grow([chosen], contexts, max(self.tree.best().score, 1.0))
        return self.tree.unfolded

    def _rule_plans(self, contexts: Contexts, offers: Offers, best: Node) -> Plans:
        """The most promising over the whole beam, of those that could give a new best, and not all for one region."""
        offers = {node: _worth_trying(node, offers) for node in offers}
        scores = {node: _standing(node, plans, contexts[node], best) for node, plans in offers.items()}

        def promise(offer: tuple[Node, Plan]) -> float:
            return scores[offer[0]] * offer[1].predicted_gain

        tried = {(plan.name, plan.target) for plan in self.plans.values() if plan.direction != "cuda_graph"}
        promising = [
            offer
            for node, plans in reversed(offers.items())
            for plan in plans
            if promise((node, plan)) > best.score and not self._is_outdone(plan, plans)
            for offer in self._compiled(node, plan, offers)
        ]
        fresh = {
            recipe.effect: (node, plan)
            for node, plan in promising
            if plan.edit
            if not self.tree.equal_to(recipe := node.recipe.extended(plan.edit)) and not self.removed.spoil(recipe)
            # On top of an edit that changed nothing, one that was tried elsewhere would measure the same again.
            if not node.parent or node.score > MARGIN * node.parent.score or (plan.name, plan.target) not in tried
        }

        def are_variants(first: tuple[Node, Plan], second: tuple[Node, Plan]) -> bool:
            graphs, edits = contexts[first[0]].profile.dispatch.graphs, (first[1].edit, second[1].edit)
            # A kernel can still take the layer that algebra leaves.
            if first[1].direction != second[1].direction == "algebra":
                return False
            return bool(edits[0] and edits[1] and not combined(Recipe("default", (edits[0],)), edits[1], graphs))

        return varied([*fresh.values()], promise, are_variants, self.settings.search.plans)

    def _is_outdone(self, plan: Plan, offered: tuple[Plan, ...]) -> bool:
        """In a range, whether it promises far less than a rival that has gained.

        Plans are for a large size and scores for all sizes, so there the best score does not tell.
        """
        if not (self.steps.setup.facts.interface.dimensions and plan.edit):
            return False
        gained = {own.name for node, own in self.plans.items() if node.parent and node.gains_on(node.parent)}
        return any(
            other.name in gained and other.edit and overlap(other.edit, plan.edit)
            for other in offered
            if other.predicted_gain >= FAR_BEHIND * plan.predicted_gain
        )

    def _compiled(self, node: Node, plan: Plan, offers: Offers) -> Plans:
        """On a GPU, a plan that edits eager's graph gives way to the same one on the default mode, if that is offered.

        It would run the captured ops one at a time, which fuses nothing and takes the host longer than eager does.
        """
        default, is_for_gpu = self.tree.nodes.get(Recipe("default").id), self.steps.setup.hardware.kind == "cuda"
        edited = node.recipe.extended(plan.edit) if plan.edit else node.recipe
        if default and is_for_gpu and edited.mode == "eager" and edited.needs_capture:
            return [(default, own) for own in offers.get(default, ()) if own.edit == plan.edit]
        return [(node, plan)]

    async def _llm_plans(self, contexts: Contexts) -> Plans:
        """The iteration's plans are dealt round the beam, with one call for each recipe."""
        if not self.settings.llm.is_on or self.out_of_money:
            return []
        quotas = Counter(
            islice(cycle(node for node in contexts if node not in self.refused), self.settings.search.plans)
        )
        advice = await settled(
            *(self.steps.within_budget(self.team.advise(contexts[node], count)) for node, count in quotas.items())
        )
        self.out_of_money |= any(item.failure in OUT_OF_MONEY for item in advice)
        self.refused |= {node for node, item in zip(quotas, advice, strict=True) if item.failure == "refusal"}
        plans = [(node, plan) for node, item in zip(quotas, advice, strict=True) for plan in item.plans]
        return [(node, plan) for node, plan in plans if (plan.graph, plan.target) not in self.refused]

    async def _grow(self, plans: Plans, contexts: Contexts, bar: float) -> None:
        for node, plan in plans:
            node.expansions += 1
            self.directions += [plan.direction] * (plan.origin != "memory")  # no planner chose it
            log.info("plan", name=plan.name, on=node.recipe.label, direction=plan.direction, evidence=plan.evidence)
        executions: list[tuple[Node, Plan, list[Try]]] = [(node, plan, []) for node, plan in plans]
        try:
            try:
                await settled(
                    *(execute_plan(self.steps, contexts[node], plan, bar, own) for node, plan, own in executions)
                )
            finally:
                # Results join the tree in the order of their plans, so that a resumed run decides alike.
                for execution in executions:
                    self._adopt(*execution)
            for node, plan, own in executions:
                if plan.origin == "rule" and own and (recipe := own[-1].recipe):
                    await self.gating.replay_if_host_bound(self.tree.nodes[recipe.id], contexts[node].profile.dispatch)
            studied = {node: self.studies.get(node.parent or node) for node in self.plans}
            await self.removed.note({node: study[0].dispatch for node, study in studied.items() if study})
            if self.trusting and all(node.recipe.is_by_rules for node in self.tree.viable()):
                await self.gating.combine(self._makes_sense)
            else:
                await self.gating.settle_leader(bar, self._makes_sense)
        finally:
            self.gating.store_leaders()
            for node, plan, own in executions:
                self._learn_from(node, plan, own, contexts[node].iteration)

    def _adopt(self, parent: Node, plan: Plan, tries: list[Try]) -> None:
        for tried in tries:
            self.out_of_money |= tried.execution.failure in OUT_OF_MONEY
            if tried.execution.failure == "refusal":
                self.refused.add((plan.graph, plan.target))
            if (edit := tried.execution.edit) and tried.verdict and tried.recipe:
                node = self.gating.record(parent, tried.recipe, tried.verdict)
                node.unfolds |= plan.direction == "unfolding"
                self.plans.setdefault(node, replace(plan, edit=None))
                self.contracts |= {edit.id: tried.execution.contract} if tried.execution.contract else {}
                if tried.execution.reply:
                    self.remembered.note(node, edit, plan.direction, tried.execution.reply.model)

    def _learn_from(self, parent: Node, plan: Plan, tries: list[Try], iteration: int) -> None:
        """Where no model answered, nothing is known about the plan."""
        if not (answered := [tried for tried in tries if not tried.execution.failure]):
            return
        chosen = kept(answered)
        last, verdict, gain, noisy = chosen.execution, None, None, False
        if chosen.recipe:
            verdict = self.gating.verdicts[chosen.recipe.id]
            if verdict.speed and not verdict.failed_gate and parent.score:
                gain = verdict.speed.speedup / parent.score
                noisy = verdict.speed.interval[0] <= parent.score <= verdict.speed.interval[1]
        if plan.origin == "memory" and gain is None:
            return  # its code does not fit this model, which says nothing against its idea
        self.learning.note(Attempt(plan, last.edit, gain, Try(last, verdict).problem, iteration, last.contract, noisy))

    def _makes_sense(self, recipe: Recipe) -> bool:
        stock_profile, _ = next(iter(self.studies.values()))
        return not has_idle_setting(recipe, stock_profile.dispatch.graphs) and not self.removed.spoil(recipe)


def _worth_trying(node: Node, offers: Offers) -> tuple[Plan, ...]:
    """Its offers but for an unfolding. One that gained nothing is not put under an edit that does without it."""
    is_idle = node.unfolds and node.parent and not node.gains_on(node.parent)
    outside = [plan.edit for other, plans in offers.items() if is_idle and other is node.parent for plan in plans]
    return tuple(plan for plan in offers[node] if plan.direction != "unfolding" and plan.edit not in outside)


def _standing(node: Node, plans: tuple[Plan, ...], context: PlanningContext, best: Node) -> float:
    """The speedup from which its plans' gains count. A new unfolding's loss is let off if together they outweigh it."""
    if node.unfolds and not node.expansions:
        together = node.score * joint_promise(plans, context.profile.dispatch.graphs)
        return max(node.score, best.score) if together > best.score else node.score
    return node.score
