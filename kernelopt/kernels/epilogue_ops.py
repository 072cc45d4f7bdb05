"""Pointwise ops in fp32, from which the epilogue of a convolution or a product is composed.

`_aten_relu` stands for `aten.relu`, and takes that op's arguments by their schema names, with `x` for the first.
To make another op fusible, add its function here. NaNs and infinities give what they give in torch.
Groups of products also take the functions named `_tile_`, and prefer them.
Attention's scores take those named `_tile_` and `_score_` too.

An edit gets the functions that it uses appended to its kernel's file, whose imports must cover theirs.
"""

from typing import Any

import torch
import triton
import triton.language as tl


def fused_convolution(
    x: torch.Tensor, weight: torch.Tensor, *tensors: torch.Tensor, biased: bool, epilogue: str, shape: list[int],
    **settings: Any,
) -> torch.Tensor:  # fmt: skip
    """The entry of a composed edit, in which `convolution` and the epilogues are neighbours of this function."""
    operands = [tensor.contiguous() for tensor in tensors[biased:]]
    bias, names = tensors[0] if biased else None, globals()
    return names["convolution"](x, weight, bias, epilogue=names[epilogue], operands=operands, **settings).view(shape)


def fused_matmul(
    a: torch.Tensor, b: torch.Tensor, *tensors: torch.Tensor, biased: bool, epilogue: str | None, **settings: Any
) -> torch.Tensor:
    """The entry of a composed edit, in which `matmul` and the epilogues are neighbours of this function."""
    operands = [tensor.contiguous() for tensor in tensors[biased:]]
    bias, names = tensors[0] if biased else None, globals()
    return names["matmul"](a, b, bias, epilogue=epilogue and names[epilogue], operands=operands, **settings)


@triton.jit
def _epilogue(y: tl.tensor, channel: tl.tensor, operands: tl.tuple) -> tl.tensor:
    return y


@triton.jit
def _per_channel(operands: tl.tuple, index: tl.constexpr, channel: tl.tensor) -> tl.tensor:
    return tl.load(operands[index] + channel).to(tl.float32)


@triton.jit
def _shared(operands: tl.tuple, index: tl.constexpr, channel: tl.tensor) -> tl.tensor:
    return tl.load(operands[index]).to(tl.float32)


@triton.jit
def _tile_epilogue(y: tl.tensor, z: tl.tensor, operands: tl.tuple, at: tl.tuple) -> tl.tensor:
    """`z` is the second product of a gate. `at` is the tile's rows and columns, and how many of each the result has."""
    return y


