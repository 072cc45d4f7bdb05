"""On the verifier's draws with NaN and infinities, each kernel gives exactly the NaN and infinities of PyTorch."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.kernels.pooling import pool
from kernelopt.kernels.scan import scan
from kernelopt.kernels.split_matmul import matmul
from kernelopt.rules.fusion import depthwise_convolution
from kernelopt.verify.accuracy import SEEDS
from kernelopt.verify.worker.nonfinite import plant
from tests.rules.fusion.test_convolutions import check
from tests.rules.fusion.test_product_epilogue import left_by_fusion

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

EPILOGUES = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.hardsigmoid, F.hardswish, F.silu, F.mish, F.softplus, F.gelu),
    *(torch.sigmoid, torch.tanh),
    functools.partial(F.gelu, approximate="tanh"),
    lambda y: y.clamp(-1, 2),
    lambda y: y.clamp_min(0.5),
    lambda y: y.clamp_max(0.5),
    lambda y: torch.maximum(y, y * 0.5),
    lambda y: torch.minimum(y, y * 0.5),
]


@pytest.fixture(autouse=True)
def extremes_drop_nan_as_on_a_gpu(monkeypatch):
    """The interpreter's `tl.maximum` and `tl.minimum` pass a NaN on even when they are not asked to."""
    from triton.runtime.interpreter import InterpreterBuilder  # only after TRITON_INTERPRET is set

    monkeypatch.setattr(InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    monkeypatch.setattr(InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))


@pytest.fixture(
    params=[(kind, seed) for kind in ("a NaN", "infinities") for seed in range(SEEDS)],
    ids=lambda param: f"{param[0]}, seed {param[1]}",
)
def draw(request, device):
    def drawn(*shapes):
        generator = torch.Generator().manual_seed(0)
        inputs = tuple(torch.randn(shape, generator=generator).to(device) for shape in shapes)
        plant((inputs, {}), *request.param, {})
        assert not all(each.isfinite().all() for each in inputs)
        return inputs

    return drawn


def assert_alike(out, exact):
    assert_close(out.double(), exact, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("maximum", [False, True])
def test_pools(draw, maximum, stride):
    (x,) = draw((2, 5, 16))
    window = {"kernel_size": [2, 3], "stride": [1, stride], "padding": [1, 1]}
    exact = (F.max_pool2d if maximum else F.avg_pool2d)(x.double(), **window)
    assert_alike(pool(x, maximum=maximum, dilation=[1, 1], **window), exact)


@pytest.mark.parametrize(("shape", "dim"), [((2, 2052), 1), ((67, 35), 0)])
def test_masked_and_reversed_sums(draw, shape, dim):
    (x,) = draw(shape)
    mask = torch.arange(x.numel(), device=x.device).view(shape) % 3 > 0
    assert_alike(scan(x, mask, dim=dim, scaled=True), (x.double() * mask).cumsum(dim))
    assert_alike(scan(x, dim=dim, flip_input=True, flip_output=True), x.double().flip(dim).cumsum(dim).flip(dim))


def test_cumulative_products(draw):
    (x,) = draw((3, 20))
    assert_alike(scan(x, dim=1, product=True), x.double().cumprod(1))


def test_depthwise_convolutions_with_each_epilogue(draw):
    (x,) = draw((1, 2, 12))
    weight = torch.tensor([[[0.5, -1.0, 2.0]], [[-0.25, -1.0, -0.5]]], device=x.device)

    def function(x, weight):
        return [op(F.conv1d(x, weight, padding=1, groups=2)) for op in EPILOGUES]

    assert check(depthwise_convolution, function, [x, weight]) == []


def test_products_with_each_epilogue(draw):
    assert left_by_fusion(lambda a, b: [op(a @ b) for op in EPILOGUES], draw((5, 3), (3, 7))) == []


@pytest.mark.parametrize("settings", [{}, {"split_k": 2}, {"triu": 0}], ids=["plain", "split K", "triangle"])
def test_products(draw, settings):
    a, b = draw((19, 515), (515, 21))
    exact = a.double() @ b.double()
    out = matmul(a, b, block_m=16, block_n=16, block_k=256, num_stages=1, **settings)
    assert_alike(out, exact.triu() if "triu" in settings else exact)
