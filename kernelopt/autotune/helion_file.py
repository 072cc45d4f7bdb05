"""Rewriting a user's Helion file with its kernels pinned to other configurations."""

import ast
from collections.abc import Mapping
from typing import Any

from kernelopt.autotune import source_edit


def rewritten(source: str, configs: Mapping[str, Mapping[str, Any]]) -> str:
    """`configs` has the fields of a `helion.Config`, by kernel. The decorator's other settings stay."""
    changes = []
    for function in (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)):
        for decorator in function.decorator_list if function.name in configs else ():
            name = ast.unparse(getattr(decorator, "func", decorator))
            if name.rpartition(".")[2] in ("kernel", "jit"):
                kept = [word for word in getattr(decorator, "keywords", ()) if word.arg not in ("config", "configs")]
                lines = [f"config={dict(sorted(configs[function.name].items()))!r}", *map(ast.unparse, kept)]
                changes.append(
                    source_edit.replace(decorator, f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ")")
                )
    return source_edit.apply(source, changes)
