"""Graphs whose sizes vary. A shape has a name in place of each such size."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelopt.compiler.capture import describe, trace


def traced(function, shapes, device="cpu", **example):
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    carrier = mode.from_tensor(torch.empty(list(example.values()), device="meta"), static_shapes=False)
    sizes = dict(zip(example, carrier.shape, strict=True))
    with mode:
        inputs = [torch.empty([sizes.get(size, size) for size in shape], device=device) for shape in shapes]
    return trace(function, inputs)


def drawn(shapes, device, sizes):
    return [torch.randn([sizes.get(size, size) for size in shape], device=device) for shape in shapes]


def any_range():
    return describe(traced(torch.sin, [("length",)], length=5))
