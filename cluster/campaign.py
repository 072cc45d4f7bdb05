"""Running every problem of a job to its end, and restarting those whose actors or nodes die."""

import asyncio
import contextlib
from pathlib import Path

import structlog

from actors.device import client_for
from actors.mailbox import ask
from actors.messages import Request, Solve
from cluster.job import Job
from cluster.placement import Coordinators, Devices
from kernelopt.errors import ActorLost, AwaitingRelay, KernelOptError, StorageError
from kernelopt.store.run import Failure, RunDirectory
from kernelopt.store.snapshot import Snapshot
from kernelopt.waiting import settled
from kernelopt.workers.scheduler import Release

log = structlog.get_logger()
RESTARTS = 5  # in a row with no step saved: by then it is the problem that kills its actors


class Campaign:
    """Runs a job's problems on the devices. A single run is a campaign of one, whose failure is the job's."""

    def __init__(self, job: Job, devices: Devices) -> None:
        self.job, self.devices = job, devices
        self.coordinators = Coordinators()
        self.coordinators.warm(min(len(job.runs), devices.capacity))  # now, so that no device waits for a process
        self._clock = Snapshot(RunDirectory(Path(job.directory)).snapshot, job.began) if job.task == "bench" else None

    async def run(self) -> None:
        try:
            await settled(*(self._see_through(name, RunDirectory(Path(path))) for name, path in self.job.runs.items()))
        finally:
            with contextlib.suppress(StorageError):
                self._save_clock()

    def _save_clock(self) -> None:
        if self._clock:
            self._clock.save()

    async def _see_through(self, name: str, run: RunDirectory) -> None:
        try:
            await self._solve(name, run)
        except AwaitingRelay:
            log.info("problem_waiting", run=name)
            if self.job.task == "bench":  # only one pause reaches the user, and it must stand for all
                raise AwaitingRelay.in_folder(run.path.parent / "*" / "relay") from None
            raise
        except KernelOptError as error:
            if self.job.task != "bench" or isinstance(error, StorageError):
                raise
            run.write_failure(Failure(str(error)))
            log.error("problem_failed", run=name, error=str(error), kept=run.has_result())
        else:
            if self.job.task == "bench":
                result = run.read_result()
                log.info("problem_done", run=name, outcome=result.outcome, speedup=result.speedup, cause=result.cause)
        self._save_clock()

    async def _solve(self, name: str, run: RunDirectory) -> None:
        restarts, steps = 0, -1
        while True:
            try:
                return await self._attempt(name, run)
            except ActorLost as loss:
                saved = Snapshot(run.snapshot).step_count
                restarts, steps = (restarts + 1 if saved == steps else 1), saved
                if restarts > RESTARTS:
                    raise KernelOptError(f"{loss} That happened {restarts} times in a row.") from None
                log.warning("problem_restarted", run=name, why=str(loss))
                await asyncio.sleep(restarts)  # for the loss to be noticed, or the actor to come back

    async def _attempt(self, name: str, run: RunDirectory) -> None:
        async with self.devices.lend() as device:
            log.info("problem_started", run=name, device=device)
            try:
                async with self.coordinators.lend() as coordinator:
                    # In a campaign, a problem's clock and budget do not run while it waits for its turn.
                    began = None if self.job.task == "bench" else self.job.began
                    task = Solve(self.job.task == "profile", began, run=name, device=device, directory=str(run.path))
                    await ask(coordinator, task, type(None))
            except KernelOptError:
                await _end_workers(name, device)
                raise
            await _end_workers(name, device)  # those that were kept for further candidates


async def _end_workers(name: str, device: str) -> None:
    with contextlib.suppress(ActorLost):
        await client_for(Request(run=name, device=device)).perform(Release(owner=name))
