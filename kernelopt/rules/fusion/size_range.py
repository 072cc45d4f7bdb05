"""What holds of a tensor's sizes and strides over a whole range of shapes, and not only in the example."""

import math
from collections.abc import Iterator, Sequence

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.sizes import varies


def always_equal(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether two shapes are the same at every size."""
    return [getattr(size, "formula", size) for size in left] == [getattr(size, "formula", size) for size in right]


def typical_sizes(tensor: TensorType) -> dict[str, list[int | None]]:
    """The constant that tells a kernel to take sizes at run time, if any varies.

    It has the example's size for each dimension that varies, and None for the others. Kernels fit their tiles to it.
    """
    sizes = [int(size) if varies(size) else None for size in tensor.shape]
    return {"typical": sizes} if any(sizes) else {}


def has_usable_strides(graph: Graph, op: Op) -> bool:
    """Kernels take strides at run time where more than the first dimension varies, and otherwise as constants."""
    return varies(*op.tensor.shape[1:]) or has_fixed_strides(graph, op)


def has_fixed_settings(op: Op) -> bool:
    """Whether no number among the op's arguments, such as a window's width or a factor, follows a size."""
    return not any(varies(*(value if isinstance(value, list | tuple) else [value])) for value in op.args.values())


def has_fixed_strides(graph: Graph, op: Op) -> bool:
    """Whether the op's strides are the same at every size."""
    return all(stride == max(tensor.strides) for tensor, stride in _varying_dimensions(graph, op))


def stride_unit(graph: Graph, op: Op) -> int:
    """A number that divides, at every size, each of the op's strides that varies. It is 0 if none does."""
    return math.gcd(*(stride for _, stride in _varying_dimensions(graph, op)))


def _varying_dimensions(graph: Graph, op: Op) -> Iterator[tuple[TensorType, int]]:
    """The stride of each, in the op and in all that it is a view of: a slice inherits strides that vary."""
    while True:
        if op.type:
            dimensions = zip(op.type.shape, op.type.strides, strict=True)
            yield from ((op.type, stride) for size, stride in dimensions if varies(size) and stride)
        if not (op.is_view and op.operands):
            break
        op = graph.by_name[op.operands[0]]
    if op.type and varies(*op.type.shape) and not _is_dense(op.type):  # cut by the caller, from anything
        yield op.type, 1


def _is_dense(tensor: TensorType) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return last < tensor.numel
