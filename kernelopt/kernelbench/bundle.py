"""Joining several modules' sources into one file, with their comments, and without a clash of names."""

import ast
import builtins
import itertools
import keyword
import re
import symtable
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from kernelopt.kernelbench.static_check import REFUSED_WORDS

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_WIDTH = 120


class _Change(NamedTuple):
    """New text for a span. Lines count from 1 and columns are in bytes, as in a syntax tree."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


class _Locals(NamedTuple):
    """The names that are not global at some place: when read there, when written, and in functions inside it."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    enclosing: frozenset[str] = frozenset()


class Bundle:
    """A file under construction. Whichever section first defines a name keeps it."""

    def __init__(self, reserved: Collection[str] = (), not_callable: Collection[str] = ()) -> None:
        """No function gets a name in `not_callable`."""
        self.taken, self._not_callable = {*vars(builtins), *keyword.kwlist, *reserved}, set(not_callable)
        self._imports: dict[str, str] = {}  # by name, what it was imported as
        self._futures: set[str] = set()
        self._sections: list[str] = []

    def fresh(self, wanted: str) -> str:
        """Claim a name for generated code."""
        self.taken.add(name := fresh_name(wanted, self.taken | self._not_callable))
        return name

    def claim(self, source: str) -> dict[str, str]:
        """Claim a module's global names, and give what each is called in the file."""
        tree, table = ast.parse(source), symtable.symtable(source, "section", "exec")
        imports = dict(pair for node in tree.body for pair in _imported(node))
        symbols = {each.get_name(): each for each in table.get_symbols() if each.is_assigned() or each.is_imported()}
        # A new name must not be one that the module already uses for a local variable.
        used, names = {*re.findall(r"\w+", source), *self._not_callable}, {}
        for name, symbol in symbols.items():
            origin = None if symbol.is_assigned() else imports.get(name)
            may_be_function = symbol.is_namespace() or symbol.is_imported()
            is_free = name not in self.taken and not (may_be_function and name in self._not_callable)
            if name.startswith("__") or is_free or (origin and self._imports.get(name) == origin):
                names[name] = name
            else:
                names[name] = fresh_name(name, self.taken | used)
            self.taken.add(names[name])
            if origin:
                self._imports[names[name]] = origin
        return names

    def add(self, title: str, source: str, names: Mapping[str, str], replaced: Mapping[str, str] | None = None) -> None:
        """Add a module under the `names` that it claimed. `replaced` has new text for such as `triton.autotune`."""
        tree = ast.parse(source)
        changes = [*_renamed(tree, source, {old: new for old, new in names.items() if old != new}, replaced or {})]
        changes += _docstrings_as_comments(tree)
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                self._futures |= {alias.name for alias in node.names}
                changes.append(_Change(*_span(node), ""))
        self.add_text(title, _changed(source, changes))

    def add_text(self, title: str, text: str) -> None:
        rule = f"# {'-' * (_WIDTH - 2)}"
        self._sections.append(f"{rule}\n{comment(title)}\n{rule}\n\n{text.strip()}\n")

    def text(self, header: str) -> str:
        futures = "".join(f"from __future__ import {name}\n" for name in sorted(self._futures))
        return "\n\n".join([f"{header}\n{futures}", *self._sections])


def fresh_name(wanted: str, taken: set[str]) -> str:
    """A name like `wanted`, which is added to `taken`."""
    stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).rstrip("_")
    stem = stem if stem.isidentifier() else f"_{stem}"
    name = next(x for x in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))) if x not in taken)
    taken.add(name)
    return name


def kernel_variables(source: str) -> set[str]:
    """The local names of a module's Triton kernels. Triton takes some for globals, and refuses a function there."""
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    kernels = (node for node in functions if any("jit" in ast.unparse(each) for each in node.decorator_list))
    return {name for kernel in kernels for name in _bound(kernel, list(kernel.body))}


