"""A candidate's Triton kernels are timed only as much as it takes to choose their configurations."""

import contextlib
import math

import pytest
import torch
from triton.runtime.autotuner import Autotuner

from kernelopt.compiler.configurations import watch_triton
from kernelopt.compiler.edit_source import load_source
from kernelopt.verify.worker.tuning import Tuning

# The result shows which configuration ran.
SOURCE = """
import triton
import triton.language as tl

def at_most(configs, arguments, **_):
    return [each for each in configs if each.kwargs["GAIN"] <= arguments["most"]]

configs = [triton.Config({"GAIN": gain}) for gain in range(5)]

@triton.autotune(configs, key=[], prune_configs_by={"early_config_prune": at_most})
@triton.jit
def kernel(out, most, GAIN: tl.constexpr):
    tl.store(out, GAIN)
"""


class Worker:
    """Launches the kernel, on a device where each configuration takes the given time."""

    def __init__(self, monkeypatch, device, ms, full_ms=None, earlier=None):
        self.device, self.brief, self.full = device, [], []
        self.tuning = Tuning(earlier or {}, self)

        def bench(tuner, *args, config, **kwargs):
            gain, is_brief = config.kwargs["GAIN"], "do_bench" in vars(tuner)
            (self.brief if is_brief else self.full).append(gain)
            return [(ms if is_brief else full_ms)[gain]]

        monkeypatch.setattr(Autotuner, "_bench", bench)
        watch_triton()

    def lease(self, mode, purpose):
        return contextlib.nullcontext()

    def gain(self, most=4, as_in_gate_2=False):
        out = torch.zeros(1, dtype=torch.int32, device=self.device)
        with contextlib.nullcontext() if as_in_gate_2 else self.tuning.compiling():
            load_source(SOURCE).kernel[(1,)](out, most)
        return out.item()


@pytest.fixture
def worker(monkeypatch, device):
    return lambda *args, **kwargs: Worker(monkeypatch, device, *args, **kwargs)


@pytest.mark.parametrize(
    ("brief_ms", "in_full", "chosen"),
    [
        ((3, 1, 2, math.inf, 5), [], 1),
        ((3, 1, 1.04, math.inf, 5), [1, 2], 2),
        ((1.04, 1.03, 1.02, 1.01, 1), [4, 3, 2], 2),
    ],
)
def test_only_the_configurations_that_look_fastest_are_timed_in_full(worker, brief_ms, in_full, chosen):
    first = worker(brief_ms, full_ms=(1, 1, 0.9, 1, 1))
    assert (first.gain(), first.brief, first.full) == (chosen, [0, 1, 2, 3, 4], in_full)


def test_a_later_worker_runs_the_earlier_choice_untimed_in_the_model_and_in_gate_2(worker):
    first = worker((5, 4, 3, 1, 2))
    assert first.gain() == 3
    later = worker((1, 2, 3, 4, 5), earlier=first.tuning.chosen)
    assert (later.gain(), later.gain(as_in_gate_2=True), later.brief, later.full) == (3, 3, [], [])
    assert later.tuning.chosen == first.tuning.chosen


def test_a_choice_for_other_arguments_is_not_taken_even_in_the_same_process(worker):
    first = worker((5, 4, 3, 1, 2))
    assert first.gain() == 3
    later = worker((2, 1, 3, 4, 5), earlier=first.tuning.chosen)
    assert (later.gain(most=3), later.brief) == (1, [0, 1, 2, 3])


def test_an_earlier_choice_that_the_kernel_rules_out_is_not_taken(worker):
    first = worker((3, 2, 1, 4, 5))
    assert first.gain(most=2) == 2
    later = worker((3, 1, 2, 4, 5), earlier={key: own | {"GAIN": 4} for key, own in first.tuning.chosen.items()})
    assert later.gain(most=2) == 1
