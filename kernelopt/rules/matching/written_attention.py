"""Attention that is written out, as a product, some factors and masks, a softmax and another product."""

import math
from itertools import pairwise
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.fusion.size_range import always_equal, has_fixed_settings
from kernelopt.rules.matching.views import SIXTEEN_BITS, before_reshapes, constant_factor, is_real, is_reshape

MILDEST_FILL = -2e3  # far enough under the scores of usual data

Mask = tuple[str, Op, float]  # "add" with a factor, or "fill" with a value


class Written(NamedTuple):
    region: list[Op]  # ends in the result
    operands: list[Op]  # Q, the transposed K, and V, each with any leading dimensions
    shape: tuple[int, ...]  # of the scores, where masks are applied
    scale: float
    masks: list[Mask]

    @property
    def batch(self) -> list[int]:
        """The samples and the heads."""
        *samples, heads = self.shape[:-2] or (1,)
        # A product with 1 would be another formula than the size itself.
        return [samples[0] if len(samples) == 1 else math.prod(samples), heads]


def written_attention(graph: Graph, softmax: Op) -> Written | None:
    if (
        not is_real(softmax)
        or len(softmax.tensor.shape) < 2
        or softmax.args.get("half_to_float")
        or softmax.args.get("dtype")
    ):
        return None
    before, after = _from_product(graph, softmax), _to_product(graph, softmax)
    if not before or not after or softmax.args["dim"] not in (-1, len(softmax.tensor.shape) - 1):
        return None
    first, second, plane = before[0], after[-1], softmax.tensor.shape[-2:]
    if not (always_equal(first.tensor.shape, after[-2].tensor.shape) and always_equal(first.tensor.shape[-2:], plane)):
        return None
    operands = [graph.by_name[name] for name in (*first.operands, second.operands[1])]
    if not all(map(is_real, operands)) or (found := _scale_and_masks(graph, before)) is None:
        return None
    sources, region = [], [*before, *after[1:]]
    for operand in operands:
        source, path = before_reshapes(graph, operand)
        if not always_equal(source.tensor.shape[-2:], operand.tensor.shape[-2:]):
            return None
        sources.append(source)
        region[:0] = path
    scale, masks, shapes = found
    # The reshapes that undo matmul's flattening tell the batch from the heads.
    shape, *others = shapes or [sources[0].tensor.shape[:-2] + plane]
    if not all(always_equal(shape, other) for other in others):
        return None
    if not always_equal(shape[-2:], plane) or (masks and len(shape) > 4):
        return None
    if (last := graph.sole_user(second)) and is_reshape(graph, last):
        region.append(last)
    if not {op.name for op in region}.isdisjoint(op.name for op in (*sources, *(mask for _, mask, _ in masks))):
        return None
    return Written(region, sources, shape, scale, masks)


def _from_product(graph: Graph, softmax: Op) -> list[Op] | None:
    """The ops from a product up to the softmax, each of which alone reads the one before."""
    paths = [[softmax]]
    while paths:
        path = paths.pop()
        if path[0].target in ("aten.bmm.default", "aten.mm.default"):
            return path
        if len(path) == 1 or path[0].kind in ("add", "mul", "div", "masked_fill") or is_reshape(graph, path[0]):
            sources = (graph.operand(path[0], name) for name in ("other", "self"))
            paths += [[op, *path] for op in sources if op and graph.sole_user(op) and _alike(op, softmax)]
    return None


def _to_product(graph: Graph, softmax: Op) -> list[Op] | None:
    path = [softmax]
    while (op := graph.sole_user(path[-1])) and is_reshape(graph, op):
        path.append(op)
    if op and op.target in ("aten.bmm.default", "aten.mm.default") and op.operands[1] != path[-1].name:
        return [*path, op]
    return None


def _scale_and_masks(graph: Graph, path: list[Op]) -> tuple[float, list[Mask], list[tuple[int, ...]]] | None:
    """Also the shapes that the scores have where masks are applied. Later factors are moved into each mask."""
    scale, masks, shapes = 1.0, list[Mask](), []
    for value, op in pairwise(path[:-1]):
        others = [graph.by_name[name] for name in op.operands if name != value.name]
        if not is_reshape(graph, op) and not (has_fixed_settings(op) and all(other.type for other in others)):
            return None  # factors and fills are constants of the kernels
        if (factor := constant_factor(op)) is not None:
            scale *= factor
            masks = [(kind, mask, number * factor) for kind, mask, number in masks]
        elif len(others) == 1 and op.tensor.shape == value.tensor.shape:
            if op.target == "aten.masked_fill.Scalar":
                masks.append(("fill", others[0], float(op.args["value"])))
            elif op.kind == "add" and op.args["alpha"] == 1 and _may_be_added(others[0], path[-1]):
                masks.append(("add", others[0], 1.0))
            else:
                return None
            shapes.append(op.tensor.shape)
        elif not is_reshape(graph, op):
            return None
    # Some fused kernels take the maximum of a row before they scale it.
    if scale <= 0 or any(kind == "fill" and not number <= MILDEST_FILL for kind, _, number in masks):
        return None
    return scale, masks, shapes


def _may_be_added(bias: Op, softmax: Op) -> bool:
    """PyTorch's own written-out form widens 16-bit operands, and leaves their bias as it is."""
    is_widened = softmax.kind == "_safe_softmax" and softmax.tensor.dtype == "float32"
    return bias.tensor.dtype == softmax.tensor.dtype or (is_widened and bias.tensor.dtype in SIXTEEN_BITS)


def _alike(op: Op, other: Op) -> bool:
    return op.type is not None and (op.type.numel, op.type.dtype) == (other.tensor.numel, other.tensor.dtype)
