"""A layer and the ops after it that only rearrange, scale, shift or average its result, collected into one form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.affine_steps import Step, arithmetic_steps, batch_norm_steps, factor
from kernelopt.rules.matching.arrangement import Arrangement, Axis, in_order
from kernelopt.rules.matching.layers import Layer
from kernelopt.rules.matching.views import first_result, is_rearrangement, slot

Window = tuple[int, int]  # a pool's size and stride
NO_WINDOW = (1, 1)


@dataclass(frozen=True)
class Chain:
    """The captured `ops` whose last gives `mean(scale * layer + shift)`, laid out as `arrangement`.

    `steps` build the scale and the shift, which hold one number, or one for each channel. A sum is a mean and a
    factor. A pool whose windows tile a dimension is a mean over a part of it. Only the last op has outside readers.
    """

    graph: Graph = field(repr=False)
    layer: Layer
    ops: tuple[Op, ...]
    arrangement: Arrangement
    sizes: tuple[int, ...]  # the layer's shape after `sliding`, which axes refer to
    steps: tuple[Step, ...] = ()
    sliding: dict[int, Window] = field(default_factory=dict)  # by dimension: pools that overlap or leave places out
    averaged: tuple[Axis, ...] = ()
    previous: "Chain | None" = field(default=None, repr=False)

    @property
    def result(self) -> Op:
        return self.ops[-1]

    @property
    def is_reduced(self) -> bool:
        return bool(self.averaged or self.sliding)

    @property
    def whole_dims(self) -> list[int] | None:
        """The reduction as a mean over whole dimensions of the layer, or None where it is not one."""
        whole = not self.sliding and all(axis.size == self.sizes[axis.dim] for axis in self.averaged)
        return [axis.dim for axis in self.averaged] if whole else None

    @property
    def windows(self) -> list[Window] | None:
        """The reduction as one pool, with a window for each dimension of the layer, or None where it is not one."""
        windows = [self.sliding.get(dim, NO_WINDOW) for dim in range(len(self.sizes))]
        for dim, count, step in self.averaged:
            size, stride = windows[dim]
            if step != 1 or size != stride:
                return None
            windows[dim] = (size * count, stride * count)
        return windows

    @property
    def reduced_sizes(self) -> list[int]:
        """What the reduction leaves of each dimension of the layer."""
        axes = self.arrangement.axes
        return [math.prod(axis.size for axis in axes if axis.dim == dim) for dim in range(len(self.sizes))]

    @property
    def is_channel_pool(self) -> bool:
        """Whether the reduction is a pool along the channels alone, and no plain mean over them."""
        pooled = [dim for dim, window in enumerate(self.windows or ()) if window != NO_WINDOW]
        return pooled == [self.layer.channel_dim] and self.whole_dims is None

    def prefixes(self) -> Iterator["Chain"]:
        """The chain as it stood after each op, the longest first."""
        chain: Chain | None = self
        while chain:
            yield chain
            chain = chain.previous

    def stages(self) -> Iterator["Chain"]:
        """The prefixes that are worth replacing, the longest first: those that do not end in a view."""
        return (chain for chain in self.prefixes() if not is_rearrangement(self.graph, chain.result))

    def site(self, **constants: Any) -> Site:
        """Its replacement takes x, the weight and the steps' operands, with `steps`, `geometry` and `view`."""
        inputs = [self.layer.x.name, self.layer.weight.name]
        steps = [[step.kind, step.operand and slot(inputs, step.operand), step.number] for step in self.steps]
        constants |= {"steps": steps, "geometry": self.layer.geometry, "view": self.arrangement.constants}
        names = tuple(op.name for op in self.ops)
        return Site(self.graph.fingerprint, names, tuple(inputs), names[-1:], constants)


def chain_from(graph: Graph, layer: Layer) -> Chain | None:
    """The longest chain, or None where the layer's own bias varies along more than its channels."""
    bare = Chain(graph, layer, layer.repeats, layer.arrangement, layer.shape)
    if product := layer.product:
        bias = [Step("add", product.bias, float(product.beta))] if product.bias else []
        chain = _broadcast(bare, layer.op, [*factor(product.alpha), *bias])
    else:
        bias = [Step("add", operand)] if (operand := graph.operand(layer.op, "bias")) else []
        chain = replace(bare, ops=(layer.op,), steps=tuple(bias))
    while chain and (op := graph.sole_user(chain.result)) and (longer := _grown(chain, op)):
        chain = replace(longer, previous=chain)
    return chain


