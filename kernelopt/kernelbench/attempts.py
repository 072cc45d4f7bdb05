"""Exporting one run: drafts are checked, from the one that holds most, until one answers as the model does."""

import dataclasses
import gc
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelopt.errors import InputError
from kernelopt.exporting.process import Died, in_fresh_process
from kernelopt.exporting.records import ExportedFile, ExportJob, LeftOut
from kernelopt.kernelbench import static_check
from kernelopt.kernelbench.drafts import Choice, Draft, Drafter
from kernelopt.kernelbench.model_new import other_packages
from kernelopt.kernelbench.reference import Reference
from kernelopt.kernelbench.verdict import EVAL, TRAINING, CheckJob, Verdict
from kernelopt.store.artifact import read_artifact
from kernelopt.store.files import write_bytes

_MOST_SUBSETS = 6  # each costs a compile
_KEEPS_LAYOUTS = "Its convolutions keep eager's memory format, which may cost some of the gain"


def perform(job: ExportJob) -> ExportedFile:
    manifest, recipe = read_artifact(Path(job.artifact))
    drafter = Drafter(job.workload.source, Reference(job.workload, job.device), manifest, recipe)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()  # the check needs the memory

    everything = drafter.everything()
    first = drafter.draft(everything)
    if not first.text:
        raise InputError(f"No edit of {job.workload.name} can be exported. {_reasons(first)}")
    choice = Choice(first.edits, everything.mode, dropped=first.left_out)
    draft, verdict, notes = _settled(job, drafter, choice)
    if failure := verdict.failure:
        for lesser, concession in _lesser_choices(choice, first, failure):
            draft, verdict, notes = _settled(job, drafter, lesser)
            if not verdict.failure:
                notes += [f"{concession}, since otherwise {failure}."] if concession else []
                break
        else:
            raise InputError(f"The file for {job.workload.name} failed its check, and is not written: {failure}")

    write_bytes(Path(job.out), draft.text.encode())
    notes += [*verdict.notes, *_notes(job, drafter, draft, verdict)]
    notes += ["It reads the weights at every call, where the run had frozen them."] if manifest.frozen else []
    names = tuple(edit.name for edit in draft.edits)
    return ExportedFile(job.workload.name, job.out, names, draft.left_out, tuple(notes), verdict.largest_difference)


def _settled(job: ExportJob, drafter: Drafter, choice: Choice) -> tuple[Draft, Verdict, list[str]]:
    """A draft of the choice and its verdict, less what the check shows to be of no use."""
    notes: list[str] = []
    while True:
        draft = drafter.draft(choice)
        if not draft.text:
            return draft, Verdict(failure=f"no edit is left. {_reasons(draft)}"), notes
        verdict = _check(job, draft)
        if verdict.failure and verdict.failed_mode == EVAL and draft.graphs > 1:
            notes.append(f"In eval mode it runs the reference, since with the edits {verdict.failure}.")
            choice = dataclasses.replace(choice, modes=(TRAINING,))
        elif not verdict.failure and (idle := [edit for edit in draft.edits if edit.name not in verdict.ran[EVAL]]):
            dropped = (LeftOut(edit.name, "the kernel or call that it replaces did not come up") for edit in idle)
            edits = tuple(edit for edit in choice.edits if edit not in idle)
            choice = dataclasses.replace(choice, edits=edits, dropped=(*choice.dropped, *dropped))
        else:
            return draft, verdict, notes


def _lesser_choices(choice: Choice, first: Draft, failure: str) -> Iterator[tuple[Choice, str]]:
    """Each with what it gives up besides edits. Later edits go first, since they tend to gain less."""
    if first.has_free_layouts:  # in another layout, cuDNN may use TF32 where eager does not
        choice = dataclasses.replace(choice, keeps_layouts=True)
        yield choice, _KEEPS_LAYOUTS
    sizes = reversed(range(1, len(choice.edits)))
    subsets = (subset for size in sizes for subset in itertools.combinations(choice.edits, size))
    for subset in itertools.islice(subsets, _MOST_SUBSETS):
        dropped = (LeftOut(edit.name, f"with every edit, {failure}") for edit in choice.edits if edit not in subset)
        lesser = dataclasses.replace(choice, edits=subset, dropped=(*choice.dropped, *dropped))
        yield lesser, _KEEPS_LAYOUTS if choice.keeps_layouts else ""
    if first.is_compiled:
        yield dataclasses.replace(choice, mode="eager"), "It is not compiled, which may cost all of the gain"


def _check(job: ExportJob, draft: Draft) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="kernelopt-export-") as folder:
        write_bytes(file := Path(folder, "model_new.py"), draft.text.encode())
        check = CheckJob(job.workload, str(file), job.device, draft.modes, job.is_degenerate)
        try:
            return in_fresh_process(f"{__package__}.check", check, Verdict, os.environ, job.check_seconds)
        except Died as error:
            return Verdict(failure=f"its check did not finish ({error})")


def _reasons(draft: Draft) -> str:
    return " ".join(f"{each.edit}: {each.reason}." for each in draft.left_out)


def _notes(job: ExportJob, drafter: Drafter, draft: Draft, verdict: Verdict) -> Iterator[str]:
    if idle := [edit.name for edit in draft.edits if edit.name not in verdict.ran[TRAINING]]:
        why = drafter.untraced.get(TRAINING, "training mode runs other ops") if draft.modes else "of its dropout"
        yield f"The harness never calls eval(), and only then do these run: {', '.join(idle)}. That is because {why}."
    if drafter.is_random:
        yield "The model draws random numbers, and the harness does not give both sides the same, so no file can match."
    if packages := other_packages(job.workload.source):
        yield f"The model's own code imports {', '.join(packages)}, so the file does too."
    for objection in static_check.objections(draft.text):
        yield f"KernelBench's optional static check will refuse it: {objection}."
