"""The name of a device, as results and artifacts give it."""

import platform
from pathlib import Path

import torch


def device_name(kind: str) -> str:
    if kind == "cuda":
        return str(torch.cuda.get_device_name())
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{models[0] if models else platform.machine()} (CPU, {torch.get_num_threads()} threads)"
