"""Small changes to a user's source text, placed by syntax tree, that keep its comments and layout."""

import ast
from collections.abc import Iterable

Position = tuple[int, int]  # a line, from 1, and a column in UTF-8 bytes, as `ast` counts them
SourceEdit = tuple[Position, Position, str]


def start(node: ast.expr | ast.keyword) -> Position:
    return node.lineno, node.col_offset


def end(node: ast.expr | ast.keyword) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def replace(node: ast.expr, text: str) -> SourceEdit:
    return start(node), end(node), text


def add_keyword(call: ast.Call, name: str, value: object) -> SourceEdit:
    """For a call that has arguments."""
    last = max([*map(end, call.args), *map(end, call.keywords)])
    return last, last, f", {name}={value!r}"


def apply(source: str, edits: Iterable[SourceEdit]) -> str:
    data = source.encode()
    offsets = [0, 0]
    for line in data.split(b"\n"):
        offsets.append(offsets[-1] + len(line) + 1)
    for first, last, text in sorted(set(edits), reverse=True):
        data = data[: offsets[first[0]] + first[1]] + text.encode() + data[offsets[last[0]] + last[1] :]
    return data.decode()
