"""Attention that is written out, as a product, some factors and masks, a softmax and another product."""

from itertools import pairwise
from typing import NamedTuple

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.fusion.size_range import always_equal, has_fixed_settings
from kernelopt.rules.matching.score_layout import batch_of
from kernelopt.rules.matching.views import SIXTEEN_BITS, before_reshapes, constant_factor, is_one, is_real, is_reshape

MILDEST_FILL = -2e3  # far enough under the scores of usual data

Mask = tuple[str, Op, float]  # "add" with a factor, "fill" with a value, or first of all a gain: "mul" or "div"


class Written(NamedTuple):
    region: list[Op]  # ends in the result
    operands: list[Op]  # Q, the transposed K, and V, each with any leading dimensions
    shape: tuple[int, ...]  # of the scores, where they have most dimensions
    scale: float
    masks: list[Mask]
    shapes: list[tuple[int, ...]]  # of the scores, where each mask is applied

    @property
    def batch(self) -> list[int]:
        """The samples and the heads."""
        return batch_of(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether there is no gain, and broadcasting alone fits each mask to [samples, heads, queries, keys]."""
        fits = (len(shape) <= 4 and always_equal(shape, self.shape) for shape in self.shapes)
        return all(fits) and all(kind in ("add", "fill") for kind, _, _ in self.masks)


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
    shape = max(shapes, key=len, default=sources[0].tensor.shape[:-2] + plane)
    if not all(always_equal(each[-2:], plane) for each in shapes):
        return None
    if (last := graph.sole_user(second)) and is_reshape(graph, last):
        region.append(last)
    if not {op.name for op in region}.isdisjoint(op.name for op in (*sources, *(mask for _, mask, _ in masks))):
        return None
    return Written(region, sources, shape, scale, masks, shapes)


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
            elif not masks and _is_gain(op, value, others[0]):
                masks.append((op.kind, others[0], 1.0))
            else:
                return None
            shapes.append(op.tensor.shape)
        elif not is_reshape(graph, op):
            return None
    # Some fused kernels take the maximum of a row before they scale it.
    if scale <= 0 or any(kind == "fill" and not number <= MILDEST_FILL for kind, _, number in masks):
        return None
    return scale, masks, shapes


def _is_gain(op: Op, scores: Op, other: Op) -> bool:
    """Whether the op multiplies or divides by a tensor that is the same for all keys, such as a head's temperature."""
    divides = op.target == "aten.div.Tensor" and op.operands[0] == scores.name
    return (op.kind == "mul" or divides) and is_real(other) and all(map(is_one, other.tensor.shape[-1:]))


def _may_be_added(bias: Op, softmax: Op) -> bool:
    """PyTorch's own written-out form widens 16-bit operands, and leaves their bias as it is."""
    is_widened = softmax.kind == "_safe_softmax" and softmax.tensor.dtype == "float32"
    return bias.tensor.dtype == softmax.tensor.dtype or (is_widened and bias.tensor.dtype in SIXTEEN_BITS)


def _alike(op: Op, other: Op) -> bool:
    return op.type is not None and (op.type.numel, op.type.dtype) == (other.tensor.numel, other.tensor.dtype)
