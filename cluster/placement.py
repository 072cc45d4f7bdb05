"""Creating named actors, and the pools of devices and Coordinators that problems draw on."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import ray
import structlog
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import mailbox
from actors.coordinator import Coordinator
from actors.device import client_for
from actors.messages import Request
from kernelopt.errors import DeviceLost, InputError, KernelOptError
from kernelopt.settings import DeviceKind, Settings

log = structlog.get_logger()
CONCURRENT: dict[str, Any] = {"max_concurrency": 10_000}
_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 900  # with no device at all; an autoscaler or a queue can take minutes
_START_SECONDS = 120  # after which no work is kept back for a device: another job may hold its GPU


def place(actor: type, name: str, *arguments: Any, node: str | None = None, **options: Any) -> Any:
    """An actor lives as long as its handle. Unless told otherwise it stays here, beside the run's files."""
    affinity = NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "scheduling_strategy": affinity, **options}
    return ray.remote(actor).options(name=name, **options).remote(*arguments)


def gpus() -> int:
    return int(sum(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]))


async def _started(handle: Any) -> None:
    """An actor that cannot be built, as on a node without our packages, would fail alike every time."""
    try:
        await handle.__ray_ready__.remote()
    except ray.exceptions.RayActorError as error:
        if not error.actor_init_failed:
            raise
        why = str(error).strip().splitlines()[-1]
        raise InputError(f"A device's actor cannot start ({why}). Every node needs the same KernelOpt.") from None


@dataclass
class _Device:
    name: str
    handle: Any
    node: str | None  # where it is pinned; Ray itself finds a free GPU
    ready: bool = False
    usable: bool = True
    load: int = 0  # problems
    stalled: int = 0  # those of them that only wait for its memory
    created: float = field(default_factory=time.monotonic)

    @property
    def starting(self) -> bool:
        return self.usable and not self.ready and time.monotonic() - self.created < _START_SECONDS


class Devices:
    """The pool of Device actors: one for each GPU, or each node's CPU, as they join and leave."""

    def __init__(
        self, actor: type, kind: DeviceKind, settings: Settings, most: int, variables: Any = None, joined: bool = False
    ) -> None:
        """`variables` is Ray's reference to the user's environment, which each actor gets."""
        self._variables, self._joined = variables, joined
        self._actor, self._kind, self._settings, self._most = actor, kind, settings, most
        self._devices: dict[str, _Device] = {}
        self._broken: list[KernelOptError] = []
        self._waiting = 0  # problems
        self._numbers = itertools.count()
        self._changed = asyncio.Condition()

    async def maintain(self) -> None:
        """Runs until it is cancelled, or until no device can be had."""
        watchers: set[asyncio.Task[None]] = set()
        idle_polls = starting = 0
        try:
            while True:
                for node in self._vacancies():
                    watchers.add(watcher := asyncio.create_task(self._watch(self._create(node))))
                    watcher.add_done_callback(watchers.discard)
                if self._broken and len(self._broken) >= len(self._devices):
                    raise self._broken[0]
                idle_polls = 0 if any(device.ready for device in self._devices.values()) else idle_polls + 1
                if idle_polls * _POLL_SECONDS == 60:
                    log.warning("waiting_for_device", kind=self._kind)
                if idle_polls * _POLL_SECONDS > _PATIENCE_SECONDS:
                    raise InputError(
                        f"The cluster has had no free {self._kind} device for 15 minutes. Add one, and resume."
                    )
                if starting != self._starting:
                    starting = self._starting
                    await self._notify()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for watcher in list(watchers):
                watcher.cancel()

    def _vacancies(self) -> list[str | None]:
        if self._kind == "cuda":
            places: list[str | None] = [None] * (gpus() - len(self._devices))
        else:
            taken = {device.node for device in self._devices.values()}
            nodes = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
            places = [node["NodeID"] for node in nodes if node["NodeID"] not in taken]
        return places[: max(self._most + len(self._broken) - len(self._devices), 0)]

    def _create(self, node: str | None) -> _Device:
        name = f"device-{next(self._numbers)}"
        where: dict[str, Any] = {"node": node} if node else {"num_gpus": 1, "scheduling_strategy": "DEFAULT"}
        handle = place(
            self._actor,
            name,
            name,
            self._kind,
            self._settings.cache_dir,
            self._variables,
            self._joined,
            **where,
            **CONCURRENT,
        )
        return self._devices.setdefault(name, _Device(name, handle, node))

    async def _watch(self, device: _Device) -> None:
        try:
            await _started(device.handle)
            hardware = await client_for(Request(run="", device=device.name)).hardware()
            log.info("device_joined", device=device.name, hardware=hardware.name)
            device.ready = True
            await self._notify()
            await self._follow(device)
        except (DeviceLost, ray.exceptions.RayError):
            device.ready = False
            log.warning("device_lost", device=device.name)
            ray.kill(self._devices.pop(device.name).handle)
        except KernelOptError as error:  # its actor stays, so that the same device is not tried again
            log.warning("device_unusable", device=device.name, why=str(error))
            device.usable = False
            self._broken.append(error)
        await self._notify()

    async def _follow(self, device: _Device) -> None:
        """Runs until the device's actor dies."""
        death = asyncio.ensure_future(device.handle.live.remote())
        try:
            while not (await asyncio.wait([death], timeout=_POLL_SECONDS))[0]:
                if self._waiting or device.stalled:
                    device.stalled = await device.handle.waiting_for_memory.remote()
                    await self._notify()
            await death
        finally:
            death.cancel()

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[str]:
        """The least busy device. Its own bookings decide how many problems use its memory at once."""
        self._waiting += 1
        try:
            async with self._changed:
                device = await self._changed.wait_for(self._next)
        finally:
            self._waiting -= 1
        assert device is not None
        device.load += 1
        try:
            yield device.name
        finally:
            device.load -= 1
            await self._notify()

    @property
    def capacity(self) -> int:
        """The problems that can be in flight, once the devices known so far have started."""
        return len(self._devices) * self._settings.in_flight

    @property
    def _starting(self) -> int:
        return sum(device.starting for device in self._devices.values())

    def _next(self) -> _Device | None:
        """A device that is still starting has its share kept for it, or the first would take all the work."""
        ready = [device for device in self._devices.values() if device.ready and device.load < self._slots(device)]
        device = min(ready, key=lambda device: device.load, default=None)
        return device if device and self._waiting > device.load * self._starting else None

    def _slots(self, device: _Device) -> int:
        """A problem that only waits for memory lends its slot to another. Each costs a process, so there is a limit."""
        return self._settings.in_flight + min(device.stalled, self._settings.in_flight)


class Coordinators:
    """The pool of Coordinator actors, each of which serves one problem at a time.

    One that did not finish is ended, so that nothing else writes its run.
    """

    def __init__(self) -> None:
        self._idle: list[tuple[str, Any]] = []
        self._numbers = itertools.count()

    def warm(self, count: int = 1) -> None:
        for number in itertools.islice(self._numbers, count):
            name = f"coordinator-{number}"
            self._idle.insert(0, (name, place(Coordinator, name)))  # the oldest is ready soonest, and is lent first

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[str]:
        if not self._idle:
            self.warm()
        name, handle = self._idle.pop()
        try:
            yield name
        except (Exception, asyncio.CancelledError):
            ray.kill(handle)
            mailbox.forget(name)
            with contextlib.suppress(ray.exceptions.RayError):
                await handle.live.remote()
            raise
        self._idle.append((name, handle))
