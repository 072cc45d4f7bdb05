"""Time a finished campaign's results again, each with nothing else running, and compare the two figures.

python -m benchmarks.timed_alone CAMPAIGN

It exits with 1 if a time or a speedup differs by more than 3%. Give it a machine to itself.
"""

import argparse
import asyncio
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import structlog

from kernelopt.errors import KernelOptError
from kernelopt.llm.gateway import Gateway
from kernelopt.measure.roofline import Hardware
from kernelopt.search.offline_team import OfflineTeam
from kernelopt.search.stored_steps import LATEST_HARDWARE, StoredSteps
from kernelopt.store.artifact import read_artifact
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.store.run import RunDirectory
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.gates import Examination, examine
from kernelopt.workers import devices
from kernelopt.workers import protocol as p
from kernelopt.workers.admission import AdmissionQueue
from kernelopt.workers.client import Client
from kernelopt.workers.scheduler import Answer, Ask, DeviceScheduler, Operation

TOLERANCE = 0.03


class ExclusiveScheduler:
    """Wraps a scheduler so that a problem has the whole machine from its first timing on. Compiles still overlap."""

    def __init__(self, scheduler: DeviceScheduler, machine: AdmissionQueue) -> None:
        self.scheduler, self.machine, self.alone = scheduler, machine, False

    async def perform(self, operation: Operation) -> Answer:
        if not self.alone and isinstance(operation, Ask) and isinstance(operation.command, p.TimeRound):
            await self.machine.enter(self, (1, 1))
            self.alone = True
        if self.alone or not isinstance(operation, Ask):
            return await self.scheduler.perform(operation)
        await self.machine.enter(turn := object(), (0, 1))
        try:
            return await self.scheduler.perform(operation)
        finally:
            self.machine.leave(turn)


async def compare(name: str, run: RunDirectory, exclusive: ExclusiveScheduler) -> dict[str, Any]:
    run_request, result = run.read_request(), run.read_result()
    client, recipe = Client(exclusive.perform, name), read_artifact(run.artifact)[1]
    # The model's sizes and draws come from the campaign's snapshot.
    snapshot = Snapshot(run.snapshot)
    team = OfflineTeam(run.path, Gateway(run_request.settings), snapshot.get(LATEST_HARDWARE, Hardware))
    await (steps := StoredSteps(team, snapshot, run_request.workload, run_request.settings)).begin()
    setup = msgspec.structs.replace(steps.setup, hardware=await client.hardware())
    spec = p.Edited(recipe, run_request.settings.vendor)
    verdict = await examine(client, setup, Examination(spec, result.baseline_mode, "final", None))
    exclusive.machine.leave(exclusive)
    if verdict.failed_gate or not verdict.speed:
        return {"problem": name, "error": verdict.reason, "gap": 1.0}
    speed = verdict.speed
    before = {"baseline_ms": result.baseline_ms, "ms": result.optimized_ms, "speedup": result.speedup}
    after = {"baseline_ms": speed.baseline_ms, "ms": speed.ms, "speedup": speed.speedup}
    return {
        "problem": name,
        "in_campaign": before | {"device": result.device},
        "alone": after | {"device": setup.hardware.name},
        "gap": max(abs(before[key] / after[key] - 1) for key in before),
    }


async def time_all(campaign: CampaignDirectory) -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    request = campaign.read_campaign()
    scheduler = DeviceScheduler("device", devices.choose(request.settings.device), os.environ, None)
    machine = AdmissionQueue((0, math.inf))  # problems that run alone, and all problems
    try:
        rows = await asyncio.gather(
            *(
                compare(problem.name, campaign.run_of(problem), ExclusiveScheduler(scheduler, machine))
                for problem in request.problems
            )
        )
    finally:
        scheduler.close()
    widest = max(row["gap"] for row in rows)
    print(json.dumps({"widest_gap": widest, "problems": rows}, indent=2))
    if widest > TOLERANCE:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("campaign", type=Path)
    try:
        asyncio.run(time_all(CampaignDirectory(parser.parse_args().campaign)))
    except KernelOptError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
