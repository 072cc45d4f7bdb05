"""One reading of attention, from a fused op or from its products and softmax.

The reading takes in what only prepares the operands: copies, repeated key and value heads, and the ops that turn
a mask into a bias.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.masks import filled_with, structure_of
from kernelopt.rules.matching.score_layout import ScoreLayout
from kernelopt.rules.matching.views import (
    SIXTEEN_BITS,
    before_reshapes,
    constant_factor,
    first_result,
    is_real,
    is_reshape,
    permutation,
    slot,
)
from kernelopt.rules.matching.written_attention import MILDEST_FILL, Written, written_attention

_FUSED = tuple(
    f"_scaled_dot_product_{name}"
    for name in ("efficient_attention", "flash_attention", "cudnn_attention", "flash_attention_for_cpu")
)
_MOST_BIASES = 2  # each takes a tile of shared memory for each stage
_FLOAT16_OVERFLOW = -65520.0
UNREACHABLE, _CUDNN_FILL = -1e30, -65504  # the second is what PyTorch makes of a boolean mask for cuDNN
_SHARED_VIEWS = (
    "view",
    "_unsafe_view",
    "unsqueeze",
    "transpose",
    "permute",
    "select",
    "slice",
    "split",
    "split_with_sizes",
    "unbind",
)

View = list[Any]  # the name of an op, and its arguments after the tensor


@dataclass
class Operand:
    """Q, K or V as [batch, heads, length, size]: some views of a source."""

    source: Op
    shape: tuple[int, ...]
    views: list[View] = field(default_factory=list)


@dataclass
class Attention:
    """`softmax(scale * gain * Q @ K' + biases) @ V`. At a hidden key, `fill` stands for the biases or the score."""

    graph: Graph
    core: Op  # the fused op, the softmax, or with neither the first product
    scale: float
    region: list[Op]  # ends in the result
    operands: list[Operand] = field(default_factory=list)
    biases: list[tuple[Op, float]] = field(default_factory=list)  # each with its factor
    gain: Op | None = None  # the same for all keys
    divides: bool = False  # whether the gain does
    causal: bool = False
    mask: Op | None = None  # None also where the graph proves that it hides no more than `causal` does
    shown: bool = True  # the mask's value at a key that is seen
    mask_by_query: bool = False  # if not, its last row serves for all
    fill: float = -math.inf
    overwrites: bool = False
    by_query: bool = False  # whether each query's heads lie side by side in the result
    result: list[View] = field(default_factory=list)
    folds: dict[str, list[Any]] = field(default_factory=dict)  # by name, for each table that needs one

    @property
    def is_fused(self) -> bool:
        return self.core.kind in _FUSED

    @property
    def has_causal_flag(self) -> bool:
        """Whether the model gave PyTorch's own flag, under which a hidden NaN does not spread as under a mask."""
        return self.is_fused and bool(self.core.args["is_causal"])

    @property
    def sizes(self) -> tuple[int, ...]:
        """Batch, heads, queries, keys, and the sizes of a key and of a value."""
        (samples, heads, rows, size), (_, _, count, value_size) = self.operands[0].shape, self.operands[2].shape
        return samples, heads, rows, count, size, value_size

    @property
    def is_square(self) -> bool:
        return always_equal(self.sizes[2:3], self.sizes[3:4])

    @property
    def fill_is_final(self) -> bool:
        """Whether no score makes up for the fill, or it stands for a boolean mask."""
        return self.fill <= UNREACHABLE or (self.is_fused and self.fill == _CUDNN_FILL)

    @property
    def tables(self) -> list[Op]:
        """The biases, the gain and the mask."""
        return [*(bias for bias, _ in self.biases), *filter(None, (self.gain, self.mask))]

    def site(self, **constants: Any) -> Site:
        """With the arguments that every kernel for attention takes, less those that have their defaults."""
        inputs: list[str] = []
        own = {
            "operands": [[slot(inputs, each.source), *each.views] for each in self.operands],
            "scale": self.scale,
            "causal": self.causal,
            "biases": [[slot(inputs, bias), factor] for bias, factor in self.biases],
            "mask": self.mask and [slot(inputs, self.mask), self.shown, not self.mask_by_query],
            "gain": self.gain and [slot(inputs, self.gain)],
            "divides": self.divides,
            "folds": [[inputs.index(name), *fold] for name, fold in self.folds.items()],
            "fill": self.fill if math.isfinite(self.fill) else None,
            "overwrites": self.overwrites,
            "empty_is_nan": self.core.kind == "_softmax",
            "by_query": self.by_query,
            "result": self.result,
        }
        names = tuple(dict.fromkeys(op.name for op in self.region))
        inputs += [name for name in self.graph.boundary(names)[0] if name not in inputs]
        given = {name: value for name, value in (own | constants).items() if value}
        return Site(self.graph.fingerprint, names, tuple(inputs), (self.region[-1].name,), given)

    def take(self, *ops: Op) -> None:
        self.region[:0] = ops

    def fold(self, reads: Sequence[tuple[Op, ScoreLayout]]) -> bool:
        """Fits each table to the scores as it meets them. False if the kernels would need a tensor in two forms."""
        folds = [(op.name, layout.fold(op, self.sizes[:2])) for op, layout in reads]
        self.folds = {name: fold for name, fold in folds if fold}
        if self.mask and (self.mask.name in self.folds or self.tables.count(self.mask) > 1):
            self.mask_by_query = True  # it cannot be cut to its last row
        forms = [*folds, *((each.source.name, []) for each in self.operands)]
        return all(self.folds.get(name, []) == fold for name, fold in forms)

    def is_private(self, op: Op) -> bool:
        """Whether only the region reads it."""
        inside = {each.name for each in self.region}
        return all(user.name in inside for user in self.graph.users(op))


