"""Waiting for concurrent jobs, in two ways that differ in what one failure does to the rest."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from kernelopt.errors import Paused

T = TypeVar("T")


async def together(*jobs: Awaitable[T]) -> list[T]:
    """The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def settled(*jobs: Awaitable[T]) -> list[T]:
    """Like `together`, but a job that has to pause lets the others go as far as they can first."""

    async def patient(job: Awaitable[T]) -> T | Paused:
        try:
            return await job
        except Paused as pause:
            return pause

    outcomes = await together(*map(patient, jobs))
    for outcome in outcomes:
        if isinstance(outcome, Paused):
            raise outcome
    return [outcome for outcome in outcomes if not isinstance(outcome, Paused)]