def _grown(chain: Chain, op: Op) -> Chain | None:
    graph, value = chain.graph, chain.result
    if steps := batch_norm_steps(graph, op, value):
        result = first_result(graph, op)
        if result and result.tensor.dtype == value.tensor.dtype and _is_per_channel(chain, chain.arrangement, [1]):
            return replace(chain, ops=(*chain.ops, op, result), steps=(*chain.steps, *steps))
        return None
    if not op.type or not op.type.numel or op.type.dtype != value.tensor.dtype:
        return None
    if is_rearrangement(graph, op):
        arrangement = chain.arrangement.after(op)
        return replace(chain, ops=(*chain.ops, op), arrangement=arrangement) if arrangement else None
    if (steps := arithmetic_steps(graph, op, value)) is not None:
        return _broadcast(chain, op, steps) if op.type.numel == value.tensor.numel else None
    if op.kind in ("sum", "mean") and (rank := len(value.tensor.shape)):
        reduced = _averaged(chain, [dim % rank for dim in op.args.get("dim") or range(rank)])
        number = value.tensor.numel / op.type.numel if op.kind == "sum" else 1
    elif windows := _pool_windows(op, value.tensor.shape):
        reduced = chain
        for dim, window in enumerate(windows, start=len(value.tensor.shape) - len(windows)):
            reduced = reduced and _pooled(reduced, dim, window)
        count = math.prod(size for size, _ in windows)
        number = count / (op.args.get("divisor_override") or count)
    else:
        return None
    if not reduced:
        return None
    arrangement = reduced.arrangement.reshaped(op.type.shape)
    return replace(reduced, ops=(*chain.ops, op), arrangement=arrangement, steps=(*chain.steps, *factor(number)))


def _broadcast(chain: Chain, op: Op, steps: Sequence[Step]) -> Chain | None:
    """With the steps of an op that broadcasts its operands, if they hold one number or one for each channel."""
    graph, arrangement = chain.graph, chain.arrangement.reshaped(op.tensor.shape)
    ops, taken = list(chain.ops), list(chain.steps)
    for step in steps:
        if operand := step.operand:
            if operand.kind == "expand" and graph.sole_user(operand) and op.operands.count(operand.name) == 1:
                ops.append(operand)
                operand = graph.by_name[operand.operands[0]]
            if not operand.type or (operand.type.shape and operand.type.device != op.tensor.device):
                return None
            shape = operand.type.shape
            if not _is_per_channel(chain, arrangement, [dim for dim in range(-len(shape), 0) if shape[dim] > 1]):
                return None
        taken.append(replace(step, operand=operand))
    return replace(chain, ops=(*ops, op), arrangement=arrangement, steps=tuple(taken))


def _is_per_channel(chain: Chain, arrangement: Arrangement, dims: Sequence[int]) -> bool:
    """Whether these dimensions run through all of the layer's channels, in order, or through nothing."""
    dim = chain.layer.channel_dim
    return arrangement.along(dims) in ((), (Axis(dim, chain.layer.shape[dim]),))


def _averaged(chain: Chain, dims: Sequence[int]) -> Chain | None:
    gone = chain.arrangement.along(sorted(dims))
    kept = chain.arrangement.taking([dim for dim in range(len(chain.arrangement.shape)) if dim not in dims])
    if gone is None or kept is None:
        return None
    return replace(chain, arrangement=kept, averaged=in_order((*chain.averaged, *gone)))


def _pooled(chain: Chain, dim: int, window: Window) -> Chain | None:
    """With one dimension of the value pooled."""
    (size, stride), shape = window, list(chain.arrangement.shape)
    length, shape[dim] = shape[dim], (shape[dim] - size) // stride + 1
    if size == length or (size == stride and length % size == 0):
        tiles = chain.arrangement.reshaped([*shape[: dim + 1], size, *shape[dim + 1 :]])
        return _averaged(replace(chain, arrangement=tiles), [dim + 1])
    # Other windows must slide along all that is left of a product's channels, or of a spatial dimension.
    axes, windows = chain.arrangement.along([dim]), chain.windows
    if not (axes and windows) or len(axes) > 1 or (own := axes[0].dim) < 2 or chain.reduced_sizes[own] != length:
        return None
    old_size, old_stride = windows[own]
    if old_size != old_stride:
        return None
    left = (Axis(own, shape[dim]) if axis.dim == own else axis for axis in chain.arrangement.axes)
    return replace(
        chain,
        arrangement=Arrangement(tuple(axis for axis in left if axis.size > 1), tuple(shape)),
        sizes=(*chain.sizes[:own], shape[dim], *chain.sizes[own + 1 :]),
        sliding=chain.sliding | {own: (old_size * size, old_stride * stride)},
        averaged=tuple(axis for axis in chain.averaged if axis.dim != own),
    )


def _pool_windows(op: Op, shape: tuple[int, ...]) -> list[Window] | None:
    """An average pool's window along each of the last dimensions, where every window is whole."""
    if op.kind in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
        rank = int(op.kind[-2])
        sizes = strides = [old // new for old, new in zip(shape[-rank:], op.tensor.shape[-rank:], strict=True)]
        if math.prod(sizes) * op.tensor.numel != math.prod(shape):
            return None
    elif op.kind in ("avg_pool2d", "avg_pool3d") and not any(op.args["padding"]):
        rank = int(op.kind[-2])
        sizes, strides = op.args["kernel_size"] * rank, (op.args["stride"] or op.args["kernel_size"]) * rank
    else:
        return None
    windows = list(zip(sizes[:rank], strides[:rank], strict=True))
    whole = [(old - size) // stride + 1 for old, (size, stride) in zip(shape[-rank:], windows, strict=True)]
    return windows if tuple(whole) == op.tensor.shape[-rank:] else None
