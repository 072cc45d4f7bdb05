"""The artifact: a manifest, and the source of each edit as a Python file."""

import re
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.errors import InputError
from kernelopt.recipe import Mode, Precision, Recipe
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.result import Outcome, Result
from kernelopt.store.files import read_json, write_bytes, write_json
from kernelopt.workload.spec import Language, SourceFile

MANIFEST = "manifest.json"


class Manifest(Record, frozen=True):
    format_version: int
    problem: str
    outcome: Outcome
    speedup: float
    baseline_mode: Mode
    device: str
    versions: dict[str, str | None]
    precision: Precision
    signatures: tuple[str, ...]  # the inputs that were verified
    mode: Mode
    edits: tuple[dict[str, Any], ...]  # each with a `file` in place of its `source`
    frozen: bool = False
    language: Language = "torch"
    edits_by_case: tuple[tuple[int, ...], ...] = ()  # for each signature, positions in `edits`


def write_artifact(folder: Path, result: Result, recipe: Recipe, source: SourceFile | None = None) -> None:
    """The manifest goes last, and names its files by content, so that a reader never sees half of one.

    For a Triton or Helion input, whose `source` is given, the artifact is that file and its siblings.
    """
    if source:
        for name, text in (source.texts | ({source.name: recipe.file} if recipe.file else {})).items():
            write_bytes(folder / name, text.encode())
    edits = []
    for edit in recipe.edits:
        entry = msgspec.to_builtins(edit)
        if source:
            entry["file"] = source.name
            del entry["source"]
        elif "source" in entry:
            entry["file"] = f"{re.sub('[^a-z0-9]+', '_', edit.name.lower())[:40].strip('_')}_{edit.id[:8]}.py"
            write_bytes(folder / entry["file"], entry.pop("source").encode())
        edits.append(entry)
    manifest = Manifest(
        FORMAT_VERSION,
        result.problem,
        result.outcome,
        result.speedup,
        result.baseline_mode,
        result.device,
        result.versions,
        result.settings["precision"],
        tuple(case.inputs for case in result.cases),
        recipe.mode,
        tuple(edits),
        result.settings.get("freeze_weights", False),
        result.language,
        result.edits_by_case,
    )
    write_json(folder / MANIFEST, manifest)


def check_vacant(folder: Path) -> None:
    """An artifact may replace an earlier one, but no other file of the user's."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. An artifact needs a folder.")
    if (folder / MANIFEST).exists():
        try:
            read_json(folder / MANIFEST, Manifest, "artifact")
        except InputError:
            raise InputError(
                f"{folder / MANIFEST} is no manifest that this KernelOpt can replace. Choose another folder."
            ) from None


def read_artifact(folder: Path) -> tuple[Manifest, Recipe]:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name the artifact's folder, which holds {MANIFEST}.")
    manifest = read_json(folder / MANIFEST, Manifest, "artifact")
    try:
        edits = [
            entry | {"source": (folder / Path(entry["file"]).name).read_text(encoding="utf-8")}
            if "file" in entry
            else entry
            for entry in manifest.edits
        ]
        return manifest, msgspec.convert({"mode": manifest.mode, "edits": edits}, Recipe)
    except (OSError, UnicodeDecodeError, TypeError, msgspec.ValidationError) as error:
        raise InputError(f"The artifact {folder} is damaged ({error}). Copy it again from its run.") from None
