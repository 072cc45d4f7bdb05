import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from kernelopt.rules.fusion.tiled_pooling import propose
from kernelopt.verify.static import objection
from tests.rules.contexts import context
from tests.rules.measured import both_ways, measured

IMAGE = torch.empty(8, 16, 512, 512, device="meta")  # its floor is 0.056 ms


def halve(x):
    return F.avg_pool2d(x, 2)


@pytest.mark.parametrize(
    ("function", "shape", "kinds"),
    [
        (lambda x: F.avg_pool1d(x, 8, 1, 4), (2, 3, 20), ["unsqueeze", "avg_pool2d"]),
        (lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True), (2, 9, 8), ["max_pool2d_with_indices"]),
        (lambda x: F.max_pool3d(x, 2), (1, 2, 4, 5, 6), ["max_pool3d_with_indices"]),
    ],
)
def test_a_slow_pool_is_replaced_by_an_equal_one(device, function, shape, kinds):
    inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)]
    (proposal,) = propose(measured(function, inputs, kinds))
    assert objection(proposal.edit, "keep") is None
    torch.testing.assert_close(*both_ways(function, inputs, proposal.edit))


def test_the_saving_stops_short_of_the_floor():
    (proposal,) = propose(measured(halve, [IMAGE], ["avg_pool2d"], ms=0.2))
    assert 0.1 < proposal.saving_ms < 0.2 - 0.056


@pytest.mark.parametrize(
    ("function", "x", "kinds", "ms"),
    [
        pytest.param(halve, IMAGE, ["avg_pool2d"], 0.07, id="near the floor"),
        pytest.param(lambda x: halve(x.relu()), IMAGE, ["relu", "avg_pool2d"], 1, id="fused"),
        pytest.param(halve, IMAGE.double(), ["avg_pool2d"], 1, id="double"),
        pytest.param(halve, IMAGE.to(memory_format=torch.channels_last), ["avg_pool2d"], 1, id="channels last"),
        pytest.param(
            lambda x: F.max_pool2d(x, 2, return_indices=True), IMAGE, ["max_pool2d_with_indices"], 1, id="indices"
        ),
    ],
)
def test_other_pools_are_left_alone(function, x, kinds, ms):
    assert list(propose(measured(function, [x], kinds, ms=ms))) == []


def test_a_pool_that_inductor_moved_to_channels_last_is_left_alone():
    view = measured(halve, [IMAGE], ["avg_pool2d"])
    (call,) = view.dispatch.calls
    call = replace(call, arguments=(replace(call.arguments[0], strides=(1 << 22, 1, 1 << 13, 16)),))
    assert list(propose(context(view.dispatch.graphs, [call]))) == []
