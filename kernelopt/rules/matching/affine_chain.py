"""A convolution or linear layer, and the ops after it that only scale, shift or average each of its channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.products import products
from kernelopt.rules.matching.savings import arithmetic_ms, is_real, measured_ms, pass_ms
from kernelopt.rules.matching.views import constant_factor, is_reshape, same_dims, slot
from kernelopt.rules.proposal import RuleContext

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


@dataclass
class Chain:
    """The last op's value is a reshape of `scale * pool(layer(x, weight)) + shift`, which has `shape`.

    Channels are dimension 1. `steps` build the scale and the shift, as `kernels.folded_layers` reads them.
    """

    graph: Graph
    x: Op
    weight: Op
    ops: list[Op]
    inputs: list[str]
    shape: list[int]
    windows: list[list[int]]  # the pool's size and stride, for each dimension
    steps: list[list[Any]] = field(default_factory=list)

    @property
    def layer(self) -> Op:
        return self.ops[0]

    @property
    def is_convolution(self) -> bool:
        return self.layer.kind == "convolution"

    @property
    def geometry(self) -> dict[str, Any]:
        """The convolution's arguments, with one number for each spatial dimension. Empty for a linear layer."""
        rank = len(self.shape) - 2
        found = {name: self.layer.args[name] for name in _GEOMETRY if self.is_convolution}
        return {name: (value * rank)[:rank] if isinstance(value, list) else value for name, value in found.items()}

    @property
    def flops(self) -> int:
        places = (self.x if self.geometry.get("transposed") else self.layer).tensor
        return 2 * self.weight.tensor.numel * places.numel // places.shape[1]

    def floor_ms(self, context: RuleContext) -> float:
        return max(arithmetic_ms(context, self.layer, self.flops), pass_ms(context, self.x, self.weight, self.layer))

    def layer_ms(self, context: RuleContext) -> float:
        return max(self.floor_ms(context), measured_ms(context, self.x, self.weight))

    def needs_ieee(self, context: RuleContext) -> bool:
        """cuDNN may take TF32 for a convolution of a new shape, though it did not for this one."""
        return self.is_convolution and context.forbids_tf32(self.graph, self.layer)

    def site(self, **constants: Any) -> Site:
        constants |= {"steps": list(self.steps), "shape": list(self.ops[-1].tensor.shape), "geometry": self.geometry}
        names = tuple(op.name for op in self.ops)
        return Site(self.graph.fingerprint, names, tuple(self.inputs), names[-1:], constants)

    def take_affine(self) -> None:
        """Grow by every reshape, and every scale or shift of whole channels, that comes next."""
        while (op := self.graph.sole_user(self.ops[-1])) and (self._take_step(op) or self._take_batch_norm(op)):
            pass

    def take_pool(self) -> bool:
        """Grow by an average pool without padding, where all the pools so far make one window."""
        value, op = self.ops[-1].tensor, self.graph.sole_user(self.ops[-1])
        if not op or not (found := _pool_windows(op, value.shape)):
            return False
        shape, windows = list(self.shape), list(self.windows)
        for dim, (size, stride) in enumerate(found, start=-len(found)):
            if size == stride == 1 or value.shape[dim] == 1:
                continue
            dims = same_dims(value.shape, [dim], self.shape) or []
            if len(dims) != 1 or dims[0] < (2 if self.is_convolution else 1):
                return False
            old_size, old_stride = windows[dims[0]]
            if old_size != old_stride:
                return False
            shape[dims[0]], windows[dims[0]] = op.tensor.shape[dim], [old_size * size, old_stride * stride]
        self.shape, self.windows = shape, windows
        self.ops.append(op)
        return True

    def _take_step(self, op: Op) -> bool:
        value = self.ops[-1]
        if not op.type or op.type.dtype != value.tensor.dtype:
            return False
        if (factor := constant_factor(op)) is not None:
            self.steps.append(["mul", None, factor])
        elif op.kind in ("mul", "div", "add", "sub", "rsub"):
            first, second = self.graph.operand(op, "self"), self.graph.operand(op, "other")
            swapped = {"mul": "mul", "add": "add", "sub": "rsub"}.get(op.kind)
            kind, other = (op.kind, second) if first is value else (swapped, first)
            plain = op.args.get("alpha", 1) == 1 and not op.args.get("rounding_mode")
            if not (kind and plain) or other is value or op.type.shape != value.tensor.shape:
                return False
            if other and self._is_per_channel(other):
                self.steps.append([kind, slot(self.inputs, other), None])
            elif kind in ("add", "sub", "rsub") and first is value and isinstance(op.args["other"], int | float):
                self.steps.append([kind, None, op.args["other"]])
            else:
                return False
        elif not is_reshape(self.graph, op):
            return False
        self.ops.append(op)
        return True

    def _take_batch_norm(self, op: Op) -> bool:
        value, result = self.ops[-1], self.graph.sole_user(op)
        if "batch_norm" not in op.kind or op.args.get("training", "no_training" not in op.kind):
            return False
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, bias = operands = [self.graph.operand(op, name) for name in names]
        if not (result and mean and variance) or result.args.get("1") != 0 or value in operands:
            return False
        if same_dims(value.tensor.shape, [1], self.shape) not in self._channel_dims:
            return False
        epsilon = op.args.get("eps", op.args.get("epsilon"))
        steps = (("sub", mean, None), ("standardize", variance, epsilon), ("mul", gain, None), ("add", bias, None))
        self.steps += [[kind, slot(self.inputs, operand), number] for kind, operand, number in steps if operand]
        self.ops += [op, result]
        return True

    @property
    def _channel_dims(self) -> list[list[int]]:
        """What an operand may vary along: nothing, or channels that no pool has merged."""
        return [[], [1]] if self.windows[1] == [1, 1] else [[]]

    def _is_per_channel(self, op: Op) -> bool:
        if not is_real(op) or op.tensor.device != self.layer.tensor.device:
            return False
        varying = [dim for dim, size in enumerate(op.tensor.shape, start=-len(op.tensor.shape)) if size > 1]
        return same_dims(self.ops[-1].tensor.shape, varying, self.shape) in self._channel_dims


