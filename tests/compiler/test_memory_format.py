import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernelopt.compiler.capture import trace
from kernelopt.compiler.memory_format import convolutions, with_memory_format
from kernelopt.errors import StaleEditError
from tests.compiler.replay import loaded, setting

LAYOUTS = {2: torch.channels_last, 3: torch.channels_last_3d}
TAILS = {
    "nothing": nn.Identity,
    "flatten": lambda: nn.Sequential(nn.ReLU(), nn.Flatten()),
    "group norm": lambda: nn.GroupNorm(2, 4),
}


def convolve(x, weight):
    return torch.convolution(x, weight, None, [1], [0], [1], False, [0], 1)


def traces_group_norm_rightly(x):
    def normalize(x):
        return [torch.group_norm(x, 1)]

    x = x.contiguous(memory_format=LAYOUTS[x.ndim - 2])
    (traced,) = trace(normalize, [x]).graph.output_node().args[0]
    return traced.meta["val"].stride() == normalize(x)[0].stride()


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("dims", LAYOUTS)
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_values_and_output_strides_are_kept(layout, dims, tail, device):
    convolution = {2: nn.Conv2d, 3: nn.Conv3d}[dims](3, 4, 2)
    model = nn.Sequential(convolution, TAILS[tail]()).to(device, torch.float64).eval()
    x = torch.randn(2, 3, *(4, 5, 6)[:dims], device=device, dtype=torch.float64)
    if layout == "contiguous":
        x = x.contiguous(memory_format=LAYOUTS[dims])
    result = loaded(model, [setting(layout)], x)(x)
    expected = model(x)
    assert_close(result, expected)
    if result.stride() != expected.stride() and tail == "group norm" and not traces_group_norm_rightly(x):
        pytest.xfail("torch 2.14 traces a CPU group norm with other strides than its kernel gives")
    assert result.stride() == expected.stride()


@pytest.mark.parametrize("dims", LAYOUTS)
def test_both_operands_reach_the_convolution_channels_last(dims):
    inputs = [torch.randn(2, 3, *[4] * dims), torch.randn(4, 3, *[2] * dims)]
    (node,) = convolutions(with_memory_format(trace(lambda *xs: [convolve(*xs)], inputs), channels_last=True))
    assert all(operand.meta["val"].is_contiguous(memory_format=LAYOUTS[dims]) for operand in node.args[:2])


STRIDED = {
    "as_strided": lambda y: y.relu().as_strided((4, 3), (2, 5), 1),
    "beyond a slice": lambda y: y[1, 2:].as_strided((5, 4), (3, 1), 7),
    "one of a split": lambda y: y.chunk(2, 1)[1].as_strided((6,), (2,)),
    "global pool": lambda y: F.adaptive_avg_pool2d(y, 1),
    "bits": lambda y: y.view(torch.int32).view(torch.float64),
    "permutes": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2).add(y).mT.flatten(1),
}


@pytest.mark.parametrize("tail", STRIDED)
@pytest.mark.parametrize("channels_last", [True, False])
def test_ops_that_read_strides_see_the_captured_layout(tail, channels_last):
    def function(x, weight):
        y = convolve(x, weight)
        return [STRIDED[tail](y.contiguous() if tail == "bits" else y)]

    x, weight = torch.randn(2, 3, 4, 5).double(), torch.randn(4, 3, 2, 2).double()
    x = x if channels_last else x.contiguous(memory_format=torch.channels_last)
    edited = with_memory_format(trace(function, [x, weight]), channels_last)
    assert convolutions(edited)[0].meta["val"].is_contiguous() != channels_last
    assert_close(edited(x, weight), function(x, weight), check_stride=True)


class Strided(nn.Module):
    def forward(self, y):
        return STRIDED["as_strided"](y) + 1


def test_inductor_keeps_the_layout_that_as_strided_reads():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 2), Strided()).eval(), torch.randn(2, 3, 4, 5)
    assert_close(loaded(model, [setting("channels_last")], x, mode="default")(x), model(x))


def test_the_edit_does_not_count_as_run_without_an_image_convolution():
    x = torch.randn(2, 3, 8)
    with pytest.raises(StaleEditError, match="channels_last"):
        loaded(nn.Conv1d(3, 4, 2).eval(), [setting("channels_last")], x)(x)
