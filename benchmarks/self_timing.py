"""Time a model against itself many times. Every `optimized` here would be a false claim.

python -m benchmarks.self_timing [MODEL_FILE] [TIMES]
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import structlog

from kernelopt.config import resolve
from kernelopt.verify import standalone
from kernelopt.verify.gates import Examination, examine
from kernelopt.workers import devices
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client
from kernelopt.workers.scheduler import DeviceScheduler
from kernelopt.workload.source import read_workload


async def main(file: str = "examples/pooled_scorer.py", times: str = "20") -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with tempfile.TemporaryDirectory() as folder:
        twice = Path(folder, "twice.py")
        twice.write_text(Path(file).read_text() + "\n\nModelNew = Model\n")
        workload = read_workload(twice)
    scheduler = DeviceScheduler("device", devices.choose(None), os.environ, None)
    try:
        client = Client(scheduler.perform, "self")
        setup = await standalone.set_up(client, workload, resolve(effort="quick"))
        final = Examination(p.Foreign(None), "eager", "final", None)
        verdicts = await asyncio.gather(*(examine(client, setup, final) for _ in range(int(times))))
    finally:
        scheduler.close()
    speeds = [verdict.speed for verdict in verdicts if verdict.speed]
    report = {
        "device": setup.hardware.name,
        "model": Path(file).name,
        "timed": len(speeds),
        "failed": [verdict.reason for verdict in verdicts if verdict.failed_gate],
        "optimized": sum(speed.wins for speed in speeds),
        "speedups": sorted(round(speed.speedup, 4) for speed in speeds),
    }
    print(json.dumps(report, indent=2))
    if report["optimized"] or report["failed"]:
        sys.exit(1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
