"""Finding the launch settings in a user's Triton file that can safely be changed, and writing other values."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from kernelopt.autotune import source_edit

_OPTIONS = {"num_warps": (4, (1, 2, 4, 8, 16, 32)), "num_stages": (3, (1, 2, 3, 4, 5))}
_BLOCKS = tuple(2**power for power in range(16))


@dataclass(frozen=True)
class Knob:
    """One tunable launch setting of a kernel, and its place in the source."""

    kernel: str
    name: str
    value: int
    choices: tuple[int, ...]
    literal: ast.Constant | None = None  # where the value is written
    launch: ast.Call | None = None  # or else the launch that is to get it as a keyword
    configs: ast.expr | None = None  # or else the autotuner's list, which is to get one more entry


def knobs(source: str, autotuned: Mapping[str, Mapping[str, int]]) -> list[Knob]:
    """`autotuned` has the settings that the user's own autotuner chose, by kernel."""
    tree = ast.parse(source)
    found: dict[object, Knob] = {}
    for kernel in (node for node in tree.body if isinstance(node, ast.FunctionDef) and _decorator(node, "jit")):
        if tuner := _decorator(kernel, "autotune"):
            own = _autotuner_knobs(kernel, tuner, autotuned.get(kernel.name, {}))
        else:
            own = _launch_knobs(tree, kernel)
        found |= {knob.literal or (knob.kernel, knob.name, knob.launch): knob for knob in own}
    return list(found.values())


def rewritten(source: str, values: Mapping[Knob, int]) -> str:
    """An autotuned kernel gets one configuration, so that nothing is tuned after it has been verified."""
    changes = []
    for knob, value in values.items():
        if knob.literal and value != knob.value:
            changes.append(source_edit.replace(knob.literal, str(value)))
        elif knob.launch and value != knob.value:
            changes.append(source_edit.add_keyword(knob.launch, knob.name, value))
        elif knob.configs:
            settings = {other.name: chosen for other, chosen in values.items() if other.configs is knob.configs}
            options = "".join(f", {name}={settings.pop(name)}" for name in _OPTIONS)
            changes.append(source_edit.replace(knob.configs, f"[triton.Config({settings}{options})]"))
    return source_edit.apply(source, changes)


def _decorator(function: ast.FunctionDef, name: str) -> ast.expr | None:
    names = {ast.unparse(getattr(node, "func", node)).rpartition(".")[2]: node for node in function.decorator_list}
    return names.get(name)


def _autotuner_knobs(kernel: ast.FunctionDef, tuner: ast.expr, chosen: Mapping[str, int]) -> Iterator[Knob]:
    if not isinstance(tuner, ast.Call) or not ast.unparse(tuner.func).startswith("triton."):
        return
    configs = next((word.value for word in tuner.keywords if word.arg == "configs"), None) or tuner.args[0]
    for name, value in chosen.items():
        resizable = value in _BLOCKS and _spans_a_range(kernel, name) and _is_masked(kernel)
        choices = _OPTIONS[name][1] if name in _OPTIONS else _BLOCKS if resizable else (value,)
        yield Knob(kernel.name, name, value, choices, configs=configs)


def _launch_knobs(tree: ast.Module, kernel: ast.FunctionDef) -> Iterator[Knob]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if not (isinstance(call.func, ast.Subscript) and ast.unparse(call.func.value) == kernel.name):
            continue
        passed = dict(zip((argument.arg for argument in kernel.args.args), call.args, strict=False))
        passed |= {word.arg or "**": word.value for word in call.keywords}
        for name, value in passed.items():
            if literal := _literal(tree, value):
                if name in _OPTIONS:
                    yield Knob(kernel.name, name, ast.literal_eval(literal), _OPTIONS[name][1], literal)
                elif literal.value in _BLOCKS and _is_free_block(tree, kernel, name, value):
                    yield Knob(kernel.name, name, ast.literal_eval(literal), _BLOCKS, literal)
        loops = any(isinstance(node, ast.For) for node in ast.walk(kernel))
        for name, (default, choices) in _OPTIONS.items():
            if name not in passed and "**" not in passed and (loops or name != "num_stages"):
                yield Knob(kernel.name, name, default, choices, launch=call)


def _literal(tree: ast.Module, value: ast.expr) -> ast.Constant | None:
    """The integer that an argument is, or that its name is given in its one assignment."""
    if isinstance(value, ast.Name):
        stores = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Name) and node.id == value.id and isinstance(node.ctx, ast.Store)
        ]
        assigned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Assign) and node.targets == stores]
        value = assigned[0] if assigned else value
    return value if isinstance(value, ast.Constant) and type(value.value) is int else None


def _is_free_block(tree: ast.Module, kernel: ast.FunctionDef, name: str, argument: ast.expr) -> bool:
    """Any size must be right for any shape: tails are masked, and a loop or the grid follows the size.

    A size that must cover a whole row, say, is left as it is.
    """
    steps = [node.args[-1] for node in ast.walk(kernel) if _is_call(node, "range") and len(node.args) == 3]
    divisors = [node.args[-1] for node in ast.walk(kernel) if _is_call(node, "cdiv")]
    in_loop = any(ast.unparse(node) == name for node in (*steps, *divisors))
    host = [node for function in tree.body if function is not kernel for node in ast.walk(function)]
    grids = [ast.unparse(node.args[-1]) for node in host if _is_call(node, "cdiv")]
    grids += [
        ast.unparse(node.right) for node in host if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)
    ]
    in_grid = any(
        text.endswith(f"['{name}']") or (isinstance(argument, ast.Name) and text == argument.id) for text in grids
    )
    return _spans_a_range(kernel, name) and _is_masked(kernel) and (in_loop or in_grid)


def _is_call(node: ast.AST, name: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and bool(node.args) and ast.unparse(node.func).rpartition(".")[2] == name


def _spans_a_range(kernel: ast.FunctionDef, name: str) -> bool:
    return any(ast.unparse(node.args[-1]) == name for node in ast.walk(kernel) if _is_call(node, "arange"))


def _is_masked(kernel: ast.FunctionDef) -> bool:
    """Every load and store that could have a tail guards it."""

    def masked(name: str, position: int) -> list[bool]:
        calls = [node for node in ast.walk(kernel) if _is_call(node, name)]
        vectors = [call for call in calls if _varies(kernel, call.args[0])]
        return [
            len(call.args) > position or any(word.arg in ("mask", "boundary_check") for word in call.keywords)
            for call in vectors
        ]

    return all(masked("store", 2)) and all(masked("load", 1))


def _varies(kernel: ast.FunctionDef, address: ast.expr) -> bool:
    """Whether an address comes from a `tl.arange`, and so is a block of them."""
    blocks: set[str] = set()

    def from_range(value: ast.AST) -> bool:
        return any(
            _is_call(node, "arange") or (isinstance(node, ast.Name) and node.id in blocks) for node in ast.walk(value)
        )

    for node in sorted(
        (node for node in ast.walk(kernel) if isinstance(node, ast.Assign | ast.AugAssign)),
        key=lambda node: node.lineno,
    ):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if from_range(node.value):
            blocks |= {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    return from_range(address)
