import math
from types import SimpleNamespace

import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker

from kernelopt.compiler import early_stop
from kernelopt.compiler.internals import idle

REPEATED = object()


class Machine:
    """A host and a GPU on one made-up clock, in milliseconds."""

    def __init__(self, kernel_ms, compile_ms=0, stall_ms=0, cold_ms=0, fails=False):
        self.cold_ms, self.fails = cold_ms, fails
        self.kernel_ms, self.compile_ms, self.stall_ms = kernel_ms, compile_ms, stall_ms
        self.now = self.launches = 0
        self.busy_until = 5000  # with earlier work

    def launch(self):
        if self.fails:
            raise RuntimeError("invalid configuration")
        self.launches += 1
        self.now += self.compile_ms
        self.busy_until = max(self.now, self.busy_until) + self.kernel_ms + self.cold_ms * (self.launches == 1)

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def query(self):
        done = self.now >= self.busy_until
        self.now += 1 + self.stall_ms
        return done


@pytest.fixture
def autotune(monkeypatch):
    def autotune(machine, eager_ms, **options):
        monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", lambda launch, **_: REPEATED)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: machine)
        monkeypatch.setattr(early_stop, "time", SimpleNamespace(perf_counter=lambda: machine.now / 1000))
        early_stop.install(lambda: eager_ms)
        return benchmarker.benchmark_gpu(_callable=machine.launch, **options)

    return autotune


def test_a_choice_far_slower_than_the_whole_model_is_launched_only_twice(autotune):
    machine = Machine(kernel_ms=3000)
    assert autotune(machine, eager_ms=10) == pytest.approx(3000, abs=2)
    assert machine.launches == 2


@pytest.mark.parametrize(
    ("machine", "eager_ms"),
    [
        pytest.param({"kernel_ms": 3000}, 400, id="a slow model"),
        pytest.param({"kernel_ms": 3000}, math.inf, id="a model not timed yet"),
        pytest.param({"kernel_ms": 50}, 0.01, id="cheap repeats"),
        pytest.param({"kernel_ms": 2, "compile_ms": 3000}, 10, id="a slow first launch"),
        pytest.param({"kernel_ms": 2, "stall_ms": 3000}, 10, id="a stalled host"),
        pytest.param({"kernel_ms": 2, "cold_ms": 3000}, 10, id="one disturbed launch"),
        pytest.param({"kernel_ms": 2, "fails": True}, 10, id="a launch that fails"),
    ],
)
def test_any_other_choice_is_timed_as_inductor_times_it(autotune, machine, eager_ms):
    assert autotune(Machine(**machine), eager_ms) is REPEATED


def test_a_caller_that_wants_every_timing_gets_them(autotune):
    assert autotune(Machine(kernel_ms=3000), 10, return_mode="all") is REPEATED


@pytest.mark.gpu
@pytest.mark.parametrize(("cycles", "spared"), [(10**9, True), (10**4, False)])
def test_on_a_gpu_only_a_very_slow_launch_is_spared_the_repeats(monkeypatch, cycles, spared):
    monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", benchmarker.benchmark_gpu)
    early_stop.install(lambda: 1.0)
    launches = []
    assert benchmarker.benchmark(lambda: launches.append(idle(cycles)), device="cuda") > 0
    assert (len(launches) == 2) == spared
