"""Compiles loops of `tl.dot` as far as Triton's IR for Hopper, and prints whether each overwrites a left operand.

Run it as a module, with the interpreter off. It needs no GPU. The first four kernels show that the check can tell.
"""

import functools
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

from benchmarks.fused_layers import GATHERED, Layer
from kernelopt.compiler.racing_dots import overwrites_operand
from kernelopt.kernels import implicit_gemm, tiled_attention
from kernelopt.kernels.strided_products import strided_product
from tests.kernels import pointwise_cases
from tests.kernels.front_end import H100, RUN


@triton.jit
def plain_product(a, b, out, depth, FORM: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    first = tl.load(a + at)
    for step in range(depth):
        left, right = first if FORM == "constant" else tl.load(a + at + step * 4096), tl.load(b + at + step * 4096)
        if FORM != "loaded":
            left += left
        total = tl.fma(tl.dot(left, right), 1.0, total) if FORM == "advised" else tl.dot(left, right, total)
    tl.store(out + at, total)


def plain(form):
    plain_product[1,](*[torch.zeros(8, dtype=torch.float16)] * 3, 9, form)


def layer(kind, inputs, outputs, taps, **form):
    described = Layer(GATHERED, (2, inputs, 32, 32), outputs, taps, **form)
    described.ours(kind, *described.operands("cpu"))


def implicit(inputs, taps, arithmetic):
    x, weight = torch.zeros(1, inputs, 16, 16), torch.zeros(32, inputs, taps, taps)
    implicit_gemm.convolution(x, weight, stride=[1, 1], padding=[0, 0], dilation=[1, 1], arithmetic=arithmetic)


def strided(dtype):
    axes = [[], [[0, 64, 1]], [[1, 64, 1]]]
    operands = [{"parts": [[0, axes]], "gain": gain} for gain in (2.0, 1)]
    result = {"shape": [64, 64], "strides": [64, 1], "axes": axes}
    strided_product(torch.zeros(64, 64, dtype=dtype), operands=operands, result=result, tile=[64, 64, 32])


def attention():
    x = torch.zeros(1, 1, 256, 64, dtype=torch.float16)
    tiled_attention.attention(x, operands=[[0], [0], [0]], scale=0.125, tile=tiled_attention.TILES[2, 64][0])


CASES = {
    **{form: functools.partial(plain, form) for form in ("computed", "advised", "loaded", "constant")},
    "gathered rows": functools.partial(layer, "gathered", 96, 32, 1),
    "rounded filters": functools.partial(layer, "gathered", 64, 64, 1),
    "shifted rows": functools.partial(layer, "shifted", 64, 32, 3),
    "two terms of shifted rows": functools.partial(layer, "shifted", 64, 32, 3, exact=True),
    "run of shifted rows": functools.partial(layer, "shifted", 64, 32, 4, channels_last=False),
    "folded rows": functools.partial(layer, "folded", 8, 32, 3),
    "two terms of folded rows": functools.partial(layer, "folded", 3, 64, 3, exact=True),
    "implicit GEMM": functools.partial(implicit, 32, 3, "tf32"),
    "shallow implicit GEMM": functools.partial(implicit, 96, 1, "three_tf32"),
    "strided fp32": functools.partial(strided, torch.float32),
    "strided fp16": functools.partial(strided, torch.float16),
    "attention": attention,
    "pointwise attention": pointwise_cases.launch_all,
}


class Lowered(Exception):
    pass


def stop_at_llvm(_, module, *__):
    raise Lowered(str(module))


def lower(kernel, texts, *args, **kwargs):
    try:
        RUN(kernel, *args, **kwargs)
    except Lowered as text:
        texts.append(str(text))


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100)
    CUDABackend.make_llir = stop_at_llvm
    for name, case in CASES.items():
        with mock.patch.object(triton.JITFunction, "run", functools.partialmethod(lower, texts := [])):
            case()
        products = [text for text in texts if "warp_group_dot" in text]
        print(
            f"{name}: {'no product' if not products else 'races' if any(map(overwrites_operand, products)) else 'safe'}"
        )
