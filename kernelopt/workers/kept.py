"""The workers that a device keeps between bookings, with their problem loaded and their CUDA context made."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from kernelopt.workers.process import Worker

_MOST_OF_A_KIND = 3
_LEAST_HOST_SHARE = 0.25  # of the host's memory, that must be free


@dataclass
class _Kept:
    worker: Worker
    owner: str
    kind: str
    bytes: int


class KeptWorkers:
    """They are paused, and live in memory that no booking has, so no booking ever waits for one."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []  # the oldest first
        self._ending = asyncio.Lock()

    def add(self, worker: Worker, owner: str, kind: str, held_bytes: int) -> bool:
        """False if there are enough, or the host is short of memory."""
        host = psutil.virtual_memory()
        if len(self._like(owner, kind)) >= _MOST_OF_A_KIND or host.available < _LEAST_HOST_SHARE * host.total:
            return False
        worker.pause(True)
        self._kept.append(_Kept(worker, owner, kind, held_bytes))
        return True

    def take(self, owner: str, kind: str) -> Worker | None:
        """The latest, which is the warmest. It is still paused."""
        for kept in reversed(self._like(owner, kind)):
            if not kept.worker.ended.done():
                self._kept.remove(kept)
                return kept.worker
        return None

    async def fit_into(self, free_bytes: Callable[[], float]) -> None:
        """Ends the oldest, and returns once the memory of all that have been ended is free."""
        async with self._ending:
            while self._kept and sum(kept.bytes for kept in self._kept) > free_bytes():
                await self._kept.pop(0).worker.close()

    async def end(self, owner: str) -> None:
        own = [kept for kept in self._kept if kept.owner == owner]
        self._kept = [kept for kept in self._kept if kept.owner != owner]
        async with self._ending:
            await asyncio.gather(*(kept.worker.close() for kept in own))

    def _like(self, owner: str, kind: str) -> list[_Kept]:
        return [kept for kept in self._kept if (kept.owner, kept.kind) == (owner, kind)]
