"""The part of gate 1 that needs no worker: an edit's source text, and the vendor rule."""

import ast
import copy

from kernelopt.compiler.edit_source import imported_packages
from kernelopt.ir.dispatch_map import KernelFile
from kernelopt.ir.recipe import DispatchEdit, Edit, GraphEdit, KernelEdit, Origin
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


def objection(edit: Edit, vendor: Vendor, file: KernelFile | None = None) -> str | None:
    if file:
        if not isinstance(edit, KernelEdit):
            return "A Triton or Helion file can only be given a new text."
        return _file_objection(edit.source, file.source, edit.origin)
    if (refusal := vendor_objection(edit, vendor)) or isinstance(edit, DispatchEdit):
        return refusal
    return _source_objection(edit.source, edit.entry if isinstance(edit, GraphEdit) else "launch")


def vendor_objection(edit: Edit, vendor: Vendor) -> str | None:
    if isinstance(edit, DispatchEdit):
        return "--vendor keep allows no dispatch edits." if vendor == "keep" else None
    if isinstance(edit, KernelEdit) and edit.recurrent_calls and vendor != "replace":
        return f"A recurrent layer is a vendor call, which --vendor {vendor} leaves as it is."
    if isinstance(edit, GraphEdit) and vendor != "replace":
        for op in (op for pattern in edit.patterns for op in pattern.ops if op.is_vendor):
            return f"{op.kind} is a vendor call, which --vendor {vendor} leaves as it is."
    return None


def _file_objection(source: str, original: str, origin: Origin) -> str | None:
    """A Triton or Helion file may go on doing what the user's own did."""
    before = ast.parse(original)
    if problem := _source_objection(source, "run", before):
        return problem
    if _parameters(ast.parse(source), "run") != _parameters(before, "run") and _parameters(before, "run") is not None:
        return f"`run` must keep its parameters: {_parameters(before, 'run')}."
    if lost := (imported_packages(before) & {"triton", "helion"}) - imported_packages(ast.parse(source)):
        return f"The file must stay in its own language, and no longer imports {lost.pop()}."
    if origin == "llm" and any(map(_tunes, ast.walk(ast.parse(source)))):
        return "The file must not tune itself once it is verified: give each kernel one configuration."
    return None


def _tunes(node: ast.AST) -> bool:
    """Whether it is a `triton.autotune` or a `helion.kernel` with several configurations."""
    if not isinstance(node, ast.Call):
        return False
    positional = node.args[:1] if ast.unparse(node.func).rpartition(".")[2] == "autotune" else []
    configs = [*positional, *(word.value for word in node.keywords if word.arg == "configs")]
    return any(not (isinstance(each, ast.List) and len(each.elts) == 1) for each in configs)


def _parameters(tree: ast.Module, name: str) -> str | None:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            bare = copy.deepcopy(node.args)
            for argument in (part for part in ast.walk(bare) if isinstance(part, ast.arg)):
                argument.annotation = None
            return ast.unparse(bare)
    return None


def _source_objection(source: str, entry: str, before: ast.Module | None = None) -> str | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        return f"The source does not parse: {error}."
    if entry not in (node.name for node in tree.body if isinstance(node, ast.FunctionDef)):
        return f"The source has no top-level function `{entry}`."
    if others := imported_packages(tree) - ALLOWED_IMPORTS - (imported_packages(before) if before else set()):
        return f"The source imports {', '.join(sorted(others))}. Allowed: {', '.join(sorted(ALLOWED_IMPORTS))}."
    accepted = {ast.unparse(node) for node in _setting_uses(before)} if before else set()
    for node in _setting_uses(tree):
        if ast.unparse(node) not in accepted:
            return f"Line {node.lineno} uses {ast.unparse(node)}. An edit must leave global settings alone."
    return None


def _setting_uses(tree: ast.Module) -> list[ast.Attribute | ast.Import | ast.ImportFrom]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom))
    return [node for node in nodes if _GLOBAL_SETTINGS & set(_names(node))]


def _names(node: ast.Attribute | ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [node.attr]
    return ".".join([getattr(node, "module", None) or "", *(alias.name for alias in node.names)]).split(".")
