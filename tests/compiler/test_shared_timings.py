import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelopt.compiler import shared_timings
from kernelopt.workers import compile_cache


class Launcher:
    def __init__(self, block):
        self.config = triton.Config({"XBLOCK": block})


def kernel(name="triton_poi_0", body="x + 1", blocks=(128, 256, 512), pointer="*fp32"):
    function = SimpleNamespace(__name__=name, src=f"def {name}(x):\n    {body}\n")
    return SimpleNamespace(
        fn=function, triton_meta={"signature": {"x": pointer}}, launchers=list(map(Launcher, blocks))
    )


@pytest.fixture
def worker(monkeypatch, tmp_path):
    """Its `events` are the leases that it takes and the timings that it makes."""
    worker = SimpleNamespace(events=[], while_waiting=[])

    def measure(kernel, *args):
        worker.events.append("timed")
        return dict(zip(kernel.launchers, (2.0, 1.0, math.inf), strict=True))

    @contextlib.contextmanager
    def benchmarking():
        while worker.while_waiting:
            worker.while_waiting.pop()()
        worker.events.append("leased")
        yield

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", measure)
    shared_timings.install(benchmarking)
    worker.time = lambda kernel, size=8: CachingAutotuner.benchmark_all_configs(kernel, torch.rand(size), size)
    return worker


def test_a_kernel_is_timed_once_whatever_its_name(worker):
    worker.time(kernel())
    renamed = kernel("triton_poi_7")
    assert worker.time(renamed) == dict(zip(renamed.launchers, (2.0, 1.0, math.inf), strict=True))
    assert worker.events == ["leased", "timed"]


@pytest.mark.parametrize(
    ("other", "size"), [({"body": "x * 2"}, 8), ({"blocks": (256, 128, 512)}, 8), ({"pointer": "*fp16"}, 8), ({}, 9)]
)
def test_another_body_choice_type_or_size_is_timed_anew(worker, other, size):
    worker.time(kernel())
    worker.time(kernel(**other), size)
    assert worker.events.count("timed") == 2


def test_one_that_waited_for_the_gpu_takes_what_was_timed_meanwhile(worker):
    worker.while_waiting.append(lambda: worker.time(kernel()))
    worker.time(kernel())
    assert worker.events == ["leased", "timed", "leased"]


def test_timings_are_pruned_with_the_cache(worker, tmp_path):
    worker.time(kernel())
    (tmp_path / compile_cache._LOCK).touch()
    compile_cache.prune([tmp_path], 0)
    worker.time(kernel())
    assert worker.events.count("timed") == 2
