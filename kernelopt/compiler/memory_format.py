"""The memory format edit: every convolution gets its operands in one layout."""

import operator

import torch
from torch.fx import GraphModule, Node

from kernelopt.compiler.capture import tensor_type, trace
from kernelopt.compiler.graph_edit import in_order

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Ops whose result depends on how their first operand lies in memory, or that accept only some layouts.
_READ_STRIDES = (
    aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default,
    aten._reshape_alias.default, aten.view.dtype, aten.view_as_complex.default,
)  # fmt: skip


def convolutions(module: GraphModule) -> list[Node]:
    nodes = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    return [node for node in nodes if node.meta["val"].ndim in _CHANNELS_LAST]


def with_memory_format(module: GraphModule, channels_last: bool) -> GraphModule:
    """The same graph, whose outputs keep the layout that the caller would have had."""
    graph = module.graph
    for base in dict.fromkeys(_base(node.args[0]) for node in graph.nodes if node.target in _READ_STRIDES):
        if base.op == "call_function":
            _keep_layout(base)
    for node in convolutions(module):
        layout = _CHANNELS_LAST[node.meta["val"].ndim] if channels_last else torch.contiguous_format
        with graph.inserting_before(node):
            for index in (0, 1):
                node.update_arg(index, graph.call_method("contiguous", (node.args[index],), {"memory_format": layout}))
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.native_group_norm.default and node.meta["val"][0].is_cuda:
            # CUDA's kernel takes only contiguous input; the copy that group_norm makes for it was not traced.
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_method("contiguous", (node.args[0],)))
    module.recompile()
    values = [node.meta.get("val") if node is not None else None for node in graph.output_node().args[0]]
    layouts = [tensor_type(value) if torch.is_tensor(value) else None for value in values]

    def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [
            result if like is None or tensor_type(result).strides == like.strides else in_order(result, like)
            for result, like in zip(module(*inputs), layouts, strict=True)
        ]

    traced = trace(call, [node.meta["val"] for node in graph.find_nodes(op="placeholder")])
    for new, old in zip(*(each.find_nodes(op="placeholder") for each in (traced.graph, graph)), strict=True):
        new.meta = old.meta | new.meta
    return traced


def _base(node: Node) -> Node:
    """The tensor that owns the node's memory. `as_strided` can reach all of it."""
    maker = node.args[0] if node.target is operator.getitem else node
    return _base(maker.args[0]) if getattr(maker.target, "is_view", False) else node


def _keep_layout(node: Node) -> None:
    """Its readers get it as it was captured, whatever layout its own operands now have."""
    like = tensor_type(node.meta["val"])

    def as_captured(tensor: torch.Tensor) -> torch.Tensor:
        return in_order(tensor, like)

    with node.graph.inserting_after(node):
        kept = node.graph.call_function(as_captured, (node,))
    node.replace_all_uses_with(kept, delete_user_cb=lambda user: user is not kept)
