"""Graph edits: cutting a region out of an ATen graph and putting a function in its place."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import GraphModule, Node

from kernelopt.dispatch.capture import is_random, tensor_type, trace
from kernelopt.dispatch.code import load_source, uses_triton
from kernelopt.dispatch.graph import TensorType
from kernelopt.recipe import GraphEdit, Site
from kernelopt.record import digest

_LIBRARY = torch.library.Library("kernelopt", "FRAGMENT")


class EditError(Exception):
    """An edit does not fit the code that it is applied to."""


def replacement(edit: GraphEdit, site: Site) -> Callable[..., tuple[Any, ...]]:
    entry = functools.partial(getattr(load_source(edit.source), edit.entry), **site.constants)

    def call(*inputs: Any) -> tuple[Any, ...]:
        result = entry(*inputs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    return call


def extract(module: GraphModule, site: Site) -> GraphModule:
    """The region alone, as a function from the site's inputs to its outputs."""
    inputs, region, outputs = _locate(module, site)
    graph = torch.fx.Graph()
    arguments = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    copies = dict(zip(inputs, arguments, strict=True))
    for node in region:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(module, graph)


def splice(module: GraphModule, edit: GraphEdit, site: Site) -> None:
    inputs, region, outputs = _locate(module, site)
    function = replacement(edit, site)
    wanted = tuple(tensor_type(node.meta["val"]) for node in outputs)
    if uses_triton(edit.source):
        function = _opaque(
            function, digest(edit.source, edit.entry, site.constants, wanted, len(inputs)), len(inputs), wanted
        )
    # Plain torch code is traced into the graph instead, where Inductor can fuse it with its neighbours.
    body = trace(lambda *values: _conform(function(*values), wanted), [node.meta["val"] for node in inputs])
    with module.graph.inserting_after(region[-1]):
        anchor = module.graph.call_function(operator.pos)
    with module.graph.inserting_before(anchor):
        results = _inline(module, body, inputs, prefix=f"e{digest(site.outputs)[:6]}_")
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in region)
    for node in (anchor, *reversed(region)):
        module.graph.erase_node(node)
    stable_topological_sort(module.graph)
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or is_random(node))
    module.recompile()


def _locate(module: GraphModule, site: Site) -> tuple[list[Node], list[Node], list[Node]]:
    nodes = {node.name: node for node in module.graph.nodes}
    if missing := [name for name in (*site.ops, *site.inputs, *site.outputs) if name not in nodes]:
        raise EditError(f"the graph has no op named {', '.join(missing)}")
    region = [node for name, node in nodes.items() if name in site.ops]
    inputs, outputs = [nodes[name] for name in site.inputs], [nodes[name] for name in site.outputs]
    inside = set(region)
    for node in region:
        if node.op != "call_function" or is_random(node) or node.is_impure():
            raise EditError(f"{node.name} cannot be replaced: it is an input, is random, or writes in place")
        if unlisted := [read.name for read in node.all_input_nodes if read not in (*region, *inputs)]:
            raise EditError(f"the region reads {', '.join(unlisted)}, which is not among its inputs")
        if node not in outputs and not inside.issuperset(node.users):
            raise EditError(f"{node.name} is read outside the region, but is not among its outputs")
    if odd := [node.name for node in (*inputs, *outputs) if not torch.is_tensor(node.meta.get("val"))]:
        raise EditError(f"{', '.join(odd)} is not a tensor: take its getitem ops into the region too")
    reached = set(region)
    for node in nodes.values():
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    if cyclic := [node.name for node in inputs if node in reached]:
        raise EditError(f"the input {', '.join(cyclic)} depends on the region itself")
    return inputs, region, outputs


def _conform(results: Sequence[Any], wanted: Sequence[TensorType]) -> tuple[torch.Tensor, ...]:
    """Check shapes and types, and give each result the strides that later views rely on."""
    if len(results) != len(wanted):
        raise EditError(f"the replacement returns {len(results)} values, not {len(wanted)}")
    conformed = []
    for result, expected in zip(results, wanted, strict=True):
        if not isinstance(result, torch.Tensor):
            raise EditError(f"the replacement returns a {type(result).__name__}, not a tensor")
        if result.shape != expected.shape or result.dtype != getattr(torch, expected.dtype):
            raise EditError(f"the replacement returns {tensor_type(result)}, not {expected}")
        conformed.append(in_order(result, expected))
    return tuple(conformed)


def in_order(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    """The tensor, dense, with its dimensions laid out in the order of `like`."""
    if tensor.stride() == like.strides and tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=lambda dim: -like.strides[dim])
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])


def _opaque(
    function: Callable[..., tuple[Any, ...]], key: str, arity: int, wanted: Sequence[TensorType]
) -> Callable[..., Any]:
    """Register the function as an op that the compiler calls but never looks into."""
    name = f"edit_{key}"

    def fake(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(
            in_order(inputs[0].new_empty(like.shape, dtype=getattr(torch, like.dtype)), like) for like in wanted
        )

    if not hasattr(torch.ops.kernelopt, name):
        arguments = ", ".join(f"Tensor input{index}" for index in range(arity))
        _LIBRARY.define(f"{name}({arguments}) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
        _LIBRARY.impl(name, lambda *inputs: _conform(function(*inputs), wanted), "CompositeExplicitAutograd")
        torch.library.register_fake(f"kernelopt::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.kernelopt, name).default


def _inline(module: GraphModule, body: GraphModule, inputs: Sequence[Node], prefix: str) -> list[Node]:
    """Names carry a prefix of the site, so that they do not depend on which other edits were applied."""
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node.is_impure():
            raise EditError("the replacement writes to one of its inputs, or draws random numbers")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        target = node.target
        if node.op == "get_attr":
            target = prefix + node.target
            module.register_buffer(target, getattr(body, node.target))
        copies[node] = module.graph.create_node(node.op, target, args, kwargs, name=prefix + node.name)
        copies[node].meta = dict(node.meta)
    return [copies[node] for node in body.graph.output_node().args[0]]
