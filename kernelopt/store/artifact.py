"""The artifact: a manifest, and the source of each edit as a Python file."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.errors import ChangedArtifact, InputError
from kernelopt.ir.generation import Serving
from kernelopt.ir.interface import Interface
from kernelopt.ir.recipe import Edit, Mode, Precision, Recipe
from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.result import Outcome, Result
from kernelopt.store import migrations
from kernelopt.store.files import check_replaceable, read_json, write_bytes, write_json
from kernelopt.store.kernel_file import guarded
from kernelopt.text import decoded
from kernelopt.workload.spec import Language, SourceFile

MANIFEST = "manifest.json"
IN_A_RUN = "artifact"  # its folder's name in a run directory
_UNCHECKED = ("checksum", "device", "versions")  # the last two decide only whether `load` warns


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
    edits: tuple[dict[str, Any], ...]  # a model's have a `file` in place of their `source`
    frozen: bool = False
    language: Language = "torch"
    edits_by_case: tuple[tuple[int, ...], ...] = ()  # for each signature, positions in `edits`; or else empty
    flags: dict[str, str] = {}  # noqa: RUF012 (those of torch's that were not at their defaults)
    configurations: dict[str, Any] | None = None  # what timing chose when it was verified
    interface: Interface | None = None  # format 1 has none
    least_elements: int = 0
    generation: Serving | None = None  # the edits are then those of a decode step
    files: dict[str, str] = {}  # noqa: RUF012 (the hash of each)
    checksum: str = ""  # of the other fields as they are stored, whichever there are


def write_artifact(
    folder: Path,
    result: Result,
    recipe: Recipe,
    source: SourceFile | None = None,
    changes_inputs: bool = False,
    interface: Interface | None = None,
) -> None:
    """The manifest goes last, so that a reader never takes half an artifact for a whole one.

    For a Triton or Helion input, whose `source` is given, the artifact is that file and its siblings.
    """
    signatures = tuple(case.inputs for case in result.cases)
    texts = dict(source.texts) if source else {}
    if source and recipe.file:
        texts[source.name] = guarded(recipe.file, source, signatures, changes_inputs)
    edits = [msgspec.to_builtins(edit) for edit in recipe.edits]
    for edit, entry in zip(recipe.edits, edits, strict=True):
        if "source" in entry and not source:
            entry["file"] = re.sub("[^a-z0-9]+", "_", edit.name.lower())[:40].strip("_") + f"_{edit.id[:8]}.py"
            texts[entry["file"]] = entry.pop("source")
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        problem=result.problem,
        outcome=result.outcome,
        speedup=result.speedup,
        baseline_mode=result.baseline_mode,
        device=result.device,
        versions=result.versions,
        precision=result.settings["precision"],
        signatures=signatures,
        mode=recipe.mode,
        edits=tuple(edits),
        frozen=result.settings["freeze_weights"],
        language=result.language,
        edits_by_case=result.edits_by_case,
        flags=result.flags,
        configurations=recipe.configurations,
        interface=interface,
        least_elements=recipe.least_elements,
        generation=result.generation.serving if result.generation else None,
        files={name: _hash(text.encode()) for name, text in texts.items()},
    )
    _check_vacant(folder, manifest.files)
    for name, text in texts.items():
        write_bytes(folder / name, text.encode())
    stored = msgspec.json.decode(msgspec.json.encode(manifest))
    write_json(folder / MANIFEST, stored | {"checksum": _checksum(stored)})


def read_artifact(folder: Path) -> tuple[Manifest, Recipe]:
    """Raises InputError unless it is what was verified. Line endings and byte-order marks do not count."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name the artifact's folder, which holds {MANIFEST}.")
    stored = read_json(folder / MANIFEST, dict[str, Any], "artifact")
    try:
        manifest = msgspec.convert(stored, Manifest)
        is_old = migrations.is_format_1(stored)
        if not is_old and manifest.checksum != _checksum(stored):
            raise ChangedArtifact(folder / MANIFEST)
        for name, known in manifest.files.items():
            if not _has_hash(known, (folder / name).read_bytes()):
                raise ChangedArtifact(folder / name)
        _check_fields(manifest, stored)
        if is_old:
            manifest = msgspec.convert(migrations.manifest_from_format_1(stored, folder), Manifest)
        edits = tuple(_read_edit(folder, entry) for entry in manifest.edits)
        return manifest, Recipe(manifest.mode, edits, manifest.configurations, manifest.least_elements)
    except (OSError, ValueError, TypeError, msgspec.ValidationError) as error:
        raise InputError(f"The artifact {folder} is damaged ({error}). {ChangedArtifact.FIX}") from None


def _read_edit(folder: Path, entry: dict[str, Any]) -> Edit:
    source = {"source": decoded((folder / Path(entry["file"]).name).read_bytes())} if "file" in entry else {}
    edit: Edit = msgspec.convert(entry | source, Edit)
    return edit


def _check_fields(manifest: Manifest, stored: dict[str, Any]) -> None:
    """What a checksum does not cover, or what can be told without one."""
    if unknown := stored.keys() - set(Manifest.__struct_fields__):
        raise ValueError(f"{MANIFEST} has an unknown field `{min(unknown)}`")
    if not manifest.signatures or not manifest.versions.get("torch"):
        raise ValueError(f"{MANIFEST} lacks its signatures or its version of torch")
    places = {place for case in manifest.edits_by_case for place in case}
    if len(manifest.edits_by_case) not in (0, len(manifest.signatures)) or places - set(range(len(manifest.edits))):
        raise ValueError("`edits_by_case` does not fit its edits and signatures")


def _check_vacant(folder: Path, files: dict[str, str]) -> None:
    """An artifact may replace an earlier one, but no other file."""
    fix, earlier = "Choose another folder, or move that file.", set[object]()
    with contextlib.suppress(InputError):
        old = read_json(folder / MANIFEST, Manifest, "artifact")
        earlier = {MANIFEST, *old.files, *(str(entry.get("file")) for entry in old.edits)}
        earlier |= {old.problem} if old.language != "torch" else set()
    check_replaceable(folder / MANIFEST, lambda _: MANIFEST in earlier, fix)
    for name in files.keys() - earlier:
        check_replaceable(folder / name, functools.partial(_has_hash, files[name]), fix)


def _hash(data: bytes) -> str:
    return digest(decoded(data, "replace"))


def _has_hash(known: str, data: bytes) -> bool:
    return _hash(data) == known


def _checksum(stored: dict[str, Any]) -> str:
    return digest({name: value for name, value in stored.items() if name not in _UNCHECKED})
