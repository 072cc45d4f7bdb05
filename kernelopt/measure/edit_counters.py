"""Collecting hardware counters for chosen calls of a candidate, apart from its verdict."""

from kernelopt.ir.recipe import Recipe
from kernelopt.measure.ncu import Counters
from kernelopt.record import Record
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup, WorkerFailed


class EditCounters(Record, frozen=True):
    counters: tuple[Counters, ...] = ()
    problem: str | None = None  # why there are none
    device_seconds: float = 0.0


async def count_calls(client: Client, setup: Setup, recipe: Recipe, calls: tuple[int, ...]) -> EditCounters:
    """`calls` are numbers in the recipe's dispatch map."""
    try:
        async with client.workers_for(1, setup) as (worker,):
            counted = await worker.ask(p.Count(recipe, calls), p.Counted)
    except WorkerFailed as failure:
        counted = p.Counted((), f"ncu failed: {failure}")
    return EditCounters(counted.counters, counted.problem, client.device_seconds)
