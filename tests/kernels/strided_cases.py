"""Launches of strided products, as their rule composes them, that between them take each branch."""

import torch

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import replacement
from kernelopt.rules.fusion import strided_products
from tests.rules.contexts import context, product_calls
from tests.rules.measured import on_gpu


def proposed(graph):
    """The edits, if each product were so slow that the kernel pays on tiny tensors."""
    calls = product_calls(graph, 1e9)
    return [each.edit for each in strided_products.propose(context([graph], calls))]


def with_every_step(a, factor, b):
    return torch.einsum("bihk,bkhj->bihj", a * factor, b * 0.5).contiguous()


def launch_all():
    for dtype, rows, depth in (
        (torch.float32, 9, 136),
        (torch.float32, 9, 16),
        (torch.bfloat16, 9, 16),
        (torch.float16, 1, 3),
    ):
        inputs = [
            torch.zeros(shape, dtype=dtype) for shape in ((2, rows, 3, depth), (2, rows, 3, 1), (2, depth, 3, 16))
        ]
        graph = on_gpu(describe(trace(with_every_step, inputs)))
        (edit,) = proposed(graph)
        (site,) = edit.sites_in(graph)
        types = (graph.by_name[name].tensor for name in site.inputs)
        replacement(edit, site)(*(torch.empty_strided(each.shape, each.strides, dtype=dtype) for each in types))
