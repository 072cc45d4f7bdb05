"""Exporting a run as an AOTInductor package: its model is built from the stored source, and given the artifact."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelopt.errors import KernelOptWarning
from kernelopt.exporting.records import ExportedFile, ExportJob, LeftOut
from kernelopt.runtime.export import Package, export
from kernelopt.runtime.loading import load
from kernelopt.store.artifact import read_artifact
from kernelopt.workload.problem import blamed, load_problem


def perform(job: ExportJob) -> ExportedFile:
    manifest, _ = read_artifact(Path(job.artifact))
    if manifest.precision == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    problem = load_problem(job.workload, torch.device(job.device), job.seed)
    with blamed("get_inputs()"):
        (args, kwargs), *other_cases = problem.cases(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", KernelOptWarning)
        module = load(job.artifact, problem.model)
    package = export(module, job.out, args, kwargs)
    notes = [
        *_notes(package, job.seed, bool(other_cases)),
        *(str(each.message) for each in warned if each.category is KernelOptWarning),
    ]
    left_out = tuple(LeftOut(edit, reason) for edit, reason in package.left_out.items())
    return ExportedFile(job.workload.name, job.out, package.edits, left_out, tuple(notes), speedup=package.speedup)


def _notes(package: Package, seed: int, has_other_cases: bool) -> Iterator[str]:
    fixed = "the shapes of the first case alone" if has_other_cases else "fixed shapes"
    yield f"It takes {', '.join(package.inputs)}, for {', '.join(map(str, package.dimensions)) or fixed}."
    yield f"It holds the weights that the model's file builds or loads, with seed {seed}."
