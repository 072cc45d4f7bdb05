"""What the front doors share: starting a run, or going on with one."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import msgspec

from cluster.job import Job
from cluster.launch import Listener, launch
from kernelopt.agents.diagnosis import Diagnosis
from kernelopt.agents.steps import LATEST_HARDWARE
from kernelopt.errors import InputError
from kernelopt.profile.roofline import Hardware
from kernelopt.result import Result
from kernelopt.settings import Settings
from kernelopt.store.files import read_json
from kernelopt.store.run import Order, RunDirectory, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.source import read_source
from kernelopt.workload.spec import FileWorkload, LiveWorkload, Workload

# These may change between one part of a run and the next, without changing what was measured.
_FREE_ON_RESUME = ("budget_minutes", "budget_usd", "llm", "memory", "cache_dir", "limits", "device")


def optimize(run: RunDirectory, workload: Workload, settings: Settings, resume: bool, listener: Listener) -> Result:
    with locked(run.path) as lock:
        fresh = not run.order.exists()
        if fresh and any(entry.name != ".lock" for entry in run.path.iterdir()):
            raise InputError(f"{run.path} is not empty, and holds no run. Choose a new or empty folder.")
        if not fresh:
            _check_resumable(run, workload, settings, resume)
        if (hardware := Snapshot(run.snapshot).get(LATEST_HARDWARE, Hardware)) and not settings.device:
            settings = msgspec.structs.replace(settings, device=hardware.kind)  # a GPU run never turns into a CPU one
        run.write_order(Order(workload, settings))
        Snapshot(run.snapshot).save()
        try:
            launch(Job("optimize", str(run.path), workload, settings), lock, listener)
        except InputError:
            if fresh and not Snapshot(run.snapshot).holds("prepare"):  # the model never ran: leave nothing
                shutil.rmtree(run.path, ignore_errors=True)
            raise
    return run.read_result()


def _check_resumable(run: RunDirectory, workload: Workload, settings: Settings, resume: bool) -> None:
    if not resume:
        raise InputError(f"{run.path} already holds a run. Go on with it by --resume, or choose another --out.")
    order = run.read_order()
    if order.workload.hash != workload.hash:
        raise InputError(f"{workload.name} has changed since {run.path} was started. Restore it, or start a new run.")
    before, now = msgspec.structs.asdict(order.settings), msgspec.structs.asdict(settings)
    for name in (name for name in now if name not in _FREE_ON_RESUME and before[name] != now[name]):
        raise InputError(
            f"{run.path} was started with {name} = {before[name]!r}, not {now[name]!r}. Use that, or start a new run."
        )


def stored_workload(run: RunDirectory) -> Workload:
    """The run's own copy of the model file serves where the file is not there, as on another machine."""
    workload = run.read_order().workload
    if isinstance(workload, LiveWorkload):
        raise InputError(f"{run.path} was started from Python. Call kernelopt.optimize again with the same `out`.")
    if Path(workload.source.path).exists():
        return FileWorkload(read_source(workload.source.path), workload.directory)
    return workload


def profile(workload: Workload, settings: Settings, listener: Listener) -> Diagnosis:
    with contextlib.ExitStack() as stack:
        run = RunDirectory(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        launch(Job("profile", str(run.path), workload, settings), stack.enter_context(locked(run.path)), listener)
        return read_json(run.result, Diagnosis, "profile")
