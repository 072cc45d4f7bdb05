"""The part of gate 1 that needs no worker: an edit's source text, and the vendor rule."""

import ast
from collections.abc import Sequence

from kernelopt.dispatch.code import imported_packages
from kernelopt.dispatch.graph import Graph
from kernelopt.recipe import DispatchEdit, Edit, GraphEdit
from kernelopt.settings import Vendor

ALLOWED_IMPORTS = frozenset(
    {"torch", "triton", "math", "functools", "itertools", "typing", "collections", "dataclasses", "__future__"}
)
_GLOBAL_SETTINGS = frozenset(
    {
        "backends",
        "set_float32_matmul_precision",
        "set_default_dtype",
        "set_num_threads",
        "manual_seed",
        "use_deterministic_algorithms",
    }
)


def objection(edit: Edit, graphs: Sequence[Graph], vendor: Vendor) -> str | None:
    if (refusal := vendor_objection(edit, graphs, vendor)) or isinstance(edit, DispatchEdit):
        return refusal
    return _source_objection(edit.source, edit.entry if isinstance(edit, GraphEdit) else "launch")


def vendor_objection(edit: Edit, graphs: Sequence[Graph], vendor: Vendor) -> str | None:
    if isinstance(edit, DispatchEdit):
        return "--vendor keep allows no dispatch edits." if vendor == "keep" else None
    if isinstance(edit, GraphEdit) and vendor != "replace":
        replaced = {(site.graph, name) for site in edit.sites for name in site.ops}
        for graph in graphs:
            for op in graph.ops:
                if op.is_vendor and (graph.fingerprint, op.name) in replaced:
                    return f"{op.name} is a vendor call, which --vendor {vendor} leaves as it is."
    return None


def _source_objection(source: str, entry: str) -> str | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        return f"The source does not parse: {error}."
    if entry not in (node.name for node in tree.body if isinstance(node, ast.FunctionDef)):
        return f"The source has no top-level function `{entry}`."
    if others := imported_packages(tree) - ALLOWED_IMPORTS:
        return f"The source imports {', '.join(sorted(others))}. Allowed: {', '.join(sorted(ALLOWED_IMPORTS))}."
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom) and _GLOBAL_SETTINGS & set(_names(node)):
            return f"Line {node.lineno} uses {ast.unparse(node)}. An edit must leave global settings alone."
    return None


def _names(node: ast.Attribute | ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [node.attr]
    return ".".join([getattr(node, "module", None) or "", *(alias.name for alias in node.names)]).split(".")
