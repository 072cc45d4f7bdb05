import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernelopt.compiler.capture import trace
from kernelopt.compiler.graph_edit import EditError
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


def test_a_graph_that_depends_on_strides_is_refused():
    inputs = [torch.randn(2, 3, 4, 4), torch.randn(4, 3, 2, 2)]
    module = trace(lambda *xs: [convolve(*xs).as_strided((4,), (2,))], inputs)
    with pytest.raises(EditError, match="as_strided"):
        with_memory_format(module, channels_last=True)


def test_the_edit_does_not_count_as_run_without_an_image_convolution():
    x = torch.randn(2, 3, 8)
    with pytest.raises(StaleEditError, match="channels_last"):
        loaded(nn.Conv1d(3, 4, 2).eval(), [setting("channels_last")], x)(x)