def attentions(graph: Graph) -> Iterator[Attention]:
    for op in graph.of_kind(*_FUSED, "_softmax", "_safe_softmax"):
        written = None if op.kind in _FUSED else written_attention(graph, op)
        found = _from_written(graph, op, written) if written else _from_fused(graph, op) if op.kind in _FUSED else None
        if found and finish(found):
            yield found


def finish(found: Attention) -> bool:
    """Takes in how the result is laid out, and what the operands are cut from. False if no kernel could take them."""
    last = found.region[-1]
    if always_equal(last.tensor.shape, [*found.sizes[:3], found.sizes[5]]):
        _take_result(found)
    else:
        found.result = [["reshape", list(last.tensor.shape)]]
    if is_whole := _is_whole(found):
        _take_common_source(found)
    return is_whole


def _from_fused(graph: Graph, op: Op) -> Attention | None:
    parts = [graph.by_name[op.args[name]["ref"]] for name in ("query", "key", "value")]
    out, scale = first_result(graph, op), op.args["scale"]
    if not out or op.args["dropout_p"] or not all(is_real(part) and len(part.tensor.shape) == 4 for part in parts):
        return None
    rows, size = parts[0].tensor.shape[2:]
    if (
        op.args["is_causal"]
        and op.kind.endswith("flash_attention")
        and not always_equal([rows], parts[1].tensor.shape[2:3])
    ):
        return None  # its triangle ends at the last key, where the others' start at the first
    if varies(scale):
        return None
    found = Attention(graph, op, int(size) ** -0.5 if scale is None else scale, [op, out])
    found.causal = found.overwrites = op.args["is_causal"]
    take_operands(found, [Operand(part, part.tensor.shape) for part in parts])
    if bias := graph.operand(op, "attn_bias") or graph.operand(op, "attn_mask"):
        _take_bias(found, bias, 1.0, may_hide=not found.causal)
    return found


def _from_written(graph: Graph, softmax: Op, written: Written) -> Attention | None:
    """A fill must come last."""
    kinds = [kind for kind, _, _ in written.masks]
    if "fill" in kinds[:-1] or kinds.count("add") > _MOST_BIASES:
        return None
    found = Attention(graph, softmax, written.scale, list(written.region))
    operands = [four_dimensional(found, part, written.batch, index == 1) for index, part in enumerate(written.operands)]
    take_operands(found, operands)
    for kind, op, number in written.masks:
        if kind == "fill":
            found.overwrites = True
            hide(found, op, False, number)
        elif kind != "add":
            found.gain, found.divides = op, kind == "div"
        elif written.is_plain:
            _take_bias(found, op, number, may_hide=len(kinds) == 1 and number == 1)
        else:
            found.biases.append((op, number))
    if not written.is_plain:
        reads = [(op, ScoreLayout.of(shape)) for (_, op, _), shape in zip(written.masks, written.shapes, strict=True)]
        live = [(op, layout) for op, layout in reads if op in found.tables]
        if not (all(layout.ends_in_plane for _, layout in reads) and found.fold(live)):
            return None
    _take_widening(found)
    return found


def _take_widening(found: Attention) -> None:
    """Takes in the casts round 16-bit attention that is computed in fp32, as PyTorch's is where no kernel fits."""
    graph, casts = found.graph, [each.source for each in found.operands]
    back = graph.sole_user(found.region[-1])
    if not back or any(op.kind != "_to_copy" for op in (*casts, back)) or not all(map(found.is_private, casts)):
        return
    sources = [graph.by_name[op.operands[0]] for op in casts]
    types = {(op.tensor.dtype, op.tensor.device) for op in (*sources, back)}
    if types in [{(dtype, found.core.tensor.device)} for dtype in SIXTEEN_BITS]:
        found.region = [*casts, *found.region, back]
        for operand, source in zip(found.operands, sources, strict=True):
            operand.source = source


