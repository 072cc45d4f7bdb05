"""Whose error sets the limit: what the timed stock modes showed, and TF32 only where the user allows it."""

import asyncio

import pytest
import torch
from msgspec.structs import replace

from kernelopt.verify import gates
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client

CONVOLUTION = {"init": "self.conv = nn.Conv2d(8, 16, 3)", "inputs": "torch.rand(4, 8, 16, 16)"}
ROUNDED = """
    def rounded(x, bits):
        mantissa, exponent = x.frexp()
        return torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent)
    def convolve(self, x, bits):
        return F.conv2d(rounded(x, bits), rounded(self.conv.weight, bits), self.conv.bias)
"""


@pytest.fixture
def examine(judge, pair, monkeypatch):
    """A convolution with operands of so many bits, as on a GPU whose flags allow TF32. `stock` gives the modes'."""

    def examine(bits, stock=None, **settings):
        path = pair("return self.conv(x)", f"return convolve(self, x, {bits})", top=ROUNDED, **CONVOLUTION)
        setup = judge.prepare(path, **settings)
        setup = replace(setup, facts=replace(setup.facts, tf32=True))

        def stock_module(model, mode, *_, **__):
            examine.compiled.append(mode)
            return lambda x: judge.session.problem.namespace.convolve(model, x, stock[mode])

        monkeypatch.setattr("kernelopt.verify.worker.judge.stock_module", stock_module)
        examination = gates.Examination(p.Foreign(None), "eager", "none", stock_modes=tuple(stock or ()))
        return asyncio.run(gates.examine(Client(judge.perform, "test"), setup, examination))

    examine.compiled = []
    yield examine
    torch.backends.cuda.matmul.allow_tf32 = False  # a worker sets it for good


def test_a_flag_that_would_allow_tf32_earns_nothing(examine):
    verdict = examine(11, {"default": 24})
    assert verdict.failed_gate == 2
    assert verdict.error_ratio > 100


def test_the_precision_setting_allows_tf32_and_nothing_coarser(examine):
    verdict = examine(11, precision="tf32")
    assert verdict.reason == ""
    assert verdict.error_ratio < 2 < 100 < verdict.eager_error_ratio
    assert "RMS error" in examine(9, precision="tf32").reason


def test_tf32_that_any_timed_mode_used_is_the_bar_with_the_tighter_rms_factor(examine):
    stock = {"default": 24, "max-autotune-no-cudagraphs": 11}
    assert examine(11, stock).reason == ""
    assert "RMS error" in examine(9, stock).reason


def test_no_mode_is_compiled_for_a_candidate_that_passes_or_is_grossly_wrong(examine):
    assert [bool(examine(bits, {"default": 24}).reason) for bits in (24, 1)] == [False, True]
    assert examine.compiled == []


@pytest.mark.parametrize(("period", "is_accepted"), [(25, True), (1, False)])
def test_a_sixteen_bit_error_that_is_rarely_large_is_judged_on_more_seeds(judge, pair, period, is_accepted):
    """Each large one alone would fail the three seeds of its draw."""
    path = pair(
        "return x * 1.1",
        f"return (x.float() * 1.1 * (1 + 0.0065 * (next(CALLS) % {period} == 0))).bfloat16()",
        inputs="torch.randn(128, 128).bfloat16()",
        top="import itertools\nCALLS = itertools.count()",
    )
    examination = gates.Examination(p.Foreign(None), "eager", "none")
    verdict = asyncio.run(gates.examine(Client(judge.perform, "test"), judge.prepare(path), examination))
    assert ("its RMS error" not in verdict.reason, verdict.model_checked) == (is_accepted, is_accepted), verdict.reason
