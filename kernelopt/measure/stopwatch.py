"""Timing calls, on inputs that change so that a candidate gains nothing by caching its answer."""

import gc
import math
import random
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from kernelopt.compiler.internals import Event, synchronize
from kernelopt.workers.link import Link
from kernelopt.workload.draws import compact, fold_into, input_tensors
from kernelopt.workload.problem import Inputs, Problem

WARM_UP_MS, REPEAT_MS, BATCH_MS = 25, 100, 200
MIN_REPEATS, MAX_REPEATS = 3, 2000
_FLUSH_BYTES = 256 * 2**20


class Stopwatch:
    def __init__(self, problem: Problem, link: Link, share: float = 1.0) -> None:
        """`share` is the part of a round's usual time that each of its rounds takes."""
        self.problem, self.link, self.share = problem, link, share
        self.cuda = problem.device.type == "cuda"
        self.ms = math.nan  # the median of the latest round

    def round(self, call: Callable[..., Any], inputs: Inputs, reset: Callable[[], None]) -> Any:
        """Every call sees other contents at the same addresses. The last sees `inputs`, and its result is returned."""
        args, kwargs = inputs
        refill = self._refiller(inputs)
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda") if self.cuda else None
        readings: list[Callable[[], float]] = []

        def timed(last: bool = False) -> Any:
            refill(last)
            if last:
                reset()
            if flush is None:
                began = perf_counter()
                result = call(*args, **kwargs)
                ms = (perf_counter() - began) * 1000
                readings.append(lambda: ms)
                return result
            start, end = Event(enable_timing=True), Event(enable_timing=True)
            flush.zero_()
            start.record(stream)
            result = call(*args, **kwargs)
            end.record(stream)
            readings.append(lambda: start.elapsed_time(end))
            return result

        stream = torch.cuda.current_stream() if self.cuda else None
        with self.link.lease("exclusive", "timing"):
            gc.disable()
            try:
                each_ms = self._warm_up(timed)
                readings.clear()
                for _ in range(min(max(round(self.share * REPEAT_MS / each_ms), MIN_REPEATS), MAX_REPEATS) - 1):
                    timed()
                result = timed(last=True)
            finally:
                gc.enable()
            synchronize()
            self.ms = max(statistics.median(read() for read in readings), 1e-6)
        return result

    def _warm_up(self, timed: Callable[[], Any]) -> float:
        timed()  # this one may allocate
        synchronize()
        began, calls = perf_counter(), 0
        while (elapsed := (perf_counter() - began) * 1000) < self.share * WARM_UP_MS:
            for _ in range(calls // 2 + 1):
                timed()
            calls += calls // 2 + 1
            synchronize()
        return elapsed / calls

    def _refiller(self, inputs: Inputs) -> Callable[[bool], None]:
        """Writes go through `.data`, which leaves no trace in a tensor's version."""
        tensors = [(compact(tensor.data), domain) for _, tensor, domain in input_tensors(inputs, self.problem.domains)]
        floats = any(tensor.is_floating_point() for tensor, _ in tensors)
        originals = [(tensor, tensor.clone(), domain) for tensor, domain in tensors]
        generator = random.Random()  # unseeded, so that no two rounds repeat their contents

        def refill(last: bool) -> None:
            for tensor, original, domain in originals:
                if last or domain == "given":
                    tensor.copy_(original)
                elif tensor.is_floating_point():  # shrinking keeps signs, zeros and most domains
                    torch.mul(original, generator.uniform(0.8, 0.97), out=tensor)
                    if isinstance(domain, tuple | list):
                        fold_into(tensor, *domain)
                elif not floats and tensor.ndim > 1:
                    tensor.copy_(original.roll(generator.randrange(tensor.shape[-1] or 1), -1))

        return refill

    def batch(self, call: Callable[..., Any], inputs: Inputs) -> int:
        """Calls back to back between two readings of the host's clock, with every stream drained."""
        args, kwargs = inputs
        with self.link.lease("exclusive", "timing"):
            call(*args, **kwargs)
            self.link.tick()
            began, calls = perf_counter(), 0
            step = 1
            while (elapsed := (perf_counter() - began) * 1000) < BATCH_MS:
                if calls:
                    step = min(8 * step, math.ceil((BATCH_MS - elapsed) * calls / elapsed))
                for _ in range(step):
                    call(*args, **kwargs)
                calls += step
                synchronize()
            self.link.tick()
        return calls
