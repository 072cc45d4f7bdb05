"""The profiler agent: it measures where a recipe's time goes."""

from collections.abc import Collection

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, Recipe
from kernelopt.measure.ncu import Counters
from kernelopt.record import Record
from kernelopt.settings import Vendor
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Role, Setup, WorkerFailed, is_trusted

_MOST_CALLS = 3
_LEAST_SHARE = 0.1


class Profile(Record, frozen=True):
    dispatch: DispatchMap
    problem: str | None = None  # why the map is empty, where the model could not be mapped
    device_seconds: float = 0.0
    counters: tuple[Counters, ...] = ()
    no_counters: str | None = None  # why, where they were asked for

    def counters_of(self, call: int) -> list[Counters]:
        """The kernels that a call launches, the slowest first."""
        name = self.dispatch.calls[call].name
        own = (item for item in self.counters if item.call == call or (item.call is None and item.kernel == name))
        return sorted(own, key=lambda item: -item.ms)


def mappable(recipe: Recipe) -> Recipe:
    """The nearest recipe that has a wrapper whose calls can be timed one by one."""
    mode = "default" if recipe.mode == "eager" else WITHOUT_CUDA_GRAPHS.get(recipe.mode, recipe.mode)
    return Recipe(mode, tuple(edit for edit in recipe.edits if edit is not recipe.dispatch("cuda_graph")))


def worth_counting(dispatch: DispatchMap, vendor: Vendor) -> tuple[int, ...]:
    """The few calls that hold most of the time that an edit may touch. Counters cost seconds a launch."""
    return dearest_of(
        dispatch, [index for index, call in enumerate(dispatch.calls) if call.kind != "vendor" or vendor != "keep"]
    )


def dearest_of(dispatch: DispatchMap, calls: Collection[int]) -> tuple[int, ...]:
    """The first of a repeated call stands for all, and counts with the time of all."""
    groups = (group for group in dispatch.repeats() if group[0] in calls)
    ms = {group[0]: sum(dispatch.calls[index].ms for index in group) for group in groups}
    ranked, total = sorted(ms, key=lambda index: -ms[index]), sum(ms.values())
    return (*ranked[:1], *(index for index in ranked[1:_MOST_CALLS] if ms[index] >= _LEAST_SHARE * total))


async def profile(client: Client, setup: Setup, recipe: Recipe, counters: bool) -> Profile:
    """Without counters, or where they cannot be had, the timings and the roofline stand alone."""

    untuned = setup.settings.rules and all(edit.origin != "rule" for edit in recipe.edits)
    tune_seconds = setup.settings.search.tune_seconds if untuned else 0
    role: Role | None = "trials" if is_trusted(recipe, setup.workload) else None

    async def attempt() -> tuple[DispatchMap, p.Counted]:
        async with client.workers_for(1, setup, reuse=[role]) as (worker,):
            worker.keep_for = role
            dispatch = (await worker.ask(p.MapDispatch(recipe, tune_seconds), p.Mapped)).dispatch
            calls = worth_counting(dispatch, setup.settings.vendor)
            if not (counters and calls and setup.hardware.kind == "cuda"):
                return dispatch, p.Counted((), None)
            try:
                return dispatch, await worker.ask(p.Count(recipe, calls), p.Counted)
            except WorkerFailed as failure:
                return dispatch, p.Counted((), f"ncu failed: {failure}")

    try:
        dispatch, counted = await client.with_room(attempt)
    except WorkerFailed as failure:
        return Profile(DispatchMap((), (), {}), str(failure), client.device_seconds)
    return Profile(dispatch, None, client.device_seconds, counted.counters, counted.problem)
