"""The text of a delivered Triton or Helion file: the tuned source, with a guard round its `run`."""

import ast
import hashlib
import importlib.resources
import posixpath
from collections.abc import Iterable, Sequence

from kernelopt.text import decoded
from kernelopt.workload.spec import SourceFile

_GUARD = "_kernelopt_guard"
_UNSEALED = "0" * 64  # stands for the checksum, which is of the text without it


def guarded(tuned: str, source: SourceFile, signatures: Sequence[str], changes_inputs: bool) -> str:
    """One file, so that it can be copied alone. The guard follows `run`, so that no later line can take it bare."""
    folder = posixpath.dirname(source.name) or "."
    siblings = {posixpath.relpath(name, folder): _hash(text) for name, text in list(source.texts.items())[1:]}
    call = [
        f"run = {_GUARD}(",
        "    globals(),",
        *_listed("verified=[", (f"{signature!r}," for signature in signatures), "],"),
        f"    changes_inputs={changes_inputs!r},",
        *_listed("siblings={", (f"{name!r}: {known!r}," for name, known in siblings.items()), "},"),
        f"    checksum={_UNSEALED!r},",
        *_listed("original=(", map(repr, source.texts[source.name].splitlines(keepends=True)), "),"),
        ")",
    ]
    lines = decoded(tuned.encode()).split("\n")
    place = _last_line_of_run(ast.parse("\n".join(lines))) or len(lines)
    head, tail = "\n".join([*lines[:place], "", "", _guard_source(), "", ""]), "\n".join(lines[place:])
    unsealed = "\n".join(["", *call, ""])
    checksum = _hash(head + unsealed.replace(f"checksum={_UNSEALED!r}", "checksum=''", 1) + tail)
    return head + unsealed.replace(f"checksum={_UNSEALED!r}", f"checksum={checksum!r}", 1) + tail


def _listed(opening: str, items: Iterable[str], closing: str) -> list[str]:
    lines = [f"        {item}" for item in items]
    return [f"    {opening}", *lines, f"    {closing}"] if lines else [f"    {opening}{closing}"]


def _hash(text: str) -> str:
    """As the guard computes it."""
    return hashlib.sha256(text.strip().encode()).hexdigest()


def _guard_source() -> str:
    text = importlib.resources.files("kernelopt.store").joinpath("kernel_guard.py").read_text(encoding="utf-8")
    (function,) = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return ast.get_source_segment(text, function) or ""


def _last_line_of_run(tree: ast.Module) -> int | None:
    """Where the last top-level statement that defines `run` ends."""
    return next((statement.end_lineno for statement in reversed(tree.body) if _defines_run(statement)), None)


def _defines_run(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name == "run"
        case ast.alias(name=name, asname=alias):
            return (alias or name) in ("run", "*")
    return any(map(_defines_run, ast.iter_child_nodes(node)))
