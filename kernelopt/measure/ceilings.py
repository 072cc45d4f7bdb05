"""Measuring a device's memory bandwidth and matrix rates."""

import importlib.metadata
import platform
import time
from collections.abc import Callable

import psutil
import torch

from kernelopt.errors import InputError
from kernelopt.measure.roofline import Hardware
from kernelopt.runtime.device import device_name
from kernelopt.settings import DeviceKind


def measure_hardware(kind: DeviceKind) -> Hardware:
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError(f"torch {torch.__version__} finds no CUDA device here. Set the device to cpu.")
    gpu = torch.cuda.get_device_properties(0) if kind == "cuda" else None
    return Hardware(
        kind=kind,
        name=device_name(kind),
        memory_bytes=gpu.total_memory if gpu else psutil.virtual_memory().total,
        multiprocessors=gpu.multi_processor_count if gpu else torch.get_num_threads(),
        capability=(gpu.major, gpu.minor) if gpu else None,
        l2_bytes=gpu.L2_cache_size if gpu else None,
        shared_memory_bytes=gpu.shared_memory_per_block_optin if gpu else None,
        bytes_per_ms=_bandwidth(kind),
        flops_per_ms=_matrix_rates(kind),
        versions=versions(),
    )


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in ("triton", "kernelopt"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def _bandwidth(kind: DeviceKind) -> float:
    """The better of a copy and a pure read, on buffers that no cache holds."""
    source = torch.rand(2**29 if kind == "cuda" else 2**25, device=kind)
    target = torch.empty_like(source)
    return source.nbytes * max(2 / _best_ms(lambda: target.copy_(source), kind), 1 / _best_ms(source.sum, kind))


def _matrix_rates(kind: DeviceKind) -> dict[str, float]:
    matrix = torch.randn((4096, 4096) if kind == "cuda" else (1024, 1024), device=kind)

    def rate(operand: torch.Tensor) -> float:
        return float(2 * len(operand) ** 3 / _best_ms(lambda: operand @ operand, kind))

    rates = {"float32": rate(matrix)}
    if kind == "cuda":
        rates["half"] = rate(matrix.half())
        torch.backends.cuda.matmul.allow_tf32 = True
        rates["tf32"] = rate(matrix)
        torch.backends.cuda.matmul.allow_tf32 = False
    return rates


def _best_ms(work: Callable[[], object], kind: DeviceKind) -> float:
    repeats = 8 if kind == "cuda" else 1  # enough to hide a launch and a synchronisation
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(kind).synchronize()
        times.append((time.perf_counter() - start) * 1000 / repeats)
    return min(times)
