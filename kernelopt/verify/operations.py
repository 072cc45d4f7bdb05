"""The operations that the Verifier performs. A new one is a class here, and its place in `AnyOperation`."""

from collections.abc import Awaitable
from typing import Any, ClassVar, Protocol, TypeVar, cast

from kernelopt.ir.recipe import Recipe
from kernelopt.measure import baselines, edit_counters
from kernelopt.record import Tagged
from kernelopt.settings import Settings
from kernelopt.verify import calibration, gates
from kernelopt.waiting import together
from kernelopt.workers.client import Client, Setup
from kernelopt.workload.spec import Workload

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Operation(Protocol[T_co]):
    """A request that is carried out on one device."""

    answer: ClassVar[type]

    async def perform(self, client: Client) -> T_co: ...


async def _beside(work: Awaitable[T], other: Awaitable[None]) -> T:
    results: list[Any] = await together(work, other)
    return cast("T", results[0])


class Prepare(Tagged, frozen=True):
    """Learn what the reference does, and choose the draws."""

    answer: ClassVar[type] = calibration.Prepared
    workload: Workload
    settings: Settings

    async def perform(self, client: Client) -> calibration.Prepared:
        ahead = client.import_ahead(self.workload, self.settings.limits)
        return await _beside(calibration.prepare(client, self.workload, self.settings), ahead)


class PrepareWithoutDomains(Tagged, frozen=True):
    """Choose the further draws, which ignore the declared domains."""

    answer: ClassVar[type] = calibration.Prepared
    setup: Setup

    async def perform(self, client: Client) -> calibration.Prepared:
        return await calibration.prepare_without_domains(client, self.setup)


class Survey(Tagged, frozen=True):
    """Time the stock modes."""

    answer: ClassVar[type] = baselines.Baselines
    setup: Setup

    async def perform(self, client: Client) -> baselines.Baselines:
        ahead = client.import_ahead(self.setup.workload, self.setup.settings.limits)
        return await _beside(baselines.survey(client, self.setup), ahead)


class Examine(Tagged, frozen=True):
    """Put one candidate through the gates."""

    answer: ClassVar[type] = gates.Verdict
    setup: Setup
    examination: gates.Examination

    async def perform(self, client: Client) -> gates.Verdict:
        return await gates.examine(client, self.setup, self.examination)


class CountCalls(Tagged, frozen=True):
    """Collect hardware counters for some of a candidate's calls."""

    answer: ClassVar[type] = edit_counters.EditCounters
    setup: Setup
    recipe: Recipe
    calls: tuple[int, ...]

    async def perform(self, client: Client) -> edit_counters.EditCounters:
        return await edit_counters.count_calls(client, self.setup, self.recipe, self.calls)


AnyOperation = Prepare | PrepareWithoutDomains | Survey | Examine | CountCalls
