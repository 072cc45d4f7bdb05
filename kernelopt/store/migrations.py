"""Reading what an earlier release stored. A migration works in memory, and the user's files stay as they are.

From format 1 to 2, only an artifact's manifest needs one. Runs, campaigns, transcripts and memory gained fields that
have defaults. An old graph edit names its ops and has no pattern: it is read as `GraphEdit.pinned`.
"""

import warnings
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.errors import ChangedArtifact, KernelOptWarning
from kernelopt.ir.recipe import Edit
from kernelopt.text import decoded

Stored = dict[str, Any]
_PROCESS_WIDE = ("cudnn_benchmark", "cublaslt")


def is_format_1(manifest: Stored) -> bool:
    """A later one is sealed, and changing its version does not unseal it."""
    return manifest["format_version"] == 1 and "checksum" not in manifest and "files" not in manifest


def manifest_from_format_1(manifest: Stored, folder: Path) -> Stored:
    """With each edit's source checked and put into its entry, and without the settings that need a process-wide flag.

    It has no launch configurations, so its kernels are tuned at their first call.
    """
    edits = manifest["edits"]
    if manifest.get("language", "torch") == "torch":
        edits = [_with_source(entry, folder) for entry in edits]
    kept = [place for place, entry in enumerate(edits) if entry.get("setting") not in _PROCESS_WIDE]
    if names := " and ".join(f"'{entry['name']}'" for entry in edits if entry.get("setting") in _PROCESS_WIDE):
        message = f"KernelOpt leaves out {names}, which would change a flag for every thread. Optimize the model again."
        warnings.warn(message, KernelOptWarning, stacklevel=4)
    cases = [[kept.index(place) for place in case if place in kept] for case in manifest.get("edits_by_case", ())]
    return manifest | {"edits": [edits[place] for place in kept], "edits_by_case": cases}


def _with_source(entry: Stored, folder: Path) -> Stored:
    """The end of a file's name is the only hash there is. It covers the edit's source, sites and constants."""
    if "source" in entry:
        raise ChangedArtifact(folder)
    if "file" not in entry:
        return entry
    path = folder / Path(entry["file"]).name
    data, others = path.read_bytes(), {name: value for name, value in entry.items() if name != "file"}
    for text in (decoded(data), data.decode(errors="replace")):  # an LLM's source may have had CRLF all along
        edit: Edit = msgspec.convert(others | {"source": text}, Edit)
        if path.name.endswith(f"_{edit.id[:8]}.py"):
            return others | {"source": text}
    raise ChangedArtifact(f"{path}, or its entry in the manifest,")
