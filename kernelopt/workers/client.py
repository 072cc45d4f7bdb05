"""The client of a device's scheduler: it books workers, and sends them commands."""

import asyncio
import contextlib
import errno
import math
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeGuard, TypeVar

import msgspec

from kernelopt.cost import DeviceTime
from kernelopt.errors import DeviceLost, StorageError
from kernelopt.ir.recipe import Mode, Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.record import Record, digest
from kernelopt.settings import Limits, Settings
from kernelopt.waiting import together
from kernelopt.workers import protocol as p
from kernelopt.workers.scheduler import Answer, Ask, Book, Describe, Keep, Operation, Release, Reuse
from kernelopt.workload.spec import LiveWorkload, Workload

R = TypeVar("R")
Role = (
    Mode | Literal["trials"]
)  # of a kept worker: the baseline that it has built, or to build one recipe after another
_WORKER_BYTES = 2 * 2**30  # a CUDA context, library workspaces and the L2 flush buffer
_PEAK_MULTIPLE = 4  # a float64 run, beside the inputs and a result in the model's own type
_IMPORTED, _AHEAD = "imported", 3  # a kind of kept worker, and how many a survey or a final verdict takes
_RANGE_GRAPHS = 4  # a range is compiled apart for a size of 1, for alignments, and for its small calls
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
        self.blame, self.error_ratio, self.overdue = failure.blame, failure.error_ratio, failure.overdue


@dataclass
class Client:
    """A connection to one device for one piece of work. It counts the device time that it has used."""

    perform: Callable[[Operation], Awaitable[Answer]]
    owner: str
    device_time: DeviceTime = field(default_factory=DeviceTime)
    whole_device: bool = False
    keeps_workers: bool = False  # for an owner whose work ends with a `Release` of all that it has
    fresh_only: bool = False  # once a kept worker has failed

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
        reuse: Sequence[Role | None] = (),
    ) -> AsyncIterator[list["Handle"]]:
        """Workers that have loaded the problem. They end with the block, but for those that are to be kept.

        The last `spare` of them may not be needed, and load it only once they are asked something.
        `reuse` has, by place, the role of a kept worker that will do. Any other is fresh.
        """
        needed = bytes_needed(count, facts) if facts else first_guess(hardware)
        reserved = hardware.memory_bytes if self.whole_device else min(needed, hardware.memory_bytes)
        run_seconds = settings.limits.run_seconds + (round(_DEADLINE_CALLS * facts.eager_ms / 1000) if facts else 0)
        compile_seconds = settings.limits.compile_seconds * (_RANGE_GRAPHS if facts and facts.interface.timed else 1)
        limits = msgspec.structs.replace(settings.limits, run_seconds=run_seconds, compile_seconds=compile_seconds)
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
        async with self._booked(Book(booking, self.owner, count, reserved, limits)):
            roles = dict(enumerate(reuse))
            handles = [Handle(self, booking, index, load, roles.get(index)) for index in range(count)]
            await together(*(handle.load() for handle in handles[: count - spare]))
            yield handles
            await together(*(handle.hand_back() for handle in handles))

    def workers_for(
        self, count: int, setup: Setup, spare: int = 0, reuse: Sequence[Role | None] = ()
    ) -> contextlib.AbstractAsyncContextManager[list["Handle"]]:
        return self.workers(count, setup.workload, setup.settings, setup.hardware, setup.facts, spare, reuse)

    async def import_ahead(self, workload: Workload, limits: Limits) -> None:
        """Keeps workers that have imported a live model's libraries and done nothing else, for the next fresh ones.

        That takes seconds, which a GPU's host can spend beside another step.
        """
        if not (self.keeps_workers and _has_libraries(workload) and (await self.hardware()).kind == "cuda"):
            return
        booking = uuid.uuid4().hex

        async def one(index: int) -> None:
            if (await self.perform(Ask(booking, index, p.Import(workload)))).reply == p.Answered(True):
                await self.perform(Keep(booking, index, _IMPORTED, 0))

        async with self._booked(Book(booking, self.owner, _AHEAD, 0, limits)):
            await together(*map(one, range(_AHEAD)))

    @contextlib.asynccontextmanager
    async def _booked(self, book: Book) -> AsyncIterator[None]:
        try:
            booked = await self.perform(book)
            self.device_time += booked.device_time
            yield
        finally:
            with contextlib.suppress(DeviceLost):
                await asyncio.shield(self.perform(Release(book.booking)))

    async def with_room(self, work: Callable[[], Awaitable[R]]) -> R:
        """Bookings rest on an estimate. Work that runs out of memory gets the whole device before it fails.

        Likewise, what fails in a kept worker is tried in fresh ones, unless it hung.
        """
        while True:
            was_fresh = self.fresh_only
            try:
                return await work()
            except WorkerFailed as failure:
                is_short = failure.blame == "memory" and not self.whole_device
                if not is_short and self.fresh_only == was_fresh:
                    raise
                self.whole_device |= is_short


def _has_libraries(workload: Workload) -> TypeGuard[LiveWorkload]:
    return isinstance(workload, LiveWorkload) and bool(workload.libraries)


def is_trusted(recipe: Recipe, workload: Workload) -> bool:
    """Whether it may run in a worker that others use: all its code is ours, and keeps no state on the host."""
    return workload.language == "torch" and all(edit.origin == "rule" for edit in recipe.edits)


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
    problem: p.Load
    reuse: Role | None = None
    keep_for: Role | None = None  # set by its user, for a worker that is to outlive the booking
    is_loaded: bool = False
    is_reused: bool = False
    has_failed: bool = False
    clock: tuple[float, ...] = ()  # the device owner's readings during the latest command

    async def load(self) -> None:
        if self.is_loaded:
            return
        self.is_loaded, client = True, self.client
        if self.reuse and client.keeps_workers and not client.fresh_only:
            answer = await client.perform(Reuse(self.booking, self.index, self._kind(self.reuse)))
            self.is_reused = answer.reply == p.Answered(True)
        if not self.is_reused and _has_libraries(self.problem.workload):
            await client.perform(Reuse(self.booking, self.index, _IMPORTED))
        await self.ask(self.problem, p.Done)

    async def hand_back(self) -> None:
        if self.keep_for and self.client.keeps_workers and self.is_loaded and not self.has_failed:
            with contextlib.suppress(WorkerFailed):
                held = (await self.ask(p.Clear(keeps_build=self.keep_for != "trials"), p.Cleared)).bytes
                await self.client.perform(
                    Keep(self.booking, self.index, self._kind(self.keep_for), _WORKER_BYTES + held)
                )

    def _kind(self, role: Role) -> str:
        return digest(role, msgspec.structs.replace(self.problem, memory_fraction=1.0, facts=None))

    async def ask(self, command: p.Command, expected: type[R]) -> R:
        await self.load()
        answer = await self.client.perform(Ask(self.booking, self.index, command))
        self.client.device_time += answer.device_time
        self.clock = answer.clock
        self.has_failed |= not isinstance(answer.reply, expected)
        if isinstance(answer.reply, p.Failed):
            self.client.fresh_only |= self.is_reused and not answer.reply.overdue
            if os.strerror(errno.ENOSPC) in answer.reply.reason:
                raise StorageError(
                    "The disk of the compile cache or of temporary files is full. Free some space, and resume."
                )
            raise WorkerFailed(answer.reply)
        if not isinstance(answer.reply, expected):
            raise WorkerFailed(p.Failed("lost", "The process answered out of turn."))
        return answer.reply
