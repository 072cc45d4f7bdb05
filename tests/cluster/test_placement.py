"""The pools of devices and Coordinators, with no Ray."""

import asyncio

import pytest

from cluster import placement
from cluster.campaign import Campaign
from cluster.job import Job
from kernelopt.settings import Settings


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
