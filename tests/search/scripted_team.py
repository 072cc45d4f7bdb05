"""A `Team` with no device: each edit has the gain that its script gives it, and gains multiply."""

import asyncio
import math
from dataclasses import dataclass, field

import msgspec

from kernelopt.agents import analyst, summarizer
from kernelopt.agents.executor import Execution
from kernelopt.agents.profiler import Profile
from kernelopt.errors import DeviceLost
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.pattern import Site
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import GraphEdit, KernelEdit
from kernelopt.measure import speed
from kernelopt.measure.baselines import Baselines
from kernelopt.measure.roofline import Hardware
from kernelopt.verify.calibration import Prepared
from kernelopt.verify.gates import Verdict
from kernelopt.workers.protocol import Draw, Facts, Trials
from kernelopt.workload.spec import FileWorkload, SourceFile

WORKLOAD = FileWorkload(SourceFile("net.py", {"net.py": ""}), ".")


@dataclass
class Idea:
    name: str
    gain: float
    final_gain: float | None = None  # when timed again, if that differs
    fails_in: str | None = None  # "search", "none" (gate 3, in a final too) or "final"
    hangs: bool = False
    alone: float = 1.0  # the speedup of its kernel, outside the model
    kernel: str | None = None  # by default, one of its own
    direction: str = "tiling"
    our_fault: bool = False  # where it fails
    noise: float = 1.0  # the factor by which its rounds differ
    is_graph_edit: bool = False
    predicted: float = 10.0
    removes_kernel: bool = False  # the model's only one, "hash"

    @property
    def edit(self):
        if self.is_graph_edit:
            return GraphEdit(self.name, "rule", f"# {self.name}", self.name, pinned=(Site("", (self.name,), (), ()),))
        return KernelEdit(self.name, "rule", f"# {self.name}", (self.kernel or self.name,))


@dataclass
class ScriptedTeam:
    ideas: list[Idea]
    stock_ms: dict[str, float] = field(default_factory=lambda: {"eager": 20.0, "default": 10.0})
    disturbed: list[dict[str, float]] = field(default_factory=list)  # what the first surveys find instead
    call: tuple[str, str] = ("triton", "fused")  # the kind and name of the model's only call
    graphs: tuple = ()
    floor_ms: int = 0
    host_ms: float = 0.0  # what the outside clock sees at least, without a CUDA graph
    replay_ms: float = 0.0  # the same, with one
    host_stall: float = 1.0  # the factor by which the host slows one final round, without a CUDA graph
    final_stock_share: float = 1.0  # of its earlier time, that the baseline takes in a final verdict
    device: str = "GPU A"
    lost_at: int | None = None  # the request that fails, counted from 0
    blind: tuple[str, ...] = ()  # the outputs for which the self-test fails
    requests: int = 0
    measured: list[str] = field(default_factory=list)  # the steps that a snapshot should keep
    tunings: list[str] = field(default_factory=list)  # each edit that a worker had to tune
    passed: dict[str, tuple] = field(default_factory=dict)  # by step, the regions that it was told had passed
    contexts: list = field(default_factory=list)

    async def _serve(self, step=None):
        self.requests += 1
        if self.requests - 1 == self.lost_at:
            raise DeviceLost("The scripted device has gone.")
        await asyncio.sleep(0)
        self.measured += [step] if step else []

    async def hardware(self):
        await self._serve()
        versions = {"torch": "2", "triton": "3"}
        return Hardware("cuda", self.device, 2**30, 1, None, None, None, 1.0, {"float32": 1.0}, versions)

    def verify(self, operation):
        return getattr(self, type(operation).__name__.lower())(*msgspec.structs.astuple(operation))

    async def prepare(self, workload, settings):
        await self._serve("prepare")
        flags = dict.fromkeys(("has_weights", "finite", "random", "narrow", "all_narrow", "tf32"), False)
        return Prepared(
            Facts(("x",), 1, self.floor_ms, 1, 20.0, (), (), **flags),
            Trials((Draw("as given"),), blind=self.blind),
            1.0,
        )

    async def survey(self, setup):
        await self._serve("survey")
        return Baselines(self.disturbed.pop(0) if self.disturbed else self.stock_ms, {}, 1.0)

    async def examine(self, setup, examination):
        recipe, timing = examination.spec.recipe, examination.timing
        ideas = [idea for idea in self.ideas if idea.edit in recipe.edits]
        step = f"{timing} {'+'.join(idea.name for idea in ideas)}"
        await self._serve(step)
        if any(idea.hangs for idea in ideas):
            await asyncio.Event().wait()
        if any(idea.fails_in == timing or (idea.fails_in, timing) == ("none", "final") for idea in ideas):
            if any(idea.our_fault for idea in ideas):
                return Verdict(1, "KernelOpt failed.", our_fault=True)
            return Verdict(3, "It is wrong on negative inputs.", device_seconds=1.0)
        gain = math.prod((timing == "final" and idea.final_gain) or idea.gain for idea in ideas)
        noise = math.prod(idea.noise for idea in ideas)
        stock = [[self.stock_ms[examination.baseline] * (self.final_stock_share if timing == "final" else 1)]] * 3
        rounds = [[self.stock_ms[recipe.mode] / gain * factor] for factor in (1 / noise, 1, noise)]
        on_host = timing == "final" and not recipe.dispatch("cuda_graph")
        rounds[1][0] *= self.host_stall if on_host else 1
        timed = speed.compare(stock, rounds)
        if timing == "final" and (least := self.host_ms if on_host else self.replay_ms) > timed.ms:
            timed = speed.settle(timed, speed.compare(stock, [[least]] * 3))
        alone = {idea.name: idea.alone for idea in ideas}
        self.passed[step] = examination.regions
        self.tunings += [idea.name for idea in ideas if idea.name not in examination.tuned]
        checked, timed = examination.model_gate_above is not None, None if timing == "none" else timed
        return Verdict(
            model_checked=checked,
            error_ratio=1.5,
            eager_error_ratio=2.5,
            speed=timed,
            device_seconds=1.0,
            alone=alone,
            tuned={idea.name: {} for idea in ideas},
            regions=tuple(idea.name for idea in ideas if idea.name not in examination.regions),
        )

    async def profile(self, setup, recipe, counters):
        await self._serve(f"profile {recipe.label}")
        call = Call(0, *self.call, (), (), (), (), 10.0, 1, 0)
        is_gone = call.kind != "triton" or any(idea.removes_kernel for idea in self.ideas if idea.edit in recipe.edits)
        return Profile(DispatchMap(self.graphs, (call,), {} if is_gone else {"hash": ""}), None, 1.0)

    async def analyze(self, setup, profile, ms):
        await self._serve()
        return analyst.analyze(setup, profile, ms)

    async def plan(self, context):
        await self._serve()
        self.contexts.append(context)
        return tuple(
            Plan(
                idea.name,
                "rule",
                idea.direction,
                (),
                "scripted",
                idea.predicted,
                context.recipe.extended(idea.edit).id,
                edit=idea.edit,
            )
            for idea in self.ideas
            if idea.direction not in context.barred
        )

    async def execute(self, context, plan, corrections):
        await self._serve()
        return Execution(next(idea.edit for idea in self.ideas if idea.name == plan.name))

    async def summarize(self, attempt):
        await self._serve()
        return summarizer.summarize_plainly(attempt)

    async def abandon(self):
        await self._serve()


def steps_of(team, kind):
    return [step.partition(" ")[2] for step in team.measured if step.startswith(kind)]
