import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.compiler.precision import round_to_tf32
from kernelopt.kernels.implicit_gemm import convolution

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

# Input, filters, stride, padding, dilation, output padding (None unless transposed), groups.
LAYERS = {
    "few channels": ((2, 3, 6, 7, 9), (5, 3, 3, 2, 3), [1, 1, 1], [0, 0, 0], [1, 1, 1], None, 1),
    "grouped": ((1, 38, 9, 14), (6, 19, 2, 3), [2, 1], [1, 3], [1, 2], None, 2),
    "two blocks of outputs": ((2, 32, 75), (131, 32, 2), [2], [0], [3], None, 1),
    "flipped": ((2, 17, 67), (17, 5, 3), [1], [1], [3], [0], 1),
    "paired phases": ((1, 16, 2, 3, 5), (16, 3, 3, 3, 3), [2, 2, 2], [1, 1, 1], [1, 1, 1], [1, 0, 0], 1),
    "empty phases": ((2, 3, 4, 5), (3, 4, 3, 3), [2, 2], [1, 1], [2, 2], [0, 1], 1),
    "wide strides": ((1, 4, 5, 6), (4, 3, 4, 5), [3, 5], [1, 2], [2, 3], [2, 1], 2),
    "deep and unrolled": ((2, 11, 7, 9), (3, 11, 5, 5), [1, 1], [0, 1], [1, 1], None, 1),
}
TOO_WIDE_FOR_FMA = ("two blocks of outputs",)


def operands(name, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, filters, *_, extra, groups = LAYERS[name]
    channels = filters[0] if extra is None else filters[1] * groups
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in (x, filters, (channels,))]


def geometry(name):
    stride, padding, dilation, extra, groups = LAYERS[name][2:]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return settings | {"transposed": extra is not None, "output_padding": extra or [0] * len(stride)}


def both(name, x, weight, bias, arithmetic="tf32", **more):
    """The kernel's result, and the convolution in float64, for `tf32` of operands rounded to the nearest TF32."""
    values = [x, weight]
    if arithmetic == "tf32":
        values = [torch.where(value.isnan(), value, round_to_tf32(value)) for value in values]
    wide = [value if value is None else value.double().cpu() for value in (*values, bias)]
    out = convolution(x, weight, bias, **geometry(name), arithmetic=arithmetic, **more)
    return out.cpu(), torch.convolution(*wide, **geometry(name))


def assert_as_accurate_as_fp32(name, x, weight, arithmetic="three_tf32"):
    """Each output is held to the size of its own products, so that no large neighbour can hide its error."""
    out, exact = both(name, x, weight, None, arithmetic)
    size = torch.convolution(x.double().abs().cpu(), weight.double().abs().cpu(), None, **geometry(name))
    finite = exact.isfinite()
    assert_close(out[~finite].double(), exact[~finite], equal_nan=True)
    assert ((out - exact).abs() <= 2.0**-18 * size + 2.0**-140)[finite].all()


def assert_exact(out, exact):
    # Truncated operands would be off by about 1e-2.
    assert_close(out.double(), exact, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_float64_on_operands_rounded_to_nearest(name, device):
    out, exact = both(name, *operands(name, device))
    assert out.is_contiguous()
    assert_exact(out, exact)


@pytest.mark.parametrize("name", LAYERS)
def test_split_operands_are_as_accurate_as_fp32(name, device):
    assert_as_accurate_as_fp32(name, *operands(name, device)[:2])


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in TOO_WIDE_FOR_FMA])
def test_so_is_plain_arithmetic(name, device):
    x, weight, _ = operands(name, device)
    assert_as_accurate_as_fp32(name, with_first(x, torch.inf), weight, "fma")


@pytest.mark.parametrize("name", TOO_WIDE_FOR_FMA)
def test_which_refuses_what_it_could_not_unroll(name, device):
    with pytest.raises(ValueError, match="fma needs at most"):
        both(name, *operands(name, device), "fma")


def with_first(tensor, value):
    return tensor.flatten().index_fill(0, tensor.new_zeros(1, dtype=torch.long), value).view_as(tensor)


def by_first_dimension(tensor, least, most):
    return tensor * torch.logspace(least, most, len(tensor), device=tensor.device).view(-1, *[1] * (tensor.ndim - 1))


