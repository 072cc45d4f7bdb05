"""A transposed convolution by its definition: each tap of the filter adds one matrix product to the output.

cuDNN's own takes seconds in float64 for three dimensions, and every check needs one.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

_CHUNK = 2**26  # elements of output at a time, to keep within the memory that a check has booked


def is_slow_in_cudnn(arguments: Sequence[Any]) -> bool:
    """For the arguments of `aten.convolution`."""
    x, transposed = arguments[0], arguments[6]
    return bool(transposed and x.is_cuda and x.dtype == torch.float64 and x.ndim == 5 and x.numel())


def transposed_convolution(arguments: Sequence[Any]) -> torch.Tensor:
    """What `aten.convolution` gives for these arguments."""
    x, weight, bias, stride, padding, dilation, _, output_padding, groups = arguments[:9]
    sizes, taps = x.shape[2:], weight.shape[2:]
    stride, padding, dilation, output_padding = (
        list(values) * (len(sizes) // len(values)) for values in (stride, padding, dilation, output_padding)
    )
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, stride, strict=True)]
    uncropped = [
        span + (count - 1) * gap + extra
        for span, count, gap, extra in zip(spans, taps, dilation, output_padding, strict=True)
    ]
    crop = [slice(border, size - border) for size, border in zip(uncropped, padding, strict=True)]
    result = x.new_empty(len(x), weight.shape[1] * groups, *(part.stop - part.start for part in crop))
    matrices = weight.unflatten(0, (groups, -1)).flatten(3).permute(3, 0, 2, 1).contiguous()
    rows = max(_CHUNK // result[0].numel(), 1)
    for samples, out in zip(x.split(rows), result.split(rows), strict=True):
        columns = samples.unflatten(1, (groups, -1)).flatten(3)
        total = x.new_zeros(*out.shape[:2], *uncropped)
        for tap, matrix in zip(itertools.product(*map(range, taps)), matrices, strict=True):
            window = [
                slice(index * gap, index * gap + span, step)
                for index, gap, span, step in zip(tap, dilation, spans, stride, strict=True)
            ]
            total[:, :, *window].add_((matrix @ columns).reshape(*out.shape[:2], *sizes))
        out.copy_(total[:, :, *crop])
    return result if bias is None else result.add_(bias.view(-1, *[1] * len(sizes)))
