"""Checks of torch, Triton, Helion and Ray. All but Ray are imported, in another process."""

import importlib.metadata
import re
import sys
from dataclasses import dataclass

import msgspec

from kernelopt.doctor import probe
from kernelopt.doctor.check import Check, Status
from kernelopt.doctor.programs import run
from kernelopt.record import Record

PROBE = (sys.executable, "-P", probe.__file__)
DEADLINE = 180.0  # seconds; a first import of torch from a network disk can take minutes
_LEAST_TORCH, _LEAST_RAY = (2, 11), (2, 61)
_TRITON_FOR = {(2, 11): "3.6", (2, 13): "3.7", (2, 14): "3.8", (2, 15): "3.9", (2, 16): "3.9"}


class Found(Record, frozen=True):
    """What the probe printed about one package, or about the GPU."""

    version: str = ""
    cuda: str | None = None  # the CUDA that torch was built with
    devices: tuple[str, ...] = ()
    absent: bool = False
    error: str | None = None

    @property
    def why(self) -> str:
        return " ".join((self.error or "").split())[:300].rstrip(".")


@dataclass(frozen=True)
class Probed:
    torch: Found
    triton: Found
    helion: Found
    gpu: Found


def probe_all() -> Probed:
    """What kills or stalls the probe gets the blame, and a new probe goes on from there."""
    found: dict[str, Found] = {}
    while waiting := [name for name in ("torch", "triton", "helion", "gpu") if name not in found]:
        ran = run([*PROBE, *waiting], DEADLINE)
        for line in ran.output.splitlines():
            if line.startswith(probe.MARK):
                found |= msgspec.json.decode(line.removeprefix(probe.MARK), type=dict[str, Found])
        if culprit := next((name for name in waiting if name not in found), None):
            found[culprit] = Found(error=f"Python {ran.failure or 'ended early'}")
        if not found["torch"].version:  # these two import torch
            found |= {"helion": Found(), "gpu": Found()}
    return Probed(**found)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_torch(torch: Found) -> Check:
    install = 'pip install "torch>=2.11"'
    if torch.absent:
        return Check("torch", "problem", "It is not installed.", install, True)
    if torch.error:
        return Check("torch", "problem", f"It fails to import: {torch.why}.", f"{install} --force-reinstall", True)
    if _release(torch.version) < _LEAST_TORCH:
        return Check("torch", "problem", f"{torch.version} is too old.", install, True)
    return Check("torch", "ok", f"{torch.version}, built {f'for CUDA {torch.cuda}' if torch.cuda else 'without CUDA'}")


def _partner(torch: str) -> str | None:
    """A CPU build of torch names no Triton, so the table comes first."""
    if known := next((triton for release, triton in _TRITON_FOR.items() if release == _release(torch)), None):
        return known
    try:
        needs = (
            importlib.metadata.requires("torch")
            if _release(importlib.metadata.version("torch")) == _release(torch)
            else []
        )
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((pin[1] for need in needs or () if (pin := re.match(r"triton\s*[=~]=\s*(\d+\.\d+)", need))), None)


def check_triton(probed: Probed) -> Check:
    triton, torch = probed.triton, probed.torch.version
    partner = _partner(torch)
    install = f'pip install "triton=={partner}.*"' if partner else "Install the Triton that your torch was built with."
    if triton.absent:
        status: Status = "problem" if probed.gpu.devices else "note"
        return Check("Triton", status, "It is not installed. Runs on a GPU need it.", install)
    if triton.error:
        return Check("Triton", "problem", f"It fails to import: {triton.why}.", install)
    if partner is None:
        return Check("Triton", "note", f"{triton.version}. Whether it pairs with this torch is not known.", install)
    if _release(triton.version) != _release(partner):
        return Check("Triton", "problem", f"{triton.version}, but torch {torch} pairs with {partner}.", install)
    return Check("Triton", "ok", f"{triton.version}, which pairs with torch {torch}")


def check_helion(helion: Found) -> Check:
    install = 'pip install "helion==1.5.0" filecheck'  # later releases fail on torch 2.11 or on Python 3.11
    if helion.absent:
        return Check("Helion", "note", "It is not installed. Only Helion files need it.", install)
    if helion.error:
        return Check("Helion", "problem", f"It fails to import: {helion.why}. Only Helion files need it.", install)
    if not helion.version:
        return Check("Helion", "note", "It cannot be tried without torch.", "Mend torch first.")
    return Check("Helion", "ok", helion.version)


def check_ray() -> Check:
    install = 'pip install "ray>=2.61"'
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return Check("Ray", "problem", "It is not installed.", install, True)
    if _release(version) < _LEAST_RAY:
        return Check("Ray", "problem", f"{version} is too old.", install, True)
    return Check("Ray", "ok", f"{version} is installed; it was not started")
