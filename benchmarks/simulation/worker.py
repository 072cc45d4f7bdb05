"""Stand-ins for a ForkServer and its Workers. They ask for the leases that real ones do, and sleep in them."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from benchmarks.simulation.problem import Behaviour, behaviour_of
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.measure.roofline import Hardware
from kernelopt.settings import DeviceKind, Limits
from kernelopt.workers import protocol as p
from kernelopt.workers.process import Lost

Message = p.Reply | p.LeaseRequest | p.Tick
NAME = "Simulated device"
MEMORY_GIB = 80
STOCK_MS = 0.001  # so short that a batch's whole number of calls rounds nothing away
EAGER_SLOWDOWN = 3.0
_NOISE = 0.001  # a measurement that is taken twice never gives the same figure
_LEAST_BATCH_SECONDS = 0.002
_FREE = p.LeaseRequest("none", "")

_TENSOR = TensorType((8, 8), (8, 1), "float32", "cuda")
_GRAPH = Graph(
    "simulated",
    (
        Op("x", "input", {}, _TENSOR),
        Op("mm", "aten.mm.default", {"self": {"ref": "x"}, "mat2": {"ref": "x"}}, _TENSOR),
        Op("output", "output", {"0": [{"ref": "mm"}]}),
    ),
)
# A vendor product far above its roofline, on which the built-in rules find something to try.
_CALL = Call(0, "vendor", "mm", ("mm",), ("x",), ("mm",), (_TENSOR, _TENSOR), STOCK_MS, 1, 1)
_FACTS = p.Facts(
    signatures=(str(_TENSOR),),
    input_bytes=1,
    least_bytes=1,
    peak_bytes=2**30,
    eager_ms=STOCK_MS * EAGER_SLOWDOWN,
    changed_inputs=(),
    changed_state=(),
    has_weights=False,
    finite=True,
    random=False,
    narrow=False,
    all_narrow=False,
    tf32=False,
)


def _hardware(kind: DeviceKind) -> Hardware:
    versions: dict[str, str | None] = {"torch": "0.0", "triton": "0.0"}
    rates = {"float32": 5e10, "tf32": 3e11, "half": 6e11}
    return Hardware(kind, NAME, MEMORY_GIB * 2**30, 132, (9, 0), 50 * 2**20, 227 * 2**10, 3e9, rates, versions)


class SimulatedForkServer:
    alive = True

    async def fork(self, limits: Limits) -> "SimulatedWorker":
        return SimulatedWorker(limits)

    def close(self) -> None:
        pass


class SimulatedWorker:
    output = ""
    paused = overdue = False

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.ended = asyncio.get_running_loop().create_future()
        self._behaviour = Behaviour()
        self._allowed_gib = 0.0
        self._ms = STOCK_MS
        self._proceeded = 0.0

    def send(self, command: p.Command) -> None:
        self._messages = self._perform(command)

    def proceed(self) -> None:
        self._proceeded = time.perf_counter()

    async def receive(self) -> Message:
        await self._sleep(0)
        return await anext(self._messages)

    def allow(self, seconds: float | None, complaint: str = "") -> float:
        return self.limits.compile_seconds

    def pause(self, paused: bool) -> None:
        pass

    def kill(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    async def close(self) -> None:
        self.kill()

    async def _sleep(self, seconds: float) -> None:
        if seconds:
            await asyncio.wait([self.ended], timeout=seconds)
        if self.ended.done():
            raise Lost("The process was stopped.")

    async def _perform(self, command: p.Command) -> AsyncIterator[Message]:
        behaviour = self._behaviour
        if isinstance(command, p.Clear):
            yield p.Cleared(0)
        if isinstance(command, p.Build | p.MapDispatch):
            await self._sleep(behaviour.compile_seconds)
        if isinstance(command, p.TimeBatch):
            while behaviour.latch and not Path(behaviour.latch).exists():
                await self._sleep(0.1)
            yield p.LeaseRequest("exclusive", "timing")
            yield p.Tick()
            began = self._proceeded
            await self._sleep(max(behaviour.timing_seconds, _LEAST_BATCH_SECONDS))
            yield p.Tick()
            reply: p.Reply = p.Batched((round((self._proceeded - began) * 1000 / self._ms),))
        else:
            purpose = {p.Measure: "ceilings", p.MapDispatch: "profile", p.TimeRound: "timing"}.get(type(command))
            yield p.LeaseRequest("exclusive", purpose) if purpose else p.LeaseRequest("shared", "verify")
            await self._sleep(behaviour.timing_seconds if purpose else behaviour.check_seconds)
            reply = self._reply(command)
        yield _FREE
        yield reply

    def _reply(self, command: p.Command) -> p.Reply:
        match command:
            case p.Measure(kind):
                return p.Measured(_hardware(kind))
            case p.Load(workload):
                self._behaviour = behaviour_of(workload.source.texts[workload.name])
                self._allowed_gib = command.memory_fraction * MEMORY_GIB
                return p.Failed("input", self._behaviour.error) if self._behaviour.error else p.Done()
            case p.Inspect():
                if self._behaviour.peak_gib > self._allowed_gib:
                    return p.Failed("memory", "The simulated device is out of memory.")
                return p.Inspected(replace(_FACTS, peak_bytes=round(self._behaviour.peak_gib * 2**30)))
            case p.IsDefined():
                return p.Answered(True)
            case p.SelfTest():
                return p.SelfTested(proven=("output",))
            case p.Build(p.Stock(mode)):
                self._ms = STOCK_MS * (EAGER_SLOWDOWN if mode == "eager" else 1)
                return p.Done()
            case p.Build():
                self._ms = STOCK_MS / self._behaviour.gain
                return p.Done()
            case p.CheckRegions() | p.CheckModel():
                return p.Passed(1.0, (), {})
            case p.TimeRound():
                return p.Timed((self._ms * random.uniform(1 - _NOISE, 1 + _NOISE),))
            case p.MapDispatch():
                return p.Mapped(DispatchMap((_GRAPH,), (_CALL,), {}))
            case p.Count():
                return p.Counted((), "a simulated device has no counters")
        raise NotImplementedError(type(command).__name__)
