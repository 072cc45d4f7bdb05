"""Who may use a device, and when: leases for its time, and bookings for its memory."""

import asyncio
from collections import deque


class Turnstile:
    """Admits requests strictly in order, each as soon as it fits beside those already in."""

    def __init__(self, capacity: tuple[float, ...]) -> None:
        self.capacity = capacity
        self._inside: dict[object, tuple[float, ...]] = {}
        self._waiting: deque[tuple[object, tuple[float, ...], asyncio.Future[None]]] = deque()

    async def enter(self, holder: object, needs: tuple[float, ...]) -> None:
        """A request for more than there is gets in alone."""
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.append((holder, needs, admitted))
        self._admit()
        try:
            await admitted
        except asyncio.CancelledError:
            self.leave(holder)
            raise

    def leave(self, holder: object) -> None:
        self._inside.pop(holder, None)
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            holder, needs, admitted = self._waiting[0]
            if not admitted.done():
                totals = map(sum, zip(needs, *self._inside.values(), strict=True))
                if self._inside and any(total > limit for total, limit in zip(totals, self.capacity, strict=True)):
                    return
                self._inside[holder] = needs
                admitted.set_result(None)
            self._waiting.popleft()
