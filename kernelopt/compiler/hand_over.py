"""Passing results between the sites of one edit in channels-last order, where nothing else reads them.

A site offers that with the constant `layout="either"`. Its edit must then accept inputs with any strides.
"""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch.fx import GraphModule, Node

from kernelopt.compiler.capture import tensor_type
from kernelopt.compiler.graph_edit import in_order
from kernelopt.ir.pattern import Site

_CAPTURED = "kernelopt_captured"  # in a node's meta: its type before it was handed over


def handed_over(module: GraphModule, sites: Sequence[Site]) -> list[Site]:
    """Gives such results their new strides in the module. The sites that it returns ask for those."""
    nodes = {node.name: node for node in module.graph.nodes}
    inside = {name for site in sites for name in site.ops}
    settled = list(sites)
    for place, site in enumerate(sites):
        node = nodes[site.outputs[0]]
        if site.constants.get("layout") == "either" and inside.issuperset(user.name for user in node.users):
            value = node.meta["val"]
            node.meta[_CAPTURED] = tensor_type(value)
            node.meta["val"] = value.new_empty((value.shape[0], *value.shape[2:], value.shape[1])).movedim(-1, 1)
            settled[place] = replace(site, constants=site.constants | {"layout": "channels_last"})
    return settled


def as_captured(argument: Node, source: Node) -> Node:
    """The argument, which stands for `source`, in the layout that the model's own ops read.

    Some of them accept no other, and cuDNN chooses its arithmetic by the layout.
    """
    if (like := source.meta.get(_CAPTURED)) is None:
        return argument

    def restored(tensor: torch.Tensor) -> torch.Tensor:
        return in_order(tensor, like)

    return argument.graph.call_function(restored, (argument,))
