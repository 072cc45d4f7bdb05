"""Sparing Inductor's autotuner the repeats of a choice that cannot win. It calls each seven times, however slow."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

_MODEL_CALLS = 10
_LEAST_MS = 100  # below this the repeats cost little


def hopeless_ms(eager_ms: float) -> float:
    """A mode with one launch this slow loses to eager, so the order among such choices cannot change the baseline."""
    return max(_MODEL_CALLS * eager_ms, _LEAST_MS)


def install(eager_ms: Callable[[], float]) -> None:
    """For the life of this process. `eager_ms` gives the whole model's time, or infinity until that is known."""
    from torch._inductor.runtime.benchmarking import benchmarker  # slow to import

    repeated = benchmarker.benchmark_gpu

    @functools.wraps(repeated)
    def benchmark_gpu(launch: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_mode") != "all" and (ms := _busy_ms(launch)) > hopeless_ms(eager_ms()):
            return ms
        return repeated(launch, *args, **kwargs)

    vars(benchmarker)["benchmark_gpu"] = benchmark_gpu


def _busy_ms(launch: Callable[[], Any]) -> float:
    """For how long after the launch the GPU was seen at work. No compile, and no stall of the host, can add to it."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    launch()
    began = seen = time.perf_counter()
    while True:
        now = time.perf_counter()
        if stream.query():
            return (seen - began) * 1000
        seen = now