def four_dimensional(found: Attention, op: Op, batch: Sequence[int], is_transposed: bool) -> Operand:
    """A product's operand, before its factors. The keys' transpose is undone."""
    plane = op.tensor.shape[-2:]
    shape = (*batch, *(plane[::-1] if is_transposed else plane))
    op = _before_copy(found, op)
    if not always_equal(op.tensor.shape[-2:], plane):
        return Operand(op, shape, [["reshape", [*batch, *plane]], *[["transpose", -2, -1]] * is_transposed])
    while found.is_private(op) and (source := found.graph.operand(op, "self")) and is_real(source):
        rank, factor = len(op.tensor.shape), constant_factor(op)
        if is_transposed and permutation(op) in ([*range(rank - 2), rank - 1, rank - 2], [*range(rank - 2), -1, -2]):
            is_transposed = False
        elif factor and factor > 0 and not varies(factor) and found.core.kind == "_safe_softmax":
            found.scale *= factor  # as PyTorch's own written-out form has them
        else:
            break
        found.take(op)
        op = source
    views: list[View] = [["transpose", -2, -1]] if is_transposed else []
    return Operand(
        op, shape, views if always_equal(op.tensor.shape[:-2], batch) else [*views, ["reshape", list(shape)]]
    )


def _before_copy(found: Attention, op: Op) -> Op:
    """The earliest op that holds the same matrices, even between dimensions of size 1, as `einsum` has them."""
    source, path = before_reshapes(found.graph, op)
    found.take(*path)
    path = [source]
    while is_reshape(found.graph, path[-1]) and found.graph.sole_user(path[-1]):
        earlier = found.graph.by_name[path[-1].operands[0]]
        if not always_equal(ScoreLayout.of(earlier.tensor.shape).sizes[-2:], op.tensor.shape[-2:]):
            break
        path.append(earlier)
    found.take(*path[:-1])
    return path[-1]


def take_operands(found: Attention, operands: list[Operand]) -> None:
    found.operands = operands
    repeats = [_repeat(found, each) for each in operands[1:]]
    if repeats[0] and repeats[1] and repeats[0][-1].tensor.shape[1] == repeats[1][-1].tensor.shape[1]:
        for operand, (*path, source) in zip(operands[1:], (repeats[0], repeats[1]), strict=True):
            found.take(*path)
            operand.source, operand.shape, operand.views = source, source.tensor.shape, []
    for operand in operands:
        while operand.source.kind == "clone" and not operand.views and found.is_private(operand.source):
            if (source := found.graph.by_name[operand.source.operands[0]]).tensor.strides[-1] != 1:
                break
            found.take(operand.source)
            operand.source = source


