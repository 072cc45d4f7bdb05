"""Reading and building the syntax tree of an Inductor kernel."""

import ast
from collections.abc import Sequence


class NotUnderstood(Exception):
    """Raised for a kernel with a form for which the rewrite is not known to be right."""


def require(condition: object) -> None:
    if not condition:
        raise NotUnderstood


def statement(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def targets(node: ast.stmt) -> tuple[str, ...]:
    if isinstance(node, ast.AnnAssign):
        return (ast.unparse(node.target),)
    if not isinstance(node, ast.Assign):
        return ()
    require(len(node.targets) == 1)
    target = node.targets[0]
    return tuple(map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target]))


def used_imports(module: ast.Module, functions: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The module's imports, less those that only Inductor's decorator used."""
    used = {node.id for function in functions for node in ast.walk(function) if isinstance(node, ast.Name)}
    imports = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in imports:
        node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
    return [node for node in imports if node.names]
