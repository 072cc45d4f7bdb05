"""Turning an edit's source text into a module."""

import ast
import functools
import linecache
import sys
from types import ModuleType

from kernelopt.record import digest

MODULE_PREFIX = "kernelopt_edit_"


@functools.cache
def load_source(source: str) -> ModuleType:
    """Triton reads a kernel's text back through `inspect`, so the text is put where that looks."""
    module = ModuleType(f"{MODULE_PREFIX}{digest(source)}")
    module.__file__ = filename = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec"), vars(module))
    return module


def imported_packages(tree: ast.AST) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@functools.cache
def uses_triton(source: str) -> bool:
    return "triton" in imported_packages(ast.parse(source))
