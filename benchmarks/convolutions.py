"""Time each arithmetic of the implicit-GEMM convolution beside eager cuDNN, and check it against float64.

Run as `python -m benchmarks.convolutions [LAYER ...]`. Errors are shares of the largest true output. `offset` is the
largest error with 100 added to the input.
"""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, get_args
from unittest import mock

import torch
import torch.nn.functional as F
import triton.testing
from triton.runtime.autotuner import Autotuner

from kernelopt.kernels.implicit_gemm import Arithmetic, convolution
from kernelopt.measure.tf32 import rounds_to_tf32


class Layer(NamedTuple):
    x: tuple[int, ...]
    filters: tuple[int, ...]
    padding: int = 0
    stride: int = 1
    transposed: bool = False
    reduction: str = "sum"
    window: tuple[int, ...] = ()

    @property
    def geometry(self) -> dict[str, Any]:
        each = {"stride": self.stride, "padding": self.padding, "dilation": 1, "output_padding": 0}
        lists = {name: [value] * (len(self.x) - 2) for name, value in each.items()}
        return lists | {"transposed": self.transposed, "groups": 1}

    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(0)
        return torch.randn(self.x, device="cuda"), torch.randn(self.filters, device="cuda") * 0.1

    def stock(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = torch.convolution(x, weight, None, **self.geometry)
        if self.reduction == "min":
            return y.amin(2, keepdim=True)
        return (F.max_pool2d if y.ndim == 4 else F.max_pool3d)(y, self.window) if self.window else y

    def ours(self, x: torch.Tensor, weight: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
        pool: dict[str, Any] = {"reduction": self.reduction, "window": self.window}
        return convolution(x, weight, **self.geometry, **pool, arithmetic=arithmetic)


# Named after the KernelBench problems that have them.
LAYERS = {
    "2/27": Layer((1024, 3, 16, 32, 32), (16, 3, 4, 4, 4)),
    "1/54": Layer((16, 3, 64, 64, 64), (64, 3, 3, 3, 3)),
    "2/24": Layer((128, 3, 24, 32, 32), (24, 3, 3, 3, 3), reduction="min", window=(22, 1, 1)),
    "2/48": Layer((128, 3, 16, 64, 64), (16, 3, 3, 3, 3)),
    "2/58": Layer((128, 3, 16, 32, 32), (3, 16, 3, 3, 3), 1, 2, True),
    "2/96": Layer((128, 3, 16, 32, 32), (3, 16, 3, 3, 3), 1, 2, True, "max", (2, 2, 2)),
    "3/4a": Layer((4096, 1, 32, 32), (6, 1, 5, 5), reduction="max", window=(2, 2)),
    "3/4b": Layer((4096, 6, 14, 14), (16, 6, 5, 5), reduction="max", window=(2, 2)),
    "3x3": Layer((32, 64, 128, 128), (64, 64, 3, 3), padding=1),
}
# Run only when named, since they take as long as all the others.
TRANSPOSED = {
    "1/68": Layer((16, 32, 64, 64, 64), (32, 64, 3, 5, 5), transposed=True),
    "2/78": Layer((16, 32, 32, 32, 32), (32, 64, 5, 5, 5), 2, 2, True, "max", (2, 2, 2)),
}


def fill_cache(layer: Layer, arithmetic: Arithmetic) -> None:
    """Compiles every configuration into Triton's cache on disk."""
    layer.ours(*layer.operands(), arithmetic)
    torch.cuda.synchronize()


def median_ms(call: Callable[[], object]) -> float:
    """As a CUDA graph, since the smaller layers would wait for the host."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return triton.testing.do_bench(graph.replay, return_mode="median")


def tuned(call: Callable[[], object]) -> str:
    with mock.patch.object(Autotuner, "run", autospec=True, side_effect=Autotuner.run) as run:
        call()
    best = run.call_args.args[0].best_config
    return f"{best.kwargs['BLOCK']} rows, {best.num_warps} warps, {best.num_stages} stages, maxnreg {best.maxnreg}"


def report(name: str, layer: Layer) -> None:
    x, weight = layer.operands()
    offset, checked = x + 100, max(len(x) // 128, 1)
    truths = [layer.stock(each[:checked].cpu().double(), weight.cpu().double()) for each in (x, offset)]

    def row(label: str, run: Callable[..., torch.Tensor], note: str) -> None:
        plain, shifted = (
            (run(each, weight)[:checked].cpu() - truth).abs() / truth.abs().max()
            for each, truth in zip((x, offset), truths, strict=True)
        )
        ms = median_ms(functools.partial(run, x, weight))
        errors = f"{plain.max():8.1e} {plain.square().mean().sqrt():8.1e} {shifted.max():8.1e}"
        print(f"{name:5} {label:10} {ms:8.3f} {errors}  {note}", flush=True)

    row("cuDNN", layer.stock, "used TF32" if rounds_to_tf32(x.clone(), weight, **layer.geometry) else "used fp32")
    for arithmetic in get_args(Arithmetic):
        run = functools.partial(layer.ours, arithmetic=arithmetic)
        try:
            row(arithmetic, run, tuned(functools.partial(run, x, weight)))
        except Exception as error:  # no tile may fit this GPU
            print(f"{name:5} {arithmetic:10} failed: {error!r}", flush=True)


def main() -> None:
    layers = {name: (LAYERS | TRANSPOSED)[name] for name in sys.argv[1:]} or LAYERS
    # Triton's autotuner calls this too, and would spend 125 ms on each configuration.
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=3, rep=20)
    jobs = [(layer, arithmetic) for arithmetic in reversed(get_args(Arithmetic)) for layer in layers.values()]
    # Forked before this process touches CUDA. A job that fails does so again below, where it is reported.
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), multiprocessing.get_context("fork")) as pool:
        for job in jobs:
            pool.submit(fill_cache, *job)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}, normal data")
    print(f"{'':16} {'ms':>8} {'largest':>8} {'RMS':>8} {'offset':>8}")
    for name, layer in layers.items():
        report(name, layer)


if __name__ == "__main__":
    main()
