"""A captured ATen graph as plain data, so that rules and agents can read it without torch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from kernelopt.ir.sizes import varying
from kernelopt.record import Record

# Ops that end in cuBLAS, cuDNN or a fused attention library.
GEMM_OPS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_int_mm"})
CONVOLUTION_OPS = frozenset({"convolution", "_convolution"})
ENCODER_LAYER_OP = "_transformer_encoder_layer_fwd"  # all of an `nn.TransformerEncoderLayer`, on its fast path
VIEW_OPS = frozenset(
    {
        "view",
        "_unsafe_view",
        "reshape",
        "squeeze",
        "unsqueeze",
        "expand",
        "t",
        "transpose",
        "permute",
        "alias",
        "detach",
    }
    | {"select", "slice", "split", "unbind", "as_strided", "getitem"}
)


class TensorType(Record, frozen=True, omit_defaults=True):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    # In a graph for a range of shapes, the name of each size that varies. `shape` and `strides` are then one example.
    symbols: tuple[str | None, ...] = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_gpu_float32(self) -> bool:
        """The only kind that TF32 concerns."""
        return (self.dtype, self.device) == ("float32", "cuda")

    def __str__(self) -> str:
        if self.symbols:
            sizes = (
                f"{name}={size}" if name else str(size) for size, name in zip(self.shape, self.symbols, strict=True)
            )
            return f"{self.dtype}[{', '.join(sizes)}] strides {list(self.strides)}"
        return f"{self.dtype}{list(self.shape)} strides {list(self.strides)}"


class Op(Record, frozen=True):
    """One node of a graph. `args` has every argument by its schema name, and another op's value as `{"ref": name}`.

    A number that varies with the inputs' shapes is `{"size": name, "example": value}`.
    """

    name: str
    target: str  # "aten.mm.default", or "input", "weight", "getitem", "output"
    args: dict[str, Any]
    type: TensorType | None = None

    @property
    def kind(self) -> str:
        """The op without namespace or overload: "mm"."""
        return self.target.split(".")[1] if "." in self.target else self.target

    @property
    def tensor(self) -> TensorType:
        if self.type is None:
            raise TypeError(f"{self.name} is not a tensor")
        return self.type

    @property
    def operands(self) -> list[str]:
        return list(_references(self.args))

    @property
    def is_view(self) -> bool:
        return self.kind in VIEW_OPS

    @property
    def is_vendor(self) -> bool:
        fused = any(word in self.kind for word in ("attention", "transformer", "rnn", "linalg"))
        return self.kind in GEMM_OPS | CONVOLUTION_OPS or fused


class Graph(Record, frozen=True, dict=True):
    """A graph's ops in order, after the recipe's edits. `fingerprint` is a hash of the graph as captured."""

    fingerprint: str
    ops: tuple[Op, ...]

    @cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def places(self) -> dict[str, int]:
        return {op.name: place for place, op in enumerate(self.ops)}

    @cached_property
    def _users(self) -> dict[str, list[Op]]:
        users = defaultdict(list)
        for op in self.ops:
            for name in dict.fromkeys(op.operands):
                users[name].append(op)
        return users

    def users(self, op: Op) -> list[Op]:
        return self._users.get(op.name, [])

    def sole_user(self, op: Op) -> Op | None:
        users = self.users(op)
        return users[0] if len(users) == 1 else None

    def operand(self, op: Op, argument: str) -> Op | None:
        """The op that gives `argument`, or None where that is a constant or absent."""
        value = op.args.get(argument)
        return self.by_name[value["ref"]] if isinstance(value, dict) and "ref" in value else None

    @property
    def is_symbolic(self) -> bool:
        return any(op.type and op.type.symbols for op in self.ops)

    def with_formulas(self) -> "Graph":
        """The graph as rules read it: each size that varies is a `Size`."""
        ops = (replace(op, args=_with_formulas(op.args), type=op.type and _with_sizes(op.type)) for op in self.ops)
        return Graph(self.fingerprint, tuple(ops)) if self.is_symbolic else self

    def of_kind(self, *kinds: str) -> list[Op]:
        return [op for op in self.ops if op.kind in kinds]

    def boundary(self, region: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What a set of ops reads from the rest of the graph, and which of them the rest reads."""
        names = set(region)
        inside = [op for op in self.ops if op.name in names]
        inputs = dict.fromkeys(name for op in inside for name in op.operands if name not in names)
        outputs = [op.name for op in inside if any(user.name not in names for user in self.users(op))]
        return tuple(inputs), tuple(outputs)


def _with_sizes(like: TensorType) -> TensorType:
    pairs = zip(like.shape, like.symbols, strict=False)
    return replace(like, shape=tuple(varying(size, name) if name else size for size, name in pairs) or like.shape)


def _with_formulas(value: Any) -> Any:
    if isinstance(value, dict):
        if set(value) == {"size", "example"}:
            return varying(value["example"], value["size"])
        return {key: _with_formulas(item) for key, item in value.items()}
    return [_with_formulas(item) for item in value] if isinstance(value, list) else value


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and set(value) == {"ref"}:
        yield value["ref"]
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)
