"""Before any candidate: learn what the reference does, where it is defined, and whether the check can see."""

import contextlib

from kernelopt.errors import InputError, KernelOptError
from kernelopt.record import Record
from kernelopt.settings import Settings
from kernelopt.verify import protocol as p
from kernelopt.verify.client import Client, Handle, Setup, WorkerFailed, bytes_needed, first_guess
from kernelopt.workload.spec import Workload


class Prepared(Record, frozen=True):
    facts: p.Facts
    trials: p.Trials
    device_seconds: float


async def prepare(client: Client, workload: Workload, settings: Settings) -> Prepared:
    hardware = await client.hardware()
    if workload.language != "torch" and hardware.kind != "cuda":
        raise InputError(f"{workload.name} is a {workload.language.capitalize()} file, which needs a GPU.")

    async def attempt() -> Prepared:
        async with contextlib.AsyncExitStack() as stack:
            (worker,) = await stack.enter_async_context(client.workers(1, workload, settings, hardware, None))
            facts = (await worker.ask(p.Inspect(), p.Inspected)).facts
            untried = Setup(workload, settings, hardware, facts, p.Trials(()))
            calibration = _Calibration(client, untried, stack, worker)
            if bytes_needed(1, facts) > first_guess(hardware):
                await calibration.replace_worker()
            trials = await calibration.trials()
            return Prepared(facts, trials, client.device_seconds)

    try:
        return await client.with_room(attempt)
    except WorkerFailed as failure:
        if failure.blame == "ours":
            raise KernelOptError(f"Inspecting {workload.name} failed: {failure}") from None
        raise InputError(
            str(failure) if failure.blame == "input" else f"{workload.name} cannot run: {failure}"
        ) from None


class _Calibration:
    def __init__(self, client: Client, setup: Setup, stack: contextlib.AsyncExitStack, worker: Handle) -> None:
        self.client, self.setup, self.stack, self.worker = client, setup, stack, worker
        self.dropped: list[str] = []

    async def replace_worker(self) -> None:
        await self.stack.aclose()
        (self.worker,) = await self.stack.enter_async_context(self.client.workers_for(1, self.setup))

    async def trials(self) -> p.Trials:
        given = [
            draw
            for name in p.INPUT_DRAWS
            if (draw := await self._first_defined(p.Draw(name), p.Draw(name, positive=True)))
        ]
        if not given:
            raise InputError(
                f"{self.setup.workload.name} has no finite, repeatable result, even on its own sample inputs."
            )
        draws, sees = list(given), await self._sees(given)
        if self.setup.facts.has_weights:
            some = given[:2] if self.setup.facts.input_bytes > p.LARGE_INPUT_BYTES else given
            first = await self._first_defined(*_with(given[:1], "redrawn"), *_with(given[:1], "rescaled"))
            redrawn_sees = False
            if first:
                draws += _with(some, first.weights)
                redrawn_sees = await self._sees(_with(given, first.weights))
            if not redrawn_sees and await self._first_defined(*_with(given[:1], "calibrated")):
                draws += _with(some, "calibrated")
                redrawn_sees = await self._sees(_with(given, "calibrated"))
            sees |= redrawn_sees
        return p.Trials(tuple(draws), tuple(self.dropped), degenerate=not sees)

    async def _sees(self, draws: list[p.Draw]) -> bool:
        """Small inputs can leave an output constant that large ones move, and the reverse."""
        for first in (draw for draw in draws if draw.inputs in ("as given", "x100")):
            if (await self.worker.ask(p.SelfTest((first, *(draw for draw in draws if draw != first))), p.Answered)).yes:
                return True
        return False

    async def _first_defined(self, *draws: p.Draw) -> p.Draw | None:
        for draw in draws:
            try:
                if (await self.worker.ask(p.IsDefined(draw), p.Answered)).yes:
                    return draw
            except WorkerFailed as failure:
                # On a GPU, an input outside an op's domain trips an assertion that ruins the process.
                if failure.blame == "memory" or draw == p.Draw("as given"):
                    raise
                await self.replace_worker()
        self.dropped.append(f"{draws[0]}: the reference is undefined")
        return None


def _with(draws: list[p.Draw], weights: p.WeightSet) -> list[p.Draw]:
    return [p.Draw(draw.inputs, weights, draw.positive) for draw in draws]
