"""Convolutions and 2D max pools, each with what its kernel can take in, and concatenations of them.

A convolution takes in its pointwise ops, a residual, a pool, and then one of these: a softmax or a reduction across
the channels, a layer norm of each line, a global average pool, or a group or instance norm and a pool of its result.
Pointwise ops may follow each but the reductions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal, has_fixed_settings, has_fixed_strides
from kernelopt.rules.matching.convolution_site import Convolution
from kernelopt.rules.matching.epilogue import Epilogue, epilogue_of
from kernelopt.rules.matching.own_calls import FLOAT_SIZES
from kernelopt.rules.matching.reductions import ACROSS_CHANNELS, SOFTMAXES, dimensions_of, tiling_pool, with_result
from kernelopt.rules.matching.views import first_result, gain_and_shift, is_reshape

NARROW = 16  # input channels; under it a block of the depth is mostly padding
_MOST_ACROSS = 128  # channels, which one tile must hold
_LINE_CELLS = (8, 16, 32, 64)  # which one tile must hold, for a norm
_MOST_POOLED = 16  # pixels of a window; a tile may have as few as 64, and is reduced in registers
_MOST_FOLDED = 64  # elements of a line of taps, with its pixels padded
_MOST_PHASES = 8  # along one axis; the kernel selects each one's taps in turn
_MOST_WINDOW_TAPS = 31  # along one axis; a thread keeps a line of the filter in registers
_MOST_WINDOW_STRIDE = 2
_LEAST_AREA = 256  # for a statistic, whose tiles each lie in one image
_MOST_SPAN = 2**30  # elements of one image; offsets within it are 32-bit


class Axis(NamedTuple):
    """The arguments of the kernel's `window`."""

    size: int
    outputs: int
    taps: int
    stride: int
    origin: int
    hop: int
    phases: int = 1
    pool: int = 1


@dataclass(frozen=True)
class ImageLayer:
    """A convolution or a max pool, and the ops after it that its kernel computes too."""

    convolution: Convolution | None  # None for a pool
    ops: tuple[Op, ...]  # only the last is read by the rest of the graph
    core: TensorType  # the convolution's or the pool's own result
    windows: list[Axis]  # two or three
    tensors: dict[str, Op]  # by the kernel's names for them
    epilogues: dict[str, Epilogue] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_dense(self) -> bool:
        return self.convolution is not None and not self.convolution.is_depthwise

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.windows)

    @property
    def phases(self) -> int:
        return math.prod(axis.phases for axis in self.windows)

    @property
    def pooled(self) -> int:
        """How many of the convolution's outputs a pool merges into one."""
        return math.prod(axis.pool for axis in self.windows)

    @property
    def is_narrow(self) -> bool:
        return self.tensors["x"].tensor.shape[1] < NARROW

    def folded_pixel(self, terms: int) -> int:
        """The elements of a pixel in folded rows, as the kernel pads them."""
        unit = 4 if self.core.dtype == "float32" and self.windows[-1].stride % 2 == 0 else 8
        return -(-self.tensors["x"].tensor.shape[1] * terms // unit) * unit

    def folded_depth(self, terms: int = 1) -> int:
        """The block of the depth that would hold a line of taps, or 0 where the kernel cannot fold one."""
        line, pixel = self.windows[-1], self.folded_pixel(terms)
        run = (line.taps + bool(line.taps * pixel % 8)) * pixel  # whole loads of 16 bytes
        fits = self.is_narrow and self.phases == line.hop == 1 < line.taps and run <= _MOST_FOLDED
        copied = math.prod(axis.size for axis in self.windows[:-1]) * (line.outputs * line.stride + line.taps) * pixel
        return max(1 << (run - 1).bit_length(), 16) if fits and copied < _MOST_SPAN else 0

    @property
    def fills_blocks(self) -> bool:
        """Whether the tiled kernel's depth is more than mostly padding."""
        return not self.is_narrow or self.folded_depth() > 0

    @property
    def keeps_channels(self) -> bool:
        """Whether the kernel itself stores the result, with a value for each channel."""
        return "statistic" not in self.settings and self.settings.get("across") in (None, *SOFTMAXES.values())


@dataclass(frozen=True)
class Block:
    """One layer, or several that write their channels of a concatenation."""

    layers: tuple[ImageLayer, ...]
    result: Op

    @property
    def ops(self) -> set[str]:
        return {self.result.name, *(op.name for layer in self.layers for op in layer.ops)}


def is_channels_last(tensor: TensorType) -> bool:
    return len(tensor.shape) > 2 and tensor.strides[1] == 1 and tensor.shape[1] > 1


def blocks(graph: Graph, convolutions: Sequence[Convolution]) -> list[Block]:
    """They share no op."""
    layers, taken = {}, set[str]()
    for layer in (*filter(None, map(_convolution, convolutions)), *_pools(graph)):
        if layer.is_dense:
            layer = _with_pool(graph, _with_residual(graph, layer, taken))
            layer = _across_channels(graph, layer) or _with_line_norm(graph, layer) or _with_statistic(graph, layer)
        elif layer.ops[0].name in taken:
            continue
        taken |= {op.name for op in layer.ops}
        layers[layer.ops[-1].name] = layer
    found = []
    for op in graph.of_kind("cat"):
        parts = [layers.get(name) for name in op.operands]
        fit = [part for part in parts if part and part.keeps_channels and graph.sole_user(part.ops[-1])]
        is_whole = len(fit) == len(parts) == len(set(op.operands)) and op.type and _is_usable(graph, op)
        if is_whole and op.args["dim"] % len(op.tensor.shape) == 1 and len({part.core.dtype for part in fit}) == 1:
            found.append(Block(tuple(map(layers.pop, op.operands)), op))
    return found + [Block((layer,), layer.ops[-1]) for layer in layers.values()]


def _is_usable(graph: Graph, op: Op) -> bool:
    """Only the batch may vary: the kernels are fast because their offsets are constants."""
    tensor = op.tensor
    span = sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.strides[1:], strict=True))
    is_fixed = not varies(*tensor.shape[1:]) and has_fixed_strides(graph, op)
    return len(tensor.shape) in (3, 4, 5) and is_fixed and span < _MOST_SPAN and tensor.numel > 0


