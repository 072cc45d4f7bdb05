"""The pools of devices and Coordinators, with no Ray."""

import asyncio
from unittest.mock import Mock

import pytest

from benchmarks.simulation.device import SimulatedScheduler
from cluster import placement
from cluster.campaign import Campaign
from cluster.job import Job
from kernelopt.settings import Limits, Settings
from kernelopt.workers.client import Client
from kernelopt.workers.scheduler import Book


@pytest.fixture
def placed(monkeypatch):
    names = []
    monkeypatch.setattr(placement, "place", lambda actor, name, *arguments, **options: names.append(name))
    return names


@pytest.mark.parametrize(("problems", "coordinators"), [(1, 1), (5, 5), (20, 6)])
def test_a_coordinator_starts_at_once_for_each_problem_that_can_be_in_flight(placed, tmp_path, problems, coordinators):
    settings = Settings(in_flight=2)
    devices = placement.Devices(object, "cuda", settings, most=problems)
    for _ in range(3):
        devices._create(None)
    runs = {f"p{number}": str(tmp_path / f"p{number}") for number in range(problems)}
    campaign = Campaign(Job(task="bench", directory=str(tmp_path), runs=runs, settings=settings), devices)
    assert placed[3:] == [f"coordinator-{number}" for number in range(coordinators)]

    async def first_lent():
        async with campaign.coordinators.lend() as name:
            return name

    assert asyncio.run(first_lent()) == "coordinator-0"


@pytest.mark.parametrize(("large", "in_flight"), [(0, 2), (1, 2), (2, 3), (9, 4)])
def test_a_problem_that_only_waits_for_memory_lends_its_slot(placed, monkeypatch, large, in_flight):
    monkeypatch.setattr(placement, "_POLL_SECONDS", 0.001)

    async def scenario():
        devices = placement.Devices(object, "cuda", Settings(in_flight=2), most=9)
        scheduler, device = SimulatedScheduler("device", "cuda"), devices._create(None)
        memory = (await Client(scheduler.perform, "").hardware()).memory_bytes
        polls = asyncio.Queue()

        async def waiting_for_memory():
            polls.put_nowait(None)
            return scheduler.waiting_for_memory()

        async def solve(number):
            async with devices.lend():
                needed = memory * 2 // 3 if number < large else 1
                await scheduler.perform(Book(f"b{number}", f"p{number}", 1, needed, Limits()))
                await asyncio.Future()

        device.ready, device.handle = True, Mock()
        device.handle.live.remote, device.handle.waiting_for_memory.remote = asyncio.Future, waiting_for_memory
        tasks = [asyncio.create_task(work) for work in (devices._follow(device), *map(solve, range(9)))]
        for _ in range(10):
            await polls.get()
        assert not any(task.done() for task in tasks)
        return device.load

    assert asyncio.run(scenario()) == in_flight
