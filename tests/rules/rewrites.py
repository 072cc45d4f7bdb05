"""Applying a graph rule to a function, and judging the result by the error rule."""

import msgspec
import torch

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.verify.accuracy import FACTOR, FLOOR
from tests.rules.contexts import GPU, context

# So slow that a rewrite pays on the tiny tensors of a test.
SLOW = msgspec.structs.replace(GPU, bytes_per_ms=1.0, flops_per_ms={"float32": 1e3})


def proposed(rule, function, inputs, **setting):
    return list(rule.propose(context([describe(trace(function, inputs))], **{"hardware": SLOW} | setting)))


def rewritten(rules, function, inputs, **setting):
    module = trace(function, inputs)
    for rule in rules:
        (proposal,) = rule.propose(context([describe(module)], **{"hardware": SLOW} | setting))
        apply_edit(module, proposal.edit, proposal.edit.sites_in(describe(module)))
    return module


def kinds(module):
    return [op.kind for op in describe(module).ops]


def signed(*shapes, device="cpu"):
    return [torch.randn(shape, device=device) for shape in shapes]


def assert_as_accurate(module, function, shapes):
    """On signed data, and with the first input offset by 100. Errors are pooled over draws, as in gate 3."""
    for offset in (0, 100):
        rows = []
        for _ in range(8):
            inputs = signed(*shapes)
            inputs[0] += offset
            truth, ours, eager = function(*(value.double() for value in inputs)), module(*inputs), function(*inputs)
            assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            rows.append(torch.stack([value.abs().max() for value in (ours - truth, eager - truth, truth)]))
        error, reference, magnitude = torch.stack(rows).amax(0)
        assert error <= max(FACTOR * reference, FLOOR * magnitude)
