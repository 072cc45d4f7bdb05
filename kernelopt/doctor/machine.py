"""Checks of the GPU, its driver and counters, the compiler and the cache folder."""

import os
import shutil
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from kernelopt.doctor import packages
from kernelopt.doctor.check import Check
from kernelopt.doctor.programs import run
from kernelopt.measure import ncu
from kernelopt.settings import cache_root

_SECONDS = 30
_ROOMY_GB = 2
_METRIC = "sm__cycles_elapsed.max"  # any counter needs the permission, and this one takes a single pass


def check_gpu(probed: packages.Probed) -> Check:
    smi = run(["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"], _SECONDS)
    listed = [] if smi.failure else [line.split(", ", 1) for line in smi.output.splitlines() if ", " in line]
    names = Counter(probed.gpu.devices or [name for _, name in listed])
    cards = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in names.items())
    cards += f", driver {listed[0][0]}" if listed else ""
    if probed.gpu.devices:
        return Check("GPU", "ok", cards)
    if not listed:
        why = probed.gpu.why or (smi.line_with("NVIDIA") or smi.line_with("NVML") or "").rstrip(".")
        fix = "For a GPU, install NVIDIA's driver; in a container, pass the GPU in (docker run --gpus all)."
        return Check("GPU", "note", f"None was found{f' ({why})' if why else ''}, so runs use the CPU.", fix)
    if not probed.torch.version:
        return Check("GPU", "note", f"{cards}. It cannot be tried without torch.", "Mend torch first.")
    if not probed.torch.cuda:
        return Check("GPU", "problem", f"{cards}, but torch was built without CUDA.", "Install a CUDA build of torch.")
    if not probed.gpu.error and "CUDA_VISIBLE_DEVICES" in os.environ:
        found = f"{cards}, but CUDA_VISIBLE_DEVICES hides it, so runs use the CPU."
        return Check("GPU", "note", found, "Unset CUDA_VISIBLE_DEVICES, or have it name a GPU.")
    fix = f"Install a driver that supports CUDA {probed.torch.cuda}, or a build of torch for this GPU and driver."
    return Check("GPU", "problem", f"{cards}, but torch cannot use it: {probed.gpu.why or 'it sees no device'}.", fix)


def check_counters(has_gpu: bool) -> Check:
    without = "Runs go on with timings and the roofline alone."
    if (executable := ncu.executable()) is None:
        fix = "Install Nsight Compute, and put ncu on PATH or set CUDA_HOME."
        return Check("ncu", "note", f"It was not found. {without}", fix)
    if not has_gpu:
        return Check(
            "ncu", "note", f"{executable}. Counters cannot be tried without a GPU.", "Check where there is one."
        )
    options = f"--metrics {_METRIC} --clock-control none --launch-count 1".split()
    ran = run([executable, *options, *packages.PROBE, "gpu"], packages.DEADLINE)
    if ran.line_with("ERR_NVGPUCTRPERM"):
        fix = (
            "An administrator can load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0, "
            "or give a container --cap-add SYS_ADMIN."
        )
        return Check("ncu", "note", f"This host denies performance counters (ERR_NVGPUCTRPERM). {without}", fix)
    if ran.failure or ran.line_with("==ERROR==") or not ran.line_with(_METRIC):
        why = f"ncu {ran.failure}" if ran.failure and not ran.line_with("==ERROR==") else ncu.why_empty(ran.output)
        fix = "Install a release of Nsight Compute that supports this GPU and driver."
        return Check("ncu", "note", f"{why.rstrip('.')}. {without}", fix)
    return Check("ncu", "ok", f"{executable}, and counters are permitted")


def check_compiler(has_gpu: bool) -> Check:
    """Inductor builds CPU kernels as C++, and Triton builds its launchers as C. Both include Python.h."""
    name, compiler, headers = "C++ compiler", os.environ.get("CXX") or "g++", Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        fix = "Install Python's headers (apt install python3-dev)."
        return Check(name, "problem", f"There is no Python.h in {headers}, so nothing can be compiled.", fix, True)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cpp")
        source.write_text("#include <Python.h>\n#include <omp.h>\n")
        ran = run([compiler, "-std=c++17", "-fopenmp", "-fsyntax-only", f"-I{headers}", str(source)], _SECONDS)
    if not ran.failure:
        return Check(name, "ok", run([compiler, "--version"], _SECONDS).output.partition("\n")[0] or compiler)
    gpu_works = has_gpu and any(shutil.which(c) for c in (os.environ.get("CC") or "gcc", "clang"))
    found = f"{compiler} {f'fails: {error}' if (error := ran.line_with('error')) else ran.failure}."
    loss = "Nothing can be compiled for the CPU." if gpu_works else "Nothing can be compiled."
    fix = "Install g++ (apt install g++), or set CXX to a compiler with OpenMP."
    return Check(name, "problem", f"{found} {loss}", fix, not gpu_works)


def check_cache(cache_dir: str | None) -> Check:
    """The folder is not made: a first run does that."""
    folder, fix = cache_root(cache_dir).absolute(), "Choose another folder with --cache-dir or XDG_CACHE_HOME."
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.NamedTemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b".")
        free = shutil.disk_usage(nearest).free / 1e9
    except OSError as error:
        return Check("cache", "problem", f"{folder} cannot be written: {error.strerror}.", fix, True)
    if free < _ROOMY_GB:
        return Check("cache", "note", f"{folder} has only {free:.1f} GB free.", fix)
    return Check("cache", "ok", f"{folder}, with {free:.0f} GB free")
