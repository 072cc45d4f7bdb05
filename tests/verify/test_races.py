"""Gate 1 rejects a candidate whose kernel has Hopper's race of a dot with its loop, which its results seldom show."""

from types import SimpleNamespace

import pytest
import torch
import triton

from kernelopt.compiler import racing_dots
from kernelopt.compiler.capture import describe, trace
from kernelopt.config import resolve
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.recipe import WHOLE_FILE, GraphEdit, KernelEdit, Recipe
from kernelopt.verify import gates, standalone
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client
from kernelopt.workload.source import read_workload

HAS_RACE = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
HAS_RACE &= tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
ON_HOPPER = pytest.mark.skipif(not HAS_RACE, reason="needs Hopper, and Triton before 3.9")

RACING, ADVISED = "tl.dot(left + left, right, total)", "tl.fma(tl.dot(left + left, right), 1.0, total)"
KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def doubled(a, b, out):
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, 512, 64):
        left, right = tl.load(a + row * 512 + k + column), tl.load(b + (k + row) * 64 + column)
        total = {step}
    tl.store(out + row * 64 + column, total)

def run(a, b):
    out = a.new_empty((64, 64))
    doubled[1,](a, b, out)
    return out
"""
INPUTS = "\ndef get_inputs():\n    return [torch.rand(64, 512).half(), torch.rand(512, 64).half()]\n"
MODEL = "class Model(nn.Module):\n    def forward(self, a, b):\n        return (a + a) @ b\n"


def objection(verify_on_gpu, path, recipe):
    async def examine():
        client = Client(verify_on_gpu.scheduler.perform, "test")
        setup = await standalone.set_up(client, read_workload(path), resolve(effort="quick"))
        return await gates.examine(client, setup, gates.Examination(p.Edited(recipe, "replace"), "eager", "none", None))

    verdict = verify_on_gpu.runner.run(examine())
    return verdict.reason


@pytest.mark.gpu
@ON_HOPPER
@pytest.mark.parametrize("step", [RACING, ADVISED])
def test_a_racing_edit_is_rejected_and_the_advice_mends_it(verify_on_gpu, write, step):
    inputs = [torch.rand(shape, device="cuda").half() for shape in ((64, 512), (512, 64))]
    graph = describe(trace(lambda a, b: (a + a) @ b, inputs))
    patterns = patterns_of([graph], [Site(graph.fingerprint, ("add", "mm"), ("arg0_1", "arg1_1"), ("mm",))])
    edit = GraphEdit("doubled", "llm", KERNEL.format(step=step), "run", patterns)
    reason = objection(verify_on_gpu, write(MODEL + INPUTS), Recipe("eager", (edit,)))
    assert reason.startswith("The kernel doubled has a race.") if step == RACING else reason == ""


@pytest.mark.gpu
@ON_HOPPER
@pytest.mark.parametrize("given", [RACING, ADVISED])
def test_a_kernel_file_may_race_only_if_it_did_as_given(verify_on_gpu, write, given):
    edit = KernelEdit("rewritten", "llm", KERNEL.format(step=RACING) + INPUTS, WHOLE_FILE)
    reason = objection(verify_on_gpu, write(KERNEL.format(step=given) + INPUTS), Recipe("eager", (edit,)))
    assert reason == "" if given == RACING else reason.startswith("The kernel doubled has a race.")


LAUNCHING = """
    from triton import JITFunction

    @JITFunction
    def racing():
        pass

    @JITFunction
    def safe():
        pass
"""


@pytest.mark.parametrize(
    ("given", "offered", "is_rejected"),
    [("safe", "racing", True), ("racing", "racing", False), ("racing", "safe", False)],
)
def test_a_race_is_rejected_if_the_reference_has_none(judge, pair, monkeypatch, given, offered, is_rejected):
    """Launching only names the kernel, so this needs no GPU."""
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, **_: SimpleNamespace(name=kernel.fn.__name__))
    monkeypatch.setattr(racing_dots, "races", lambda compiled: compiled.name == "racing")
    reason = judge(pair(*(f"{name}[1,]()\nreturn x.sin()" for name in (given, offered)), top=LAUNCHING)).reason
    assert reason.startswith("The kernel racing has a race.") if is_rejected else reason == ""
