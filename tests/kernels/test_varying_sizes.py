"""Kernels that take their sizes at run time are right at every size, and compile only for the first."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from triton.runtime.interpreter import InterpretedFunction

from kernelopt.kernels import depthwise, gpu_attention, implicit_gemm, split_matmul, tiled_attention
from kernelopt.kernels.pooling import pool
from kernelopt.kernels.residual_norm import residual_norm
from kernelopt.kernels.rotary_embedding import rotary_embedding
from kernelopt.kernels.scan import scan
from kernelopt.kernels.streamed_matmul import streamed_matmul
from tests.kernels.step_cases import HARDWARE, rotated
from tests.kernels.variants import variants

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]
DEPENDENT = HARDWARE.capability >= (9, 0)
UNIT = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1]}


def linear(new, batch, length):
    x, weight, bias = new(batch * length, 48), new(32, 48), new(32)
    return split_matmul.matmul(x, weight.T, bias, varying=["m"]), lambda: F.linear(x, weight, bias)


def streamed(new, batch, length):
    x, weight, bias = new(batch * length, 48), new(32, 48), new(32)
    return streamed_matmul(x, weight.T, bias, varying=["m"], block_m=32), lambda: F.linear(x, weight, bias)


def batched(new, batch, length):
    a, b, bias = new(batch, 9 * length, length).mT, new(batch, 9 * length, length + 1), new(length, length + 1)
    a[0, 0, 0] = math.inf
    out = split_matmul.matmul(a, b, bias, varying=["batches", "m", "n", "k", "a", "b", "bias"])
    return out, lambda: a @ b + bias


def gram(new, batch, length):
    x = new(5, 11 * batch * length)
    return split_matmul.matmul(x, x.T, varying=["k", "a", "b"]), lambda: x @ x.T


def attention(new, batch, length, varying=True):
    q, k, v = (new(batch, count, 2, 8).transpose(1, 2) for count in (length + 1, length, length))
    hidden, bias = new(length + 1, length) > 1, new(batch, 1, 1, length)
    k[0, 1, -1] = math.nan
    masks = [["add", 4, 1.0], ["fill", 3, None]]
    out = gpu_attention.attention(
        q, k.mT, v, hidden, bias, slots=[0, 1, 2], batch=[batch, 2], scale=0.5, masks=masks, shape=list(q.shape),
        order=[0, 1, 2, 3], varying=varying,
    )  # fmt: skip
    return out, lambda: (q @ k.mT * 0.5 + bias).masked_fill(hidden, -math.inf).softmax(-1) @ v


def two_term_attention(new, batch, length, parts=0):
    rows = 2 if parts else length + 1
    q, k, v = (new(batch, count, 1, 8).transpose(1, 2) for count in (rows, length, length))
    hidden, bias, gain = new(rows, length) > 1, new(length, rows).T, 1 if parts else new(rows, 1)
    k[0, 0, -1] = math.nan
    out = tiled_attention.attention(
        q, k, v, bias, hidden, gain, operands=[[0], [1], [2]], scale=0.5, biases=[[3, 1.0]], mask=[4, False, False],
        fill=-1e9, overwrites=True, parts=parts, varying=True, gain=None if parts else [5],
    )  # fmt: skip
    return out, lambda: (q @ k.mT * 0.5 * gain + bias).masked_fill(hidden, -1e9).softmax(-1) @ v


def attention_of_few_queries(new, batch, length):
    return two_term_attention(new, batch, length, parts=2)


def convolution(new, batch, length, arithmetic="three_tf32"):
    x, weight = new(batch + length // 16 * 13, 2, 3, 4), new(5, 2, 2, 2)
    out = implicit_gemm.convolution(x, weight, **UNIT, typical=[4, None, None, None], arithmetic=arithmetic)
    return out, lambda: F.conv2d(x.double(), weight.double(), padding=1).float()


def plain_convolution(new, batch, length):
    return convolution(new, batch, length, "fma")


def depthwise_on_any_image(new, batch, length):
    x, weight = new(batch, 2, length + 1, 36 - length), new(2, 1, 3, 2)
    out = depthwise.convolution(x, weight, **UNIT | {"padding": [0, 1]}, typical=[2, None, 6, 9])
    return out, lambda: F.conv2d(x.double(), weight.double(), padding=(0, 1), groups=2).float()


def depthwise_on_any_batch(new, batch, length):
    x, weight = new(batch * length, 2, 3, 1).to(memory_format=torch.channels_last), new(2, 1, 2, 2)
    out = depthwise.convolution(x, weight, **UNIT, channels_last=True, typical=[4, None, None, None])
    return out, lambda: F.conv2d(x.double(), weight.double(), padding=1, groups=2).float()


def pooled_images(new, batch, length):
    x, window = new(batch, length, 35 - length), {"kernel_size": [2, 3], "stride": [2, 1], "padding": [1, 1]}
    out = pool(x, maximum=False, **window, dilation=[1, 1], count_include_pad=False, typical=[2, 16, 16])
    return out, lambda: F.avg_pool2d(x, **window, count_include_pad=False)


def pooled_rows(new, batch, length):
    x, window = new(batch, length, 1, 8), {"kernel_size": [1, 3], "stride": [1, 1], "padding": [0, 1]}
    return pool(x, maximum=True, **window, dilation=[1, 1], typical=[2, 8, None, None]), lambda: F.max_pool2d(
        x, **window
    )


def scanned_rows(new, batch, length):
    x, mask = new(batch, length), new(batch, length) > 0
    out = scan(x, mask, dim=1, scaled=True, flip_input=True, flip_output=True, typical=[2, 16])
    return out, lambda: (x * mask).flip(1).cumsum(1).flip(1)


def scanned_columns(new, batch, length):
    x = new(batch * length, 3)
    return scan(x, x[:1], dim=0, typical=[32, None]), lambda: torch.cat([x[:1], x.cumsum(0)])


def normed_sum(new, batch, length):
    x, residual, gain = new(batch, length, 40), new(batch, length, 40), new(40)
    settings = {"reads": ["gain"], "eps": 1e-5, "centered": True, "dtypes": ["float32"], "dependent": DEPENDENT}
    return residual_norm(x, residual, gain, **settings)[0], lambda: F.layer_norm(x + residual, [40], gain)


def rotation(new, batch, length):
    x, cos, sin = new(batch, length, 3, 16).transpose(1, 2), new(length, 16), new(length, 16)
    out = rotary_embedding(x, cos, sin, order=[0, 2, 1, 3], dtype="float32", dependent=DEPENDENT)
    return out, lambda: rotated(x, cos, sin)


CASES = [
    *(normed_sum, rotation),
    *(
        linear,
        streamed,
        batched,
        gram,
        attention,
        convolution,
        plain_convolution,
        depthwise_on_any_image,
        depthwise_on_any_batch,
    ),
    *(pooled_images, pooled_rows, scanned_rows, scanned_columns, two_term_attention, attention_of_few_queries),
]


@pytest.mark.parametrize("case", CASES)
def test_results_are_right_below_and_above_a_tile(case, device):
    for sizes in ((3, 2), (2, 33)):
        out, expected = case(lambda *shape: torch.randn(shape, device=device), *sizes)
        assert_close(out, expected(), equal_nan=True, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_nothing_compiles_after_the_first_size(case):
    with variants(launch=False) as seen:
        case(lambda *shape: torch.zeros(shape), 3, 5)
        first = set(seen)
        for batch in (2, 4, 7, 16):
            for length in (2, 3, 4, 8, 15, 16, 17, 32):
                case(lambda *shape: torch.zeros(shape), batch, length)
    assert first and seen == first


def test_tritons_compiler_accepts_them(run_uninterpreted):
    printed = run_uninterpreted("tests.kernels.front_end")
    wanted = {
        "_product_kernel",
        "_streamed_kernel",
        "_long_norm_kernel",
        "_cells_kernel",
        "_bias_kernel",
        "_depthwise_kernel",
        "_scan_kernel",
        "_few_rows_kernel",
        "_step_kernel",
        "_pointwise_kernel",
        "_pointwise_repair_kernel",
        "_rows_kernel",
        "_strided_product_kernel",
    }
    assert wanted <= set(printed.split())


def test_k_is_split_only_while_the_tiles_are_few(device):
    weight, options = torch.randn(64, 5, device=device), {"block_m": 16, "block_n": 16, "num_warps": 4}
    for rows, parts in ((1, 2), (32, 2), (33, 1)):
        x, batches = torch.randn(rows, 64, device=device), []
        with pytest.MonkeyPatch.context() as patch:
            split = split_matmul._split
            patch.setattr(
                split_matmul, "_split", lambda x, *rest, split=split, to=batches: to.append(len(x)) or split(x, *rest)
            )
            out = split_matmul.matmul(x, weight, split_k=2, most_split_tiles=2, varying=["m"], **options)
        assert_close(out, x @ weight)
        assert batches == [parts, parts]


@pytest.mark.parametrize("options", [{}, {"tma": True}, {"split_k": 2, "most_split_tiles": 66}])
def test_symbolic_rows_get_no_guard(options, monkeypatch):
    for kind in (triton.JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", lambda *args, **kwargs: None)
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(3, 5, 64), static_shapes=False)
    with mode:
        rows = x.shape[0] * x.shape[1]
        out = split_matmul.matmul(
            torch.empty(rows, 64), torch.empty(32, 64).T, torch.empty(32), shape=[*x.shape[:2], 32], varying=["m"],
            **options,
        )  # fmt: skip
    assert isinstance(out.shape[1], torch.SymInt) and mode.shape_env.guards == []


@pytest.mark.gpu
@pytest.mark.parametrize("masks", [[], [["fill", 3, None]]])
def test_half_precision_attention_on_a_range(masks):
    for batch, length in ((2, 9), (3, 130)):
        q, k, v = (torch.randn(batch, length, 3, 64, device="cuda").bfloat16().transpose(1, 2) for _ in range(3))
        hidden = torch.ones(length, length, device="cuda").triu(1).bool() & bool(masks)
        out = gpu_attention.attention(
            q, k.mT, v, hidden, slots=[0, 1, 2], batch=[batch, 3], scale=0.125, masks=masks, shape=list(q.shape),
            order=[0, 1, 2, 3], varying=True,
        )  # fmt: skip
        exact = (q.double() @ k.double().mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ v.double()
        assert_close(out.double(), exact, rtol=0, atol=3e-2)
