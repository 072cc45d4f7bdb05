"""The pointwise ops after one product, or after the two of a gate, as a Triton function of their tiles."""

import ast
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.epilogue import call_of
from kernelopt.rules.matching.own_calls import is_contiguous
from kernelopt.rules.matching.views import RESHAPES, first_result, permutation

_MAX_STEPS = 24
_MOVES = frozenset({*RESHAPES, "t", "transpose", "permute"})

Order = tuple[int, ...]  # the permutation of a tensor's dimensions that makes it row-major


@dataclass(frozen=True)
class Source:
    """A tensor whose rows are a product's, without `bias`. It is the second half of the product's if `half` is 1."""

    op: Op
    bias: Op | None
    half: int = 0


@dataclass
class TileEpilogue:
    """The ops after the sources, the statements that compute `result`, and the further tensors that those load."""

    result: Op
    order: Order
    ops: list[Op]
    body: list[ast.stmt]
    operands: list[tuple[Op, Order]]
    values: dict[str, str]  # the variable that holds each op's value

    def load(self, operand: Op, loader: str, order: Order, *more: int) -> ast.Call:
        if (operand, order) not in self.operands:
            self.operands.append((operand, order))
        index = ast.Constant(self.operands.index((operand, order)))
        return ast.Call(ast.Name(loader), [ast.Name("operands"), index, ast.Name("at"), *map(ast.Constant, more)], [])

    def assign(self, op: Op, value: ast.expr) -> None:
        self.values[op.name] = f"y{len(self.body) + 1}"
        self.body.append(ast.Assign([ast.Name(self.values[op.name])], value))

    def copied(self) -> "TileEpilogue":
        return replace(self, ops=[*self.ops], body=[*self.body], operands=[*self.operands], values={**self.values})


def biased(sources: Sequence[Source], operands: Sequence[tuple[Op, Order]] = ()) -> TileEpilogue:
    """The epilogue that only adds each source's bias. Its own operands follow those that are given."""
    first = sources[0].op
    epilogue = TileEpilogue(first, _identity(first), [], [], list(operands), {})
    for source, name in zip(sources, "yz", strict=False):
        epilogue.values[source.op.name] = name
        if source.bias:
            bias = epilogue.load(source.bias, "_by_column", _identity(source.bias), source.half)
            epilogue.assign(source.op, ast.BinOp(ast.Name(name), ast.Add(), bias))
    return epilogue


def tile_epilogue(
    graph: Graph, sources: Sequence[Source], claimed: Container[str], operands: Sequence[tuple[Op, Order]] = (),
    before: int | None = None, is_greedy: bool = False,
) -> TileEpilogue | None:  # fmt: skip
    """The longest one that reads all sources and spares a pass, with no operand computed at or after `before`.

    It stops short of the ops that other epilogues have `claimed`.

    A gate always spares one. After one product, Inductor does pointwise ops at no cost in a kernel of its own that
    reads them. So there the epilogue ends in a value that must be stored, unless it `is_greedy`.
    """
    grown, best, dtype = biased(sources, operands), None, sources[0].op.tensor.dtype
    start, inside = len(grown.body), [source.op for source in sources]
    while len(grown.body) < _MAX_STEPS:
        readers = [user for op in inside for user in graph.users(op) if user not in inside]
        step = min(readers, key=lambda reader: graph.places[reader.name], default=None)
        op = first_result(graph, step) if step and "batch_norm" in step.kind else step
        if not (step and op and op.type and op.type.dtype in (dtype, "float32")) or step.name in claimed:
            break
        if not (_moved(grown, op, len(readers)) or _computed(graph, grown, step, op, dtype, before)):
            break
        taken = [op] if op is step else [step, op]
        inside += taken
        grown.ops += taken
        grown.result = op
        is_whole = all(user in inside for inner in inside[:-1] for user in graph.users(inner))
        is_storable = op.type.dtype == dtype and _is_row_major(op.type, grown.order) and op.kind not in _MOVES
        may_end = is_whole and is_storable and len(grown.body) > start
        if may_end and (is_greedy or len(sources) > 1 or must_be_stored(graph, op)):
            best = grown.copied()
    return best


def must_be_stored(graph: Graph, op: Op) -> bool:
    """Whether a vendor call, an edit or the caller reads the op's value."""
    return any(
        must_be_stored(graph, user)
        if user.kind in _MOVES
        else user.is_vendor or user.target == "output" or user.target.startswith("kernelopt.")
        for user in graph.users(op)
    )


def _moved(epilogue: TileEpilogue, op: Op, readers: int) -> bool:
    """Takes in an alias, a copy or a cast, or a transpose of the one value that is still to be read."""
    dims = permutation(op)
    if op.kind in ("alias", "detach", "clone", "_to_copy"):
        fits = op.tensor.device == epilogue.result.tensor.device and _is_row_major(op.tensor, epilogue.order)
    elif fits := dims is not None and readers == 1 and op.operands == [epilogue.result.name]:
        places = [dim % len(epilogue.order) for dim in dims or ()]
        epilogue.order = tuple(places.index(dim) for dim in epilogue.order)
    if fits:
        epilogue.values[op.name] = epilogue.values[op.operands[0]]
    return fits


def _computed(graph: Graph, epilogue: TileEpilogue, op: Op, result: Op, dtype: str, before: int | None) -> bool:
    """Takes in a pointwise op, or a BatchNorm of the columns in eval mode, whose first `result` is another op."""
    like, order, is_norm = epilogue.result.tensor, epilogue.order, result is not op

    def load(name: str) -> ast.expr | None:
        operand = graph.by_name[name]
        own = operand.type
        is_late = before is not None and graph.places[name] >= before
        if own is None or own.device != like.device or own.dtype not in (dtype, "float32") or is_late:
            return None
        if always_equal(own.shape, [1] * len(own.shape)):
            return epilogue.load(operand, "_shared", _identity(operand))
        missing = (1,) * (len(like.shape) - len(own.shape))
        aligned = (1, *own.shape, *missing[1:]) if is_norm else missing + own.shape
        if always_equal(aligned, [size if dim == order[-1] else 1 for dim, size in enumerate(like.shape)]):
            return epilogue.load(operand, "_by_column", _identity(operand), 0)
        if always_equal(own.shape, like.shape) and _is_row_major(own, order):
            return epilogue.load(operand, "_by_element", order)
        return None

    is_power = op.kind == "pow"
    if not always_equal(result.tensor.shape, like.shape) or (is_power and op.args.get("exponent") not in (2, 3)):
        return False
    kind = "batch_norm" if is_norm else op.kind
    if call := call_of(op, [] if kind == "clone" else [f"_tile_{kind}", f"_aten_{kind}"], epilogue.values, load):
        epilogue.assign(result, call)
    return call is not None


def _identity(op: Op) -> Order:
    return tuple(range(len(op.tensor.shape)))


def _is_row_major(tensor: TensorType, order: Order) -> bool:
    shape, strides = (tuple(numbers[dim] for dim in order) for numbers in (tensor.shape, tensor.strides))
    return is_contiguous(TensorType(shape, strides, tensor.dtype, tensor.device))
