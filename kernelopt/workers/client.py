"""The client of a device's scheduler: it books workers, and sends them commands."""

import asyncio
import contextlib
import errno
import math
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from kernelopt.cost import DeviceTime
from kernelopt.errors import DeviceLost, StorageError
from kernelopt.measure.roofline import Hardware
from kernelopt.record import Record
from kernelopt.settings import Settings
from kernelopt.waiting import together
from kernelopt.workers import protocol as p
from kernelopt.workers.scheduler import Answer, Ask, Book, Describe, Operation, Release
from kernelopt.workload.spec import Workload

R = TypeVar("R")
_WORKER_BYTES = 2 * 2**30  # a CUDA context, library workspaces and the L2 flush buffer
_PEAK_MULTIPLE = 4  # a float64 run, beside the inputs and a result in the model's own type
_DEADLINE_CALLS = 50  # a slow reference extends the run deadline by this many of its own calls


class Setup(Record, frozen=True):
    """All that a worker needs to know about a problem."""

    workload: Workload
    settings: Settings
    hardware: Hardware
    facts: p.Facts
    trials: p.Trials


class WorkerFailed(Exception):
    def __init__(self, failure: p.Failed) -> None:
        super().__init__(failure.reason)
        self.blame, self.error_ratio = failure.blame, failure.error_ratio


@dataclass
class Client:
    """A connection to one device for one piece of work. It counts the device time that it has used."""

    perform: Callable[[Operation], Awaitable[Answer]]
    owner: str
    device_time: DeviceTime = field(default_factory=DeviceTime)
    whole_device: bool = False

    @property
    def device_seconds(self) -> float:
        """For which a lease was held."""
        return math.fsum(self.device_time.leased.values())

    async def hardware(self) -> Hardware:
        reply = (await self.perform(Describe())).reply
        assert isinstance(reply, p.Measured)
        return reply.hardware

    @contextlib.asynccontextmanager
    async def workers(
        self,
        count: int,
        workload: Workload,
        settings: Settings,
        hardware: Hardware,
        facts: p.Facts | None,
        spare: int = 0,
    ) -> AsyncIterator[list["Handle"]]:
        """Workers that have loaded the problem. They end with the block.

        The last `spare` of them may not be needed, and load it only once they are asked something.
        """
        needed = bytes_needed(count, facts) if facts else first_guess(hardware)
        reserved = hardware.memory_bytes if self.whole_device else min(needed, hardware.memory_bytes)
        run_seconds = settings.limits.run_seconds + (round(_DEADLINE_CALLS * facts.eager_ms / 1000) if facts else 0)
        limits = msgspec.structs.replace(settings.limits, run_seconds=run_seconds)
        load = p.Load(
            workload,
            hardware.kind,
            settings.seed,
            settings.precision,
            reserved / hardware.memory_bytes,
            facts,
            settings.freeze_weights,
            settings.gates.accuracy == "paper",
            settings.autocast,
        )
        booking = uuid.uuid4().hex
        try:
            booked = await self.perform(Book(booking, self.owner, count, reserved, limits))
            self.device_time += booked.device_time
            handles = [Handle(self, booking, index, load) for index in range(count)]
            await together(*(handle.load() for handle in handles[: count - spare]))
            yield handles
        finally:
            with contextlib.suppress(DeviceLost):
                await asyncio.shield(self.perform(Release(booking)))

    def workers_for(
        self, count: int, setup: Setup, spare: int = 0
    ) -> contextlib.AbstractAsyncContextManager[list["Handle"]]:
        return self.workers(count, setup.workload, setup.settings, setup.hardware, setup.facts, spare)

    async def with_room(self, work: Callable[[], Awaitable[R]]) -> R:
        """Bookings rest on an estimate. Work that runs out of memory gets the whole device before it fails."""
        try:
            return await work()
        except WorkerFailed as failure:
            if failure.blame != "memory" or self.whole_device:
                raise
        self.whole_device = True
        return await work()


def first_guess(hardware: Hardware) -> int:
    """What to book for a model that has not run yet."""
    return hardware.memory_bytes // 4


def bytes_needed(workers: int, facts: p.Facts) -> int:
    """One worker at a time checks results. Each other holds its inputs, or a CUDA graph's copies."""
    return workers * _WORKER_BYTES + (_PEAK_MULTIPLE + workers - 1) * facts.peak_bytes


@dataclass
class Handle:
    """One booked worker, to which commands can be sent."""

    client: Client
    booking: str
    index: int
    unloaded: p.Load | None = None
    clock: tuple[float, ...] = ()  # the device owner's readings during the latest command

    async def load(self) -> None:
        if command := self.unloaded:
            self.unloaded = None
            await self.ask(command, p.Done)

    async def ask(self, command: p.Command, expected: type[R]) -> R:
        await self.load()
        answer = await self.client.perform(Ask(self.booking, self.index, command))
        self.client.device_time += answer.device_time
        self.clock = answer.clock
        if isinstance(answer.reply, p.Failed):
            if os.strerror(errno.ENOSPC) in answer.reply.reason:
                raise StorageError(
                    "The disk of the compile cache or of temporary files is full. Free some space, and resume."
                )
            raise WorkerFailed(answer.reply)
        if not isinstance(answer.reply, expected):
            raise WorkerFailed(p.Failed("lost", "The process answered out of turn."))
        return answer.reply
