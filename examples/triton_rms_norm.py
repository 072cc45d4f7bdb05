"""RMS norm in Triton, with launch settings that nobody has tuned."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def rms_norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * width
    squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, mask=columns < width, other=0.0)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, mask=columns < width)
        gains = tl.load(weight + columns, mask=columns < width)
        tl.store(out + row + columns, values * scale * gains, mask=columns < width)


def run(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    rms_norm_kernel[(len(x),)](x, weight, out, x.shape[1], 1e-6, BLOCK=BLOCK)
    return out


def reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(4096, 6144), torch.rand(6144)]


if __name__ == "__main__":
    inputs = [tensor.cuda() for tensor in get_inputs()]
    torch.testing.assert_close(run(*inputs), reference(*inputs))
    print("run() agrees with reference()")
