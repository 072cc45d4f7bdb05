"""The doctor on made-up machines: small stand-ins for the packages, and shell scripts for the programs."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelopt.doctor import machine, packages
from kernelopt.doctor.checkup import examine
from kernelopt.doctor.providers import check_providers

ABSENT = "raise ModuleNotFoundError('No module', name=__name__)"
TORCH = """
from types import SimpleNamespace as S
__version__, version = {version!r}, S(cuda={cuda!r})
cuda = S(is_available=lambda: {gpus} > 0, device_count=lambda: {gpus}, get_device_name=lambda index: "NVIDIA H100")
ones = lambda *size, device: S(sum=lambda: S(item=float))
"""
SMI = "echo '580.65, NVIDIA H100'"
PROVIDER_PREFIXES = ("ANTHROPIC_", "AWS_", "CLOUD_ML_")


def torch_of(version="2.11.0", cuda="13.0", gpus=0):
    return TORCH.format(version=version, cuda=cuda, gpus=gpus)


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name in [
        name for name in os.environ if name.startswith((*PROVIDER_PREFIXES, "CUDA_")) or name in ("CC", "CXX")
    ]:
        monkeypatch.delenv(name)
    for name in ("PATH", "PYTHONPATH", "CUDA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def install(torch=None, triton="__version__ = '3.6.0'", helion=ABSENT, smi=None, ncu=None, cxx="echo g++ 12"):
        for name, source in {"torch": torch or torch_of(), "triton": triton, "helion": helion}.items():
            (tmp_path / f"{name}.py").write_text(source)
        for name, script in {"nvidia-smi": smi, "ncu": ncu, "g++": cxx}.items():
            if script:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def checked(install):
    def checked(**parts):
        install(**parts)
        checkup = examine()
        return checkup, {check.name: check for check in checkup.checks}

    return checked


def doctor(*options):
    command = [sys.executable, "-m", "kernelopt", "doctor", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_without_a_gpu_the_command_succeeds_and_shows_no_secret(install, monkeypatch):
    install()
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key-123")
    ended = doctor("--json")
    found = json.loads(ended.stdout)
    statuses = {check["name"]: check["status"] for check in found["checks"]}
    assert (ended.returncode, found["format_version"], found["can_run"], found["device"]) == (0, 2, True, "cpu")
    assert [statuses[name] for name in ("GPU", "torch", "Ray", "Helion", "anthropic")] == [
        "note",
        "ok",
        "ok",
        "note",
        "ok",
    ]
    assert all(check["fix"] for check in found["checks"] if check["status"] != "ok")
    assert "dummy-key" not in ended.stdout + ended.stderr


def test_the_command_outlives_a_torch_that_kills_whoever_imports_it(install, tmp_path):
    install(torch="import os; os.kill(os.getpid(), 9)")
    (tmp_path / "ray.py").write_text("import os; os._exit(77)")
    ended = doctor()
    assert ended.returncode == 2
    assert "crashed with signal 9" in " ".join(ended.stdout.split())
    assert "No run can work until this is mended: torch." in ended.stdout


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        (ABSENT, "not installed"),
        ("raise OSError('libcudnn.so.9: cannot open')", "OSError: libcudnn.so.9"),
        ("import a_dependency", "No module named 'a_dependency'"),
        (torch_of("2.9.1"), "2.9.1 is too old"),
    ],
    ids=["absent", "broken", "incomplete", "old"],
)
def test_an_unusable_torch_blocks_every_run(checked, torch, words):
    checkup, checks = checked(torch=torch)
    assert (checkup.can_run, checkup.device, checks["torch"].status) == (False, None, "problem")
    assert words in checks["torch"].found


def test_an_import_that_hangs_is_ended_and_the_rest_is_still_checked(checked, monkeypatch):
    monkeypatch.setattr(packages, "DEADLINE", 3.0)
    checkup, checks = checked(torch=torch_of(gpus=1), helion="import time; time.sleep(600)")
    assert "gave no answer in 3 s" in checks["Helion"].found
    assert (checks["GPU"].status, checkup.can_run) == ("ok", True)


@pytest.mark.parametrize(
    ("torch", "triton", "status", "fix"),
    [
        ("2.13.0+cpu", "3.7.1", "ok", None),
        ("2.14.1", "3.6.0", "problem", 'pip install "triton==3.8.*"'),
        ("9.0.0", "3.6.0", "note", "Install the Triton that your torch was built with."),
    ],
)
def test_triton_must_pair_with_torch(torch, triton, status, fix):
    found = packages.Found
    check = packages.check_triton(packages.Probed(found(torch), found(triton), found(), found()))
    assert (check.status, check.fix, check.blocks_runs) == (status, fix, False)


def test_working_gpus_are_named_with_their_driver_and_counters(checked):
    checkup, checks = checked(torch=torch_of(gpus=2), smi=SMI, ncu="echo 'sm__cycles_elapsed.max cycle 3,712'")
    assert (checkup.device, checks["GPU"].found) == ("cuda", "2 x NVIDIA H100, driver 580.65")
    assert checks["ncu"].found.endswith("counters are permitted")


@pytest.mark.parametrize(
    ("cuda", "fix"), [(None, "a CUDA build of torch"), ("13.0", "a driver that supports CUDA 13.0")]
)
def test_a_gpu_that_torch_cannot_use_is_a_problem_that_leaves_the_cpu(checked, cuda, fix):
    checkup, checks = checked(torch=torch_of(cuda=cuda), smi=SMI)
    assert (checkup.device, checks["GPU"].status, fix in checks["GPU"].fix) == ("cpu", "problem", True)


@pytest.mark.parametrize(
    ("ncu", "words"),
    [
        ("echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1", "denies performance counters"),
        ("echo '==ERROR== The driver is too old.'; exit 1", "ncu failed: The driver is too old."),
        ("echo '==WARNING== No kernels were profiled.'", "ncu reported no kernel"),
    ],
)
def test_counters_that_cannot_be_had_are_a_note(install, ncu, words):
    install(ncu=ncu)
    check = machine.check_counters(has_gpu=True)
    assert (check.status, words in check.found) == ("note", True)


@pytest.mark.parametrize(
    ("cxx", "words"), [(None, "g++ cannot be started"), ("echo 'fatal error: omp.h'; exit 1", "fatal error: omp.h")]
)
def test_without_a_working_compiler_no_run_can_work(install, cxx, words):
    install(cxx=cxx)
    check = machine.check_compiler(has_gpu=False)
    assert (check.blocks_runs, words in check.found) == (True, True)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_real_compiler_passes():
    assert machine.check_compiler(has_gpu=False).status == "ok"


def test_the_cache_is_tried_but_not_made(tmp_path):
    assert not machine.check_cache(str(tmp_path / "new" / "cache")).blocks_runs
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    assert machine.check_cache(str(tmp_path / "file" / "cache")).blocks_runs


def test_a_half_configured_provider_names_what_is_missing(install, monkeypatch):
    monkeypatch.setenv("CLOUD_ML_REGION", "dummy-region")
    vertex = next(check for check in check_providers() if check.name == "vertex")
    assert vertex.found.startswith("CLOUD_ML_REGION is set; ANTHROPIC_VERTEX_PROJECT_ID is not set")
    assert (vertex.status, "set ANTHROPIC_VERTEX_PROJECT_ID" in vertex.fix) == ("note", True)
