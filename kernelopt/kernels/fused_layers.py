"""The entry of the fused-layers edit: it allocates one result, and has each layer write its channels of it.

Layers are plain data. They name a tensor by its place among the inputs, and an epilogue by the name under which it
was appended to this file.

Artifacts get this file whole, after those that it imports from.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelopt.kernels.channel_windows import channel_windows
from kernelopt.kernels.convolution_tiles import window
from kernelopt.kernels.implicit_gemm import _new_images, _unchanged, convolution
from kernelopt.kernels.tile_moments import average, normalize
from kernelopt.kernels.tiled_convolution import Steps, tiled_convolution

Layer = dict[str, Any]


def fused_layers(
    *tensors: torch.Tensor, layers: list[Layer], shape: list[int], layout: str, multiprocessors: int,
    typical: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """Several layers are a concatenation along the channels. `shape` is the result's, without the batch.

    The result is channels-first unless `layout` is "channels_last". With a `typical` batch, any batch is served.
    """
    x = tensors[layers[0]["x"]]
    result, first = _new_images(x, shape, layout == "channels_last"), 0
    with torch.cuda.device_of(x):
        for layer in layers:
            own = result.narrow(1, first, layer["channels"]) if layers[1:] else result
            _run(layer, tensors, own, multiprocessors, typical)
            first += layer["channels"]
    return result


def _in_2d(tensor: Any) -> Any:
    return tensor.unsqueeze(2) if tensor is not None and tensor.ndim == 3 else tensor


def _run(
    layer: Layer, tensors: Sequence[torch.Tensor], out: torch.Tensor, multiprocessors: int, typical: int | None
) -> None:
    def given(name: str) -> Any:
        return tensors[layer[name]] if name in layer else None

    def vector(name: str) -> Any:
        return tensors[layer[name]].contiguous() if name in layer else None

    def steps(name: str) -> Steps:
        function, *places = layer.get(name, [None])
        operands = tuple(tensors[place].contiguous() for place in places)
        return globals()[function] if function else _unchanged, operands or (x,)

    x, weight, bias, kind = _in_2d(given("x")), _in_2d(given("weight")), vector("bias"), layer["kind"]
    if kind == "narrow":
        (epilogue, operands), batch = steps("epilogue"), [typical, *[None] * (out.ndim - 1)] if typical else []
        settings = layer["settings"] | {"epilogue": epilogue, "operands": operands, "typical": batch}
        convolution(given("x"), given("weight"), bias, **settings, out=out)
        return
    windows = tuple(window(*axis) for axis in layer["windows"])
    if kind == "windows":
        channel_windows(x, weight, bias, _in_2d(out), windows, *steps("epilogue"))
        return
    reductions = {name: layer.get(name, "") for name in ("pooling", "across", "statistic")}
    if reductions["across"] and out.ndim < given("x").ndim:
        out = out.unsqueeze(1)
    values = out
    if "pooling" in layer.get("norm", ()):  # whole pixels are the fastest to store, and to read again
        values = _new_images(x, [out.shape[1], *(axis.outputs // axis.pool for axis in windows)], channels_last=True)
    moments, counts = tiled_convolution(
        x, weight.transpose(0, 1) if layer["transposed"] else weight, bias,
        None if reductions["statistic"] == "mean" else _in_2d(values), windows,
        {name: steps(name) for name in ("epilogue", "last", "pooled")}
        | {"normalized": steps("" if reductions["statistic"] else "normalized")},
        residual=_in_2d(given("residual")), exact=layer["exact"], kind=kind, **reductions,
        parts=layer.get("parts", 1), multiprocessors=multiprocessors, typical=typical,
        line_norm=(vector("gain"), vector("shift"), layer["line_eps"]) if "line_eps" in layer else (None, None, None),
    )  # fmt: skip
    if reductions["statistic"] == "mean":
        average(moments, out, math.prod(axis.outputs // axis.pool for axis in windows))
    elif reductions["statistic"]:
        affine, later = (vector("gain"), vector("shift")), (steps("normalized"), steps("pooled_norm"))
        normalize(values, out, moments, counts, *affine, *later, **layer["norm"])
