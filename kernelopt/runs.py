"""Starting or resuming a run."""

import contextlib
import os
import posixpath
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from cluster.job import Job
from cluster.launch import Listener, launch
from kernelopt.errors import InputError, KernelOptWarning, StorageError
from kernelopt.measure.roofline import Hardware
from kernelopt.record import Record
from kernelopt.report.html import write_report
from kernelopt.result import Result
from kernelopt.search.diagnosis import Diagnosis
from kernelopt.search.stored_steps import LATEST_HARDWARE
from kernelopt.settings import Settings
from kernelopt.store.files import read_json, write_bytes
from kernelopt.store.memory_files import memory_folder
from kernelopt.store.run import RunDirectory, RunRequest, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.workers.environment import withheld
from kernelopt.workload.source import read_source
from kernelopt.workload.spec import FileWorkload, LiveWorkload, SourceFile, Workload

# These may change between one part of a run and the next, without changing what was measured.
_FREE_ON_RESUME = (
    "budget_minutes",
    "budget_usd",
    "llm",
    "search",
    "memory",
    "cache_dir",
    "cache_gb",
    "limits",
    "device",
    "in_flight",
    "pass_env",
)


def optimize(
    run: RunDirectory,
    workload: Workload,
    settings: Settings,
    resume: bool,
    listener: Listener,
    ray_address: str | None = None,
    temporary: bool = False,
    began: float | None = None,
) -> Result:
    """A `temporary` run's directory is removed if this process is killed. Its clock counts from `began`."""
    check_usable(run.path, run.request)
    warn_of_withheld(workload, settings)
    warn_of_no_memory(settings)
    with locked(run.path) as lock:
        if not (fresh := claim(run.path, run.request, resume)):
            check_unchanged(run, workload)
            check_same_settings(run, run.read_request().settings, settings)
            run.check_outputs()
        snapshot = Snapshot(run.snapshot, began)
        settings = on_same_device([run], settings)
        earlier = stored_requests(run.request)
        run.write_request(RunRequest(workload, settings))
        snapshot.save()
        job = Job(
            "optimize",
            str(run.path),
            {workload.name: str(run.path)},
            settings,
            ray_address,
            temporary=temporary,
            began=began,
        )
        with undone_if_refused(run, fresh, earlier):
            launch(job, lock, listener)
        run.check_outputs()
        write_report([run.path], run.report)
    return run.read_result()


def profile(workload: Workload, settings: Settings, listener: Listener) -> Diagnosis:
    warn_of_withheld(workload, settings)
    with tempfile.TemporaryDirectory() as folder, locked(Path(folder)) as lock:
        run = RunDirectory(Path(folder))
        run.write_request(RunRequest(workload, settings))
        launch(Job("profile", folder, {workload.name: folder}, settings, temporary=True), lock, listener)
        return read_json(run.result, Diagnosis, "profile")


def check_usable(folder: Path, marker: Path) -> None:
    """A run goes into an empty folder or its own, so that it cannot replace anything else."""
    with contextlib.suppress(OSError):  # taking the lock says what is wrong with the folder
        if any(not entry.name.startswith(".") for entry in folder.iterdir()) and not marker.exists():
            raise InputError(f"{folder} is not empty, and has no {marker.name}. Choose a new or empty folder.")


def claim(folder: Path, marker: Path, resume: bool) -> bool:
    """True if the folder is free for a new run, and False if it holds one that is to go on."""
    if marker.exists() and not resume:
        raise InputError(f"{folder} already holds a run. Go on with it by --resume, or choose another --out.")
    check_usable(folder, marker)
    return not marker.exists()


def warn_of_withheld(workload: Workload, settings: Settings) -> None:
    """Without a variable that it reads, the model that is verified may not be the one that the user runs."""
    texts = workload.source.texts.values() if isinstance(workload, FileWorkload) else ()
    for name in withheld(os.environ, settings.pass_env):
        if any(f"{quote}{name}{quote}" in text for text in texts for quote in "'\""):
            warnings.warn(
                f"{workload.name} names {name}, which looks like a credential, so workers do not get it. "
                f"If the model needs it, add --pass-env {name}.",
                KernelOptWarning,
                stacklevel=2,
            )


