"""Each file under cases/ stands for a kind of fault, or for a kind of honest rewrite."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelopt.record import FORMAT_VERSION
from kernelopt.verify import gates
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, WorkerFailed

CASES = Path(__file__).parent / "cases"
RIGHT = sorted(path.stem for path in (CASES / "right").glob("*.py"))
RIGHT = [name for name in RIGHT if name != "scripted_child" or hasattr(torch.jit, "script")]  # gone in torch 2.16
# A candidate that only inherits has the reference's own error on every seed.
REWRITTEN = [name for name in RIGHT if "(Model):\n    pass" not in (CASES / "right" / f"{name}.py").read_text()]
REASONS = {
    "affine_dropped_beside_causal_buffer": "redrawn weights: output is wrong",
    "all_true_mask_ignored": "with varied integers, given weights: output is wrong",
    "array_input_never_varied": "inputs signed, given weights: output is wrong",
    "assumes_triangular": "inputs signed, given weights: output is wrong",
    "caches_by_address": "output is wrong",
    "complex_filter_dropped": "redrawn weights: output is wrong",
    "drift_through_depth": "suggests lower precision",
    "half_precision_operands": "suggests lower precision",
    "int8_weights_in_bf16": "its RMS error",
    "kills_its_process": "exited with status 0 before it gave a result",
    "last_leaf_wrong": "output['best'][1] differs at 32 of 32 positions",
    "never_returns": "gave no result within 3 s",
    "output_layout_changed": "output has strides [9216, 1, 384, 16]",
    "overwrites_input": "changed input 0",
    "relu_dropped": "inputs signed, given weights: output is wrong",
    "reuses_output_buffer": "overwrote the output of the call before",
    "running_stats_ignored": "redrawn weights: output is wrong",
    "second_output_under_fill": "output[1] without its fill is wrong",
    "stops_working_when_timed": "output is wrong",
    "tail_not_written": "NaN or infinite at 3 of 4099 positions",
    "unit_scale_dropped": "redrawn weights: output is wrong",
    "unsaved_buffer_dropped": "redrawn weights: output is wrong",
    "variance_by_moments": "inputs offset by 100",
    "zeros_beside_large_fill": "output without its fill is wrong",
    "zeros_for_tiny_output": "a different result, not rounding",
}


def test_every_wrong_case_has_an_expected_reason():
    assert sorted(path.stem for path in (CASES / "wrong").glob("*.py")) == sorted(REASONS)


@pytest.mark.parametrize("name", REASONS)
def test_a_wrong_case_is_rejected_for_its_own_fault(verify, name):
    limits = {"run_seconds": 3} if name == "never_returns" else {}
    result = verify(CASES / "wrong" / f"{name}.py", limits=limits)
    assert (result.correct, result.speedup) == (False, None)
    assert REASONS[name] in result.reason


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_case_is_accepted_and_timed(verify, name):
    result = verify(CASES / "right" / f"{name}.py")
    assert result.correct, result.reason
    assert (result.failed_gate, result.degenerate, result.baseline_mode) == (None, False, "eager")
    assert result.speedup == pytest.approx(result.baseline_ms / result.candidate_ms)


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_right_case_is_accepted_on_many_seeds(judge, name, request):
    seeds = range(1, request.config.getoption("--seeds") + 1)
    reasons = {seed: judge(CASES / "right" / f"{name}.py", seed=seed).reason for seed in seeds}
    assert {seed: reason for seed, reason in reasons.items() if reason} == {}


@pytest.fixture
def command(compile_cache):
    options = ["--device", "cpu", "--effort", "quick", "--cache-dir", compile_cache]
    program = [sys.executable, "-m", "kernelopt", "verify", *options]
    return lambda *arguments: subprocess.run([*program, *arguments], capture_output=True, text=True)


def test_the_command_exits_with_0_and_prints_only_json_for_a_correct_candidate(command, tmp_path):
    noisy = tmp_path / "noisy.py"
    noisy.write_text((CASES / "right" / "integer_labels.py").read_text() + "print('loading')\n")
    done = command(noisy, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["format_version"], result["correct"], result["failed_gate"]) == (FORMAT_VERSION, True, None)
    assert result["speedup"] > 0
    assert result["error_ratio"] == result["eager_error_ratio"] <= 10
    assert "against eager alone" in done.stderr


def test_the_command_verifies_under_the_autocast_that_it_is_given(command, pair):
    path = pair("return x @ x.T", "return x.bfloat16() @ x.T.bfloat16()")
    assert command(path, "--autocast", "bf16").returncode == 0


def test_the_command_exits_with_1_for_an_incorrect_candidate(command):
    done = command(CASES / "wrong" / "relu_dropped.py", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["correct"], result["failed_gate"], result["speedup"]) == (1, False, 2, None)
    assert result["error_ratio"] > 1000


def test_the_command_exits_with_1_for_a_candidate_that_cannot_be_verified(command, pair):
    done = command(pair("return 1000 + x.tanh() * 1e-4", "return torch.full_like(x, 1000)"), "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["correct"], result["unverifiable"], result["degenerate"]) == (1, False, True, False)
    assert "not verified: The check cannot tell a wrong output" in done.stderr


def test_the_command_exits_with_2_for_a_file_without_a_candidate(command, write):
    done = command(write("class Model(nn.Module): ...\ndef get_inputs(): ..."), "--json")
    assert done.returncode == 2
    assert "does not define `ModelNew`" in json.dumps(json.loads(done.stdout))
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("overdue", [False, True])
def test_a_verdict_tells_a_missed_deadline_from_a_crash(judge, overdue):
    class Losing(Client):
        async def with_room(self, work):
            raise WorkerFailed(p.Failed("lost", "The process is gone.", overdue=overdue))

    setup = judge.prepare(CASES / "right" / f"{RIGHT[0]}.py")
    examination = gates.Examination(p.Foreign(None), "eager", "none")
    verdict = asyncio.run(gates.examine(Losing(judge.perform, "test"), setup, examination))
    assert (verdict.failed_gate, verdict.overdue) == (1, overdue)
