"""Reading the Python wrapper that Inductor generates: its kernels, and the calls that it makes."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kernelopt.record import digest

CallKind = Literal["triton", "vendor", "cpp", "edit", "aten"]
EDIT_PREFIX = "kernelopt_launch_"
_SOURCE_OPS = "Original ATen: ["
_VIEWS = ("reinterpret_tensor", "copy_misaligned_inputs", "copy_if_misaligned")


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    parameters: tuple[str, ...]
    hash: str


@dataclass(frozen=True)
class Launch:
    statement: ast.stmt
    call: ast.Call
    block: list[ast.stmt]  # the statements among which it stands
    kind: CallKind
    name: str
    kernel: Kernel | None
    source_ops: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Wrapper:
    def __init__(self, source: str) -> None:
        self.tree = ast.parse(source)
        self._lines = source.splitlines()
        self._native: dict[str, list[str]] = {}  # the role of each argument
        self.kernels: dict[str, Kernel] = {}
        for statement in self.tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), how), args)):
                    if how == "triton" and isinstance(args[1], ast.Constant):
                        self.kernels[name] = _kernel(name, args[1])
                    elif how.startswith("cpp"):
                        self._native[name] = _native_roles(args[0])
        self.functions = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.FunctionDef) and (node.name == "call" or node.name.startswith("partition_"))
        ]
        self.launches = [launch for function in self.functions for launch in self._launches(function.body, {})]

    def _launches(self, block: list[ast.stmt], aliases: dict[str, str]) -> Iterator[Launch]:
        """`aliases` follows renames and views, so that a buffer has one name while it holds one value."""
        for statement in block:
            if isinstance(statement, ast.With):
                yield from self._launches(statement.body, aliases)
            elif isinstance(statement, ast.Assign | ast.Expr):
                targets = [buffer for target in getattr(statement, "targets", ()) if (buffer := buffer_of(target))]
                value = statement.value
                if isinstance(value, ast.Call) and (launch := self._launch(statement, value, block, targets, aliases)):
                    yield launch
                elif targets and (origin := buffer_of(value)):
                    aliases[targets[0]] = aliases.get(origin, origin)

    def _launch(
        self, statement: ast.stmt, call: ast.Call, block: list[ast.stmt], targets: list[str], aliases: dict[str, str]
    ) -> Launch | None:
        name = ast.unparse(call.func).removesuffix(".run")
        if (kind := self._kind(name)) is None:
            return None
        kernel = self.kernels.get(name)
        roles = [*(kernel.parameters if kernel else self._native.get(name, ())), *[""] * len(call.args)]
        passed = [*zip(roles, call.args, strict=False), *((word.arg or "", word.value) for word in call.keywords)]
        items = [(role, item) for role, value in passed for item in getattr(value, "elts", [value])]
        buffers = [(role, buffer) for role, item in items if role != "stream" and (buffer := buffer_of(item))]
        reads = [aliases.get(buffer, buffer) for role, buffer in buffers if not role.startswith("out")]
        writes = [buffer for role, buffer in buffers if role.startswith(("out", "in_out"))] + targets
        for buffer in writes:
            aliases.pop(buffer, None)
        name = name.removeprefix("torch.ops.").removeprefix("extern_kernels.").removesuffix(".default")
        return Launch(
            statement, call, block, kind, name, kernel, self._source_ops(statement), tuple(reads), tuple(writes)
        )

    def _kind(self, name: str) -> CallKind | None:
        if name in self.kernels:
            return "triton"
        if name in self._native:
            return "cpp"
        if name.startswith(("torch.ops.kernelopt.", EDIT_PREFIX)):
            return "edit"
        vendors = ("mkl", "cudnn", "attention", "transformer", "conv", "mm", "linalg")
        if name.startswith(("torch.ops.", "aten.")):
            return "vendor" if any(word in name for word in vendors) else "aten"
        return "vendor" if name.startswith("extern_kernels.") else None

    def _source_ops(self, statement: ast.stmt) -> tuple[str, ...]:
        """Inductor names a call's source ops only in a comment, a line or two above it."""
        for line in reversed(self._lines[max(statement.lineno - 3, 0) : statement.lineno - 1]):
            if _SOURCE_OPS in line:
                return tuple(filter(None, line.partition(_SOURCE_OPS)[2].removesuffix("]").split(", ")))
            if "get_raw_stream" not in line:
                break
        return ()


def without_input_checks(source: str) -> str:
    """The wrapper without its asserts on the graph's inputs, which take the host half a microsecond each."""
    tree = ast.parse(source)
    inputs: set[str | None] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                inputs |= {name for name in map(buffer_of, names) if name and name.startswith("arg")}

    def is_check(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), *_])):
                return name in inputs
        return False

    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.With):
            node.body = [statement for statement in node.body if not is_check(statement)] or [ast.Pass()]
    return ast.unparse(tree)


def _native_roles(types: ast.expr) -> list[str]:
    """A C++ kernel may write through each pointer that is not const."""
    names = [str(item.value) if isinstance(item, ast.Constant) else "" for item in getattr(types, "elts", ())]
    return ["in_out" if name.endswith("*") and not name.startswith("const") else "" for name in names]


def buffer_of(value: ast.expr) -> str | None:
    """The variable that an expression is, or is a view or an element of."""
    match value:
        case ast.Name(name):
            return name
        case ast.Subscript(inner) | ast.Call(ast.Name(), [inner, *_]) if _is_view(value):
            return buffer_of(inner)
    return None


def _is_view(value: ast.expr) -> bool:
    return not isinstance(value, ast.Call) or ast.unparse(value.func) in _VIEWS


def _functions(kernel_source: str) -> tuple[list[ast.FunctionDef], ast.FunctionDef]:
    """All of them, and the kernel itself, which has Inductor's heuristics as a second decorator."""
    functions = [node for node in ast.parse(kernel_source).body if isinstance(node, ast.FunctionDef)]
    return functions, next((function for function in functions if len(function.decorator_list) > 1), functions[-1])


def parameters_of(kernel_source: str) -> tuple[str, ...]:
    return tuple(argument.arg for argument in _functions(kernel_source)[1].args.args)


def _kernel(name: str, definition: ast.Constant) -> Kernel:
    source = str(definition.value)
    functions, entry = _functions(source)
    bodies = [ast.unparse(statement) for function in functions for statement in function.body]
    return Kernel(name, source, parameters_of(source), digest(bodies, _signature(entry)))


def _signature(function: ast.FunctionDef) -> str:
    for decorator in function.decorator_list:
        for node in ast.walk(decorator):
            if isinstance(node, ast.Dict):
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant) and key.value == "signature":
                        return ast.unparse(value)
    return ""
