"""The entry of the fused-layers edit: it allocates one result, and has each layer write its channels of it.

Layers are plain data. They name a tensor by its place among the inputs, and an epilogue by the name under which it
was appended to this file.

Artifacts get this file whole, after those that it imports from.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kernelopt.kernels.channel_windows import channel_windows
from kernelopt.kernels.implicit_gemm import _unchanged, convolution
from kernelopt.kernels.tile_moments import average, normalize
from kernelopt.kernels.tiled_convolution import tiled_convolution, window

Layer = dict[str, Any]


def fused_layers(
    *tensors: torch.Tensor, layers: list[Layer], shape: list[int], layout: str, multiprocessors: int,
    typical: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """Several layers are a concatenation along the channels. `shape` is the result's, without the batch.

    The result is channels-first unless `layout` is "channels_last". With a `typical` batch, any batch is served.
    """
    x = tensors[layers[0]["x"]]
    if layout == "channels_last":
        result = x.new_empty((x.shape[0], *shape[1:], shape[0])).movedim(-1, 1)
    else:
        result = x.new_empty((x.shape[0], *shape))
    first = 0
    with torch.cuda.device_of(x):
        for layer in layers:
            _run(layer, tensors, result.narrow(1, first, layer["channels"]), multiprocessors, typical)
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

    def steps(name: str) -> dict[str, Any]:
        function, *places = layer.get(name, [None])
        operands = tuple(tensors[place].contiguous() for place in places)
        return {"epilogue": globals()[function] if function else _unchanged, "operands": operands or (x,)}

    x, weight, bias, kind = _in_2d(given("x")), _in_2d(given("weight")), vector("bias"), layer["kind"]
    if kind == "narrow":
        batch = [typical, *[None] * (out.ndim - 1)] if typical else []
        convolution(given("x"), given("weight"), bias, **layer["settings"], **steps("epilogue"), typical=batch, out=out)
        return
    windows = window(*layer["windows"][0]), window(*layer["windows"][1])
    if kind == "windows":
        channel_windows(x, weight, bias, _in_2d(out), windows, **steps("epilogue"))
        return
    last, statistic = steps("last"), layer.get("statistic", "")
    moments, counts = tiled_convolution(
        x, weight.transpose(0, 1) if layer["transposed"] else weight, bias,
        None if statistic == "mean" else _in_2d(out), windows, **steps("epilogue"),
        residual=_in_2d(given("residual")), last=last["epilogue"], last_operands=last["operands"],
        exact=layer["exact"], shifted=kind == "shifted", statistic=statistic, multiprocessors=multiprocessors,
        typical=typical,
    )  # fmt: skip
    if statistic == "mean":
        average(moments, out, windows[0].outputs * windows[1].outputs)
    elif statistic:
        normalize(_in_2d(out), moments, counts, vector("gain"), vector("shift"), **layer["norm"], **steps("normalized"))