def _windows(x: TensorType, out: TensorType, *settings: Sequence[int]) -> list[Axis]:
    axes = [Axis(*axis) for axis in zip(x.shape[2:], out.shape[2:], *settings, strict=True)]
    return axes if axes[1:] else [Axis(1, 1, 1, 1, 0, 1), *axes]


def _fits_in_registers(layer: ImageLayer) -> bool:
    return len(layer.windows) == 2 and all(
        axis.taps <= _MOST_WINDOW_TAPS and axis.stride <= _MOST_WINDOW_STRIDE and axis.hop == 1
        for axis in layer.windows
    )


def _convolution(found: Convolution) -> ImageLayer | None:
    x, out = found.x.tensor, found.op.tensor
    if not (_is_usable(found.graph, found.x) and _is_usable(found.graph, found.op)):
        return None
    stride, padding, dilation = map(found.setting, ("stride", "padding", "dilation"))
    if found.op.args["transposed"]:
        geometry = [[1] * len(stride), padding, [-each for each in dilation], stride]
    else:
        geometry = [stride, [-each for each in padding], dilation]
    windows = _windows(x, out, found.weight.tensor.shape[2:], *geometry)
    tensors = {"x": found.x, "weight": found.weight} | ({"bias": found.bias} if found.bias else {})
    layer = ImageLayer(found, found.epilogue.ops, out, windows, tensors, {"epilogue": found.epilogue})
    if found.is_depthwise:
        return layer if out.shape[1] == x.shape[1] and _fits_in_registers(layer) else None
    is_plain = found.op.args["groups"] == 1 and all(axis.phases <= _MOST_PHASES for axis in windows)
    return layer if is_plain and found.weight.tensor.numel < _MOST_SPAN // 32 else None