def comment(text: str) -> str:
    lines = (part for line in text.splitlines() for part in textwrap.wrap(line, _WIDTH - 2) or [""])
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that a statement binds by importing, and what it then stands for."""
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        else:
            package = alias.name.partition(".")[0]
            yield alias.asname or package, alias.name if alias.asname else package


def _span(node: ast.stmt | ast.expr | ast.alias) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _renamed(tree: ast.Module, source: str, names: Mapping[str, str], replaced: Mapping[str, str]) -> Iterator[_Change]:
    lines = source.encode().splitlines()

    def visit(node: ast.AST, local: _Locals) -> Iterator[_Change]:
        if isinstance(node, ast.Attribute) and (text := replaced.get(ast.unparse(node))):
            yield _Change(*_span(node), text)
            return
        if isinstance(node, ast.Name) and node.id in names:
            if node.id not in (local.read if isinstance(node.ctx, ast.Load) else local.written):
                yield _Change(*_span(node), names[node.id])
        elif isinstance(node, ast.Global):
            yield _Change(*_span(node), f"global {', '.join(names.get(name, name) for name in node.names)}")
        elif isinstance(node, ast.alias) and (name := node.asname or node.name) in names.keys() - local.written:
            yield _Change(*_span(node), f"{node.name} as {names[name]}")
        elif isinstance(node, _Definition) and node.name in names.keys() - local.written:
            found = re.compile(rb"(?:def|class)\s+(\w+)").search(lines[node.lineno - 1], node.col_offset)
            assert found
            yield _Change((node.lineno, found.start(1)), (node.lineno, found.end(1)), names[node.name])
        inner = _scope(node)
        bound = local.enclosing | _bound(node, inner)
        inside = _Locals(bound, bound, bound)
        for child in ast.iter_child_nodes(node):
            if child not in inner:
                yield from visit(child, local)
            elif isinstance(node, ast.ClassDef):  # its body reads a global until it has bound that name itself
                so_far = local.enclosing | _bound(node, inner[: inner.index(child)])
                yield from visit(child, _Locals(so_far, bound, local.enclosing))
            elif isinstance(node, _Comprehension) and child is node.generators[0]:
                for part in ast.iter_child_nodes(child):  # the first iterable belongs to the scope outside
                    yield from visit(part, local if part is node.generators[0].iter else inside)
            else:
                yield from visit(child, inside)

    return visit(tree, _Locals())


def _scope(node: ast.AST) -> list[ast.AST]:
    """The children that run in a scope of the node's own."""
    if isinstance(node, _Definition):
        return list(node.body)
    if isinstance(node, ast.Lambda):
        return [node.body]
    return list(ast.iter_child_nodes(node)) if isinstance(node, _Comprehension) else []


def _bound(scope: ast.AST, inner: list[ast.AST]) -> frozenset[str]:
    signature = ast.iter_child_nodes(scope.args) if isinstance(scope, _Function) else ()
    bound, declared, waiting = {x.arg for x in signature if isinstance(x, ast.arg)}, set[str](), list(inner)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.Global):
            declared.update(node.names)
        elif isinstance(node, _Definition | ast.MatchAs | ast.MatchStar | ast.ExceptHandler) and node.name:
            bound.add(node.name)
        bound.update(name for name, _ in _imported(node))
        waiting += [child for child in ast.iter_child_nodes(node) if child not in _scope(node)]
    return frozenset(bound - declared)


def _docstrings_as_comments(tree: ast.Module) -> Iterator[_Change]:
    """The module's own, and those that the static check would take for code, as it does "Forward pass"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | _Definition) and (text := ast.get_docstring(node)):
            first = node.body[0]
            shares_line = any(other.lineno == first.end_lineno for other in node.body[1:])
            shares_line |= first.lineno == getattr(node, "lineno", 0)
            if not shares_line and (node is tree or REFUSED_WORDS.search(text)):
                lines = [f"# {line}".rstrip() for line in text.splitlines()]
                lines += ["..."] if node is not tree and len(node.body) == 1 else []
                yield _Change(*_span(first), f"\n{' ' * first.col_offset}".join(lines))


def _changed(source: str, changes: list[_Change]) -> str:
    data = source.encode()
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
    for (line, column), (end_line, end_column), text in sorted(changes, reverse=True):
        data = data[: starts[line - 1] + column] + text.encode() + data[starts[end_line - 1] + end_column :]
    return data.decode()
