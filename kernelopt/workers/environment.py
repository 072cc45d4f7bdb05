"""The environment variables that a worker gets."""

import os
import platform
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from kernelopt.credentials import PASSED, WITHHELD, is_credential
from kernelopt.errors import InputError
from kernelopt.isolation import ROOT
from kernelopt.settings import DeviceKind, Settings, cache_root
from kernelopt.workers import compile_cache

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "FTP_PROXY")  # without its password, a proxy would not work
# With these, what is timed as compiled code would run eagerly or be interpreted.
_NO_COMPILING = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS", "TRITON_INTERPRET")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def package_path(environment: Mapping[str, str]) -> str:
    """A PYTHONPATH on which our packages come before any of the user's that has the same name."""
    inherited = [str(Path(entry).absolute()) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return os.pathsep.join(dict.fromkeys([ROOT, *inherited]))


def make_caches(cache_dir: str | None) -> None:
    """A worker that cannot write them would die while it imports torch."""
    environment = worker_environment(os.environ, "cpu", cache_dir)
    for folder in (Path(environment[name]) for name in compile_cache.FOLDERS):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"Cannot write the cache {folder}: {error.strerror}. Choose another with --cache-dir or cache_dir."
            ) from None


def withheld(base: Mapping[str, str], pass_env: Collection[str] = ()) -> list[str]:
    """The names of the credentials that workers do not get, since they run code that nobody has read."""
    passed = {*pass_env, *base.get(PASSED, "").split(",")}
    secret = (name for name, value in base.items() if is_credential(name, value) and name.upper() not in _PROXIES)
    return sorted(set(secret) - passed)


def model_environment(base: Mapping[str, str], pass_env: Collection[str] = ()) -> dict[str, str]:
    """The user's variables without credentials, but for those named. A second pass keeps the same ones."""
    names = withheld(base, pass_env)
    return {name: value for name, value in base.items() if name not in names} | {
        PASSED: ",".join(filter(None, [base.get(PASSED), *pass_env])),
        WITHHELD: ",".join(filter(None, [base.get(WITHHELD), *names])),
        "PYTHONPATH": package_path(base),
    }


def run_environment(base: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """What a run hands to the scheduler of each device."""
    return model_environment(base, settings.pass_env) | {compile_cache.LIMIT: str(settings.cache_gb)}


def _placed_caches(base: Mapping[str, str], environment: Mapping[str, str]) -> Iterator[str]:
    """The variables whose folders neither hold nor lie in one that the user's own variables name."""
    named = [Path(base[name]).resolve() for name in compile_cache.FOLDERS if name in base]
    for name in compile_cache.FOLDERS:
        folder = Path(environment[name]).resolve()
        if not any(folder.is_relative_to(other) or other.is_relative_to(folder) for other in named):
            yield name


def worker_environment(base: Mapping[str, str], device: DeviceKind, cache_dir: str | None) -> dict[str, str]:
    environment = {name: value for name, value in model_environment(base).items() if name not in _NO_COMPILING}
    cache = cache_root(cache_dir)
    if cache_dir or "TORCHINDUCTOR_CACHE_DIR" not in environment:
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    environment.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
    environment[compile_cache.PLACED] = ",".join(_placed_caches(base, environment))
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4" if usable_cores() >= 8 else "1")
    if platform.machine() == "x86_64":  # any compiler that takes torch's headers has AVX, and trying it takes 10 s
        environment.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment | {
        "PYTHONUNBUFFERED": "1",
        # Leases cover a worker's own process, so Helion must compile and time there.
        "HELION_AUTOTUNE_PRECOMPILE": "0",
        "HELION_AUTOTUNE_BENCHMARK_SUBPROCESS": "0",
        "PYTHONHASHSEED": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check would break CUDA in forked workers
        # glibc adapts these to what a process has freed, so that equal code would time unequally.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
    }
