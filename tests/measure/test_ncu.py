"""The recorded report is Nsight Compute's, for four kernels on an H200."""

import re
import shlex
from pathlib import Path

import msgspec
import pytest

from kernelopt.agents.analyst import tier
from kernelopt.ir.dispatch_map import Call
from kernelopt.measure import counters, ncu
from kernelopt.measure.roofline import Hardware

RECORDED = Path(__file__).parents[1] / "recorded/ncu_four_kernels.csv"
REPORT = RECORDED.read_text()
KERNELS = {counters.kernel: counters for counters in ncu.distill(REPORT)}
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"


def tier_of(name, moved, bytes_per_ms):
    hardware = Hardware(
        "cuda", "H200", 140 << 30, 132, (9, 0), 60 << 20, 227 << 10, bytes_per_ms, {"float32": 5e10}, {}
    )
    counters = KERNELS[name]
    return tier(Call(0, "triton", name, (), (), (), (), counters.ms, moved, 0), hardware, "default", counters)


@pytest.mark.parametrize("bytes_per_ms", [4.0e9, 4.8e9], ids=["a copy's rate", "the data sheet's"])
@pytest.mark.parametrize(
    ("name", "moved", "expected"),
    [
        ("row_softmax", 2**28, "memory-bound"),
        ("iterate_tanh", 2**28, "near-optimal"),
        ("tiny_grid", 2**22, "underutilized"),
        ("column_sum", 2**27, "memory-bound"),
    ],
)
def test_each_recorded_kernel_gets_its_tier(name, moved, expected, bytes_per_ms):
    assert tier_of(name, moved, bytes_per_ms) == expected


def test_busy_memory_is_near_optimal_only_if_the_bytes_were_needed():
    assert KERNELS["column_sum"].memory > 90
    assert tier_of("column_sum", 2**27, 4.2e9) == "memory-bound"
    assert tier_of("column_sum", 7 * 2**27, 4.2e9) == "near-optimal"


def test_figures_are_read_in_one_unit_whatever_the_report_uses():
    softmax = KERNELS["row_softmax"]
    assert (softmax.memory, softmax.compute, softmax.registers, softmax.grid) == (78.57, 28.64, 38, "(8192, 1, 1)")
    assert [counters.ms for counters in KERNELS.values()] == pytest.approx([0.06445, 0.2269, 0.4316, 0.302], rel=1e-3)
    assert [round(counters.gb_per_s) for counters in KERNELS.values()] == [3780, 700, 574, 14]


def test_an_older_release_that_spells_out_seconds_gives_the_same_figures():
    older, count = re.subn(r'(byte/|"[num]?)s"', r'\1second"', REPORT)
    assert count > 8
    assert ncu.distill(older) == tuple(KERNELS.values())


@pytest.mark.parametrize(
    ("unit", "gb_per_s"),
    [
        ("byte/second", 3.78e-9),
        ("Kbyte/second", 3.78e-6),
        ("Mbyte/s", 3.78e-3),
        ("byte/nsecond", 3.78),
        ("bit/s", None),
    ],
)
def test_a_rate_is_read_in_any_unit_and_never_as_the_percentage(unit, gb_per_s):
    header, *rows = REPORT[REPORT.index('"ID"') :].replace("Tbyte/s", unit).splitlines()
    (softmax,) = ncu.distill("\n".join([header, *(row for row in reversed(rows) if "row_softmax" in row)]))
    assert (softmax.gb_per_s, softmax.memory) == (pytest.approx(gb_per_s), 78.57)


def test_rules_about_the_whole_kernel_rank_before_those_about_one_unit():
    ranked = {name: [(item.rule, item.scope) for item in counters.advice] for name, counters in KERNELS.items()}
    assert ranked["column_sum"][0] == ("UncoalescedGlobalAccess", "global")
    assert ranked["tiny_grid"][0] == ("LaunchConfiguration", "global")
    assert ranked["iterate_tanh"] == [("FPInstructions", "global"), ("AchievedOccupancy", "local")]
    assert [scope for _, scope in ranked["row_softmax"]] == ["global"] * 3
    assert "HighPipeUtilization" in REPORT
    assert "HighPipeUtilization" not in str(ranked)


def test_the_distilled_report_is_under_two_thousand_tokens():
    text = "\n".join(map(str, KERNELS.values()))
    assert len(text) / 2.5 < 2000  # characters a token; English prose has about four
    assert "memory 94% (DRAM 15%)" in text


def test_a_report_that_is_cut_short_gives_the_kernels_that_it_completes():
    cut = REPORT[: REPORT.index('"column_sum"') + 5]
    assert ncu.distill(f"==PROF== Connected\n{cut}") == (KERNELS["row_softmax"],)


@pytest.fixture
def count(tmp_path, monkeypatch):
    """Count with an `ncu` that runs this shell text, which finds the report's path in $2."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def count(script):
        if script:
            (tmp_path / "ncu").write_text(f'#!/bin/sh\nwhile [ "$1" != --log-file ]; do shift; done\n{script}\n')
            (tmp_path / "ncu").chmod(0o755)
        return counters.count(None, ())

    return count


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "ncu is not installed, or not on PATH"),
        (f'echo "{DENIED}" > "$2"; exit 1', "this host denies GPU performance counters (ERR_NVGPUCTRPERM)"),
        ('echo "==ERROR== The driver is too old." > "$2"; exit 1', "ncu failed: The driver is too old."),
        ("exit 1", "ncu reported no kernel"),
    ],
    ids=["missing", "denied", "failing", "silent"],
)
def test_without_counters_there_is_a_reason(count, script, reason):
    counters, problem = msgspec.structs.astuple(count(script))
    assert (counters, problem.partition(";")[0]) == ((), reason)


def test_the_report_that_ncu_writes_comes_back_distilled(count):
    counted = count(f'/bin/cat {shlex.quote(str(RECORDED))} > "$2"')
    assert (counted.counters, counted.problem) == (tuple(KERNELS.values()), None)
