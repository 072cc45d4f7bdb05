"""An early stop for Inductor's autotuner, which times every choice seven times, even one that cannot win."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import benchmarker

_MODEL_CALLS = 10
_LEAST_MS = 100  # below this the repeats cost little


def stop_above_ms(eager_ms: float) -> float:
    """A mode with one launch this slow loses to eager, so the order among such choices cannot change the baseline."""
    return max(_MODEL_CALLS * eager_ms, _LEAST_MS)


def install(eager_ms: Callable[[], float]) -> None:
    """For the life of this process. `eager_ms` gives the whole model's time, or infinity until that is known."""
    repeated = benchmarker.benchmark_gpu

    @functools.wraps(repeated)
    def benchmark_gpu(_callable: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        limit = stop_above_ms(eager_ms())
        with contextlib.suppress(Exception):  # what a failing launch means is for Inductor to say
            is_suspect = kwargs.get("return_mode") != "all" and _busy_ms(_callable) > limit
            if is_suspect and (ms := _busy_ms(_callable)) > limit:  # the first may have been cold or disturbed
                return ms
        return repeated(_callable, *args, **kwargs)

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