def _pools(graph: Graph) -> Iterator[ImageLayer]:
    for op in graph.of_kind("max_pool2d_with_indices"):
        x, values = graph.operand(op, "self"), first_result(graph, op)
        if not (x and x.type and values and values.type and has_fixed_settings(op) and _is_usable(graph, x)):
            continue
        if x.type.device == "cuda" and x.type.dtype in FLOAT_SIZES and len(x.type.shape) == 4:
            given = (
                op.args[name] or op.args["kernel_size"] for name in ("kernel_size", "stride", "padding", "dilation")
            )
            taps, stride, padding, hop = ((list(each) * 2)[:2] for each in given)
            windows = _windows(x.type, values.type, taps, stride, [-each for each in padding], hop)
            if _fits_in_registers(layer := ImageLayer(None, (op, values), values.type, windows, {"x": x})):
                yield layer


def _with_residual(graph: Graph, layer: ImageLayer, taken: set[str]) -> ImageLayer:
    """It has the batch and the rank of the result, and may be broadcast along anything else."""
    own, add = layer.ops[-1], graph.sole_user(layer.ops[-1])
    if not (add and add.kind == "add" and add.args.get("alpha") == 1 and add.name not in taken):
        return layer
    other = next((graph.by_name[name] for name in add.operands if name != own.name), None)
    if not (other and other.type and add.type and always_equal(add.type.shape, layer.core.shape)):
        return layer
    like, core = other.type, layer.core
    if (len(like.shape), like.dtype, like.device) != (len(core.shape), core.dtype, core.device):
        return layer
    if not (always_equal(like.shape[:1], core.shape[:1]) and _is_usable(graph, other)):
        return layer
    last = epilogue_of(graph, add, channel_dim=1)
    if not taken.isdisjoint(op.name for op in last.ops):
        return layer
    tensors, epilogues = layer.tensors | {"residual": other}, layer.epilogues | {"last": last}
    return replace(layer, ops=(*layer.ops, *last.ops), tensors=tensors, epilogues=epilogues)


def _pool_after(graph: Graph, layer: ImageLayer) -> tuple[str, list[int], tuple[Op, ...], Epilogue] | None:
    """The kind and the window of a small pool that tiles the layer's result, its ops, and the epilogue among them."""
    op = graph.sole_user(layer.ops[-1])
    pool, ops = op and tiling_pool(op, layer.ops[-1].tensor.shape[2:]), with_result(graph, op) if op else ()
    if not (pool and ops) or math.prod(pool[1]) > _MOST_POOLED:
        return None
    after = epilogue_of(graph, ops[-1], channel_dim=1)
    return *pool, (*ops[:-1], *after.ops), after


def _with_pool(graph: Graph, layer: ImageLayer) -> ImageLayer:
    """A window's pixels must share a tile, whose sides are powers of two, and which has one phase."""
    if not layer.fills_blocks or layer.phases > 1 or not (pool := _pool_after(graph, layer)):
        return layer
    pooling, window, ops, after = pool
    if math.prod(window).bit_count() > 1:
        return layer
    return replace(
        layer,
        ops=(*layer.ops, *ops),
        windows=[axis._replace(pool=width) for axis, width in zip(layer.windows, window, strict=True)],
        epilogues=layer.epilogues | {"pooled": after},
        settings={"pooling": pooling},
    )


def _across_channels(graph: Graph, layer: ImageLayer) -> ImageLayer | None:
    op, shape = graph.sole_user(layer.ops[-1]), layer.core.shape
    if not (op and op.kind in ACROSS_CHANNELS and dimensions_of(op, len(shape)) == {1}):
        return None
    if not layer.fills_blocks or shape[1] > _MOST_ACROSS or not (ops := with_result(graph, op)):
        return None
    settings = layer.settings | {"across": ACROSS_CHANNELS[op.kind]}
    if op.kind not in SOFTMAXES:
        return replace(layer, ops=(*layer.ops, *ops), settings=settings)
    after = epilogue_of(graph, op, channel_dim=1)
    epilogues = layer.epilogues | {"normalized": after}
    return replace(layer, ops=(*layer.ops, *after.ops), epilogues=epilogues, settings=settings)