@triton.jit
def _by_column(operands: tl.tuple, index: tl.constexpr, at: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    _, column, _, n = at
    return tl.load(operands[index] + HALF * n + column, mask=column < n).to(tl.float32)


@triton.jit
def _by_element(operands: tl.tuple, index: tl.constexpr, at: tl.tuple) -> tl.tensor:
    row, column, m, n = at
    return tl.load(operands[index] + row * n + column, mask=(row < m) & (column < n)).to(tl.float32)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    # exp(x) - 1 cancels near zero. Under 0.35 the series' first missing term is below 2^-25 of the result.
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    return tl.where(tl.abs(x) < 0.35, x + x * x * (1 / 2 + x * (1 / 6 + x * series)), tl.exp(x) - 1)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Of 1 or more, to within 3e-7. It takes two instructions, where `/` takes seven to be right for any size."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _aten_clone(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _aten_add(x: tl.tensor, other: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return x + other * alpha


@triton.jit
def _aten_sub(x: tl.tensor, other: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return x - other * alpha


@triton.jit
def _aten_rsub(x: tl.tensor, other: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    return other - x * alpha


@triton.jit
def _aten_mul(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return x * other


@triton.jit
def _aten_div(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return x / other


@triton.jit
def _aten_neg(x: tl.tensor) -> tl.tensor:
    return x * -1.0


@triton.jit
def _aten_abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def _aten_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _aten_maximum(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(x, other, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _aten_minimum(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.minimum(x, other, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _aten_clamp(x: tl.tensor, min: tl.tensor, max: tl.tensor) -> tl.tensor:
    if min is not None:
        x = _aten_maximum(x, min)
    if max is not None:
        x = _aten_minimum(x, max)
    return x


@triton.jit
def _aten_clamp_min(x: tl.tensor, min: tl.tensor) -> tl.tensor:
    return _aten_maximum(x, min)


@triton.jit
def _aten_clamp_max(x: tl.tensor, max: tl.tensor) -> tl.tensor:
    return _aten_minimum(x, max)


@triton.jit
def _aten_hardtanh(x: tl.tensor, min_val: tl.constexpr, max_val: tl.constexpr) -> tl.tensor:
    return _aten_clamp(x, min_val, max_val)


@triton.jit
def _aten_relu(x: tl.tensor) -> tl.tensor:
    return _aten_maximum(x, 0.0)


@triton.jit
def _aten_leaky_relu(x: tl.tensor, negative_slope: tl.constexpr) -> tl.tensor:
    return tl.where(x > 0, x, x * negative_slope)


@triton.jit
def _aten_prelu_kernel(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * weight)


@triton.jit
def _aten_elu(x: tl.tensor, alpha: tl.constexpr, scale: tl.constexpr, input_scale: tl.constexpr) -> tl.tensor:
    return tl.where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


@triton.jit
def _aten_hardsigmoid(x: tl.tensor) -> tl.tensor:
    return _aten_clamp(x + 3, 0.0, 6.0) * (1 / 6)


@triton.jit
def _aten_hardswish(x: tl.tensor) -> tl.tensor:
    return x * _aten_hardsigmoid(x)


@triton.jit
def _aten_sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp2(x * -1.4426950408889634))  # `tl.exp` would spend three more on denormals


@triton.jit
def _aten_silu(x: tl.tensor) -> tl.tensor:
    return x * _aten_sigmoid(x)


@triton.jit
def _aten_tanh(x: tl.tensor) -> tl.tensor:
    # The sigmoid's form cancels near zero. Under 0.55 a fit takes its place, which is off by under 4e-8 of the result.
    a, q = tl.abs(x), x * x
    fit = a + a * q * (-0.333329466 + q * (0.13320725 + q * (-0.0526718097 + q * 0.016437574)))
    size = tl.where(a < 0.55, fit, 1 - 2 * _reciprocal(1 + tl.exp2(a * 2.8853900817779268)))
    sign = x.to(tl.int32, bitcast=True) & -0x80000000
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _aten_softplus(x: tl.tensor, beta: tl.constexpr, threshold: tl.constexpr) -> tl.tensor:
    # log(1 + u) for u <= 1 as 2 atanh(u / (2 + u)), which keeps its accuracy for small u.
    u = tl.exp(-tl.abs(x * beta))
    z = u / (2 + u)
    q = z * z
    log = 2 * z * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11 + q * (1 / 13)))))))
    return tl.where(x * beta > threshold, x, (_aten_relu(x * beta) + log) / beta)


@triton.jit
def _tanh_of_softplus(x: tl.tensor) -> tl.tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). It is 1 in fp32 from x = 20, where n is still finite.
    e = tl.exp2(_aten_minimum(x, 20.0) * 1.4426950408889634)
    n = e * (e + 2)
    return n * _reciprocal(n + 2)


@triton.jit
def _aten_mish(x: tl.tensor) -> tl.tensor:
    return x * _tanh_of_softplus(x)


@triton.jit
def _aten_gelu(x: tl.tensor, approximate: tl.constexpr) -> tl.tensor:
    if approximate == "tanh":
        y = x * _aten_sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 sqrt(2 / pi)
    else:
        # A fit of log2 of the normal tail, in half of erf's instructions, during which tensor cores idle. The tail
        # is off by under 5e-8, and by under 5e-4 of itself up to 6. From there the fit goes on falling.
        a = tl.abs(x)
        high = -3.68287874e-4 + a * (-8.47660049e-5 + a * (1.7418015e-5 + a * -9.97181814e-7))
        tail = tl.exp2(a * (-1.15110922 + a * (-0.459162563 + a * (-0.052663587 + a * (7.33949477e-3 + a * high)))) - 1)
        y = x * tl.where(x > 0, 1 - tail, tail)
    return y


@triton.jit
def _tile_pow(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    """For an exponent of 2 or 3."""
    return x * x if exponent == 2 else x * x * x


@triton.jit
def _aten_batch_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,
    eps: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scale = tl.rsqrt(running_var + eps)
    if weight is not None:
        scale = scale * weight + weight * 0.0  # ATen scales the mean apart, so an infinite weight gives NaN
    x = (x - running_mean) * scale
    if bias is not None:
        x += bias
    return x


@triton.jit
def _score_steps(y: tl.tensor, entries: tl.tuple, distance: tl.tensor) -> tl.tensor:
    """The parameters of a function of attention's scores. `distance` is how far each key lies right of its query."""
    return y


@triton.jit
def _score_masked_fill(x: tl.tensor, mask: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(mask != 0, value, x)


@triton.jit
def _score_where(condition: tl.tensor, x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, x, other)


@triton.jit
def _score_tril(x: tl.tensor, diagonal: tl.constexpr, distance: tl.tensor) -> tl.tensor:
    return tl.where(distance <= diagonal, x, 0.0)


@triton.jit
def _score_triu(x: tl.tensor, diagonal: tl.constexpr, distance: tl.tensor) -> tl.tensor:
    return tl.where(distance >= diagonal, x, 0.0)


@triton.jit
def _score_gt(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (x > other).to(tl.float32)


@triton.jit
def _score_lt(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (x < other).to(tl.float32)


@triton.jit
def _score_ge(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (x >= other).to(tl.float32)


@triton.jit
def _score_le(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (x <= other).to(tl.float32)
