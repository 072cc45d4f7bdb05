"""What memory holds, as text and as plain data."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.agents.prompt_text import op_line
from kernelopt.ir.recipe import GraphEdit, KernelEdit
from kernelopt.store.experience import Experience
from kernelopt.store.kept_edits import KeptEdit

Entry = KeptEdit | Experience
_MOST_OPS = 8


def listing(entries: Mapping[Path, Entry], folder: Path) -> str:
    if not entries:
        return f"Nothing is kept in {folder}. A run with an LLM keeps its verified edits and its lessons there."
    return _printable([f"Kept in {folder}:", *(line for item in entries.items() for line in ("", *_summary(*item)))])


def details(entries: Mapping[Path, Entry]) -> str:
    """With each edit's region and source."""
    return "\n\n".join(_printable([*_summary(path, entry), *_code(entry)]) for path, entry in entries.items())


def as_data(entries: Mapping[Path, Entry], with_source: bool) -> dict[str, list[dict[str, Any]]]:
    edits, lessons = [], []
    for path, entry in entries.items():
        if isinstance(entry, KeptEdit):
            edit = entry.edit
            about = {"name": edit.name, "kind": edit.kind, "replaces": _replaced(edit), "directory": entry.directory}
            edits.append(
                msgspec.to_builtins(entry.provenance) | about | ({"source": edit.source} if with_source else {})
            )
        else:
            texts = [lesson.text for lesson in entry.lessons]
            lessons.append({"id": path.stem, "device": entry.device, "ops": entry.pattern, "lessons": texts})
    return {"edits": edits, "lessons": lessons}


def _summary(path: Path, entry: Entry) -> list[str]:
    if isinstance(entry, Experience):
        heading = f"{path.stem}  lessons for models with {_some(list(entry.pattern))}, on {entry.device}"
        return [heading, *(f"  {lesson.text}" for lesson in entry.lessons)]
    edit, origin = entry.edit, entry.provenance
    return [
        f"{path.stem}  {edit.name} ({edit.kind} edit)",
        f"  Replaces  {_some(_replaced(edit))}",
        f"  Written   by {origin.author} for {origin.problem}, on {origin.date}",
        f"  Run       {entry.directory}: {origin.speedup:.2f}x on {origin.device}",
    ]


def _replaced(edit: GraphEdit | KernelEdit) -> list[str]:
    if isinstance(edit, GraphEdit):
        return [op.kind for pattern in edit.patterns[:1] for op in pattern.ops if not op.is_view]
    return list(edit.recurrent_calls) or [f"Inductor's kernel {kernel}" for kernel in edit.kernels]


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_OPS]) + (f" and {len(names) - _MOST_OPS} more" if len(names) > _MOST_OPS else "")


def _code(entry: Entry) -> Iterator[str]:
    if isinstance(entry, KeptEdit):
        for pattern in entry.edit.patterns if isinstance(entry.edit, GraphEdit) else ():
            yield from ("", *(f"# {op_line(op)}" for op in (*pattern.reads, *pattern.ops)))
        yield from ("", *entry.edit.source.expandtabs(4).splitlines())


def _printable(lines: list[str]) -> str:
    """An LLM wrote much of it, and a terminal would act on control characters."""
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)