DATA = {
    "tiny": lambda x, w: (x * 1e-33, w * 1e-3),
    "denormal": lambda x, w: (x * 3e-38, w * 1e30),
    "huge": lambda x, w: (with_first(x * 1e37, torch.finfo().max), w * 1e-35),
    "offset and positive": lambda x, w: (x + 100, w.abs()),
    "images and filters far apart": lambda x, w: (by_first_dimension(x, -15, 15), by_first_dimension(w, -15, 15)),
    "one large pixel": lambda x, w: (with_first(x, 1e25), w),
    "one large weight that meets zeros": lambda x, w: (x.relu(), with_first(w, 1e25)),
    "zeros": lambda x, w: (x * (x > 2), w * (w > 1)),
    "infinity": lambda x, w: (with_first(x, torch.inf), w),
    "NaN": lambda x, w: (with_first(x, torch.nan), w),
    "sliced and permuted": lambda x, w: (torch.cat([x, x * 1e30], -1).mT.contiguous().mT[..., : x.shape[-1]], w),
    "broadcast": lambda x, w: (x[:1, :1].expand_as(x), w),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", ["empty phases", "flipped"])
def test_split_operands_hold_any_data(name, data, device):
    assert_as_accurate_as_fp32(name, *DATA[data](*operands(name, device)[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "filters"), [((5, 3, 19, 23, 29), (17, 3, 4, 4, 4)), ((3, 250, 37, 41), (70, 250, 3, 3))]
)
def test_tuned_layers_of_awkward_sizes_hold_any_data_and_repeat_exactly(x, filters, monkeypatch):
    rank = len(x) - 2
    monkeypatch.setitem(LAYERS, "large", (x, filters, [1] * rank, [1] * rank, [1] * rank, None, 1))
    for data in ("tiny", "huge", "offset and positive", "images and filters far apart", "one large pixel", "infinity"):
        inputs = DATA[data](*operands("large", "cuda")[:2])
        assert_as_accurate_as_fp32("large", *inputs)
        first, second = (convolution(*inputs, **geometry("large"), arithmetic="three_tf32") for _ in range(2))
        assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def test_half_precision_channels_last_data_is_rounded_once(device):
    x, weight = (each.to(memory_format=torch.channels_last) for each in operands("grouped", device, torch.half)[:2])
    out, exact = both("grouped", x, weight, None, channels_last=True)
    assert out.dtype == torch.half and out.is_contiguous(memory_format=torch.channels_last)
    assert_close(out.double(), exact, rtol=2.0**-11, atol=1e-4)


@pytest.mark.parametrize("name", ["few channels", "empty phases"])
def test_non_finite_inputs_reach_only_their_own_windows(name, device):
    x, weight, bias = operands(name, device)
    x.view(-1)[-1] = -torch.inf
    x.view(torch.int32).view(-1)[7] = 0x7FFFFFFF  # a GPU's NaN, which rounding by an integer add makes zero
    assert_exact(*both(name, x, weight, bias))


@pytest.mark.parametrize(
    ("name", "pool", "reference"),
    [
        ("few channels", {"reduction": "min", "window": [4, 1, 1]}, lambda y: y.amin(2, keepdim=True)),
        ("few channels", {"reduction": "max", "over_channels": True}, lambda y: y.amax(1, keepdim=True)),
        ("few channels", {"reduction": "min", "over_channels": True}, lambda y: y.amin(1, keepdim=True)),
        ("paired phases", {"reduction": "softmax", "over_channels": True}, lambda y: y.softmax(1)),
        ("paired phases", {"reduction": "logsumexp", "over_channels": True}, lambda y: y.logsumexp(1, keepdim=True)),
        ("grouped", {"reduction": "mean", "window": [2, 3]}, lambda y: F.avg_pool2d(y, (2, 3))),
        ("paired phases", {"reduction": "max", "window": [2, 2, 2]}, lambda y: F.max_pool3d(y, 2)),
        ("empty phases", {"reduction": "sum", "window": [9, 1]}, lambda y: y.sum(2, keepdim=True)),
        ("empty phases", {"reduction": "mean", "over_channels": True}, lambda y: y.mean(1, keepdim=True)),
        ("wide strides", {"reduction": "max", "window": [2, 2]}, lambda y: F.max_pool2d(y, 2)),
    ],
)
def test_fused_reductions_match_and_keep_nans(name, pool, reference, device):
    x, weight, bias = operands(name, device)
    x.view(-1)[0] = torch.nan
    for arithmetic in ("tf32", "three_tf32", *["fma"] * (name not in TOO_WIDE_FOR_FMA)):
        out, exact = both(name, x, weight, bias, arithmetic, **pool)
        assert_exact(out, reference(exact))
