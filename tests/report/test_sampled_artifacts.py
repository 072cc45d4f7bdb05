import json
import math
import sys

import pytest
import torch

from benchmarks import sampled_artifacts
from benchmarks.plain_problem import in_float64, largest_error
from benchmarks.whole_campaign import RELOADED
from tests.report.test_whole_campaign import campaign, won

TIMED = {"device": "CPU", "speedup": 2.1, "reported_speedup": 2.0}


def test_an_error_is_taken_wherever_the_truth_is_finite():
    truth = (torch.tensor([1.0, math.nan]).double(), torch.tensor([3]))
    assert largest_error((torch.tensor([1.5, 9.0]), torch.tensor([3])), truth) == 0.5
    assert largest_error((torch.tensor([math.nan, 9.0]), torch.tensor([3])), truth) == math.inf


class RandomState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LSTM(8, 32)

    def forward(self, x):
        return self.layer(x, (torch.randn(1, 4, 32), torch.ones(1, 4, 32)))[0][torch.arange(2)]


@torch.no_grad()
def test_the_truth_has_the_numbers_that_the_model_draws_and_makes():
    model, x = RandomState(), torch.rand(2, 4, 8)
    torch.manual_seed(0)
    eager, wide = model(x), in_float64(model)
    torch.manual_seed(0)
    truth = wide(x)
    assert truth.dtype == torch.float64
    assert 0 < largest_error(eager, truth) < 1e-6


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command on two artifacts, with these answers for 1/2's errors. Gives its status, rows and scripts."""
    (tmp_path / "level1").mkdir()
    for number in (1, 2):
        (tmp_path / "level1" / f"{number}_model.py").touch()
    folder = campaign(tmp_path / "whole", {"1/1": won(2.0), "1/2": won(2.0), "1/3": won(1.0)})
    monkeypatch.setattr(sys, "argv", ["sampled_artifacts", str(tmp_path), str(folder)])

    def check(*answers):
        ran, left = [], list(answers)

        def report(script, arguments, kernels):
            ran.append(script)
            if script == "reload_artifact":
                return TIMED
            return left.pop(0) if arguments[1].name == "1_2" else errors(True)

        monkeypatch.setattr(sampled_artifacts, "_report", report)
        return sampled_artifacts.main(), json.loads((folder / RELOADED).read_text()), ran

    return check


def errors(within):
    return {"errors": {"as given": {"within_the_rule": True}, "signed": {"within_the_rule": within}}}


def test_nothing_is_timed_beside_a_check_of_errors_and_nothing_is_measured_twice(check):
    status, rows, ran = check(errors(True))
    assert (status, rows) == (0, dict.fromkeys(("1/1", "1/2"), TIMED | {"within_the_rule": True}))
    assert ran == ["artifact_errors"] * 2 + ["reload_artifact"] * 2
    assert check() == (0, rows, [])


def test_a_check_that_crashes_beside_others_runs_again_alone(check):
    assert check({"error": "out of memory"}, errors(True))[0] == 0


def test_a_check_that_crashes_alone_too_fails(check):
    status, rows, _ = check({"error": "out of memory"}, {"error": "no such edit"})
    assert (status, rows["1/2"]) == (1, {"error": "no such edit"})


def test_an_error_outside_the_rule_gets_no_second_try(check):
    status, rows, _ = check(errors(False), errors(True))
    assert (status, rows["1/2"]["within_the_rule"]) == (1, False)
