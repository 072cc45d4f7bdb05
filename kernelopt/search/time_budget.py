"""The time that a search may still take, which is its budget less an estimate of what must follow it."""

import asyncio
import math
import statistics
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

import structlog

from kernelopt.errors import Paused
from kernelopt.settings import Settings
from kernelopt.store.snapshot import Snapshot

log = structlog.get_logger()
T = TypeVar("T")
_SPENT = "spent budget"  # in the snapshot, the minutes that have run out
# Rough ratios, from searches on an H100.
_FINAL_OVER_GATE_3 = 1.3
_CANDIDATE_OVER_PROFILE = 3


class OutOfBudget(Paused):
    """The time budget is spent."""


def closing_seconds(steps: Mapping[str, Sequence[float]]) -> float:
    """An estimate of one final verdict and the last profile, from the finished steps that are most like them."""
    profile = statistics.median(steps.get("profile", [0.0]))
    if "final" in steps:
        return max(steps["final"]) + profile
    if "none" in steps:
        return _FINAL_OVER_GATE_3 * max(steps["none"]) + profile
    # A final runs the draws, as preparing did. Its kernels are compiled already, so the quickest candidate is nearest.
    candidate = min(steps.get("search", [_CANDIDATE_OVER_PROFILE * profile]))
    return max(steps.get("prepare", [0.0])) + candidate + profile


class TimeBudget:
    def __init__(self, snapshot: Snapshot, settings: Settings) -> None:
        self._snapshot, self._iterations = snapshot, settings.search.iterations
        self.minutes = settings.budget_minutes or math.inf
        # Estimates move, so a run that has stopped once could otherwise go further when it is resumed.
        self.is_spent = self.minutes <= (snapshot.get(_SPENT, float) or 0.0)
        self._limits: dict[asyncio.Timeout, float] = {}  # of the work in flight, with the time that each is sure of
        self._iteration = 0
        self._begun = 0  # iterations in all, since a search can start again
        self._searched_before = 0.0  # seconds, when this iteration began

    def has_time(self) -> bool:
        """Whether new work may start. After one refusal, only a larger budget allows any."""
        if self._seconds_left() <= 0:
            self._spend()
        return not self.is_spent

    async def limit(self, work: Awaitable[T], at_least: float = 0.0) -> T:
        """Cancels `work` when the time is up, but not within `at_least` seconds."""
        try:
            async with asyncio.timeout(None) as limit:
                self._limits[limit] = asyncio.get_running_loop().time() + at_least
                try:
                    self._schedule(limit)
                    return await work
                finally:
                    del self._limits[limit]
        except TimeoutError:
            if not limit.expired():
                raise
            self._spend()
            raise OutOfBudget from None

    def begin_iteration(self, number: int) -> None:
        self._iteration, self._searched_before = number, self._searched()
        self._begun += 1
        self.revise()

    def revise(self) -> None:
        """Bring the deadlines and the progress display in line with what the finished steps took."""
        for limit in self._limits:
            self._schedule(limit)
        steps = self._snapshot.step_seconds
        search = min(self._seconds_left(), self._seconds_to_last_iteration())
        if "profile" in steps and search < math.inf:
            log.debug("time_left", search=max(search, 0.0), closing=closing_seconds(steps))

    def _seconds_left(self) -> float:
        if self.is_spent:
            return 0.0
        return self.minutes * 60 - self._snapshot.wall_seconds - closing_seconds(self._snapshot.step_seconds)

    def _spend(self) -> None:
        if not self.is_spent:
            self.is_spent = True
            self._snapshot.put(_SPENT, self.minutes)

    def _schedule(self, limit: asyncio.Timeout) -> None:
        if self.minutes < math.inf and not limit.expired():
            limit.reschedule(max(asyncio.get_running_loop().time() + self._seconds_left(), self._limits[limit]))

    def _searched(self) -> float:
        stages = self._snapshot.stage_seconds
        return stages.get("search", 0.0) + stages.get("profile", 0.0)

    def _seconds_to_last_iteration(self) -> float:
        """Until the search ends, if it goes on at its pace so far and nothing stops it early."""
        if "search" not in self._snapshot.step_seconds:
            return math.inf
        current = self._searched() - self._searched_before
        pace = max(current, self._searched_before / max(self._begun - 1, 1))
        return pace * (self._iterations - self._iteration + 1) - current
