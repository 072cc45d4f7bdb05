"""Time the kernels of the fused-layers edit and the patch product beside eager PyTorch, and check them in float64.

Run as `python -m benchmarks.fused_layers [--sweep] [LAYER ...]`. Stock is the convolution or pool alone, or with its
pool, softmax, norm or mean. `--sweep` also times each of `TILES` in place of a product's own. Errors are shares of the
largest output.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import triton.testing

from benchmarks.convolutions import median_ms
from kernelopt.kernels import convolution_tiles, tiled_convolution
from kernelopt.kernels.fused_layers import fused_layers
from kernelopt.kernels.patch_product import patch_product

Tile = tuple[int, int, int, int | None]  # rows, warps, stages, and a limit on registers
TILES: list[Tile] = [
    (64, 4, 4, None), (128, 4, 2, None), (128, 4, 3, None), (128, 8, 3, 128), (128, 8, 5, None), (256, 8, 3, None),
]  # fmt: skip


class Layer(NamedTuple):
    kinds: tuple[str, ...]
    x: tuple[int, ...]
    outputs: int  # 0 for a max pool
    taps: int
    stride: int = 1
    padding: int = 0
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    statistic: str = ""
    exact: bool = False
    transposed: bool = False
    pool: int = 1  # the width of a max pool after the convolution
    softmax: bool = False
    parts: int = 1  # of each tile's depth

    @property
    def groups(self) -> int:
        return self.x[1] if self.kinds == WINDOWS else 1

    def operands(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(0)
        channels = (self.x[1], self.outputs) if self.transposed else (self.outputs, self.x[1] // self.groups)
        filters = (*channels, *[self.taps] * len(self.x[2:]))
        x, weight = (torch.randn(shape, device=device, dtype=self.dtype) for shape in (self.x, filters))
        return self.laid_out(x), weight * 0.1

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else tensor

    def stock(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if not self.outputs:
            return F.max_pool2d(x, self.taps, self.stride, self.padding)
        convolve = getattr(F, f"conv{'_transpose' * self.transposed}{x.ndim - 2}d")
        y = convolve(x, weight, None, self.stride, self.padding, groups=self.groups)
        y = getattr(F, f"max_pool{x.ndim - 2}d")(y, self.pool) if self.pool > 1 else y
        y = y.softmax(1) if self.softmax else y
        return F.instance_norm(y) if self.statistic == "variance" else y.mean((2, 3)) if self.statistic else y

    def axis(self, size: int) -> list[int]:
        if self.transposed:
            outputs = (size - 1) * self.stride - 2 * self.padding + self.taps
            return [size, outputs, self.taps, 1, self.padding, -1, self.stride, self.pool]
        outputs = (size + 2 * self.padding - self.taps) // self.stride + 1
        return [size, outputs, self.taps, self.stride, -self.padding, 1, 1, self.pool]

    def ours(self, kind: str, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if kind == "patches":
            return patch_product(x, weight, channels_last=self.channels_last)
        axes, channels = list(map(self.axis, self.x[2:])), self.outputs or self.x[1]
        sizes = [axis[1] // self.pool for axis in axes]
        layer: dict[str, Any] = {
            "kind": kind, "channels": channels, "x": 0, "transposed": self.transposed, "exact": self.exact,
            "windows": axes, "pooling": "max" * (self.pool > 1), "across": "softmax" * self.softmax,
            "parts": self.parts,
            "statistic": self.statistic, "norm": {"groups": channels, "eps": 1e-5, "own_gains": False},
        }  # fmt: skip
        return fused_layers(
            x, weight, layers=[layer | ({"weight": 1} if self.outputs else {})],
            shape=[channels] if self.statistic == "mean" else [channels, *sizes],
            layout="channels_last" if self.channels_last else "channels_first",
            multiprocessors=torch.cuda.get_device_properties().multi_processor_count if x.is_cuda else 1,
        )  # fmt: skip


BOTH, GATHERED, FOLDED, WINDOWS = ("shifted", "gathered"), ("gathered",), ("folded",), ("windows",)
# Named after the KernelBench problems and library models that have them. Those of level 1 have fewer images.
LAYERS = {
    "1/57": Layer(BOTH, (1, 64, 1024, 1024), 64, 3, padding=2, channels_last=False),
    "1/87": Layer(GATHERED, (1, 64, 1024, 1024), 128, 1, channels_last=False),
    "1/70": Layer(BOTH, (2, 48, 96, 96, 96), 24, 3, channels_last=False, transposed=True),
    "2/5": Layer(BOTH, (32, 64, 256, 256), 64, 4, 2, 1, channels_last=False, transposed=True),
    "2/35": Layer(BOTH, (128, 64, 128, 128), 128, 3, channels_last=False, pool=2),
    "2/47": Layer(BOTH, (16, 32, 32, 64, 64), 64, 3, channels_last=False),
    "2/49": Layer(BOTH, (16, 32, 16, 32, 32), 64, 3, 2, 1, channels_last=False, transposed=True, softmax=True),
    "2/93": Layer(BOTH, (128, 64, 64, 64), 128, 4, 2, channels_last=False, transposed=True),
    "2/19": Layer(BOTH, (32, 64, 256, 256), 64, 3, channels_last=False, transposed=True),
    "2/100": Layer(BOTH, (16, 64, 24, 48, 48), 128, 3, 2, 1, channels_last=False, transposed=True),
    "2/17": Layer(BOTH, (128, 64, 128, 128), 128, 3, channels_last=False, statistic="variance"),
    "2/67": Layer(FOLDED, (128, 8, 256, 256), 64, 3, channels_last=False, statistic="mean"),
    "2/21": Layer(FOLDED, (128, 8, 256, 256), 32, 3, channels_last=False, statistic="variance"),
    "2/87": Layer(FOLDED, (128, 8, 256, 256), 64, 3, channels_last=False),
    "2/82": Layer(FOLDED, (128, 8, 256, 256), 64, 3, channels_last=False, pool=4),
    "2/8": Layer(FOLDED, (128, 8, 16, 64, 64), 16, 3, channels_last=False, pool=2),
    "2/90": Layer(FOLDED, (128, 8, 16, 64, 64), 64, 3, channels_last=False),
    "2/48": Layer(FOLDED, (128, 3, 16, 64, 64), 16, 3, channels_last=False, exact=True),
    "2/27": Layer(FOLDED, (1024, 3, 16, 32, 32), 16, 4, channels_last=False, exact=True),
    "1/54": Layer(FOLDED, (16, 3, 64, 64, 64), 64, 3, channels_last=False, exact=True),
    "3/4": Layer(FOLDED, (4096, 1, 32, 32), 6, 5, channels_last=False, exact=True, pool=2),
    "3/27": Layer(BOTH, (8, 128, 112, 112), 128, 3, padding=1),
    "3/27-exact": Layer(BOTH, (8, 128, 112, 112), 128, 3, padding=1, exact=True),
    "resnet-stem": Layer(FOLDED, (64, 3, 224, 224), 64, 7, 2, 3, torch.bfloat16),
    "resnet-3x3-64": Layer(BOTH, (64, 64, 56, 56), 64, 3, 1, 1, torch.bfloat16),
    "resnet-3x3-256": Layer(BOTH, (64, 256, 14, 14), 256, 3, 1, 1, torch.bfloat16),
    "resnet-3x3-512": Layer(BOTH, (64, 512, 7, 7), 512, 3, 1, 1, torch.bfloat16),
    "resnet-one-image": Layer(BOTH, (1, 512, 7, 7), 512, 3, 1, 1),
    "resnet-one-split": Layer(BOTH, (1, 512, 7, 7), 512, 3, 1, 1, parts=8),
    "resnet-widen": Layer(GATHERED, (64, 64, 56, 56), 256, 1, dtype=torch.bfloat16),
    "resnet-narrow": Layer(GATHERED, (64, 1024, 14, 14), 256, 1, dtype=torch.bfloat16),
    "resnet-pool": Layer(WINDOWS, (64, 64, 112, 112), 0, 3, 2, 1, torch.bfloat16),
    "diffusion": Layer(BOTH, (4, 640, 64, 64), 640, 3, 1, 1, torch.float16),
    "mobilenet-widen": Layer(GATHERED, (64, 16, 112, 112), 96, 1),
    "mobilenet-narrow": Layer(GATHERED, (64, 144, 56, 56), 24, 1),
    "mobilenet-3x3": Layer(WINDOWS, (64, 144, 56, 56), 144, 3, padding=1),
    "convnext-7x7": Layer(WINDOWS, (64, 96, 56, 56), 96, 7, padding=3),
    "convnext-7x7-bf16": Layer(WINDOWS, (64, 384, 14, 14), 384, 7, 1, 3, torch.bfloat16),
    "vit": Layer(("patches",), (64, 3, 224, 224), 768, 16, 16, 0, torch.bfloat16, channels_last=False),
}


def variants(layer: Layer, sweep: bool) -> list[tuple[str, Tile | None]]:
    return [(kind, tile) for kind in layer.kinds for tile in (None, *TILES * (sweep and kind in (*BOTH, *FOLDED)))]


@contextlib.contextmanager
def with_tile(tile: Tile | None) -> Iterator[None]:
    tiled_convolution._layout.cache_clear()
    own = convolution_tiles._candidate_tiles
    with mock.patch.object(
        convolution_tiles, own.__name__, (lambda *_: [convolution_tiles._Tile(*tile)]) if tile else own
    ):
        yield


def fill_cache(layer: Layer, kind: str, tile: Tile | None) -> None:
    """Compiles every configuration into Triton's cache on disk."""
    with with_tile(tile):
        layer.ours(kind, *layer.operands("cuda"))
    torch.cuda.synchronize()


