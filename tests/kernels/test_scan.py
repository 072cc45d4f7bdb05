import pytest
import torch

from kernelopt.kernels.scan import scan

# The interpreter computes with NumPy, which warns of the NaNs that these tests intend.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROUNDOFF = 2.0**-24


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def flipped(x, dim, wanted):
    return x.flip(dim) if wanted else x


@pytest.mark.parametrize(
    ("shape", "dim", "flip_input", "flip_output"),
    [
        ((3, 4101), -1, False, False),
        ((3, 4101), 1, True, True),
        ((2, 2052), 1, True, True),
        ((5, 12), 1, True, False),
        ((5, 12), 1, False, True),
        ((2, 67, 35), 1, True, True),
        ((9, 2, 3), 0, False, False),
        ((1,), 0, False, False),
    ],
)
def test_masked_sums_match_float64(normal, shape, dim, flip_input, flip_output):
    x, mask = normal(*shape), normal(*shape) > 0
    out = scan(x, mask, dim=dim, scaled=True, flip_input=flip_input, flip_output=flip_output)
    terms = flipped(x.double() * mask, dim, flip_input)
    exact, magnitude = (flipped(each.cumsum(dim), dim, flip_output) for each in (terms, terms.abs()))
    assert out.shape == x.shape and ((out - exact).abs() <= 8 * ROUNDOFF * magnitude).all()


def test_signed_products_match_float64(normal):
    x = (normal(2, 2051) * 0.05).exp() * normal(2, 2051).sign()
    x[1, 2049] = 0
    torch.testing.assert_close(scan(x, dim=1, product=True).double(), x.double().cumprod(1), rtol=2e-5, atol=0)


@pytest.mark.parametrize(("shape", "dim", "flip_input"), [((2, 2049), 1, False), ((9, 5), 0, True)])
def test_a_head_goes_in_front_of_a_sliced_input(normal, shape, dim, flip_input):
    x = normal(*shape)
    head, rest = x.narrow(dim, -1, 1), x.narrow(dim, 0, shape[dim] - 1)
    exact = torch.cat([head, flipped(rest, dim, flip_input).double().cumsum(dim)], dim)
    torch.testing.assert_close(scan(rest, head, dim=dim, flip_input=flip_input).double(), exact, rtol=0, atol=2e-4)


def test_non_finite_values_reach_only_later_steps(normal):
    x = normal(3, 4101)
    x[0, 2047], x[1, 5], x[1, 3000], x[2, 4100] = torch.inf, torch.inf, -torch.inf, torch.nan
    torch.testing.assert_close(scan(x, dim=1).double(), x.double().cumsum(1), rtol=0, atol=5e-4, equal_nan=True)


def test_half_inputs_are_summed_in_float32(device):
    x = torch.ones(1, 4101, dtype=torch.float16, device=device)
    assert torch.equal(scan(x, dim=1), x.double().cumsum(1).half())


def test_an_empty_input_and_a_head_before_a_flip(normal):
    assert scan(normal(0, 3), dim=1).shape == (0, 3)
    with pytest.raises(ValueError, match="head"):
        scan(normal(3), normal(1), dim=0, flip_output=True)
