import math
import random

import pytest
import torch

from kernelopt.compiler import tap_convolution
from kernelopt.compiler.precision import Widened, round_to_tf32


def random_arguments(seed, device, dimensions=None):
    choose = random.Random(seed)
    count, groups = dimensions or choose.randint(1, 3), choose.randint(1, 3)
    taps, stride, dilation = ([choose.randint(1, 3) for _ in range(count)] for _ in range(3))
    padding = [choose.randint(0, 2) for _ in range(count)]
    output_padding = [choose.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    inward, outward = groups * choose.randint(1, 3), choose.randint(1, 3)
    like = {"dtype": torch.float64, "device": device}
    x = torch.randn(choose.randint(1, 4), *(choose.randint(5, 7) for _ in range(count)), inward, **like).movedim(-1, 1)
    weight = torch.randn(inward, outward, *taps, **like)
    bias = torch.randn(groups * outward, **like) if choose.random() < 0.5 else None
    return [x.contiguous() if seed % 2 else x, weight, bias, stride, padding, dilation, True, output_padding, groups]


@pytest.mark.parametrize("chunk", [1, 2**26])
def test_the_taps_add_up_to_torchs_own_result(device, monkeypatch, chunk):
    monkeypatch.setattr(tap_convolution, "_CHUNK", chunk)
    for seed in range(60):
        arguments = random_arguments(seed, device)
        ours, theirs = tap_convolution.transposed_convolution(arguments), torch.convolution(*arguments)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)


def test_one_value_stands_for_every_dimension(device):
    arguments = [*random_arguments(0, device, dimensions=3)[:3], [2], [1], [1], True, [1], 1]
    arguments[2] = None
    torch.testing.assert_close(tap_convolution.transposed_convolution(arguments), torch.convolution(*arguments))


def test_an_infinite_input_reaches_only_the_outputs_under_its_taps(device):
    x, weight = (torch.ones(1, 1, 3, 3, 3, dtype=torch.float64, device=device) for _ in range(2))
    x[0, 0, 0, 0, 0] = math.inf
    result = tap_convolution.transposed_convolution([x, weight, None, [2], [0], [1], True, [0], 1])
    assert result[0, 0, :3, :3, :3].isposinf().all()
    assert int((~result.isfinite()).sum()) == 27


@pytest.mark.parametrize("tf32", [False, True])
def test_a_widened_layer_goes_by_taps_with_its_operands_rounded_as_asked(device, monkeypatch, tf32):
    layer = torch.nn.ConvTranspose3d(4, 6, 3, stride=2, padding=1, groups=2, device=device).requires_grad_(False)
    x = torch.randn(2, 4, 5, 6, 7, device=device)
    operands = [(round_to_tf32(tensor) if tf32 else tensor).double() for tensor in (x, layer.weight)]
    expected = torch.conv_transpose3d(*operands, layer.bias.double(), 2, 1, 0, 2)
    calls, by_taps = [], tap_convolution.transposed_convolution
    monkeypatch.setattr(tap_convolution, "transposed_convolution", lambda args: calls.append(1) or by_taps(args))
    if device == "cpu":
        monkeypatch.setattr(tap_convolution, "is_slow_in_cudnn", lambda args: True)
    with Widened(torch.float64, {}, tf32=tf32):
        result = layer(x)
    assert len(calls) == 1
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-13)
