"""Launches of attention without a softmax, as its rule composes them, that between them take each branch."""

import torch
from msgspec.structs import replace

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import replacement
from kernelopt.rules.fusion import pointwise_attention
from tests.rules.contexts import context, product_calls
from tests.rules.measured import on_gpu


def proposed(graph):
    """The edits, if each product were so slow that the kernel pays on tiny tensors."""
    calls = product_calls(graph, 1e9, ("bmm", "mm"))
    return [each.edit for each in pointwise_attention.propose(context([graph], calls))]


def with_every_step(x, table, hidden):
    scores = torch.where(x @ x.mT > 0, table[:, :1], table[:1]) * table
    return scores.triu(-3).masked_fill(hidden, torch.finfo(x.dtype).min).sigmoid().square() @ x


def launch_all():
    for dtype, rows, varying in ((torch.float32, 5, False), (torch.float16, 1, True)):
        inputs = [torch.zeros(2, 5, 8, dtype=dtype), torch.zeros(5, 5, dtype=dtype), torch.zeros(rows, 5).bool()]
        graph = on_gpu(describe(trace(with_every_step, inputs)))
        (edit,) = proposed(graph)
        (site,) = edit.sites_in(graph)
        types = (graph.by_name[name].tensor for name in site.inputs)
        tensors = [torch.zeros(each.shape, dtype=getattr(torch, each.dtype)) for each in types]
        replacement(edit, replace(site, constants=site.constants | {"varying": varying}))(*tensors)
