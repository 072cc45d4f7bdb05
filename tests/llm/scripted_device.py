"""The real Coordinator, agents and Gateway, on a device that gives each edit the gain that its source claims."""

import ast
import asyncio
import math
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
from structlog.testing import capture_logs

from kernelopt.agents.profiler import Profile
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.recipe import DispatchEdit
from kernelopt.ir.wrapper import Wrapper
from kernelopt.llm.gateway import Gateway
from kernelopt.llm.transcript import Transcript
from kernelopt.measure import ncu, speed
from kernelopt.measure.baselines import Baselines
from kernelopt.measure.roofline import Hardware
from kernelopt.result import Result
from kernelopt.search.loop import Coordinator
from kernelopt.search.offline_team import OfflineTeam
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.store.snapshot import Snapshot
from kernelopt.verify.calibration import Prepared
from kernelopt.verify.gates import Verdict
from kernelopt.workers.protocol import Draw, Facts, Trials
from kernelopt.workload.spec import FileWorkload, SourceFile
from tests.llm.answers import code, lesson, plans, role_of

RECORDED = Path(__file__).parents[1] / "recorded"
WORKLOAD = FileWorkload(SourceFile("net.py", {"net.py": "class Model: 'the source of the model'"}), ".")
TENSOR = TensorType((4096, 1024), (1024, 1), "float32", "cuda")
STOCK_MS = 10.0
WRONG = "Its largest error is 0.5."


def chain(*kinds):
    """A graph in which each op reads the one before, and is named for its kind."""
    ops = [Op("x", "input", {}, TENSOR), Op("w", "weight", {}, TENSOR)]
    for kind, before in zip(kinds, ("x", *kinds), strict=False):
        weight = {"mat2": {"ref": "w"}} if kind == "mm" else {}
        ops.append(Op(kind, f"aten.{kind}.default", {"self": {"ref": before}, **weight}, TENSOR))
    return Graph("fingerprint", (*ops, Op("output", "output", {"0": [{"ref": kinds[-1]}]})))


def recorded_map(name, graph):
    """The calls and kernels are Inductor's own. Times and tensor types are made up."""
    wrapper = Wrapper((RECORDED / f"inductor_{name}.txt").read_text())
    calls = []
    for launch in wrapper.launches:
        arguments = tuple(str(item.value) if isinstance(item, ast.Constant) else TENSOR for item in launch.call.args)
        described = (launch.kind, launch.name, launch.source_ops, launch.reads, launch.writes, arguments)
        calls.append(Call(0, *described, 2.0, 10**8, 0, launch.kernel and launch.kernel.hash))
    return DispatchMap((graph,), tuple(calls), {kernel.hash: kernel.source for kernel in wrapper.kernels.values()})


class ScriptedDevice(OfflineTeam):
    def __init__(self, run, settings, name, dispatch):
        rates, versions = {"float32": 5e10, "tf32": 3e11}, {"torch": "2.11.0", "triton": "3.6.0"}
        hardware = Hardware("cuda", name, 80 << 30, 132, (9, 0), 50 << 20, 227 << 10, 3e9, rates, versions)
        self.gateway = Gateway(settings)
        super().__init__(run, self.gateway, hardware)
        self.dispatch, self.examined, self.counted = dispatch, [], 0

    def verify(self, operation):
        return getattr(self, type(operation).__name__.lower())(*msgspec.structs.astuple(operation))

    async def prepare(self, workload, settings):
        flags = dict.fromkeys(("has_weights", "finite", "random", "narrow", "all_narrow", "tf32"), False)
        return Prepared(Facts(("x",), 1, 10**6, 1, STOCK_MS, (), (), **flags), Trials((Draw("as given"),)), 1.0)

    async def survey(self, setup):
        return Baselines({setup.settings.timing.modes[0]: STOCK_MS}, {}, 1.0)

    async def profile(self, setup, recipe, counters):
        if not counters:
            return Profile(self.dispatch)
        self.counted += 1
        report = (RECORDED / "ncu_four_kernels.csv").read_text()
        return Profile(self.dispatch, counters=ncu.distill(report.replace("row_softmax", self.dispatch.calls[0].name)))

    async def examine(self, setup, examination):
        recipe = examination.spec.recipe
        self.examined.append(recipe)
        gains = [1.1 if isinstance(edit, DispatchEdit) else float(edit.source.split()[2]) for edit in recipe.edits]
        if not all(gains):
            return Verdict(2, WRONG)
        timed = speed.compare([[STOCK_MS]] * 3, [[STOCK_MS / math.prod(gains)]] * 3)
        return Verdict(model_checked=True, error_ratio=1.0, speed=timed)

    async def abandon(self):
        pass


def module(gain, name=""):
    """A gain of 0 stands for wrong code."""
    return f"GAIN = {gain}  # {name}\ndef launch(*arguments): ...\ndef replacement(*inputs): ...\n"


def plan_name(request):
    return re.search(r"^# Plan: (.*)", request.turns[0], re.MULTILINE)[1]


class Script:
    """The planner gives one round of ideas a request. An idea's name ends in the gain of its code."""

    def __init__(self, *rounds):
        self.rounds = iter(rounds)

    def __call__(self, request):
        if (role := role_of(request)) == "planner":
            return plans(*next(self.rounds, ()))
        name = plan_name(request)
        return code(module(name.split()[-1], name)) if role == "executor" else lesson(f"We learnt from {name}.")


@dataclass
class Search:
    result: Result
    events: list
    device: ScriptedDevice
    entries: list

    @property
    def delivered(self):
        return [edit.name for edit in self.result.edits]

    def logged(self, event):
        return [entry for entry in self.events if entry["event"] == event]


def search(run, settings, device="GPU A", ops=("mm", "gelu", "exp"), wrapper="mlp_block"):
    team = ScriptedDevice(run, settings, device, recorded_map(wrapper, chain(*ops)))

    async def checked_search():
        await team.gateway.check()
        return await Coordinator(StoredSteps(team, Snapshot(run / "snapshot.json"), WORKLOAD, settings)).optimize()

    with capture_logs() as events:
        result, _ = asyncio.run(checked_search())
    return Search(result, events, team, Transcript(run).entries())
