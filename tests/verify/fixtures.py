import asyncio
import contextlib
import os
import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch

from kernelopt.config import resolve
from kernelopt.measure.roofline import Hardware
from kernelopt.verify import calibration, gates, standalone
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workers.scheduler import Answer, Ask, Book, Describe, DeviceScheduler
from kernelopt.workers.session import Session
from kernelopt.workload.source import read_source, read_workload


class Verifier:
    """What `kernelopt verify --effort quick` does, on one bench that stays warm between tests."""

    def __init__(self, device, cache):
        self.runner = asyncio.Runner()
        self.scheduler = DeviceScheduler("device", device, os.environ | {"SERVICE_API_KEY": "dummy"}, str(cache))

    def __call__(self, reference, candidate=None, **settings):
        async def run():
            client = Client(self.scheduler.perform, "test")
            chosen = resolve(**{"effort": "quick", "timing": {"modes": ["eager"], "final_rounds": 3}} | settings)
            setup = await standalone.set_up(client, read_workload(reference), chosen)
            return await standalone.verify(client, setup, candidate and read_source(candidate))

        return self.runner.run(run())


def _verifier(device, cache):
    verifier = Verifier(device, cache)
    yield verifier
    verifier.scheduler.close()
    verifier.runner.close()


@pytest.fixture(scope="session")
def verify(compile_cache):
    yield from _verifier("cpu", compile_cache)


@pytest.fixture(scope="session")
def verify_on_gpu(compile_cache):
    yield from _verifier("cuda", compile_cache)


@pytest.fixture
def write(tmp_path):
    """Write a Python file that already imports torch, nn and F."""

    def write(text, name="case.py"):
        path = tmp_path / name
        path.write_text("import torch\nimport torch.nn.functional as F\nfrom torch import nn\n" + textwrap.dedent(text))
        return path

    return write


class _UncontestedLink:
    def lease(self, mode, purpose):
        return contextlib.nullcontext()


@dataclass
class Ruling:
    reason: str  # empty for an accepted candidate
    trials: p.Trials
    error_ratio: float | None


class InProcess:
    """Gates 1 to 3 without workers, for candidates that leave the process as they found it."""

    hardware = Hardware("cpu", "test", 2**36, 1, None, None, None, 1e7, {"float32": 1e8}, {})

    def __call__(self, reference, candidate=None, **settings):
        return self.examine(self.prepare(reference, **settings), candidate)

    def prepare(self, reference, **settings):
        workload, chosen = read_workload(reference), resolve(**settings)
        prepared = asyncio.run(calibration.prepare(Client(self.perform, "test"), workload, chosen))
        return Setup(workload, chosen, self.hardware, prepared.facts, prepared.trials)

    def examine(self, setup, candidate=None):
        examination = gates.Examination(p.Foreign(candidate and read_source(candidate)), "eager", "none")
        verdict = asyncio.run(gates.examine(Client(self.perform, "test"), setup, examination))
        assert not verdict.our_fault, verdict.reason
        assert verdict.model_checked != bool(verdict.reason)
        return Ruling(verdict.reason, setup.trials, verdict.error_ratio)

    async def perform(self, operation):
        match operation:
            case Describe():
                return Answer(p.Measured(self.hardware))
            case Book():
                self.session = Session(_UncontestedLink())
            case Ask(command=command):
                return Answer(self.session.answer(command))
        return Answer()


@pytest.fixture
def judge(monkeypatch):
    for name in ("path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on small tensors, threads only wait for each other
    yield InProcess()
    torch.set_num_threads(threads)


@pytest.fixture
def pair(write):
    """Write a reference and a candidate from the bodies of their methods. ModelNew inherits from Model."""

    def body(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    def pair(old, new, inputs="torch.rand(16, 64)", init="pass", new_init="pass", args="x", top=""):
        parts = [textwrap.dedent(top), f"def get_inputs():\n    return [{inputs}]"]
        for header, setup, forward in (("Model(nn.Module)", init, old), ("ModelNew(Model)", new_init, new)):
            parts += [f"class {header}:", "    def __init__(self):", body("super().__init__()"), body(setup)]
            parts += [f"    def forward(self, {args}):", body(forward)]
        return write("\n".join(parts) + "\n")

    return pair
