"""Workers are kept for further trusted candidates. They change no verdict, and hold nobody up."""

import asyncio

import msgspec
import pytest

from benchmarks.simulation.device import SimulatedScheduler
from benchmarks.simulation.problem import Behaviour
from benchmarks.simulation.worker import MEMORY_GIB, SimulatedForkServer, SimulatedWorker
from kernelopt.agents.profiler import profile
from kernelopt.config import resolve
from kernelopt.ir.interface import Interface
from kernelopt.ir.recipe import DispatchEdit, GraphEdit, Recipe
from kernelopt.measure.baselines import survey
from kernelopt.settings import Limits
from kernelopt.verify.calibration import prepare
from kernelopt.verify.gates import Examination, examine
from kernelopt.verify.operations import Prepare, Survey
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workers.process import Lost
from kernelopt.workers.scheduler import Book, Release
from kernelopt.workload.source import read_workload
from kernelopt.workload.spec import LiveWorkload
from tests.compiler.replay import pattern_of

RULE, LLM = (Recipe("default", (GraphEdit("edit", origin, "", "entry"),)) for origin in ("rule", "llm"))
GRAPHED = RULE.extended(DispatchEdit("CUDA graph", "rule", "cuda_graph"))


class Problem:
    """The steps of a search, each with a client of its own."""

    def __init__(self, scheduler, run, path, **settings):
        self.scheduler, self.run = scheduler, run
        workload, chosen = read_workload(path), resolve(effort="quick", **settings)
        hardware, prepared = run(self.client().hardware()), run(prepare(self.client(), workload, chosen))
        self.setup = Setup(workload, chosen, hardware, prepared.facts, prepared.trials)
        self.baselines = run(survey(self.client(), self.setup))

    def client(self):
        return Client(self.scheduler.perform, "problem", keeps_workers=True)

    def examine(self, recipe, timing="search"):
        examination = Examination(p.Edited(recipe, "replace"), self.baselines.best, timing, None)
        return self.run(examine(self.client(), self.setup, examination))

    def profile(self, recipe):
        return self.run(profile(self.client(), self.setup, recipe, counters=False))

    def end(self):
        self.run(self.scheduler.perform(Release(owner="problem")))


class Worker(SimulatedWorker):
    imported_ahead = False

    def __init__(self, limits, device):
        super().__init__(limits)
        self.device, self.loads, self.built = device, 0, []

    async def _perform(self, command):
        for _ in range(200 * isinstance(command, p.Import)):  # it outlasts the start of the step beside it
            await asyncio.sleep(0)
        async for message in super()._perform(command):
            yield message

    def _reply(self, command):
        self.loads += isinstance(command, p.Load)
        if isinstance(command, p.Import):
            self.imported_ahead = True
            return p.Answered(not self.device.import_takes_device)
        if isinstance(command, p.Load) and isinstance(command.workload, LiveWorkload):
            self._allowed_gib = MEMORY_GIB
            return p.Done()
        if isinstance(command, p.Build):
            self.built.append(command.spec)
            if isinstance(command.spec, p.Edited) and self.device.crashes(self):
                self.overdue = self.device.hangs
                self.kill()
                raise Lost("The process crashed.")
        return super()._reply(command)


class Device(SimulatedForkServer):
    import_takes_device = False

    def __init__(self):
        self.workers, self.crashes, self.hangs = [], lambda worker: False, False

    async def fork(self, limits):
        self.workers.append(Worker(limits, self))
        return self.workers[-1]

    def loaded(self):
        return sum(worker.loads > 0 for worker in self.workers)

    def alive_workers(self):
        return sum(not worker.ended.done() for worker in self.workers)

    def builders_of(self, recipe):
        return [worker for worker in self.workers if p.Edited(recipe, "replace") in worker.built]


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(SimulatedScheduler, "start_fork_server", lambda _: device)
    return device


@pytest.fixture
def problem(device, tmp_path):
    Behaviour().write(tmp_path / "net.py")
    with asyncio.Runner() as runner:
        modes = {"modes": ["eager", "default"]}
        yield Problem(SimulatedScheduler("device", "cuda"), runner.run, tmp_path / "net.py", timing=modes)


def test_a_search_with_rules_loads_the_problem_no_more_after_the_survey(problem, device):
    problem.profile(Recipe("default"))
    speedups = [problem.examine(RULE).speed.speedup for _ in range(4)]
    assert (speedups, device.loaded()) == (pytest.approx([2] * 4, rel=0.01), 3)
    (baseline,) = (worker for worker in device.workers if p.Stock("default") in worker.built)
    assert set(baseline.built) == {p.Stock("default")}
    problem.end()
    assert not device.alive_workers()


