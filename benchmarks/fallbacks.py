"""Time what is delivered where a search found no gain, guards and all, against the stock mode that it stands for.

python -m benchmarks.fallbacks KERNELBENCH RESULT.json...

Results that are `optimized` are passed over. It exits with 1 if a delivered module fails gate 4.
"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import structlog

from benchmarks.tabulate import read_all
from kernelopt.config import resolve
from kernelopt.errors import InputError, KernelOptError
from kernelopt.ir.recipe import Mode, Recipe
from kernelopt.settings import Settings
from kernelopt.verify import standalone
from kernelopt.verify.gates import Examination, examine
from kernelopt.waiting import together
from kernelopt.workers import devices
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client
from kernelopt.workers.scheduler import DeviceScheduler
from kernelopt.workload.discovery import Listing, discover
from kernelopt.workload.source import read_workload


async def compare(scheduler: DeviceScheduler, settings: Settings, problem: Listing, mode: Mode) -> dict[str, Any]:
    client = Client(scheduler.perform, problem.name)
    setup = await standalone.set_up(client, read_workload(problem.path), settings)
    verdict = await examine(client, setup, Examination(p.Edited(Recipe(mode), settings.vendor), mode, "final", None))
    row = {"problem": problem.name, "device": setup.hardware.name, "mode": mode}
    if verdict.failed_gate or not (speed := verdict.speed):
        return row | {"passes": False, "error": verdict.reason}
    figures = {"stock_ms": speed.baseline_ms, "ms": speed.ms, "speedup": speed.speedup, "interval": speed.interval}
    return row | {"passes": speed.passes, **figures, "batch_speedup": speed.batch_speedup}


async def compare_all(checkout: Path, results: list[Path]) -> list[dict[str, Any]]:
    modes = {
        name: result["baseline_mode"]
        for name, result in read_all(results)
        if result.get("outcome") in ("matched", "fallback")
    }
    if not modes:
        raise InputError("None of these results is `matched` or `fallback`, so there is nothing to time.")
    problems, settings = [problem for problem in discover([checkout]) if problem.name in modes], resolve()
    if absent := modes.keys() - {problem.name for problem in problems}:
        raise InputError(f"{checkout} has no problem named {min(absent)}. Name the folder that the results are for.")
    scheduler = DeviceScheduler("device", devices.choose(None), os.environ, None)
    try:
        return list(
            await together(*(compare(scheduler, settings, problem, modes[problem.name]) for problem in problems))
        )
    finally:
        scheduler.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    try:
        rows = asyncio.run(compare_all(arguments.kernelbench, arguments.results))
    except KernelOptError as error:
        parser.error(str(error))
    print(json.dumps(rows, indent=2))
    sys.exit(0 if all(row["passes"] for row in rows) else 1)


if __name__ == "__main__":
    main()