def _with_line_norm(graph: Graph, layer: ImageLayer) -> ImageLayer | None:
    first, line = graph.sole_user(layer.ops[-1]), layer.windows[-1]
    copy, op = _after_copy(graph, first) if first else ([], None)
    if not (op and op.kind == "native_layer_norm" and graph.operand(op, "input") in (layer.ops[-1], *copy)):
        return None
    fits = layer.fills_blocks and layer.pooled == 1 and line.phases <= 2 and line.outputs / line.phases in _LINE_CELLS
    if not (fits and len(op.args["normalized_shape"]) == 1 and (values := first_result(graph, op))):
        return None
    return _normed(graph, layer, [*copy, op], op, values, {"line_eps": op.args["eps"]})


def _normed(
    graph: Graph, layer: ImageLayer, ops: Sequence[Op], norm: Op, values: Op, settings: dict[str, Any]
) -> ImageLayer:
    after = epilogue_of(graph, values, channel_dim=1)
    return replace(
        layer,
        ops=(*layer.ops, *ops, *after.ops),
        tensors=layer.tensors | gain_and_shift(graph, norm),
        epilogues=layer.epilogues | {"normalized": after},
        settings=layer.settings | settings,
    )


def _with_statistic(graph: Graph, layer: ImageLayer) -> ImageLayer:
    op, like = graph.sole_user(layer.ops[-1]), layer.ops[-1].tensor
    if not op or math.prod(like.shape[2:]) < _LEAST_AREA:
        return layer
    if op.kind == "mean" and dimensions_of(op, len(like.shape)) == set(range(2, len(like.shape))):
        return replace(layer, ops=(*layer.ops, op), settings=layer.settings | {"statistic": "mean"})
    if not (ops := _group_norm(graph, op, layer.ops[-1]) or _instance_norm(graph, op, like)):
        return layer
    norm = next(each for each in ops if "norm" in each.kind)
    eps, groups = norm.args.get("eps", norm.args.get("epsilon")), norm.args.get("group")
    own = {"groups": groups or like.shape[1], "eps": eps, "own_gains": not groups}
    layer = _normed(graph, layer, ops[:-1], norm, ops[-1], {"statistic": "variance", "norm": own})
    return _with_pooled_norm(graph, layer)


def _with_pooled_norm(graph: Graph, layer: ImageLayer) -> ImageLayer:
    if not (pool := _pool_after(graph, layer)):
        return layer
    pooling, window, ops, after = pool
    return replace(
        layer,
        ops=(*layer.ops, *ops),
        epilogues=layer.epilogues | {"pooled_norm": after},
        settings=layer.settings | {"norm": layer.settings["norm"] | {"pooling": pooling, "window": window}},
    )


def _after_copy(graph: Graph, op: Op) -> tuple[list[Op], Op | None]:
    """A norm copies channels-last data first."""
    return ([op], graph.sole_user(op)) if op.kind == "clone" else ([], op)


def _group_norm(graph: Graph, first: Op, source: Op) -> list[Op]:
    copy, op = _after_copy(graph, first)
    if not (op and op.kind == "native_group_norm" and graph.operand(op, "input") in (source, *copy)):
        return []
    values = first_result(graph, op)
    return [*copy, op, values] if values and op.args["C"] == source.tensor.shape[1] else []


def _instance_norm(graph: Graph, first: Op, like: TensorType) -> list[Op]:
    """ATen spells it as a batch norm in training, of one image that has the channels of all."""
    copy, merged = _after_copy(graph, first)
    if not (merged and is_reshape(graph, merged) and merged.tensor.shape[0] == 1):
        return []
    norm = graph.sole_user(merged)
    if not (norm and "batch_norm" in norm.kind and norm.args.get("training") and not norm.args.get("running_mean")):
        return []
    values = first_result(graph, norm)
    parted = values and graph.sole_user(values)
    if not (values and parted and is_reshape(graph, parted) and merged.tensor.shape[2:] == like.shape[2:]):
        return []
    return [*copy, merged, norm, values, parted] if always_equal(parted.tensor.shape, like.shape) else []
