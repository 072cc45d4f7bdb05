import asyncio
import tempfile
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from kernelopt.measure import generation
from kernelopt.workers import host_lock

MS = {"ours": 1.0, "eager": 9.0, "default": 4.0, "max-autotune-no-cudagraphs": 3.0}


def is_taken():
    async def enter():
        async with host_lock.holding("gpu", exclusive=False):
            return False

    try:
        return asyncio.run(asyncio.wait_for(enter(), 0.02))
    except TimeoutError:
        return True


def test_rounds_hold_the_gpu_and_leave_out_a_mode_that_is_far_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    alone = Counter()

    def milliseconds(side, prompt, count):
        alone[side] += count > 1 and is_taken()
        return MS[side] * count

    monkeypatch.setattr(generation, "milliseconds", milliseconds)
    monkeypatch.setattr(generation, "stock_generate", lambda model, mode: mode)
    monkeypatch.setattr(generation, "lease_name", lambda device: "gpu")
    model, prompt = SimpleNamespace(device=torch.device("cpu")), {"input_ids": torch.zeros(1, 4)}
    compared = generation.compare(model, "ours", [prompt], 4, list(MS)[2:], 5, [0.5])
    assert alone == dict.fromkeys(MS, 5) | {"eager": 2}
    assert compared.best == "max-autotune-no-cudagraphs"
    assert {mode: each.speedup for mode, each in compared.speeds.items()} | {"ours": 1} == pytest.approx(MS)
    assert not is_taken()
