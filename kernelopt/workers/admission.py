"""The admission queue for a device: leases for its time, and bookings for its memory."""

import asyncio


class AdmissionQueue:
    """Admits requests in order, each as soon as it fits beside those already in.

    One that is admitted brings in all those then waiting that fit too, from anywhere in the queue.
    Later arrivals wait their turn, so that nobody starves.
    """

    def __init__(self, capacity: tuple[float, ...]) -> None:
        self.capacity = capacity
        self._inside: dict[object, tuple[float, ...]] = {}
        self._waiting: list[tuple[object, tuple[float, ...], asyncio.Future[None]]] = []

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

    def give_back(self, holder: object, spare: tuple[float, ...]) -> None:
        if holder in self._inside:
            self._inside[holder] = tuple(held - part for held, part in zip(self._inside[holder], spare, strict=True))
            self._admit()

    def leave(self, holder: object) -> None:
        self._inside.pop(holder, None)
        self._admit()

    def _admit(self) -> None:
        may_overtake = False
        for holder, needs, admitted in self._waiting:
            if admitted.done():
                continue
            if self._fits(needs):
                self._inside[holder] = needs
                admitted.set_result(None)
                may_overtake = True
            elif not may_overtake:
                break
        self._waiting = [request for request in self._waiting if not request[2].done()]

    def _fits(self, needs: tuple[float, ...]) -> bool:
        totals = map(sum, zip(needs, *self._inside.values(), strict=True))
        return not self._inside or all(total <= limit for total, limit in zip(totals, self.capacity, strict=True))
