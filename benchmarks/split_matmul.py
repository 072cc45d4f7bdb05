"""Time the two-term fp16 matmul against cuBLAS fp32, for several tile settings.

Run as `python -m benchmarks.split_matmul`. `rho` is the max error against float64 over cuBLAS's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton.testing import do_bench

from kernelopt.kernels.split_matmul import matmul
from kernelopt.kernels.split_terms import _split
from kernelopt.kernels.streamed_matmul import streamed_matmul

M, K, N = 1024, 8192, 8192

# Changes from the defaults.
SETTINGS: list[dict[str, Any]] = [
    {},
    {"tma": True},
    {"tma": True, "group_m": 4},
    {"tma": True, "block_k": 32, "num_stages": 6},
    {"tma": True, "block_m": 64, "num_warps": 4, "num_stages": 2, "group_m": 16},
    {"tma": True, "block_m": 64, "num_warps": 4, "block_k": 32, "num_stages": 4, "group_m": 16},
    {"tma": True, "block_m": 64, "num_warps": 4, "num_stages": 4, "group_m": 16},
    {"block_k": 32, "num_stages": 5},
]


STREAMED_SETTINGS: list[dict[str, Any]] = [
    {},
    {"block_k": 32, "num_stages": 5},
    {"block_n": 64, "num_warps": 4, "num_stages": 2},
    {"block_n": 64, "num_warps": 4, "block_k": 32, "num_stages": 4},
]


def median_ms(call: Callable[[], object]) -> float:
    return do_bench(call, warmup=20, rep=100, return_mode="median")


def report(label: str, a: torch.Tensor, b: torch.Tensor, multiply: Callable[..., torch.Tensor]) -> None:
    exact = a.double() @ b.double()
    try:
        rho = (multiply(a, b) - exact).abs().max() / (a @ b - exact).abs().max()
        print(f"{median_ms(partial(multiply, a, b)):7.3f} {rho:6.2f}  {label}", flush=True)
    except Exception as error:  # A setting may not fit this GPU.
        print(f"{'failed':>14}  {label}: {error!r}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    a = torch.randn(M, K, device="cuda")
    weight = torch.randn(N, K, device="cuda")
    print(f"{torch.cuda.get_device_name()}, {M} x {K} x {N}, normal data, transposed weight")
    print(f"{'ms':>7} {'rho':>6}")
    report("cuBLAS fp32", a, weight.T, torch.matmul)
    for settings in SETTINGS:
        report(str(settings or "defaults"), a, weight.T, partial(matmul, **settings))

    report("defaults, contiguous b", a, weight, matmul)
    report("defaults, uniform a", torch.rand_like(a), weight.T, matmul)
    report("defaults, GELU a (lossy rows)", torch.nn.functional.gelu(a.double() * 4).float(), weight.T, matmul)
    outlier, masked = a.clone(), weight.clone()
    outlier[:, 0], masked[:, 0] = 1e20, 0
    report("defaults, every tile on the safe path", outlier, masked.T, matmul)

    for label, lines in (("a", a), ("transposed weight", weight), ("contiguous b", weight.T)):
        print(f"{median_ms(partial(_split, lines[None], 64, (), 'a', 'm')):7.3f} {'':6}  split of {label} alone")

    square = torch.randn(4096, 4096, device="cuda")
    print(f"{median_ms(lambda: (square @ square).triu()):7.3f} {'':6}  triu of 4096^3, cuBLAS fp32")
    for tma in (False, True):
        print(f"{median_ms(partial(matmul, square, square, triu=0, tma=tma)):7.3f} {'':6}  triu of 4096^3, {tma=}")

    wide = torch.randn(512, 65536, device="cuda")
    report("512 x 65536 x 512, cuBLAS fp32", wide, wide.T, torch.matmul)
    for parts in (1, 8, 16):
        report(f"512 x 65536 x 512, split_k={parts}", wide, wide.T, partial(matmul, split_k=parts))

    few, large = torch.randn(128, 16384, device="cuda"), torch.randn(16384, 16384, device="cuda")
    report("128 x 16384 x 16384, cuBLAS fp32", few, large.T, torch.matmul)
    report("128 x 16384 x 16384, split beforehand", few, large.T, partial(matmul, tma=True))
    for settings in STREAMED_SETTINGS:
        report(f"128 x 16384 x 16384, streamed {settings}", few, large.T, partial(streamed_matmul, **settings))


if __name__ == "__main__":
    main()
