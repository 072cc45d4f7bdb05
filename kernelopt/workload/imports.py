"""Which of the user's own files an import statement reaches, found without running anything."""

import ast
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

Import = tuple[int, list[str]]  # the number of leading dots, and the parts of the name


def imports_in(tree: ast.Module) -> Iterator[Import]:
    """A name that is imported from a module may be a module too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (node.level, f"{node.module or ''}.{alias.name}".lstrip(".").split(".")) for alias in node.names
            )


def files_of(parts: Sequence[str], base: Path) -> list[Path]:
    """The files under `base` that importing this name would run."""
    stems = (base.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1))
    return [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]


def own_package_root(parts: Sequence[str], main: Path) -> Path | None:
    """The folder above `main` from which an absolute import of its own package works, unless that is installed."""
    roots = (folder.parent for folder in main.parents if folder.name == parts[0])
    root = next((root for root in roots if files_of(parts, root)), None)
    # The first entry is the script's or the working folder, which workers do not have.
    return None if root is None or fresh_spec(parts[0], sys.path[0 if sys.flags.safe_path else 1 :]) else root


def above_packages(folder: Path) -> Path:
    """The nearest folder, from this one up, that is not itself a package."""
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def fresh_spec(name: str, path: list[str]) -> ModuleSpec | None:
    """Where a new process with this import path would find a top-level module."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(
        filter(None, (finder.find_spec(name, path if finder is PathFinder else None) for finder in finders)), None
    )
