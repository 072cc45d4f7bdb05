import math

import pytest
import torch
from torch.testing import assert_close

from kernelopt.compiler.taping import taped
from kernelopt.kernels import tiled_attention
from kernelopt.verify.accuracy import FACTOR, FLOOR

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
LOWEST = torch.finfo(torch.float32).min


def ours(q, k, v, bias=None, mask=None, scale=0.3, **options):
    options |= {"biases": [] if bias is None else [[3, 1.0]], "mask": mask is not None and [4, True, False]}
    return tiled_attention.attention(q, k, v, bias, mask, operands=[[0], [1], [2]], scale=scale, **options)


def written(q, k, v, bias=None, mask=None, scale=0.3, causal=False, fill=None, overwrites=False, **options):
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    bare, fill = q @ k.mT * scale, -math.inf if fill is None else fill
    seen = torch.ones(bare.shape[2:], dtype=torch.bool, device=q.device).tril(0 if causal else k.shape[2])
    seen = seen if mask is None else seen & mask
    scores = torch.where(seen, bare if bias is None else bare + bias, fill if overwrites else bare + fill)
    return (scores.softmax(-1) if options.get("empty_is_nan") else torch._safe_softmax(scores, -1)) @ v


def operands(device, rows, count, size=24, heads=(2, 1), samples=1, dtype=torch.float32):
    """Cut from wider tensors, with each position's heads side by side."""
    shapes = (rows, heads[0], size), (count, heads[1], size), (count, heads[1], size - 8)
    wider = (
        torch.randn(samples, length, many + 1, width, device=device, dtype=dtype) for length, many, width in shapes
    )
    return [each[:, :, 1:].transpose(1, 2) for each in wider]


def assert_as_accurate(q, k, v, **options):
    """By the error rule, for each head."""
    out, eager = ours(q, k, v, **options), written(q, k, v, **options)
    truth = written(q.double(), k.double(), v.double(), **options)
    assert torch.equal(out.isfinite(), eager.isfinite())
    error, own, size = (x.nan_to_num(0, 0, 0).abs().amax((2, 3)) for x in (out - truth, eager - truth, truth))
    assert (error <= torch.maximum(FACTOR * own, FLOOR * size)).all()


def masks(kind, rows, count, device):
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(count, device=device)
    return {
        "none": {},
        "causal": {"causal": True, "overwrites": True},
        "right padding": {"mask": column < count // 3, "fill": -65504.0},
        "left padding": {"mask": column >= count // 2, "causal": True},
        "holes": {"mask": column % 3 > 0, "fill": -1e9, "overwrites": True},
        "window": {"mask": (column - row - count // 2).abs() < 20},
        "random": {"mask": torch.rand(2, rows, count, device=device) < 0.5},
        "position bias": {
            "bias": torch.randn(rows, count, 2, device=device).permute(2, 0, 1), "mask": column < count // 3,
            "fill": LOWEST,
        },
        "bias": {"bias": torch.randn(count, device=device)},
    }[kind]  # fmt: skip


KINDS = ["none", "causal", "right padding", "left padding", "holes", "window", "random", "position bias", "bias"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask_in_tiles_and_with_few_queries(kind, device):
    varying = KINDS.index(kind) % 2 == 1
    assert_as_accurate(*operands(device, 67, 131), **masks(kind, 67, 131, device), varying=varying)
    assert_as_accurate(*operands(device, 3, 131), **masks(kind, 3, 131, device), parts=1 if varying else 4)


@pytest.mark.parametrize("kind", ["causal", "right padding", "position bias"])
def test_half_precision(kind, device):
    q, k, v = operands(device, 67, 131, dtype=torch.float16)
    options = masks(kind, 67, 131, device)
    exact = written(q.double(), k.double(), v.double(), **options)
    assert_close(ours(q, k, v, **options).double(), exact, rtol=0, atol=3e-3)


@pytest.mark.parametrize("parts", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"empty_is_nan": True}, {"fill": LOWEST}, {"fill": -1e9, "overwrites": True}], ids=str
)
def test_a_row_that_sees_nothing_keeps_its_result(options, parts, device):
    q, k, v = operands(device, 2, 70, heads=(1, 1))
    mask = torch.arange(70, device=device) < torch.tensor([[0], [9]], device=device)
    out = ours(q, k, v, mask=mask, parts=parts, **options)
    assert_close(out, written(q, k, v, mask=mask, **options), equal_nan=True)


@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize("operand", range(3), ids="qkv")
def test_any_value_reaches_the_outputs_that_it_reaches_when_written_out(operand, overwrites, device):
    inputs = operands(device, 20, 20, heads=(5, 5))
    inputs[operand][0, :, 11, 2] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 1e12])
    options = {"causal": True, "overwrites": overwrites, "empty_is_nan": True}
    assert_close(ours(*inputs, **options), written(*inputs, **options), equal_nan=True, rtol=1e-4, atol=1e-5)


def test_wide_ranges(device):
    q, k, v = operands(device, 9, 70, heads=(6, 6))
    q[0, 0], k[0, 0], v[0, 0] = q[0, 0] * 1e-15, k[0, 0] * 1e15, v[0, 0] * 1e-33
    q[0, 1, :, 0], k[0, 1, :, 0] = 0, 1e12
    q[0, 2, :, 0], k[0, 2, :, 0] = 1e12, 0
    v[0, 3, 69] = 1e12  # in a key that no query sees
    v[0, 4] *= 1e30
    q[0, 5], k[0, 5] = q[0, 5] * 100, k[0, 5] * 100
    assert_as_accurate(q, k, v, mask=torch.arange(70, device=device) % 69 > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_score_that_makes_up_for_the_fill_is_not_skipped(dtype, device):
    q, k, v = operands(device, 4, 70, heads=(1, 1), dtype=dtype)
    q[..., 0], k[..., 0], k[0, 0, 69, 0] = 100, 0, 6e4
    out = ours(q, k, v, mask=torch.arange(70, device=device) < 9, fill=-65504.0)
    assert_close(out, v[:, :, 69:].expand_as(out))


def test_a_bias_as_low_as_the_fill_lets_hidden_keys_count(device):
    mask = torch.arange(70, device=device) < 9
    options = {"mask": mask, "bias": torch.full((70,), LOWEST, device=device), "fill": LOWEST}
    assert_as_accurate(*operands(device, 4, 70, heads=(1, 1)), **options)


class Unlaunched:
    def __getitem__(self, grid):
        return lambda *args, **kwargs: None


@pytest.mark.parametrize("kind", ["causal", "right padding", "left padding", "window", "position bias"])
def test_ordinary_data_needs_no_repair_and_hidden_tiles_are_not_read(kind, device, monkeypatch):
    monkeypatch.setattr(tiled_attention, "_repair_kernel", Unlaunched())
    q, k, v = operands(device, 9, 260, heads=(2, 2))
    options = masks(kind, 9, 260, device) | {"tile": (64, 64, 4, 2)}
    assert ours(q, k, v, **options).isfinite().all()
    # A NaN that the statistics do not show is noticed only if its tile is read.
    monkeypatch.setattr(tiled_attention._Call, "block_statistics", lambda *_: torch.ones(40, device=device))
    v[:, :, 0 if kind == "left padding" else -1] = math.nan
    options.pop("bias", None)
    assert ours(q.half(), k.half(), v.half(), **options).isfinite().all()


def with_hidden_oddities(device, rows, count, dtype):
    """The last key or value of each head but the first holds a NaN or an infinity."""
    q, k, v = operands(device, rows, count, heads=(5, 5), dtype=dtype)
    k[0, 1:3, -1, 2] = v[0, 3:, -1, 2] = torch.tensor([math.nan, math.inf], dtype=dtype, device=device)
    return q, k, v


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"parts": 2}),
        (torch.float16, {}),
        (torch.float16, {"fill": -65504.0}),
        (torch.float16, {"fill": -1e4, "overwrites": True}),
    ],
    ids=str,
)
def test_a_hidden_nan_or_infinity_reaches_what_it_does_when_written_out(dtype, options, device):
    q, k, v = with_hidden_oddities(device, 4, 70, dtype)
    options = options | {"mask": torch.arange(70, device=device) < 5}
    expected = written(q.float(), k.float(), v.float(), **options)
    assert expected[0, 3:].isnan().any() and expected[0, 3:].isfinite().any()
    assert_close(ours(q, k, v, **options).float(), expected, equal_nan=True, rtol=0, atol=3e-3)


