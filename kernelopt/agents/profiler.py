"""The profiler agent: it measures where a recipe's time goes."""

from kernelopt.dispatch.calls import DispatchMap
from kernelopt.recipe import WITHOUT_CUDA_GRAPHS, Recipe
from kernelopt.record import Record
from kernelopt.verify import protocol as p
from kernelopt.verify.client import Client, Setup, WorkerFailed


class Profile(Record, frozen=True):
    dispatch: DispatchMap
    problem: str | None = None  # why the map is empty, where the model could not be mapped
    device_seconds: float = 0.0


def mappable(recipe: Recipe) -> Recipe:
    """The nearest recipe that has a wrapper whose calls can be timed one by one."""
    mode = "default" if recipe.mode == "eager" else WITHOUT_CUDA_GRAPHS.get(recipe.mode, recipe.mode)
    return Recipe(mode, tuple(edit for edit in recipe.edits if edit is not recipe.dispatch("cuda_graph")))


async def profile(client: Client, setup: Setup, recipe: Recipe) -> Profile:
    async def attempt() -> DispatchMap:
        async with client.workers_for(1, setup) as (worker,):
            return (await worker.ask(p.MapDispatch(recipe), p.Mapped)).dispatch

    try:
        return Profile(await client.with_room(attempt), None, client.device_seconds)
    except WorkerFailed as failure:
        return Profile(DispatchMap((), (), {}), str(failure), client.device_seconds)
