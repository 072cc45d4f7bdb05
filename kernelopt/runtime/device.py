"""The names of a device: as results and artifacts give it, and among the leases."""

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


def lease_name(device: torch.device) -> str | None:
    """None for a CPU, which no lock between processes covers."""
    return str(torch.cuda.get_device_properties(device).uuid).replace("-", "") if device.type == "cuda" else None
