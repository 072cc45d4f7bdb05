import asyncio

import pytest
from msgspec.structs import replace

from kernelopt.config import resolve
from kernelopt.ir.graph import TensorType
from kernelopt.ir.interface import Axis, Dimension, Example, Interface, TensorInput
from kernelopt.measure import speed
from kernelopt.measure.small_calls import with_stock
from kernelopt.search.loop import Coordinator
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.snapshot import Snapshot
from tests.search.scripted_team import WORKLOAD, Idea, ScriptedTeam, steps_of
from tests.search.test_loop import only_on_roots

LENGTHS = (100, 10, 1)
EXAMPLE = Example((TensorInput(TensorType((100,), (1,), "float32", "cuda"), 0.0, (Axis(0, "length"),)),), {})
RANGE = Interface((EXAMPLE,), (Dimension("length", 1, 100),), tuple({"length": length} for length in LENGTHS))


class InRange(ScriptedTeam):
    final_gains = None  # by size

    async def prepare(self, workload, settings):
        prepared = await super().prepare(workload, settings)
        return replace(prepared, facts=replace(prepared.facts, signatures=("a", "b", "c"), interface=RANGE))

    async def examine(self, setup, examination):
        verdict, limit = await super().examine(setup, examination), examination.spec.recipe.least_elements
        gains = (examination.timing == "final" and self.final_gains) or [verdict.speed.speedup] * 3
        timed = speed.compare([LENGTHS] * 3, [[ms / gain for ms, gain in zip(LENGTHS, gains, strict=True)]] * 3)
        return replace(verdict, speed=with_stock(timed, [n < limit for n in LENGTHS], ran=False), least_elements=limit)


def searched(team, path):
    steps = StoredSteps(team, Snapshot(path / "snapshot"), WORKLOAD, resolve(search={"iterations": 2}))
    return asyncio.run(Coordinator(steps).optimize())


@pytest.mark.parametrize(
    ("gains", "finals", "outcome", "limit"),
    [((2, 2, 1), 1, "optimized", 0), ((2, 2, 0.9), 2, "optimized", 2), ((0.9, 2, 2), 1, "fallback", 0)],
)
def test_small_sizes_that_lose_in_the_final_are_left_to_stock_and_gated_again(gains, finals, outcome, limit, tmp_path):
    team = InRange([Idea("a", 2.0)])
    team.final_gains = gains
    for _ in range(2):  # a resumed run measures nothing again
        result, recipe = searched(team, tmp_path)
        assert (result.outcome, recipe.least_elements, steps_of(team, "final")) == (outcome, limit, ["a"] * finals)


@pytest.mark.parametrize(("gain", "tried"), [(1.4, ["a"]), (1.0, ["a", "b"])])
def test_a_variant_that_promises_far_less_waits_for_the_other_to_gain_nothing(gain, tried, tmp_path):
    team = InRange([Idea("a", gain, kernel="k", predicted=3.0), Idea("b", 1.2, kernel="k", predicted=2.0)])
    team.plan = only_on_roots(team.plan)
    searched(team, tmp_path)
    assert steps_of(team, "search") == tried


def test_a_range_that_loses_even_where_it_runs_stock_is_told_its_least_size(tmp_path):
    class SlowGuards(InRange):
        async def examine(self, setup, examination):
            verdict = await super().examine(setup, examination)
            *larger, smallest = verdict.speed.cases
            return replace(verdict, speed=replace(verdict.speed, cases=(*larger, replace(smallest, ms=2.0))))

    result, _ = searched(SlowGuards([Idea("a", 3.0)]), tmp_path)
    assert result.next_steps[0].text.endswith("0.50x on length 1. It lost nothing from length 10 up.")
