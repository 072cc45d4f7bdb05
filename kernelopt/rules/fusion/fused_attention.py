"""softmax(mask(s * Q @ K')) @ V = scaled_dot_product_attention(Q, K, V, mask, scale=s), which stores no scores.

Masks are added or filled in, and are read on every call: none is taken to be causal. The replacement writes out
the rows in which a fill does more than hide a key. With a mild one that would be all of them, so it blocks the rule,
as does a second reader of the scores.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal, has_fixed_settings, has_fixed_strides
from kernelopt.rules.matching.savings import Match, offer, pass_ms
from kernelopt.rules.matching.views import before_reshapes, constant_factor, is_real, is_reshape, permutation, slot
from kernelopt.rules.proposal import Proposal, RuleContext

_MILDEST_FILL = -2e3  # far enough under the scores of usual data
_HEAD_ALIGNMENT = 8  # elements; the fused CUDA kernels refuse other head sizes


def propose(context: RuleContext) -> Iterator[Proposal]:
    vendor = [call.name for call in context.dispatch.calls if call.kind == "vendor"]
    fused = any("attention" in name for name in vendor) and not any("bmm" in name for name in vendor)
    graphs = () if fused and context.recipe.mode != "eager" else context.dispatch.graphs  # Inductor knows some forms
    found = [(graph, op) for graph in graphs for op in graph.of_kind("_softmax") if is_real(op)]
    evidence = "attention scores are written out and read back"
    for device, module in (("cuda", "gpu_attention"), ("cpu", "masked_attention")):
        matches = (_match(context, graph, op) for graph, op in found if op.tensor.device == device)
        yield from offer(context, "fused attention", f"{module}.attention", "fusion", evidence, matches)


def _match(context: RuleContext, graph: Graph, softmax: Op) -> Match | None:
    if len(softmax.tensor.shape) < 2 or softmax.args["half_to_float"]:
        return None
    before, after = _from_product(graph, softmax), _to_product(graph, softmax)
    if not before or not after or softmax.args["dim"] not in (-1, len(softmax.tensor.shape) - 1):
        return None
    first, second, plane = before[0], after[-1], softmax.tensor.shape[-2:]
    if not (always_equal(first.tensor.shape, after[-2].tensor.shape) and always_equal(first.tensor.shape[-2:], plane)):
        return None
    operands = [graph.by_name[name] for name in (*first.operands, second.operands[1])]
    if not all(map(is_real, operands)) or not _has_fused_kernel(operands[0], operands[2]):
        return None
    inputs: list[str] = []
    region = [*before, *after]
    slots = []
    for operand in operands:
        source, path = before_reshapes(graph, operand)
        if not always_equal(source.tensor.shape[-2:], operand.tensor.shape[-2:]):
            return None
        slots.append(slot(inputs, source))
        region += path
    if (found := _scale_and_masks(graph, before, inputs)) is None:
        return None
    scale, masks, shapes = found
    # The reshapes that undo matmul's flattening tell the batch from the heads.
    shape, *others = shapes or [graph.by_name[inputs[slots[0]]].tensor.shape[:-2] + plane]
    if not all(always_equal(shape, other) for other in others):
        return None
    if not always_equal(shape[-2:], plane) or (masks and len(shape) > 4):
        return None
    last = graph.sole_user(second)
    last = last if last and is_reshape(graph, last) else second
    is_gpu = softmax.tensor.device == "cuda"
    copied = _transposed_copy(graph, last) if is_gpu else []
    names = tuple(dict.fromkeys(op.name for op in (*region, last, *copied)))
    output = (copied or [last])[-1].name
    if not set(names).isdisjoint(inputs):
        return None
    batch = [math.prod(shape[:-3]), math.prod(shape[-3:-2])]
    constants = {"slots": slots, "batch": batch, "scale": scale, "masks": masks, "shape": list(last.tensor.shape)}
    if is_gpu:
        constants["order"] = permutation(copied[0]) if copied else list(range(len(last.tensor.shape)))
        if varies(*shape) or not all(has_fixed_strides(graph, graph.by_name[name]) for name in inputs):
            constants["varying"] = True
    # Scores and probabilities are each written and read. The mask becomes a bias, which every head reads.
    # Checking the rows costs about two passes over the result.
    share = max((graph.by_name[inputs[mask[1]]].tensor.numel for mask in masks), default=0) / softmax.tensor.numel
    saving = (4 - 3 * share) * pass_ms(context, softmax) - 2 * pass_ms(context, second)
    return Site(graph.fingerprint, names, tuple(inputs), (output,), constants), float(saving)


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


def _transposed_copy(graph: Graph, op: Op) -> list[Op]:
    """The ops that put each query's heads side by side, which is how the fused kernels leave them anyway."""
    moved = graph.sole_user(op)
    copy = moved and moved.type and permutation(moved) and graph.sole_user(moved)
    return [moved, copy] if moved and copy and copy.kind == "clone" else []


def _scale_and_masks(
    graph: Graph, path: list[Op], inputs: list[str]
) -> tuple[float, list[list[Any]], list[tuple[int, ...]]] | None:
    """Also the shapes that the scores have where masks are applied. Later factors are moved into each mask."""
    scale, masks, shapes = 1.0, list[list[Any]](), []
    for value, op in pairwise(path[:-1]):
        others = [graph.by_name[name] for name in op.operands if name != value.name]
        if not is_reshape(graph, op) and not (has_fixed_settings(op) and all(other.type for other in others)):
            return None  # factors and fills are constants of the kernels
        if (factor := constant_factor(op)) is not None:
            scale *= factor
            masks = [[kind, index, number * factor] for kind, index, number in masks]
        elif len(others) == 1 and op.tensor.shape == value.tensor.shape:
            if op.target == "aten.masked_fill.Scalar":
                masks.append(["fill", slot(inputs, others[0]), float(op.args["value"])])
            elif op.kind == "add" and op.args["alpha"] == 1 and others[0].tensor.dtype == op.tensor.dtype:
                masks.append(["add", slot(inputs, others[0]), 1.0])
            else:
                return None
            shapes.append(op.tensor.shape)
        elif not is_reshape(graph, op):
            return None
    # Some fused kernels take the maximum of a row before they scale it.
    if scale <= 0 or any(kind == "fill" and not number <= _MILDEST_FILL for kind, _, number in masks):
        return None
    return scale, [[kind, index, number if math.isfinite(number) else None] for kind, index, number in masks], shapes


def _alike(op: Op, other: Op) -> bool:
    return op.type is not None and (op.type.numel, op.type.dtype) == (other.tensor.numel, other.tensor.dtype)


def _has_fused_kernel(query: Op, value: Op) -> bool:
    if varies(query.tensor.shape[-1], value.tensor.shape[-1]):
        return False
    sizes = {query.tensor.shape[-1], value.tensor.shape[-1]}
    if query.tensor.device == "cuda":
        return query.tensor.dtype != "float64" and not any(size % _HEAD_ALIGNMENT for size in sizes)
    return len(sizes) == 1