def report(name: str, layer: Layer, sweep: bool) -> None:
    x, weight = layer.operands("cuda")
    truth = layer.stock(x[:1].double(), weight.double())

    def row(label: str, run: Callable[[], torch.Tensor]) -> None:
        error = (run()[:1] - truth).abs().max() / truth.abs().max()
        print(f"{name:18} {label:30} {median_ms(run):8.4f} {error:8.1e}", flush=True)

    row("stock", functools.partial(layer.stock, x, layer.laid_out(weight)))
    for kind, tile in variants(layer, sweep):
        try:
            with with_tile(tile):
                row(f"{kind} {tile or ''}", functools.partial(layer.ours, kind, x, weight))
        except Exception as error:  # a tile may not fit this GPU
            print(f"{name:18} {kind} {tile or ''} failed: {error!r}", flush=True)


def main() -> None:
    sweep = "--sweep" in sys.argv
    layers = {name: LAYERS[name] for name in sys.argv[1:] if name != "--sweep"} or LAYERS
    # Triton's autotuner calls this too, and would spend 125 ms on each configuration.
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=3, rep=20)
    # Forked before this process touches CUDA. A job that fails does so again below, where it is reported.
    with ProcessPoolExecutor(min(12, os.cpu_count() or 1), multiprocessing.get_context("fork")) as pool:
        for layer in layers.values():
            for variant in variants(layer, sweep):
                pool.submit(fill_cache, layer, *variant)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}, normal data")
    print(f"{'':49} {'ms':>8} {'error':>8}")
    for name, layer in layers.items():
        report(name, layer, sweep)


if __name__ == "__main__":
    main()
