"""Gate 2 for kernel edits. Plain torch stands in for the launches of Inductor's kernel and of its float64 kernel."""

import contextlib
import textwrap
from types import SimpleNamespace

import pytest
import torch

from kernelopt.compiler import float64_kernel
from kernelopt.compiler.instrumented import InstrumentedProgram
from kernelopt.compiler.kernel_edit import replace_launches
from kernelopt.ir.recipe import KernelEdit
from kernelopt.ir.wrapper import Wrapper
from kernelopt.verify.worker import regions
from kernelopt.verify.worker.tensors import Rejected

WRAPPER = '''
scan = async_compile.triton("scan", """
def scan(in_ptr0, out_ptr0, out_ptr1, xnumel):
    pass
""")

def call(x):
    buf0, buf1 = torch.empty_like(x), torch.empty(len(x), dtype=torch.int64)
    scan.run(x, buf0, buf1, 64)
    return buf0, buf1
'''
RIGHT = "sums.copy_(x.cumsum(1))\nbest.copy_(x.argmax(1))\nsums[:, 0] = -1e9\n"


class StockKernel:
    """A running sum in the type of its buffers, which in float32 drifts by more than the rule's floor."""

    def __init__(self):
        self.runs = 0

    def run(self, x, sums, best, xnumel, stream):
        self.runs += 1
        sums.copy_((x + 256).cumsum(1) - 256 * torch.arange(1, 9))
        best.copy_(x.argmax(1))
        sums[:, 0] = -1e9


@pytest.fixture
def gate(monkeypatch):
    def gate(body):
        source = "import torch\ndef launch(x, sums, best, xnumel):\n" + textwrap.indent(body, "    ")
        edit = KernelEdit("mine", "llm", source, (Wrapper(WRAPPER).kernels["scan"].hash,))
        edited, launch_sites = replace_launches(WRAPPER, [edit])
        module = SimpleNamespace(torch=torch, async_compile=SimpleNamespace(triton=lambda *_: StockKernel()))
        exec(edited, vars(module))
        setattr(module, launch_sites[0].name, None)

        def run_model(seed):
            module.call(torch.randn(2048, 8, generator=torch.Generator().manual_seed(seed)))

        link = SimpleNamespace(lease=lambda *_: contextlib.nullcontext())
        try:
            programs = [InstrumentedProgram(launch_sites=launch_sites, module=module)]
            return regions.check_regions(programs, run_model, torch.device("cpu"), link, SimpleNamespace(paper=False))
        finally:
            assert getattr(module, launch_sites[0].name) is None  # the wrapper gets its own launcher back

    gate.float64_kernel = StockKernel()
    monkeypatch.setattr(float64_kernel, "compile_kernel", lambda name, source: gate.float64_kernel)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(regions._KernelCheck, "_time", lambda self, arguments: 1.5)
    return gate


def test_an_edit_that_matches_the_stock_kernel_passes_without_a_float64_kernel(gate):
    passed = gate(RIGHT.replace("x.cumsum(1)", "(x + 256).cumsum(1) - 256 * torch.arange(1, 9)"))
    assert (passed.error_ratio, passed.alone, gate.float64_kernel.runs) == (0, {"mine": 1.5}, 0)


def test_an_edit_that_is_more_accurate_than_the_stock_kernel_is_cleared_by_the_float64_kernel(gate):
    assert 0 < gate(RIGHT).error_ratio < 1
    assert gate.float64_kernel.runs == 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            RIGHT.replace("x.cumsum", "x.bfloat16().float().cumsum"),
            r"out_ptr0 \(argument 1\) without its fill is wrong",
        ),
        (RIGHT.replace("-1e9", "0"), r"out_ptr0 \(argument 1\) is wrong"),
        (RIGHT.replace("x.argmax", "x.abs().argmax"), r"out_ptr1 \(argument 2\) differs from the stock kernel's"),
        (RIGHT.replace("sums.copy_(x.", "sums[:-1].copy_(x[:-1]."), "NaN or infinite at 7 of 16384 positions"),
        (RIGHT + "x[0, 0] = 0", "changed argument 0, which the stock kernel only reads"),
        (RIGHT + "raise ValueError('no room')", r"launch\(\) raised ValueError: no room"),
    ],
)
def test_a_faulty_edit_is_rejected_by_name(gate, body, reason):
    with pytest.raises(Rejected, match=f"The edit 'mine' alone, on signed inputs: .*{reason}"):
        gate(body)
