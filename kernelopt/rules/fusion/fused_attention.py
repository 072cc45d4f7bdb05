"""softmax(mask(s * Q @ K')) @ V = scaled_dot_product_attention(Q, K, V, mask, scale=s), which stores no scores.

Masks are added or filled in, and are read on every call: none is taken to be causal. The replacement writes out
the rows in which a fill does more than hide a key. With a mild one that would be all of them, so it blocks the rule,
as does a second reader of the scores.
"""

import math
from collections.abc import Iterator
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import has_fixed_strides
from kernelopt.rules.matching.savings import Match, offer, pass_ms
from kernelopt.rules.matching.views import is_real, permutation, slot
from kernelopt.rules.matching.written_attention import written_attention
from kernelopt.rules.proposal import Proposal, RuleContext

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
    written = written_attention(graph, softmax)
    if not written or not written.is_plain or not _has_fused_kernel(written.operands[0], written.operands[2]):
        return None
    inputs: list[str] = []
    slots = [slot(inputs, operand) for operand in written.operands]
    masks: list[Any] = [
        [kind, slot(inputs, mask), number if math.isfinite(number) else None] for kind, mask, number in written.masks
    ]
    last, is_gpu = written.region[-1], softmax.tensor.device == "cuda"
    copied = _transposed_copy(graph, last) if is_gpu else []
    names = tuple(dict.fromkeys(op.name for op in (*written.region, *copied)))
    output, shape = (copied or [last])[-1].name, list(last.tensor.shape)
    constants = {"slots": slots, "batch": written.batch, "scale": written.scale, "masks": masks, "shape": shape}
    if is_gpu:
        constants["order"] = permutation(copied[0]) if copied else list(range(len(last.tensor.shape)))
        if varies(*written.shape) or not all(has_fixed_strides(graph, graph.by_name[name]) for name in inputs):
            constants["varying"] = True
    # Scores and probabilities are each written and read. The mask becomes a bias, which every head reads.
    # Checking the rows costs about two passes over the result.
    share = max((graph.by_name[inputs[mask[1]]].tensor.numel for mask in masks), default=0) / softmax.tensor.numel
    saving = (4 - 3 * share) * pass_ms(context, softmax) - 2 * pass_ms(context, last)
    return Site(graph.fingerprint, names, tuple(inputs), (output,), constants), float(saving)


def _transposed_copy(graph: Graph, op: Op) -> list[Op]:
    """The ops that put each query's heads side by side, which is how the fused kernels leave them anyway."""
    moved = graph.sole_user(op)
    copy = moved and moved.type and permutation(moved) and graph.sole_user(moved)
    return [moved, copy] if moved and copy and copy.kind == "clone" else []


def _has_fused_kernel(query: Op, value: Op) -> bool:
    if varies(query.tensor.shape[-1], value.tensor.shape[-1]):
        return False
    sizes = {query.tensor.shape[-1], value.tensor.shape[-1]}
    if query.tensor.device == "cuda":
        return query.tensor.dtype != "float64" and not any(size % _HEAD_ALIGNMENT for size in sizes)
    return len(sizes) == 1