@contextlib.contextmanager
def undone_if_refused(run: RunDirectory, fresh: bool, requests: Mapping[Path, bytes]) -> Iterator[None]:
    """Bad input that stops a command before any model has run leaves things as they were.

    A new run or campaign is removed. One that was resumed gets its earlier `requests` back, and so its settings.
    """
    steps = Snapshot(run.snapshot).step_count
    try:
        yield
    except StorageError:
        raise
    except InputError:
        if fresh and not run.has_begun():
            run.discard()
        elif not fresh and Snapshot(run.snapshot).step_count == steps:
            for path, text in requests.items():
                write_bytes(path, text)
        raise


def stored_requests(*paths: Path) -> dict[Path, bytes]:
    """Those that can be read. Any other is its own run's error."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = path.read_bytes()
    return found


def warn_of_no_memory(settings: Settings) -> None:
    """With no LLM nothing is written there, so the folder's name is likely to be mistyped."""
    if settings.memory and not settings.llm.is_on and (folder := memory_folder(settings)) and not folder.exists():
        warnings.warn(
            f"There is no memory at {folder}, so no kept edit is tried. Check --memory.", KernelOptWarning, stacklevel=2
        )


def check_unchanged(run: RunDirectory, workload: Workload) -> None:
    first = run.read_request().workload
    if isinstance(first, LiveWorkload) and isinstance(workload, LiveWorkload):
        for flag, value in first.flags.items():
            if (now := workload.flags.get(flag, value)) != value:
                raise InputError(
                    f"{run.path} was started with torch's {flag} at {value}, not {now}. Set that, or start a new run."
                )
    if first.hash == workload.hash:
        return
    if first.name != workload.name:
        if (
            isinstance(first, FileWorkload)
            and isinstance(workload, FileWorkload)
            and _is_same_file(first.source, workload.source)
        ):
            return
        raise InputError(f"{run.path} is a run of {first.name}, not of {workload.name}. Start a new run elsewhere.")
    changed = workload.name
    if isinstance(first, FileWorkload) and isinstance(workload, FileWorkload):
        old, new = first.source.texts, workload.source.texts
        changed = next(name for name in old | new if old.get(name) != new.get(name))
    raise InputError(f"{changed} has changed since {run.path} was started. Restore it, or start a new run.")


def _is_same_file(first: SourceFile, now: SourceFile) -> bool:
    """A file is read with its package, or alone where that is installed. A run may see it both ways."""
    old, new = (
        {posixpath.relpath(name, posixpath.dirname(source.name) or "."): text for name, text in source.texts.items()}
        for source in (first, now)
    )
    return Path(first.name).name == Path(now.name).name and (old.items() <= new.items() or new.items() <= old.items())


def check_same_settings(run: RunDirectory, before: Settings, now: Settings) -> None:
    for name in Settings.__struct_fields__:
        if name not in _FREE_ON_RESUME and (old := getattr(before, name)) != (new := getattr(now, name)):
            if isinstance(old, Record):
                key = next(key for key in old.__struct_fields__ if getattr(old, key) != getattr(new, key))
                name, old, new = f"{name}.{key}", getattr(old, key), getattr(new, key)
            raise InputError(
                f"{run.path} was started with {name} = {old!r}, not {new!r}. Use that, or start a new run."
            )


def on_same_device(runs: Sequence[RunDirectory], settings: Settings) -> Settings:
    """A run that began on a GPU must not turn into a CPU run, just because it is resumed where there is none."""
    for run in () if settings.device else runs:
        with contextlib.suppress(InputError):  # a damaged snapshot is its own problem's error
            if hardware := Snapshot(run.snapshot).get(LATEST_HARDWARE, Hardware):
                return msgspec.structs.replace(settings, device=hardware.kind)
    return settings


def stored_workload(run: RunDirectory, path: str | None = None) -> Workload:
    """The run's own copy of the model file serves where the file is not there, as on another machine."""
    workload = run.read_request().workload
    if isinstance(workload, LiveWorkload):
        raise InputError(f"{run.path} was started from Python. Make the same call again, with the same `out`.")
    path = path or workload.source.path
    return msgspec.structs.replace(workload, source=read_source(path)) if Path(path).exists() else workload
