"""The convolutions and max pools of a network, each as one kernel with the ops after it, on channels-last data.

Stock PyTorch stores a convolution's result, and reads it back for the norm, the residual, the activation or the
concatenation. Here each result is stored once. One that only other layers of the edit read is handed over
channels-last, whatever its strides in the graph, so layers that feed each other are taken or left together.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.implicit_gemm_convolution import kernel_ms, kernel_settings
from kernelopt.rules.matching.convolution_site import convolutions, l1_ms, size_in_bytes
from kernelopt.rules.matching.epilogue import compose
from kernelopt.rules.matching.image_layers import NARROW, Block, ImageLayer, blocks, is_channels_last
from kernelopt.rules.matching.views import slot
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

_KERNEL_MS = 0.003  # on the device, for a launch that does next to nothing
_STEP_MS = 0.0003  # the latency of one program for each 128 bytes of depth, which bounds a small grid
_SMALL_TILE = 64  # rows and columns, where the grid is small
_MOST_PARTS = 16  # of a tile's depth; adding them is unrolled
_SPLIT_MARGIN = 0.7  # of a whole tile's time, under which sharing its depth is worth one more launch
_MEMORY_SHARE = 0.85  # of the measured bandwidth, with 16-byte loads and stores
_MARGIN = 0.92  # an estimate is no measurement, so it must be under this share of stock's time
_EXPOSED_SHARE = 0.3  # of the lesser of arithmetic and memory traffic, which overlap only in part
_SHARES = {"shifted": 0.65, "gathered": 0.5}  # of the tensor cores' ceiling, with 128 columns
_LOADS_PER_TAP = 0.4  # of a depthwise filter or a pool, since neighbouring windows share theirs
_FOLDED_ROWS = 0.9  # of their bytes, since neighbouring rows overlap
_CLOSE = 1.6  # times the implicit GEMM's estimate, which has been that much too low for few channels
_SCATTERED = 3  # times the traffic, where a kernel made for channels-last data meets channels-first
_SHIFTED_SHARED_MEMORY = 200 << 10  # bytes, for its largest tile


def propose(context: RuleContext) -> Iterator[Proposal]:
    if (context.hardware.capability or (0, 0)) < (8, 0):
        return
    found, chosen, saving = list(convolutions(context)), [], 0.0
    for graph in context.dispatch.graphs:
        for network in _networks(context, graph, blocks(graph, [each for each in found if each.graph is graph])):
            if (ours := network.ms) < _MARGIN * (stock := network.stock_ms):
                chosen.append(network)
                saving += stock - ours
    if not any(network.is_new for network in chosen):
        return
    layers = [layer for network in chosen for block in network.blocks for layer in block.layers]
    epilogues = [epilogue for layer in layers for epilogue in layer.epilogues.values()]
    source, names = compose("implicit_gemm", "_epilogue", epilogues)
    whole_source("implicit_gemm", composed := {"kernelopt.kernels.implicit_gemm"})  # which notes the files in it
    source += "\n\n" + whole_source("fused_layers", included=composed)
    named = {id(epilogue): name for epilogue, name in zip(epilogues, names, strict=True)}
    sites = [network.site(block, named) for network in chosen for block in network.blocks]
    edit = context.edit("fused convolution layers", source, "fused_layers", sites)
    yield Proposal(edit, "replace_vendor_call", f"{len(layers)} layers lose time to passes and layout copies", saving)


class _Network:
    """Blocks that are in one edit, and the time that they take there and as stock."""

    def __init__(self, context: RuleContext, graph: Graph, members: Sequence[Block]) -> None:
        self.context, self.graph, self.blocks = context, graph, members
        inside = {name for block in members for name in block.ops}
        self.handed = {
            block.result.name
            for block in members
            if _may_hand_over(block.result.tensor) and inside.issuperset(op.name for op in graph.users(block.result))
        }

    def is_last(self, op: Op) -> bool:
        return op.name in self.handed or is_channels_last(op.tensor)

    @property
    def is_new(self) -> bool:
        """Whether it does more than pools alone, or than the implicit GEMM would."""
        kinds = [self._best(layer, block)[1] for block in self.blocks for layer in block.layers]
        return any(layer.convolution for block in self.blocks for layer in block.layers) and kinds != ["narrow"]

    @property
    def stock_ms(self) -> float:
        return sum(self._stock_ms(layer, block) for block in self.blocks for layer in block.layers)

    @property
    def ms(self) -> float:
        return sum(self._best(layer, block)[0] for block in self.blocks for layer in block.layers)

    def site(self, block: Block, names: dict[int, str]) -> Site:
        inputs: list[str] = []
        layers = []
        for layer in block.layers:
            kind = self._best(layer, block)[1]
            own: dict[str, Any] = {"kind": kind, "channels": layer.core.shape[1]}
            own["windows"] = list(map(list, layer.windows))
            own |= {name: slot(inputs, op) for name, op in layer.tensors.items()} | layer.settings
            for name, epilogue in layer.epilogues.items():
                own[name] = [names[id(epilogue)], *(slot(inputs, op) for op in epilogue.operands)]
            if (found := layer.convolution) and kind == "narrow":
                geometry = {name: found.setting(name) for name in ("stride", "padding", "dilation")}
                own["settings"] = geometry | kernel_settings(self.context, found)
            elif found and layer.is_dense:
                own |= {"transposed": found.op.args["transposed"], "exact": self._is_exact(layer)}
                own["parts"] = self._latency(layer, kind)[1]
            layers.append(own)
        result = block.result.tensor
        layout = "either" if _may_hand_over(result) else "channels_first"
        constants = {
            "layers": layers,
            "shape": list(result.shape[1:]),
            "layout": "channels_last" if is_channels_last(result) else layout,
            "multiprocessors": self.context.hardware.multiprocessors,
            "typical": int(result.shape[0]) if varies(result.shape[0]) else None,
        }
        ops = tuple(sorted(block.ops, key=self.graph.places.__getitem__))
        return Site(self.graph.fingerprint, ops, tuple(inputs), (block.result.name,), constants)

    def _is_exact(self, layer: ImageLayer) -> bool:
        return layer.convolution is not None and self.context.forbids_tf32(self.graph, layer.convolution.op)

    def _stock_ms(self, layer: ImageLayer, block: Block) -> float:
        """Inductor does all that follows a convolution in one pass. A pool takes another, as does each norm."""
        memory_ms, size = self.context.hardware.memory_ms, size_in_bytes(layer.core)
        if not (found := layer.convolution):
            return self._pass_ms(size_in_bytes(layer.tensors["x"].tensor) + size)
        if len(layer.ops) == 1 and len(block.layers) == 1 and not found.bias:
            return found.ms
        residual = size_in_bytes(layer.tensors["residual"].tensor) if "residual" in layer.tensors else 0
        if "statistic" in layer.settings or "across" in layer.settings:
            passes = (3 if "normalized" in layer.epilogues else 1) + ("pooled_norm" in layer.epilogues)
        else:
            passes = 2
        if layer.pooled > 1:
            pooled = size // layer.pooled
            later = self._pass_ms(size + pooled) + memory_ms(passes * pooled * (passes != 2) + residual)
            return found.ms + later
        rest = _KERNEL_MS + memory_ms(passes * size + residual)
        return found.vendor_ms + rest if passes == 1 else max(found.ms, found.vendor_ms + rest)

    def _pass_ms(self, moved: int) -> float:
        return _KERNEL_MS + self.context.hardware.memory_ms(moved) / _MEMORY_SHARE

    def _best(self, layer: ImageLayer, block: Block) -> tuple[float, str]:
        if not layer.is_dense:
            return self._windows_ms(layer, block), "windows"
        folded_ms = self._folded_ms(layer) if layer.folded_depth(1 + self._is_exact(layer)) else math.inf
        if (found := layer.convolution) and _is_narrow(layer):
            own_ms = kernel_ms(self.context, found, found.op, 1)
            # Alone, the implicit GEMM is a candidate anyway, so timing can decide. Otherwise it is the safer.
            leeway = _CLOSE if len(self.blocks) == len(block.layers) == 1 else 1 / _CLOSE
            return (folded_ms, "folded") if folded_ms < own_ms * leeway else (own_ms, "narrow")
        if folded_ms < math.inf:
            return folded_ms, "folded"
        hardware = self.context.hardware
        has_tma = (hardware.capability or (0, 0))[0] == 9 and (
            hardware.shared_memory_bytes or 0
        ) >= _SHIFTED_SHARED_MEMORY
        may_shift = has_tma and layer.taps > 1 and all(axis.stride == 1 for axis in layer.windows)
        kinds = ("gathered", "shifted")[: 1 + may_shift]
        return min((self._product_ms(layer, block, kind), kind) for kind in kinds)

    def _folded_ms(self, layer: ImageLayer) -> float:
        """Its tensor cores mostly wait: for each line's rows and filters from the L2 cache, and for the epilogue."""
        hardware, x, out = self.context.hardware, layer.tensors["x"].tensor, layer.core
        pixels, lines = out.numel // out.shape[1], layer.taps // layer.windows[-1].taps
        depth = layer.folded_depth(terms := 1 + self._is_exact(layer))
        columns, blocks = min(128, max(16, 1 << (out.shape[1] - 1).bit_length())), math.ceil(out.shape[1] / 128)
        loaded = pixels * blocks * lines * 2 * depth * (_FOLDED_ROWS + terms * columns / 128)
        statistic, (stored, normalized) = layer.settings.get("statistic"), _written_bytes(layer)
        copy = 2 * x.numel // x.shape[1] * layer.folded_pixel(terms)
        apart = size_in_bytes(x) + copy + normalized
        moved = copy + stored + (size_in_bytes(layer.tensors["residual"].tensor) if "residual" in layer.tensors else 0)
        flops = 2 * terms * pixels * blocks * lines * depth * columns
        arithmetic = flops / (hardware.flops_per_ms["half"] * _SHARES["gathered"])
        busy = _overlapped(max(loaded / hardware.bytes_per_ms, arithmetic), hardware.memory_ms(moved) / _MEMORY_SHARE)
        launches = 3 + bool(statistic) + (statistic == "variance")
        return launches * _KERNEL_MS + hardware.memory_ms(apart) / _MEMORY_SHARE + max(busy, lines * _STEP_MS)

    def _windows_ms(self, layer: ImageLayer, block: Block) -> float:
        hardware, x = self.context.hardware, layer.tensors["x"].tensor
        moved = size_in_bytes(x) + size_in_bytes(layer.core) * (1 if self.is_last(block.result) else _SCATTERED)
        loads = l1_ms(self.context, layer.core.numel * layer.taps * _LOADS_PER_TAP)
        return (1 + bool(layer.convolution)) * _KERNEL_MS + _overlapped(
            loads, hardware.memory_ms(moved) / _MEMORY_SHARE
        )

    def _product_ms(self, layer: ImageLayer, block: Block, kind: str) -> float:
        hardware, source, out = self.context.hardware, layer.tensors["x"], layer.core
        x, is_fp32, terms = source.tensor, out.dtype == "float32", 1 + self._is_exact(layer)
        statistic, pitch = layer.settings.get("statistic"), -(-x.shape[1] // 16) * 16
        depth, (stored, normalized) = pitch * layer.taps / layer.phases, _written_bytes(layer)
        # As in the kernel: each block of columns loads the rows again, which costs as much as 32 more columns.
        columns = min(-(-out.shape[1] // width) * (width + 32) for width in (128, 64, 32, 16)) * 128 / 160
        rows, peak = (
            out.numel // out.shape[1],
            hardware.flops_per_ms["tf32" if is_fp32 and kind == "gathered" else "half"],
        )
        arithmetic = 2 * (2 * terms - 1) * rows * depth * columns / (peak * _SHARES[kind])
        read, launches, apart = size_in_bytes(x), 1 + (layer.taps > 1 or (is_fp32 and depth > 64)) + bool(statistic), 0
        if kind == "shifted" and (is_fp32 or not self.is_last(source) or x.shape[1] % 8):
            copy = 2 * terms * x.numel // x.shape[1] * pitch
            read, launches, apart = copy, launches + 1, read + copy
        elif kind == "gathered" and not self.is_last(source) and layer.taps > 1:  # its loads are then single elements
            arithmetic += l1_ms(self.context, 4 * rows * depth * math.ceil(out.shape[1] / 128))
        if statistic == "variance":
            launches, apart = launches + 1, apart + normalized
        is_scattered = layer.windows[-1].phases > 2 and not self.is_last(block.result)
        moved = read + stored * (_SCATTERED if is_scattered else 1)
        moved += size_in_bytes(layer.tensors["residual"].tensor) if "residual" in layer.tensors else 0
        busy = max(_overlapped(arithmetic, hardware.memory_ms(moved) / _MEMORY_SHARE), self._latency(layer, kind)[0])
        return launches * _KERNEL_MS + hardware.memory_ms(apart) / _MEMORY_SHARE + busy

    def _latency(self, layer: ImageLayer, kind: str) -> tuple[float, int]:
        """One tile's time, and among how many programs its depth is best shared. Reading a part takes one step."""
        out, channels = layer.core, layer.tensors["x"].tensor.shape[1]
        width = (4 if out.dtype == "float32" and kind == "gathered" else 2) * (1 + self._is_exact(layer))
        steps = -(-channels // 16) * 16 * layer.taps / layer.phases * width / 128
        whole = (2 if layer.windows[-1].phases == 2 else 1) * steps * _STEP_MS
        if layer.phases > 1 or varies(out.shape[0]) or kind == "folded":
            return whole, 1
        tiles = math.ceil(out.numel / out.shape[1] / _SMALL_TILE) * math.ceil(out.shape[1] / _SMALL_TILE)
        parts = max(1, min(self.context.hardware.multiprocessors // tiles, math.isqrt(int(steps)), _MOST_PARTS))
        shared = _KERNEL_MS + (steps / parts + parts) * _STEP_MS
        return (shared, parts) if shared < _SPLIT_MARGIN * whole else (whole, 1)


def _networks(context: RuleContext, graph: Graph, members: Sequence[Block]) -> list[_Network]:
    """The blocks, in groups that hand results to each other. A pool or depthwise layer must get channels-last data."""
    whole = _Network(context, graph, members)
    fed = [each for each in members if all(one.is_dense or whole.is_last(one.tensors["x"]) for one in each.layers)]
    if len(fed) < len(members):
        return _networks(context, graph, fed)
    groups: list[tuple[set[str], list[Block]]] = []
    for block in members:
        read = (op.name for layer in block.layers for op in layer.tensors.values())
        links, joined = whole.handed & {block.result.name, *read}, [block]
        for group in [group for group in groups if group[0] & links]:
            groups.remove(group)
            links, joined = links | group[0], group[1] + joined
        groups.append((links, joined))
    return [_Network(context, graph, joined) for _, joined in groups]


def _written_bytes(layer: ImageLayer) -> tuple[int, int]:
    """What the convolution's kernel stores, and what the pass of a group or instance norm then reads and stores."""
    result = size_in_bytes(layer.ops[-1].tensor)
    if "norm" not in layer.settings:
        return result, 0
    stored = size_in_bytes(layer.core) // layer.pooled
    return stored, stored + result


def _may_hand_over(result: TensorType) -> bool:
    """Readers of a few channels are faster on channels-first data."""
    return len(result.shape) > 2 and result.shape[1] >= NARROW and math.prod(result.shape[2:]) > 1


def _is_narrow(layer: ImageLayer) -> bool:
    """The implicit GEMM packs the taps of a few channels into one block, but takes in only pointwise ops."""
    is_plain = "residual" not in layer.tensors and not layer.settings
    return layer.is_dense and is_plain and layer.is_narrow


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _EXPOSED_SHARE * min(first, second)
