"""The diff between a candidate and its parent."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelopt.agents.prompt_text import op_line, readable_kernel
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, Edit, GraphEdit, KernelEdit, Recipe, displaces

Line = tuple[Literal["same", "removed", "added", "gap"], str]
Basis = Literal["ops", "kernel", "file", "layer", "revision", "setting"]
_CONTEXT = 4  # lines
_MOST_REGIONS = 3
_MOST_CHARACTERS = 400  # of a line


@dataclass(frozen=True)
class Change:
    edit: Edit
    basis: Basis  # what the new source is set against
    lines: list[Line]
    hidden: int  # lines beyond the limit
    displaced: list[Edit]


def changes(parent: Recipe, recipe: Recipe, maps: Sequence[DispatchMap], original: str, most: int) -> list[Change]:
    """`maps` are searched in order for what an edit replaces. `original` is the text of the user's file."""
    inherited = {edit.id for edit in parent.edits}
    found = []
    for edit in (edit for edit in recipe.edits if edit.id not in inherited):
        displaced = [old for old in parent.edits if displaces(edit, old)]
        basis: Basis
        if isinstance(edit, DispatchEdit):
            basis, lines = "setting", _replaced([_text(old) for old in displaced], _text(edit))
        elif displaced:
            basis, lines = "revision", _diff("\n".join(map(_text, displaced)), _text(edit))
        elif isinstance(edit, GraphEdit):
            basis, lines = "ops", _replaced(list(_regions(edit, maps))[: most // 2], _text(edit))
        elif edit.recurrent_calls:
            basis, lines = "layer", _replaced(edit.recurrent_calls, _text(edit))
        elif edit.kernels == WHOLE_FILE:
            basis, lines = "file", _diff(original, _text(edit))
        else:
            basis, lines = "kernel", _diff("\n".join(_kernel(key, maps) for key in edit.kernels), _text(edit))
        shown = [(kind, _clipped(text)) for kind, text in lines[:most]]
        found.append(Change(edit, basis, shown, len(lines) - len(shown), displaced))
    return found


def _text(edit: Edit) -> str:
    """Two edits may share a source and differ only in their constants."""
    if isinstance(edit, DispatchEdit):
        return edit.setting
    constants: list[Mapping[str, object]] = (
        [edit.constants]
        if isinstance(edit, KernelEdit)
        else [each.constants for each in edit.patterns] + [site.constants for site in edit.pinned]
    )
    calls = (", ".join(f"{name}={value!r}" for name, value in own.items()) for own in constants if own)
    return "".join(f"# called with {call}\n" for call in dict.fromkeys(calls)) + edit.source


def _regions(edit: GraphEdit, maps: Sequence[DispatchMap]) -> Iterator[str]:
    regions = [
        *([op_line(op) for op in each.ops] for each in edit.patterns),
        *(_ops(site, maps) for site in edit.pinned),
    ]
    for lines in regions[:_MOST_REGIONS]:
        yield from lines
    if more := len(regions[_MOST_REGIONS:]):
        yield f"# and {more} more regions"


def _ops(site: Site, maps: Sequence[DispatchMap]) -> Sequence[str]:
    for graph in (graph for dispatch in maps for graph in dispatch.graphs):
        if graph.fingerprint == site.graph and all(name in graph.by_name for name in site.ops):
            return [op_line(graph.by_name[name]) for name in site.ops]
    return site.ops


def _kernel(key: str, maps: Sequence[DispatchMap]) -> str:
    sources = (dispatch.kernel_sources[key] for dispatch in maps if key in dispatch.kernel_sources)
    source = next(sources, f"# the source of kernel {key} was not kept")
    try:
        return readable_kernel(source) or source
    except (SyntaxError, ValueError):
        return source


def _replaced(old: Sequence[str], new: str) -> list[Line]:
    return [*(("removed", line) for line in old), *(("added", line) for line in new.splitlines())]


def _diff(before: str, after: str) -> list[Line]:
    old, new = before.splitlines(), after.splitlines()
    lines: list[Line] = []
    for hunk in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        if lines or hunk[0][3]:
            lines.append(("gap", f"line {hunk[0][3] + 1}"))
        for tag, old_start, old_end, new_start, new_end in hunk:
            lines += [("same" if tag == "equal" else "removed", line) for line in old[old_start:old_end]]
            lines += [("added", line) for line in new[new_start:new_end] if tag != "equal"]
    return lines


def _clipped(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} [...]"
