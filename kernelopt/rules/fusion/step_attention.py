"""Attention of one query over a cache that the call writes to, as one launch with the write and what leads up to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.attention import UNREACHABLE, Attention, attentions
from kernelopt.rules.matching.own_calls import FLOAT_SIZES
from kernelopt.rules.matching.rotary import rotary
from kernelopt.rules.matching.row_norm import norm_through_casts
from kernelopt.rules.matching.savings import Match, has_dependent_launch, launch_ms, measured_ms, pass_ms
from kernelopt.rules.matching.views import is_real, is_rearrangement, permutation, slot
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

_WIDEST_HEAD, _LARGEST_GROUP = 256, 32
_SHORT_CACHE = 256  # places: a tile or two, which take no longer to read whole


class _Write(NamedTuple):
    """`result` is `cache` with `new` at `position`, and is copied back into it."""

    cache: Op
    position: Op
    new: Op
    result: Op


def propose(context: RuleContext) -> Iterator[Proposal]:
    if (context.hardware.capability or (0, 0)) < (8, 0):
        return
    found = (each for graph in context.dispatch.graphs if not graph.is_symbolic for each in attentions(graph))
    steps = [(each, *match) for each in found if _is_a_step(context, each) and (match := _match(context, each))]

    def may_skip(step: Attention) -> bool:
        return context.clears_cache and step.fill_is_final and step.sizes[3] > _SHORT_CACHE

    if steps:
        yield _proposal(context, "attention step", steps, may_skip)
    # cuDNN's fill stands for a boolean mask, but the gates hold an edit to the graph, in which a huge key outweighs it.
    if any(may_skip(each) and each.fill > UNREACHABLE for each, _, _ in steps):
        yield _proposal(
            context, "attention step over every key", steps, lambda each: may_skip(each) and each.fill <= UNREACHABLE
        )


def _proposal(
    context: RuleContext, name: str, steps: Sequence[tuple[Attention, Site, float]], skips: Callable[[Attention], bool]
) -> Proposal:
    sites = [replace(site, constants=site.constants | {"skips": skips(found)}) for found, site, _ in steps]
    # Half of a cache is taken to be hidden, which is as much as its keys.
    saving = sum(saved + skips(found) * pass_ms(context, found.operands[1].source) for found, _, saved in steps)
    source = whole_source("step_attention")
    evidence = f"{len(steps)} layers take several launches to write a cache and attend to it"
    return Proposal(context.edit(name, source, "step_attention", sites), "fusion", evidence, saving)


def _is_a_step(context: RuleContext, found: Attention) -> bool:
    _, heads, rows, _, size, value_size = found.sizes
    query, keys, values = (each.source.tensor for each in found.operands)
    return (
        rows == 1
        and size == value_size <= _WIDEST_HEAD
        and heads // found.operands[1].shape[1] <= _LARGEST_GROUP
        and query.device == context.hardware.kind
        and query.dtype == keys.dtype in FLOAT_SIZES
        and keys == values
        and all(not each.views and each.shape == each.source.tensor.shape for each in found.operands)
        and found.mask is not None
        and math.prod(found.mask.tensor.shape[-3:-1]) == 1
        and not (found.biases or found.causal or found.gain or found.folds)
    )


def _match(context: RuleContext, found: Attention) -> Match | None:
    graph, (query, keys, values) = found.graph, (each.source for each in found.operands)
    key_write, value_write = _write(found, keys), _write(found, values)
    if not (key_write and value_write and found.mask and _is_same(graph, key_write.position, value_write.position)):
        return None
    if key_write.cache is value_write.cache:
        return None
    found.take(keys, values, key_write.result, value_write.result)
    result, inputs = found.region[-1], list[str]()
    operands = {
        "query": _prepared(found, query),
        "key": _prepared(found, key_write.new),
        "value": {"x": value_write.new},
    }
    for own in operands.values():
        own |= {name: _table(found, own[name]) for name in ("cos", "sin") if name in own}
    constants: dict[str, Any] = {
        role: {name: slot(inputs, each) if isinstance(each, Op) else each for name, each in own.items()}
        for role, own in operands.items()
    }
    constants |= {
        "writes": [slot(inputs, key_write.cache), slot(inputs, value_write.cache)],
        "position": slot(inputs, key_write.position),
        "mask": slot(inputs, found.mask),
        "shown": found.shown,
        "fill": found.fill if math.isfinite(found.fill) else None,
        "overwrites": found.overwrites,
        "empty_is_nan": found.core.kind == "_softmax",
        "scale": found.scale,
        "shape": list(result.tensor.shape),
        "multiprocessors": context.hardware.multiprocessors,
        "dependent": has_dependent_launch(context),
    }
    names = tuple(dict.fromkeys(op.name for op in found.region))
    if not set(inputs).isdisjoint(names):
        return None
    inputs += [name for name in graph.boundary(names)[0] if name not in inputs]
    outputs = result.name, key_write.result.name, value_write.result.name
    site = Site(graph.fingerprint, names, tuple(inputs), outputs, constants)

    copies = [op for op in found.region if op.kind == "clone" and is_real(op)]
    core_ms = measured_ms(context, *(graph.by_name[name] for name in found.core.operands[:3] if found.is_fused))
    # The writes, the mask's conversion, and a kernel each for a rotation and for a copy of repeated heads.
    launches = 2 + sum(len(constants[name]) > 1 for name in ("query", "key")) + len(copies)
    slack = max(core_ms - pass_ms(context, keys, values), 0) if found.is_fused else 0
    return site, launches * launch_ms(context) + 2 * pass_ms(context, *copies) + slack


def _write(found: Attention, op: Op) -> _Write | None:
    """The write, if `op` is an input of the graph with one place overwritten.

    Nothing else may read the cache, before or after, or the write could not be made in place.
    """
    graph, cache = found.graph, found.graph.operand(op, "self")
    if op.kind == "index_copy" and op.args["dim"] in (2, -2):
        position, new = graph.operand(op, "index"), graph.operand(op, "source")
    elif op.kind == "index_put" and not op.args["accumulate"] and op.args["indices"][:-1] == [None, None]:
        position, new = graph.by_name[op.operands[1]], graph.operand(op, "values")
    else:
        return None
    if not (cache and position and new) or cache.target not in ("input", "weight"):
        return None
    samples, heads, _, size = op.tensor.shape
    is_one_place = position.tensor.shape == (1,) and position.tensor.dtype in ("int64", "int32")
    is_alike = (_in_four(new), new.tensor.dtype) == ((samples, heads, 1, size), op.tensor.dtype)
    is_here = position.tensor.device == new.tensor.device == op.tensor.device
    is_dense = cache.tensor.strides == op.tensor.strides and op.tensor.strides[-1] == 1
    back = [user for user in graph.users(op) if user not in found.region]
    back += graph.users(back[0]) if [user.kind for user in back] == ["copy"] else []  # in a graph that was traced twice
    is_written_back = [user.kind for user in back] in (["copy_"], ["copy", "copy_"]) and graph.users(cache) == [
        op,
        *back,
    ]
    fits = is_one_place and is_alike and is_here and is_dense and is_written_back
    return _Write(cache, position, new, [op, *back][-2]) if fits else None


def _in_four(op: Op) -> tuple[int, ...]:
    """Its shape, as it is broadcast to four dimensions."""
    return (1,) * (4 - len(op.tensor.shape)) + op.tensor.shape


def _is_same(graph: Graph, left: Op, right: Op) -> bool:
    """Whether two tensors of one element are views of one."""
    ends = []
    for op in (left, right):
        while op.is_view and is_rearrangement(graph, op):
            op = graph.by_name[op.operands[0]]
        ends.append(op)
    return ends[0] is ends[1]


def _prepared(found: Attention, op: Op) -> dict[str, Any]:
    """Takes in the rotation that gives the heads `op`, and the RMS norm before it. Gives the kernel's arguments."""
    graph, samples, own = found.graph, found.sizes[0], dict[str, Any]()
    for link, path in _moves(graph, op):
        turn = rotary(graph, link)
        if not turn or turn.x.tensor.shape != link.tensor.shape:
            continue
        is_known = all(each.tensor.dtype in FLOAT_SIZES for each in (turn.x, turn.cos, turn.sin))
        if is_known and _in_four(turn.cos)[:3] in ((1, 1, 1), (samples, 1, 1)) and _took(found, *turn.ops, *path):
            op, own = turn.x, {"cos": turn.cos, "sin": turn.sin}
            break
    for link, path in _moves(graph, op):
        norm = norm_through_casts(graph, link)
        if norm and not (norm.centered or norm.shift) and _took(found, *norm.ops, *path):
            op = norm.x
            own |= {"eps": norm.eps, "gain": norm.gain}
            break
    return own | {"x": op}