@pytest.mark.parametrize(("dtype", "parts"), [(torch.float32, 0), (torch.float32, 2), (torch.float16, 0)])
def test_under_pytorchs_causal_flag_a_row_gets_only_what_it_sees(dtype, parts, device):
    q, k, v = with_hidden_oddities(device, 4, 4, dtype)
    v[0, 0, 1:3, 0], v[0, 0, 2, 1] = torch.tensor([math.inf, -math.inf]), -math.inf
    out = ours(q, k, v, causal=True, overwrites=True, ignores_hidden=True, parts=parts)
    rows = [written(q[:, :, [at]].float(), *(each[:, :, : at + 1].float() for each in (k, v))) for at in range(4)]
    assert_close(out.float(), torch.cat(rows, 2), equal_nan=True, rtol=0, atol=3e-3)


@pytest.mark.parametrize("fill", [None, -65504.0])
def test_a_causal_flag_is_mended_where_the_mask_that_it_stands_for_lets_a_nan_through(fill, device):
    q, k, v = with_hidden_oddities(device, 9, 9, torch.float16)
    out = tiled_attention.mend_causal(q, k, v, torch.full_like(v, 7), 0.3, fill, varying=bool(fill))
    expected = written(q.float(), k.float(), v.float(), causal=True, fill=fill)
    assert (out[0, 0] == 7).all()
    assert_close(out[0, 1:].float(), expected[0, 1:], equal_nan=True, rtol=0, atol=3e-3)


def test_a_size_that_is_new_to_a_range_runs_from_a_tape(device):
    real_calls = []

    def function(x, mask, length):
        real_calls.extend([length] if type(x) is torch.Tensor else [])
        views = [[0, ["view", [-1, length, 3, 1, 16]], ["select", 2, part], ["transpose", 1, 2]] for part in range(3)]
        return [tiled_attention.attention(x, mask, operands=views, scale=0.3, mask=[1, True, True], varying=True)]

    call = taped(function, [False, True, False, True, False, False, False, True, True, False, True])
    for length in (9, 10, 11, 70):
        x, mask = torch.randn(2, length, 48, device=device), torch.rand(1, length, device=device) < 0.7
        q, k, v = x[:, None].split(16, 3)
        assert_close(call(x, mask, length)[0], written(q, k, v, mask=mask))
    assert real_calls == [9, 10]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [40, 64, 128])
@pytest.mark.parametrize("kind", KINDS)
def test_real_sizes(kind, size):
    for rows, options in ((1100, {}), (333, {"varying": True}), (1, {"parts": 8})):
        options |= masks(kind, rows, 1100, "cuda")
        inputs = operands("cuda", rows, 1100, size, samples=37)
        assert_as_accurate(*inputs, **options)
        q, k, v = (part.bfloat16() for part in inputs)
        exact = written(q.double(), k.double(), v.double(), **options)
        assert_close(ours(q, k, v, **options).double(), exact, rtol=0, atol=3e-2)