def chains(context: RuleContext) -> Iterator[Chain]:
    """A chain from each convolution and each linear layer, grown by `take_affine`."""
    for graph in context.dispatch.graphs:
        layers = [(product.op, product.a, product.b, product.bias) for product in products(graph, "mm", "addmm")]
        for op in graph.of_kind("convolution"):
            x, weight, bias = (graph.operand(op, name) for name in ("input", "weight", "bias"))
            if x and weight:
                layers.append((op, x, weight, bias))
        for op, x, weight, bias in layers:
            if x is weight or not all(map(is_real, (op, x, weight))):
                continue
            shape = list(op.tensor.shape)
            chain = Chain(graph, x, weight, [op], [x.name, weight.name], shape, [[1, 1] for _ in shape])
            if bias:
                if not chain.is_convolution and math.prod(bias.tensor.shape[:-1]) > 1:
                    continue
                chain.steps.append(["add", slot(chain.inputs, bias), None])
            chain.take_affine()
            yield chain


def _pool_windows(op: Op, shape: tuple[int, ...]) -> list[tuple[int, int]] | None:
    """Size and stride along each of the last dimensions, where every window is whole."""
    if op.kind in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
        rank = int(op.kind[-2])
        sizes = strides = [old // new for old, new in zip(shape[-rank:], op.tensor.shape[-rank:], strict=True) if new]
        if math.prod(sizes) * op.tensor.numel != math.prod(shape):
            return None
    elif op.kind in ("avg_pool2d", "avg_pool3d") and not any(op.args["padding"]) and not op.args["divisor_override"]:
        rank = int(op.kind[-2])
        sizes, strides = op.args["kernel_size"] * rank, (op.args["stride"] or op.args["kernel_size"]) * rank
    else:
        return None
    windows = list(zip(sizes[:rank], strides[:rank], strict=True))
    whole = [(old - size) // stride + 1 for old, (size, stride) in zip(shape[-rank:], windows, strict=True)]
    return windows if tuple(whole) == op.tensor.shape[-rank:] else None