def _repeat(found: Attention, operand: Operand) -> list[Op] | None:
    """The ops that repeat each head in place, the last first, and then their source."""
    graph, path, (samples, heads, *plane) = found.graph, [operand.source], operand.shape
    if not found.is_private(operand.source) or any(view[0] != "reshape" for view in operand.views):
        return None
    while is_reshape(graph, path[-1]) and graph.sole_user(source := graph.by_name[path[-1].operands[0]]):
        path.append(source)
    wide = path[-1]
    if wide.kind != "expand" or len(wide.tensor.shape) != 5:
        return None
    own, times = wide.tensor.shape[1:3]
    if varies(own, times) or not always_equal(wide.tensor.shape, [samples, heads // times, times, *plane]):
        return None
    path.append(graph.by_name[wide.operands[0]])
    if not always_equal(path[-1].tensor.shape, [samples, own, 1, *plane]):
        return None
    while not always_equal(path[-1].tensor.shape, [samples, own, *plane]):
        link = path[-1]
        if not (graph.sole_user(link) and (is_reshape(graph, link) or _is_whole_slice(graph, link))):
            return None
        path.append(graph.by_name[link.operands[0]])
    return path


def _is_whole_slice(graph: Graph, op: Op) -> bool:
    return op.kind == "slice" and always_equal(op.tensor.shape, graph.by_name[op.operands[0]].tensor.shape)


def _take_bias(found: Attention, op: Op, factor: float, may_hide: bool) -> None:
    op = _before_layout(found, op)
    for mask, shown, seen, fill, makers in _choices(found.graph, op) if may_hide and found.is_private(op) else ():
        is_zero = filled_with(seen) == 0
        constants = [*makers, *([seen] if is_zero else [])]
        # Gate 2 draws a floating input anew, so a constant counts only inside the region.
        is_known = all(found.graph.sole_user(each) for each in constants)
        if fill <= MILDEST_FILL and is_known and (is_zero or seen.tensor.dtype == op.tensor.dtype):
            found.take(*constants, op)
            found.biases += [] if is_zero else [(seen, factor)]
            overflows = op.tensor.dtype == "float16" and fill <= _FLOAT16_OVERFLOW
            hide(found, mask, shown, -math.inf if overflows else fill)
            return
    found.biases.append((op, factor))


def _choices(graph: Graph, op: Op) -> Iterator[tuple[Op, bool, Op, float, list[Op]]]:
    """The op as a mask, its value where it shows a tensor, that tensor, the number elsewhere, and what makes that."""
    operands = [graph.by_name[name] for name in op.operands]
    if op.target == "aten.masked_fill.Scalar" and not varies(op.args["value"]):
        yield operands[1], False, operands[0], float(op.args["value"]), []
    elif op.target == "aten.where.self":
        for shown, (seen, hidden) in ((True, operands[1:]), (False, operands[:0:-1])):
            if (fill := filled_with(hidden)) is not None:
                yield operands[0], shown, seen, fill, [hidden]


def _before_layout(found: Attention, op: Op) -> Op:
    """Fused ops are given a bias that is broadcast, copied, or padded and cut back."""
    while found.is_private(op) and (source := found.graph.operand(op, "self")):
        path = [op]
        if op.kind == "slice" and source.kind == "constant_pad_nd" and found.graph.sole_user(source):
            path.append(source)
            source, pad = found.graph.by_name[source.operands[0]], source.args["pad"]
            is_from_start = len(pad) == 2 and pad[0] == op.args["start"] == 0 and op.args["step"] == 1
            if not (is_from_start and pad[1] >= 0 and always_equal(op.tensor.shape, source.tensor.shape)):
                break
        elif op.kind not in ("expand", "clone", "alias"):
            break
        found.take(*path)
        op = source
    return op


def hide(found: Attention, mask: Op, shown: bool, fill: float) -> None:
    structure = structure_of(found.graph, mask, shown, found.sizes[2:4])
    found.causal, found.mask, found.shown = structure.is_causal, mask if structure.has_rest else None, shown
    found.mask_by_query = structure.by_query
    found.fill = fill if structure.is_causal or structure.has_rest else -math.inf


def _take_result(found: Attention) -> None:
    """Takes in a copy that puts each query's heads side by side, since the kernels can write them so."""
    graph, path = found.graph, [found.region[-1]]
    found.by_query = path[0].tensor.strides[1] < path[0].tensor.strides[2]
    while (
        (op := graph.sole_user(path[-1]))
        and is_reshape(graph, op)
        and always_equal(op.tensor.shape, path[0].tensor.shape)
    ):
        path.append(op)
    copy = op and op.type and permutation(op) == [0, 2, 1, 3] and graph.sole_user(op)
    if op and copy and copy.kind == "clone" and copy.args["memory_format"] == "torch.contiguous_format":
        found.region += [*path[1:], op, copy]
        found.by_query, found.result = True, [["transpose", 1, 2]]


def _is_whole(found: Attention) -> bool:
    """Whether the operands agree as the kernels need, and the region gives none of its own inputs."""
    query, key, value = (each.shape for each in found.operands)
    inputs = {op.name for op in (*(each.source for each in found.operands), *found.tables)}
    return (
        found.scale > 0
        and not varies(query[3], value[3])
        and always_equal(key[:3], value[:3])
        and always_equal(query[:1], key[:1])
        and (always_equal(query[1:2], key[1:2]) or (not varies(query[1], key[1]) and query[1] % key[1] == 0))
        and all(len(op.tensor.shape) <= 4 or op.name in found.folds for op in found.tables)
        and inputs.isdisjoint(op.name for op in found.region)
    )


def _take_common_source(found: Attention) -> None:
    """Q, K and V that are cut from one tensor are passed as that: no tape serves inputs that share memory."""
    graph, chains = found.graph, []
    for operand in found.operands:
        chain = [operand.source]
        while chain[-1].kind in (*_SHARED_VIEWS, "getitem"):
            chain.append(graph.by_name[chain[-1].operands[0]])
        chains.append(chain)
    common = next((op for op in chains[0] if op.type and all(op in chain for chain in chains[1:])), None)
    if common is None or common.name in found.folds:
        return
    paths = [chain[: chain.index(common)] for chain in chains]
    inside = {op.name for ops in (found.region, *paths) for op in ops}
    if all(user.name in inside for path in paths for op in path for user in graph.users(op)):
        for operand, path in zip(found.operands, paths, strict=True):
            found.take(*path)
            operand.source = common
            operand.views[:0] = [
                [op.kind.removeprefix("_unsafe_"), *list(op.args.values())[1:]] for op in reversed(path)
            ]
