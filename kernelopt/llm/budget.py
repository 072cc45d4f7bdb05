"""A dollar budget that concurrent calls cannot overrun: each sets its worst case aside first."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator


class Budget:
    def __init__(self, limit: float | None, spent: float = 0.0) -> None:
        self.limit, self.spent = math.inf if limit is None else limit, spent
        self._set_aside: list[float] = []
        self._changed = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def reserve(self, wanted: float) -> AsyncIterator[float]:
        """Yields `wanted`, or what is left if that is less even with no other call in flight."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._free >= wanted or not self._set_aside)
            granted = max(min(wanted, self._free), 0.0)
            self._set_aside.append(granted)
        try:
            yield granted
        finally:
            self._set_aside.remove(granted)
            async with self._changed:
                self._changed.notify_all()

    @property
    def _free(self) -> float:
        return self.limit - self.spent - sum(self._set_aside)
