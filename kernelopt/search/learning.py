"""The lessons that a search has from its own attempts, and from earlier runs."""

import asyncio
import contextlib

from kernelopt.agents.summarizer import Attempt, summarize_plainly
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.lesson import Lesson
from kernelopt.search.lessons import is_instructive, retain
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.time_budget import OutOfBudget
from kernelopt.store import experience
from kernelopt.store.memory_files import memory_folder
from kernelopt.waiting import settled

_HISTORY = 24
_KEPT_FROM_A_RUN = 4
_BOOKKEEPING = {"input", "weight", "output", "constant", "getitem", "view", "_unsafe_view", "t", "clone", "expand"}


def op_kinds(dispatch: DispatchMap) -> set[str]:
    """What memory knows a model by."""
    return {op.kind for graph in dispatch.graphs for op in graph.ops} - _BOOKKEEPING


class Learning:
    def __init__(self, steps: StoredSteps) -> None:
        self.steps, self.mode = steps, steps.settings.memory
        self.history: tuple[str, ...] = ()
        self._own: tuple[Lesson, ...] = ()
        self._unlearnt: list[Attempt] = []
        self._recalled: tuple[Lesson, ...] = ()
        self._pattern: set[str] | None = None
        # Only an LLM reads lessons, so without one none is kept beyond the run.
        self._folder = memory_folder(steps.settings) if steps.settings.llm.is_on else None

    @property
    def lessons(self) -> tuple[Lesson, ...]:
        return tuple(dict.fromkeys((*self._recalled, *self._own)))

    async def recall(self, stock: DispatchMap) -> None:
        if self._folder and self._pattern is None:
            self._pattern = op_kinds(stock)
            arguments = (self._folder, self.steps.setup.hardware.name, self._pattern)
            # A step of its own, so that a resumed run is not changed by what other runs have learnt since.
            self._recalled = await self.steps.once(
                "recall",
                tuple[Lesson, ...],
                lambda: asyncio.to_thread(lambda: retain(experience.recall(*arguments))),
                budgeted=False,
            )

    def note(self, attempt: Attempt) -> None:
        if self.mode != "off":
            self.history = (*self.history, attempt.line)[-_HISTORY:]
            self._unlearnt += [attempt] if is_instructive(attempt.gain) and not attempt.noisy else []

    async def learn(self) -> None:
        attempts, self._unlearnt = self._unlearnt, []
        lessons = await settled(*(self.steps.within_budget(self.steps.team.summarize(attempt)) for attempt in attempts))
        self._own = retain([*self._own, *lessons])

    async def conclude(self) -> None:
        """Once the search is over, a lesson is worth its price only if it outlives the run.

        Through a relay it would hold the result back for another trip, so there the measured facts stand alone.
        """
        if self._folder and self._pattern:
            if self.steps.settings.llm.provider == "relay":
                self._own, self._unlearnt = retain([*self._own, *map(summarize_plainly, self._unlearnt)]), []
            with contextlib.suppress(OutOfBudget):
                await self.learn()
            kept = retain(self._own, _KEPT_FROM_A_RUN)
            experience.remember(self._folder, self.steps.setup.hardware.name, self._pattern, kept)
