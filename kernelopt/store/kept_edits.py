"""An LLM's verified edits, kept beyond their run. Each is a file named by its content, so runs need no lock."""

from collections.abc import Callable
from pathlib import Path

from kernelopt.ir.plan import Direction
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import GraphEdit, KernelEdit
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.store.memory_files import read_all, write_new

_FOLDER = "edits"


class KeptEdit(Record, frozen=True):
    edit: GraphEdit | KernelEdit
    direction: Direction
    provenance: Provenance
    directory: str  # of its run, at the time
    # The kinds of op of its model, if its region only arose from other edits. It is then recalled for like models.
    builds_on: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION


def read(memory: Path, passed_over: Callable[[str], None]) -> dict[Path, KeptEdit]:
    """The greatest speedup first. `passed_over` is told why a file cannot be used."""
    found = read_all(memory / _FOLDER, KeptEdit, _name, passed_over)
    return dict(sorted(found.items(), key=lambda item: -item[1].provenance.speedup))


def keep(memory: Path, kept: KeptEdit) -> None:
    """An edit that is there already keeps its first origin. Raises InputError if it cannot be written."""
    write_new(memory / _FOLDER, kept, _name)


def _name(kept: KeptEdit) -> str:
    return kept.edit.id
