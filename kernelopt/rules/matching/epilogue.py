"""The pointwise ops after a convolution or a product, and their composition into one Triton function."""

import ast
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.views import first_result, is_plain_softplus
from kernelopt.rules.proposal import kernel_source, whole_source

_MAX_STEPS = 16
# Arguments that change no value at inference.
_IGNORED = frozenset({"memory_format", "momentum", "exponential_average_factor", "training"})
_SYNONYMS = {"self": "x", "input": "x", "epsilon": "eps"}
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}


@dataclass(frozen=True)
class Epilogue:
    """A run of pointwise ops, and the Triton statements that compute it."""

    ops: tuple[Op, ...]  # the source of its values first; only the last is read by the rest of the graph
    operands: tuple[Op, ...]  # tensors of one value, or of one for each channel
    body: tuple[ast.stmt, ...]


def epilogue_of(graph: Graph, source: Op, channel_dim: int) -> Epilogue:
    """The longest one. A value may be read many times within it, as in `y * sigmoid(y)`."""
    best = grown = Epilogue((source,), (), ())
    values = {source.name: "y"}
    while readers := [user for name in values for user in graph.users(graph.by_name[name]) if user not in grown.ops]:
        op = min(readers, key=lambda reader: graph.places[reader.name])
        if len(grown.body) == _MAX_STEPS or (longer := _extended(graph, grown, values, op, channel_dim)) is None:
            break
        grown = longer
        values[grown.ops[-1].name] = f"y{len(grown.body)}"
        if all(user in grown.ops for inner in grown.ops[:-1] for user in graph.users(inner)):
            best = grown
    return best


def compose(kernel: str, entry: str, epilogues: Sequence[Epilogue]) -> tuple[str, list[str]]:
    """The source of a kernel family with these epilogues and an entry appended, and the name of each epilogue."""
    return with_bodies(kernel, "_epilogue", [epilogue.body for epilogue in epilogues], entry)


def with_bodies(
    kernel: str, template: str, bodies: Sequence[Sequence[ast.stmt]], *entries: str
) -> tuple[str, list[str]]:
    """As `compose`, for epilogues with the parameters of `template`. A body's last step gives its result."""
    library = _library()
    functions: dict[str, ast.FunctionDef] = {}
    names = []
    for body in bodies:
        function = copy.deepcopy(library[template])
        if body:
            function.body = [*body, ast.Return(ast.Name(f"y{len(body)}"))]
        key = ast.dump(function)
        function.name = f"_epilogue_{len(functions)}"
        names.append(functions.setdefault(key, function).name)
    needed = [*(library[entry] for entry in entries), *functions.values()]
    for function in needed:
        called = dict.fromkeys(node.id for node in ast.walk(function) if isinstance(node, ast.Name))
        needed.extend(library[name] for name in called if name in library and library[name] not in needed)
    texts = [ast.unparse(ast.fix_missing_locations(function)) for function in reversed(needed)]
    return "\n\n\n".join([whole_source(kernel).rstrip(), *texts]) + "\n", names


@functools.cache
def _library() -> dict[str, ast.FunctionDef]:
    tree = ast.parse(kernel_source("epilogue_ops"))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def call_of(
    op: Op, names: Sequence[str], values: Mapping[str, str], load: Callable[[str], ast.expr | None]
) -> ast.Call | None:
    """The op as a call of the first of `names` that `epilogue_ops` has, if that takes its arguments.

    `values` are the variables that hold other ops' values, and `load` gives the expression for any further op's.
    """
    function = next(filter(None, map(_library().get, names)), None)
    if not (function and op.target.startswith("aten.")) or op.args.get("training"):
        return None
    arguments = {_SYNONYMS.get(name, name): value for name, value in op.args.items() if name not in _IGNORED}
    parameters = [parameter.arg for parameter in function.args.args]
    if set(arguments) != set(parameters):
        return None
    passed: list[ast.expr] = []
    for value in map(arguments.get, parameters):
        if not isinstance(value, dict):
            expression: ast.expr | None = _constant(value)
        else:
            expression = ast.Name(values[value["ref"]]) if value["ref"] in values else load(value["ref"])
        if expression is None:
            return None
        passed.append(expression)
    return ast.Call(ast.Name(function.name), passed, [])


def _extended(graph: Graph, epilogue: Epilogue, values: dict[str, str], op: Op, channel_dim: int) -> Epilogue | None:
    like, is_norm = epilogue.ops[0].tensor, "batch_norm" in op.kind
    result = first_result(graph, op) if is_norm else op
    if not (result and result.type) or (result.type.shape, result.type.dtype) != (like.shape, like.dtype):
        return None
    operands = list(epilogue.operands)

    def load(name: str) -> ast.expr | None:
        operand = graph.by_name[name]
        if (loader := _loader(operand.type, like, channel_dim, is_norm)) is None:
            return None
        operands.extend([] if operand in operands else [operand])
        index = ast.Constant(operands.index(operand))
        return ast.Call(ast.Name(loader), [ast.Name("operands"), index, ast.Name("channel")], [])

    kind = "batch_norm" if is_norm else "clone" if op.kind in ("detach", "alias") else op.kind.lstrip("_")
    call = call_of(op, [f"_aten_{kind}"], values, load)
    if call is None:
        return None
    if kind == "tanh" and is_plain_softplus(inner := graph.by_name[op.operands[0]]) and inner.operands[0] in values:
        call = ast.Call(ast.Name("_tanh_of_softplus"), [ast.Name(values[inner.operands[0]])], [])
    step = ast.Assign([ast.Name(f"y{len(epilogue.body) + 1}")], call)
    return Epilogue((*epilogue.ops, op, *[result] * is_norm), tuple(operands), (*epilogue.body, step))


def _constant(value: Any) -> ast.Constant | None:
    if varies(value):  # the source serves every size
        return None
    if isinstance(value, int | float):
        # Triton would take a number outside fp32's normal range for fp64.
        return ast.Constant(float(value)) if value == 0 or 2.0**-126 <= abs(value) < 2.0**127 else None
    if value in (None, "none", "tanh", *_INFINITIES):
        return ast.Constant(_INFINITIES.get(value, value))
    return None


def _loader(operand: TensorType | None, like: TensorType, channel_dim: int, is_norm: bool) -> str | None:
    # A replacement gets the host's scalars on its own device.
    if operand is None or (operand.device != like.device and operand.shape) or "float" not in operand.dtype:
        return None
    if operand.numel == 1:
        return "_shared"
    aligned = (1,) * (len(like.shape) - len(operand.shape)) + operand.shape
    along_channels = channel_dim == 1 if is_norm else aligned[channel_dim] == operand.numel
    return "_per_channel" if along_channels and operand.numel == like.shape[channel_dim] else None
