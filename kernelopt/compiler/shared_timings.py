"""Lets workers share the timings from which Inductor chooses a kernel's launch configuration.

Inductor's own cache is read as a kernel is loaded, and goes by its name. So stock modes that compile side by side each
time every kernel, and so does a candidate whose edit has renumbered them. All that has the GPU to itself.
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import code_hash, get_path, write_atomic
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelopt.compiler.configurations import plain
from kernelopt.compiler.phases import Phase


def install(benchmarking: Phase) -> None:
    """For the life of this process."""
    measure = CachingAutotuner.benchmark_all_configs

    @functools.wraps(measure)
    def measure_once(kernel: Any, *args: Any, **kwargs: Any) -> dict[Any, float]:
        path = Path(get_path(_key(kernel, [*args, *kwargs.values()]), "timings")[2])  # pruned with Inductor's entries
        if not path.exists():
            with benchmarking():
                if not path.exists():  # another worker may have timed it while this one waited
                    timings = measure(kernel, *args, **kwargs)
                    write_atomic(str(path), json.dumps([timings[each] for each in kernel.launchers]), make_dirs=True)
        return dict(zip(kernel.launchers, json.loads(path.read_text()), strict=True))

    CachingAutotuner.benchmark_all_configs = measure_once


def _key(kernel: Any, arguments: Sequence[Any]) -> str:
    body = kernel.fn.src.replace(kernel.fn.__name__, "")
    forms = [(each.shape, each.stride()) if torch.is_tensor(each) else each for each in arguments]
    configs = [plain(launcher.config) for launcher in kernel.launchers]
    return code_hash(body, repr((torch.__version__, kernel.triton_meta, forms, configs)))
