import asyncio
from collections import namedtuple

import msgspec
import pytest
from structlog.testing import capture_logs

from kernelopt.config import resolve
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.snapshot import Snapshot
from tests.search.scripted_team import WORKLOAD

Run = namedtuple("Run", "result recipe stop")


@pytest.fixture
def search(tmp_path):
    def search(team, snapshot="snapshot", budget_minutes=None, vendor=None, **sizes):
        settings = resolve(budget_minutes=budget_minutes, vendor=vendor, search=sizes)
        steps = StoredSteps(team, Snapshot(tmp_path / snapshot), WORKLOAD, settings)
        with capture_logs() as events:
            result, recipe = asyncio.run(Coordinator(steps).optimize())
        stop = next(event["why"] for event in events if event["event"] == "search_ended")
        return Run(msgspec.structs.replace(result, wall_seconds=0, stage_seconds={}), recipe, stop)

    return search
