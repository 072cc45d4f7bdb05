import math
import random

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.kernels.rational_mish import mish
from kernelopt.rules.algebra import cheaper_mish, diagonal_product
from tests.rules.contexts import call
from tests.rules.rewrites import assert_as_accurate, kinds, proposed, rewritten, signed


def mish_kernel(moved=0):
    return [msgspec.structs.replace(call("fused", 1.0, "triton", moved=moved), source_ops=("aten.mish",))]


@pytest.mark.parametrize("function", [lambda x: F.mish(F.mish(x)), lambda x: F.softplus(x).tanh() * x])
def test_mish_matches_float64(function):
    module = rewritten([cheaper_mish], function, signed((7, 33)), calls=mish_kernel())
    assert {"mish", "tanh"}.isdisjoint(kinds(module))
    assert_as_accurate(module, function, [(7, 33)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_mish_is_accurate_at_any_magnitude(dtype):
    sizes = torch.cat([torch.logspace(-30, 38, 500), torch.tensor([0, math.inf, math.nan])])
    x, limits = torch.cat([sizes, -sizes]).to(dtype), torch.finfo(dtype)
    assert_close(mish(x).double(), F.mish(x.double()), rtol=4 * limits.eps, atol=100 * limits.tiny, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "setting"),
    [
        pytest.param(F.mish, {"mode": "eager"}, id="nothing fuses it"),
        pytest.param(F.mish, {"calls": mish_kernel(moved=1)}, id="at the memory roofline"),
        pytest.param(lambda x: x * F.softplus(x, beta=2).tanh(), {}, id="another slope"),
        pytest.param(lambda x: x * F.softplus(x, threshold=1).tanh(), {}, id="low threshold"),
        pytest.param(lambda x: x * F.softplus(-x).tanh(), {}, id="another factor"),
    ],
)
def test_mish_stays(function, setting):
    assert proposed(cheaper_mish, function, signed((7, 33)), **{"calls": mish_kernel()} | setting) == []


@pytest.mark.parametrize("seed", range(8))
def test_random_diagonal_products_match_float64(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, size, other = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))], draw.randint(4, 8), draw.randint(2, 6)

    def function(matrix, a):
        return torch.diag_embed(a) @ matrix if seed % 2 else matrix.mT @ torch.diag_embed(a)

    shapes = [(*batch, size, other), (*batch, size)]
    module = rewritten([diagonal_product], function, signed(*shapes))
    assert {"mm", "bmm", "diag_embed"}.isdisjoint(kinds(module))
    assert_as_accurate(module, function, shapes)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda a, b: torch.diag(a[1:], 1) @ b, id="off the diagonal"),
        pytest.param(lambda a, b: (torch.diag(a) + 1) @ b, id="dense"),
        pytest.param(lambda a, b: torch.diag(b) @ b, id="a matrix's diagonal"),
        pytest.param(lambda a, b: torch.diag_embed(b, 0, 0, 1) @ b.expand(4, 4, 4), id="other dimensions"),
    ],
)
def test_other_products_stay(function):
    assert proposed(diagonal_product, function, signed((4,), (4, 4))) == []
