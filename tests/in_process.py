"""A live model's gates and rules without workers, and the module that a search would then deliver."""

import asyncio
import contextlib

import torch

from kernelopt.config import resolve
from kernelopt.ir.recipe import DispatchEdit, Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.proposal import RuleContext
from kernelopt.runtime.module import optimized_module
from kernelopt.verify import calibration, gates
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workers.scheduler import Answer, Ask, Book, Describe
from kernelopt.workers.session import Session
from kernelopt.workload.live import pack

CPU = Hardware("cpu", "test", 2**36, 1, None, None, None, 1e3, {"float32": 1e2}, {})  # so slow that every rule gains


class LiveProblem:
    def __init__(self, model, cases, folder, dynamic_shapes=None, **settings):
        self.model, chosen = model, resolve(effort="quick", **settings)
        workload = pack(model, cases, {}, folder / "model.pt", dynamic_shapes)
        prepared = asyncio.run(calibration.prepare(Client(self.perform, "test"), workload, chosen))
        self.setup = Setup(workload, chosen, CPU, prepared.facts, prepared.trials)
        self.interface = prepared.facts.interface

    def lease(self, mode, purpose):
        return contextlib.nullcontext()

    async def perform(self, operation):
        match operation:
            case Describe():
                return Answer(p.Measured(CPU))
            case Book():
                torch._dynamo.reset()
                self.session = Session(self)
            case Ask(command=command):
                return Answer(self.session.answer(command))
        return Answer()

    def context(self):
        recipe = Recipe("eager", (DispatchEdit("capture", "rule", "contiguous"),))
        mapped = self.session.answer(p.MapDispatch(recipe))
        assert isinstance(mapped, p.Mapped), mapped
        return RuleContext(Recipe("eager"), 1e-3, mapped.dispatch, CPU, "default")

    def recipe(self, rule, mode="eager"):
        return Recipe(mode, (next(rule.propose(self.context())).edit,))

    def verdict(self, recipe):
        examination = gates.Examination(p.Edited(recipe, "replace"), "eager", "none")
        return asyncio.run(gates.examine(Client(self.perform, "test"), self.setup, examination))

    def delivered(self, recipe, **options):
        signatures = self.setup.facts.signatures
        edits = dict.fromkeys(signatures, frozenset(edit.id for edit in recipe.edits))
        return optimized_module(
            self.model, recipe, signatures, True, False, edits, interface=self.interface, baseline="eager", **options
        )  # fmt: skip
