"""Making an LLM's module self-contained: the text of each kernel file that it imports from goes in front of it."""

import ast
import functools
import importlib.resources
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from kernelopt.rules.proposal import whole_source

PACKAGE = "kernelopt.kernels"
_BORDER = "\n\n# KernelOpt's kernels end here. An LLM wrote the rest.\n"
_IN_PLACE_OF = "# In place of: "
_FORM = f"`from {PACKAGE}.MODULE import NAME`, on lines of its own at the top level"


class BadImport(Exception):
    """The text is for the executor."""


class Bundle(NamedTuple):
    own: str  # the LLM's text, line for line, without its imports of our kernels
    whole: str  # what is run and stored


def bundled(source: str) -> Bundle:
    """A source that imports none of our kernels, or that does not parse, stays as it is."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return Bundle(source, source)
    imports = [node for node in ast.walk(tree) if _is_ours(node)]
    if not imports:
        return Bundle(source, source)
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")  # as Python counts them
    modules: dict[str, None] = {}
    for node in imports:
        module, names = _imported(node, tree)
        modules[module] = None
        aliases = "".join(f"{each.asname} = {each.name}; " for each in names if each.asname not in (None, each.name))
        own_lines = [f"{aliases}{_IN_PLACE_OF}{ast.unparse(node)}", *[""] * ((node.end_lineno or 0) - node.lineno)]
        lines[node.lineno - 1 : node.end_lineno] = own_lines
    own = "\n".join(lines)
    _check_names(list(modules), own)
    texts = [whole_source(module).rstrip() for module in modules]
    needed = [text for text in texts if not any(text in other for other in texts if other is not text)]
    return Bundle(own, "\n\n\n".join(needed) + "\n" + _BORDER + own)


def as_written(source: str) -> str:
    """An edit's source with imports in place of the text that `bundled` put in."""
    _, border, own = source.partition(_BORDER)
    return "\n".join(line.rpartition(_IN_PLACE_OF)[2] for line in own.split("\n")) if border else source


def _is_ours(node: ast.AST) -> TypeGuard[ast.Import | ast.ImportFrom]:
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").partition(".")[0] == "kernelopt"
    return isinstance(node, ast.Import) and any(each.name.partition(".")[0] == "kernelopt" for each in node.names)


def _imported(node: ast.Import | ast.ImportFrom, tree: ast.Module) -> tuple[str, list[ast.alias]]:
    span = range(node.lineno, (node.end_lineno or 0) + 1)
    on_its_lines = [other for other in tree.body if other.lineno in span or other.end_lineno in span]
    package, _, module = (getattr(node, "module", None) or "").rpartition(".")
    if package != PACKAGE or on_its_lines != [node]:
        raise BadImport(f"Line {node.lineno}: of KernelOpt, only its kernels can be imported, as {_FORM}.")
    if not importlib.resources.files(PACKAGE).joinpath(f"{module}.py").is_file():
        raise BadImport(f"Line {node.lineno}: {PACKAGE} has no module {module}.")
    if unknown := [each.name for each in node.names if each.name not in _names_of(module)]:
        raise BadImport(f"Line {node.lineno}: {module} has no {', '.join(unknown)}.")
    return module, node.names


def _check_names(modules: list[str], own: str) -> None:
    """All share one namespace, in which a second meaning of a name would silently change the first one's users."""
    known: dict[str, tuple[str, str]] = {}
    for module in modules:
        for name, meaning in _names_of(module).items():
            if (first := known.setdefault(name, (module, meaning)))[1] != meaning:
                raise BadImport(f"{first[0]} and {module} both define `{name}`. Import from only one of them.")
    bound = list(_bindings(ast.parse(own)))
    if any(meaning.startswith("__future__.") for _, meaning in bound):
        raise BadImport("A module that imports our kernels cannot import from __future__.")
    if clashes := sorted({name for name, meaning in bound if name in known and known[name][1] != meaning}):
        raise BadImport(
            f"The kernels that you import share your module's namespace, and define {', '.join(clashes)} themselves. "
            "Give yours other names."
        )


@functools.cache
def _names_of(module: str) -> dict[str, str]:
    return dict(_bindings(ast.parse(whole_source(module))))


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each global name, with a text that is equal only for the same meaning."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Import():
                for each in child.names:
                    root = each.name.partition(".")[0]
                    yield (each.asname, each.name) if each.asname else (root, root)
            case ast.ImportFrom():
                yield from ((each.asname or each.name, f"{child.module}.{each.name}") for each in child.names)
            case ast.FunctionDef() | ast.ClassDef():
                yield child.name, ast.dump(child)
            case ast.Name(ctx=ast.Store() | ast.Del()):
                yield child.id, ast.dump(node)
            case ast.Lambda() | ast.comprehension():
                pass
            case _:
                yield from _bindings(child)
