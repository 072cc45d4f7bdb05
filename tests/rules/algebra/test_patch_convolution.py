import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import apply_edit
from kernelopt.rules.algebra import patch_convolution
from tests.rules.fusion.test_convolutions import proposed
from tests.rules.measured import on_gpu
from tests.rules.ranges import drawn, traced


def edited(module):
    (proposal,) = proposed(patch_convolution, module)
    apply_edit(module, proposal.edit, proposal.edit.sites_in(on_gpu(describe(module))))
    assert not describe(module).of_kind("convolution")
    return module


@pytest.mark.parametrize("seed", range(9))
def test_any_patch_convolution_keeps_its_values_infinities_and_strides(seed, device):
    draw, rank = random.Random(seed), seed % 3 + 1
    taps = [draw.randint(1, 3) for _ in range(rank - 1)] + [draw.randint(2, 4)]
    dtype, tolerance = draw.choice([(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 5e-3)])
    x = torch.randn(2, *[draw.randint(4, 9) for _ in taps], 3).movedim(-1, 1)
    x[(0,) * x.ndim] = torch.inf
    inputs = [draw.choice([x, x.contiguous()]), torch.randn(5, 3, *taps), torch.randn(5)][: draw.randint(2, 3)]
    inputs = [each.to(device, dtype) for each in inputs]

    def function(*tensors):
        return getattr(F, f"conv{rank}d")(*tensors, stride=taps)

    module = trace(function, inputs)
    strides = describe(module).of_kind("convolution")[0].tensor.strides
    result = edited(module)(*inputs)
    assert_close(result.double(), function(*(each.double() for each in inputs)), rtol=tolerance, atol=tolerance)
    assert all(
        size == 1 or ours == theirs for size, ours, theirs in zip(result.shape, result.stride(), strides, strict=True)
    )


def test_one_edit_serves_every_batch_and_image_size():
    def function(x, weight):
        return F.conv2d(x, weight, stride=(2, 3))

    shapes = [("batch", 3, "height", "width"), (4, 3, 2, 3)]
    module = edited(traced(function, shapes, batch=5, height=8, width=12))
    for sizes in ({"batch": 2, "height": 7, "width": 17}, {"batch": 3, "height": 4, "width": 6}):
        inputs = drawn(shapes, "cpu", sizes)
        assert_close(module(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x, w, stride=(2, 1)),
        lambda x, w: F.conv2d(x, w, stride=3),
        lambda x, w: F.conv2d(x, w, stride=2, padding=1),
        lambda x, w: F.conv2d(x, w, stride=2, dilation=2),
        lambda x, w: F.conv2d(x, w[:, :2], stride=2, groups=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
    ],
)
def test_windows_that_do_not_tile_the_input_are_left_alone(function):
    assert not proposed(patch_convolution, trace(function, [torch.randn(2, 4, 8, 8), torch.randn(4, 4, 2, 2)]))


@pytest.mark.parametrize(("dtype", "fires"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_plain_fp32_product_must_pay_for_having_no_tensor_cores(dtype, fires):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((64, 3, 224, 224), (768, 3, 16, 16))]
    assert bool(proposed(patch_convolution, trace(lambda x, w: F.conv2d(x, w, stride=16), inputs), ms=0.3)) == fires