@pytest.mark.parametrize(
    ("recipe", "timing", "fresh"), [(LLM, "search", 1), (RULE, "none", 1), (RULE, "final", 3), (GRAPHED, "search", 0)]
)
def test_workers_that_are_not_kept(problem, device, recipe, timing, fresh):
    assert not problem.examine(recipe, timing).failed_gate
    (worker,) = device.builders_of(recipe)
    assert (device.loaded() - 3, worker.ended.done()) == (fresh, True)


@pytest.mark.parametrize("takes_device", [False, True])
def test_a_live_models_fresh_workers_have_imported_its_libraries_ahead(problem, device, takes_device):
    problem.end()
    device.workers, device.import_takes_device = [], takes_device
    live = LiveWorkload("Net", "hash", "", (), ".", "weights", libraries=("some.library",))
    problem.setup = msgspec.structs.replace(problem.setup, workload=live)
    problem.run(Prepare(live, problem.setup.settings).perform(problem.client()))
    problem.run(Survey(problem.setup).perform(problem.client()))
    assert problem.examine(RULE, "final").speed.wins
    builders = [(worker.imported_ahead, worker.loads, len(worker.built)) for worker in device.workers if worker.built]
    assert builders == [(not takes_device, 1, 1)] * 5
    problem.end()
    assert not device.alive_workers()


def test_a_range_has_time_to_compile_several_graphs(problem, device):
    facts = msgspec.structs.replace(problem.setup.facts, interface=Interface(timed=({"rows": 3},)))
    problem.setup = msgspec.structs.replace(problem.setup, facts=facts)
    problem.examine(LLM)
    (worker,) = device.builders_of(LLM)
    assert worker.limits.compile_seconds == 4 * problem.setup.settings.limits.compile_seconds


def test_with_frozen_weights_each_candidate_gets_a_fresh_worker(problem, device):
    frozen = msgspec.structs.replace(problem.setup.settings, freeze_weights=True)
    problem.setup = msgspec.structs.replace(problem.setup, settings=frozen)
    assert all(problem.examine(RULE).speed.wins for _ in range(2))
    assert [worker.loads for worker in device.builders_of(RULE)] == [1, 1]


def test_a_failure_in_a_kept_worker_counts_only_once_a_fresh_one_repeats_it(problem, device):
    device.crashes = lambda worker: worker.loads > 1
    assert problem.examine(RULE).speed.wins
    assert [worker.loads for worker in device.builders_of(RULE)] == [2, 1]


@pytest.mark.parametrize(("hangs", "tries"), [(False, 2), (True, 1)])
def test_a_candidate_that_crashes_or_hangs_costs_only_itself(problem, device, hangs, tries):
    device.crashes, device.hangs = lambda worker: True, hangs
    assert (problem.examine(RULE).failed_gate, len(device.builders_of(RULE))) == (1, tries)
    device.crashes = lambda worker: False
    assert problem.examine(RULE).speed.wins


@pytest.mark.parametrize(("spare_gib", "kept"), [(6, 3), (3, 1), (0, 0)])
def test_kept_workers_give_way_to_any_booking(problem, device, spare_gib, kept):
    problem.run(problem.scheduler.perform(Book("large", "other", 1, (MEMORY_GIB - spare_gib) * 2**30, Limits())))
    assert device.alive_workers() - 1 == kept


MODEL = """
class Model(nn.Module):
    def forward(self, x):
        return x.sin() + 1

def get_inputs():
    return [torch.randn(64)]
"""


def test_a_real_worker_judges_one_recipe_after_another_as_fresh_ones_would(verify, write, tmp_path):
    problem = Problem(verify.scheduler, verify.runner.run, write(MODEL), timing={"modes": ["eager"]})
    try:
        graphs = problem.profile(Recipe("eager", (DispatchEdit("capture", "rule", "contiguous"),))).dispatch.graphs

        def examine_edit(expression):
            """It notes each process that loads it."""
            source = f"import os\nprint(os.getpid(), file=open({str(tmp_path / 'pids')!r}, 'a'), flush=True)\n"
            source += f"entry = lambda x: {expression}"
            edit = GraphEdit("edit", "rule", source, "entry", (pattern_of(graphs[0], "sin"),))
            return problem.examine(Recipe("eager", (edit,))).failed_gate

        gates = list(map(examine_edit, ("x.sin()", "-(-x).sin()", "x.cos()", "os._exit(3)", "x.sin() * 1")))
    finally:
        problem.end()
    assert gates == [None, None, 2, 1, None]
    pids = (tmp_path / "pids").read_text().split()
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 4, 5]