def _table(found: Attention, op: Op) -> Op:
    """Takes in the dimensions that a layer adds to a shared table: Inductor would compute each such view anew."""
    while op.kind == "unsqueeze" and op.tensor.shape[-1] > 1 and _took(found, op):
        op = found.graph.by_name[op.operands[0]]
    return op


def _moves(graph: Graph, op: Op) -> Iterator[tuple[Op, list[Op]]]:
    """The op and those before it that hold the same heads, as [batch, heads, 1, size] or [batch, 1, heads, size].

    Each comes with the casts and views from there.
    """
    path, (samples, *middle, size) = list[Op](), _in_four(op)
    while _in_four(op) in ((samples, *middle, size), (samples, *middle[::-1], size)):
        yield op, path
        if permutation(op) != [0, 2, 1, 3] and op.kind not in ("view", "_to_copy", "clone"):
            return
        source = graph.by_name[op.operands[0]]
        if source.tensor.dtype not in FLOAT_SIZES or source.tensor.device != op.tensor.device:
            return
        op, path = source, [*path, op]


def _took(found: Attention, *ops: Op) -> bool:
    """Takes the ops into the region, if nothing else reads them."""
    inside = {op.name for op in (*found.region, *ops)}
    if is_private := all(user.name in inside for op in ops for user in found.graph.users(op)):
        found.take(*ops)
    return is_private
