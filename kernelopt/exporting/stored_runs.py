"""Exporting a run or a campaign: what can be told without torch, and where each file goes."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from kernelopt.errors import InputError, KernelOptError, StorageError
from kernelopt.exporting.process import in_fresh_process
from kernelopt.exporting.records import MARK, Export, ExportedFile, ExportJob, Format, Skipped
from kernelopt.ir.recipe import Recipe
from kernelopt.settings import DeviceKind
from kernelopt.store.artifact import MANIFEST, Manifest, read_artifact
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.store.files import check_replaceable
from kernelopt.store.run import RunDirectory
from kernelopt.workers import devices, host_lock
from kernelopt.workers.environment import make_caches, model_environment, worker_environment
from kernelopt.workload.discovery import Listing
from kernelopt.workload.spec import FileWorkload

Listener = Callable[[ExportedFile | Skipped], None]
_MODULES: dict[Format, str] = {"aoti": "kernelopt.exporting.aoti", "kernelbench": "kernelopt.kernelbench.attempts"}


def export(path: Path, form: Format, out: Path, cache_dir: str | None, listener: Listener) -> Export:
    campaign = CampaignDirectory(path)
    if not campaign.campaign_request.exists():
        if out.is_dir():
            example = "model.pt2" if form == "aoti" else "model_new.py"
            raise InputError(f"{out} is a folder. Give --out the name of a file, such as {example}.")
        listener(file := export_run(RunDirectory(path), form, out, cache_dir))
        return Export(format=form, files=(file,))
    if form != "kernelbench":
        raise InputError(f"{path} is a campaign, and a package holds one model. Name a run in {path / 'problems'}.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. For a campaign, give --out a folder.")
    problems = campaign.read_campaign().problems
    for problem in problems:
        check_target(out / file_name(campaign, problem))
    endings = []
    for problem in problems:
        endings.append(export_problem(campaign, problem, out, cache_dir))
        listener(endings[-1])
    return Export(
        format=form,
        files=tuple(each for each in endings if isinstance(each, ExportedFile)),
        skipped=tuple(each for each in endings if isinstance(each, Skipped)),
    )


def file_name(campaign: CampaignDirectory, problem: Listing) -> str:
    """As KernelBench's harness looks for it, where the problem is one of its own."""
    if numbered := re.fullmatch(r"(\d+)/(\d+)", problem.name):
        return f"level_{numbered[1]}_problem_{int(numbered[2])}_sample_0_kernel.py"
    return f"{campaign.run_of(problem).path.name}_kernel.py"


def check_target(file: Path) -> None:
    """For a file whose name the user did not give."""
    check_replaceable(file, lambda content: content.startswith(MARK.encode()), "Move it, or choose another --out.")


def export_problem(
    campaign: CampaignDirectory, problem: Listing, folder: Path, cache_dir: str | None = None
) -> ExportedFile | Skipped:
    """One that cannot be exported does not stop the others, unless the fault is the disk's or the machine's."""
    run = campaign.run_of(problem)
    try:
        if not run.result.exists():
            raise InputError("It has no result.")
        check_target(target := folder / file_name(campaign, problem))
        return msgspec.structs.replace(export_run(run, "kernelbench", target, cache_dir), problem=problem.name)
    except (StorageError, _NoDevice):
        raise
    except KernelOptError as error:
        return Skipped(problem.name, str(error))


def export_run(run: RunDirectory, form: Format, out: Path, cache_dir: str | None = None) -> ExportedFile:
    if (run.path / MANIFEST).exists():
        raise InputError(f"{run.path} is an artifact, which lacks the model's source. Name its run's directory.")
    request = run.read_request()
    workload, settings = request.workload, request.settings
    if not isinstance(workload, FileWorkload):
        fix = "Load its artifact in Python, and call kernelopt.export(module, path)."
        if form == "kernelbench":
            fix = "Optimize the model from a file, or use kernelopt.export(module, path) for a package."
        raise InputError(f"{run.path} was started from Python, so it holds no source to build the model from. {fix}")
    if workload.language != "torch":
        raise InputError(f"{run.path} is a kernel file's run. The file in {run.artifact} already needs no KernelOpt.")
    if not run.result.exists():
        raise InputError(f"{run.path} has no result yet. Finish it with `kernelopt resume`.")
    result, (manifest, recipe) = run.read_result(), read_artifact(run.artifact)
    if form == "kernelbench":
        _check_fits_harness(workload, manifest, recipe)
    device: DeviceKind = "cpu" if "(CPU" in result.device else "cuda"
    if device == "cuda" and not devices.gpu_count():
        raise _NoDevice(f"{run.path} was optimized on {result.device}, and there is no GPU here to check its export.")
    if out.resolve() == Path(workload.source.path).resolve() or out.resolve().is_relative_to(run.artifact.resolve()):
        raise InputError(f"{out} is the model's own file, or lies in its artifact. Choose another --out.")
    if form == "aoti" and out.suffix != ".pt2":
        raise InputError(f"A package's name must end in .pt2, and {out.name} does not. Choose another --out.")
    _check_writable(out)
    make_caches(cache_dir)
    environment = worker_environment(model_environment(os.environ, settings.pass_env), device, cache_dir)
    seconds = 2 * (settings.limits.compile_seconds + settings.limits.run_seconds)
    job = ExportJob(workload, str(run.artifact), device, settings.seed, result.degenerate, seconds, str(out))

    async def leased() -> ExportedFile:
        async with host_lock.holding(devices.gpu_identity() if device == "cuda" else None, exclusive=False):
            return in_fresh_process(_MODULES[form], job, ExportedFile, environment)

    return asyncio.run(leased())


class _NoDevice(InputError):
    pass


def _check_fits_harness(workload: FileWorkload, manifest: Manifest, recipe: Recipe) -> None:
    interface = manifest.interface
    if not recipe.edits:
        raise InputError(f"No gain was found for {workload.name}, so there is no edit to export.")
    if others := list(workload.source.texts)[1:]:
        raise InputError(
            f"{workload.name} imports {others[0]}, and KernelBench's harness takes one file. "
            "Put the model in one file, and optimize that."
        )
    if manifest.precision == "tf32" or (interface and (interface.dimensions or interface.autocast)):
        raise InputError(
            "KernelBench's harness runs one shape at torch's default precision, and this run has a shape range, "
            "autocast or --precision tf32. Optimize the model without it."
        )


def _check_writable(out: Path) -> None:
    """Before minutes of compiling."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise StorageError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
