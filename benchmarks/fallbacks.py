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

from benchmarks.tabulate import read
from kernelopt.config import resolve
from kernelopt.errors import KernelOptError
from kernelopt.recipe import Mode, Recipe
from kernelopt.settings import Settings
from kernelopt.verify import devices, standalone
from kernelopt.verify import protocol as p
from kernelopt.verify.bench import Bench
from kernelopt.verify.client import Client
from kernelopt.verify.gates import Examination, examine
from kernelopt.waiting import together
from kernelopt.workload.discovery import Listing, discover
from kernelopt.workload.source import read_workload


async def compare(bench: Bench, settings: Settings, problem: Listing, mode: Mode) -> dict[str, Any]:
    client = Client(bench.perform, problem.name)
    setup = await standalone.set_up(client, read_workload(problem.path), settings)
    verdict = await examine(client, setup, Examination(p.Edited(Recipe(mode), settings.vendor), mode, "final", None))
    row = {"problem": problem.name, "device": setup.hardware.name, "mode": mode}
    if verdict.failed_gate or not (speed := verdict.speed):
        return row | {"passes": False, "error": verdict.reason}
    figures = {"stock_ms": speed.baseline_ms, "ms": speed.ms, "speedup": speed.speedup, "interval": speed.interval}
    return row | {"passes": speed.passes, **figures, "batch_speedup": speed.batch_speedup}


async def compare_all(checkout: Path, modes: dict[str, Mode]) -> list[dict[str, Any]]:
    problems, settings = discover([checkout], ",".join(modes)), resolve()
    bench = Bench("device", devices.choose(None), os.environ, None)
    try:
        return list(await together(*(compare(bench, settings, problem, modes[problem.name]) for problem in problems)))
    finally:
        bench.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    try:
        results = [named for path in arguments.results for named in read(path)]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a result: {error}")
    modes = {name: result["mode"] for name, result in results if result.get("outcome") in ("matched", "fallback")}
    if not modes:
        parser.error("none of these results is `matched` or `fallback`")
    try:
        rows = asyncio.run(compare_all(arguments.kernelbench, modes))
    except KernelOptError as error:
        parser.error(str(error))
    print(json.dumps(rows, indent=2))
    sys.exit(0 if all(row["passes"] for row in rows) else 1)


if __name__ == "__main__":
    main()
