"""Telling Inductor of a graph's custom ops before it meets them.

On meeting one that it does not know, torch 2.11 prints the op's operands and all that they came from, for a log. Where
edits feed each other along a residual stream, that text doubles with each layer, and a compile never ends.
"""

import torch
from torch._inductor import config, lowering
from torch._library.utils import get_layout_constraint_tag, is_builtin
from torch.fx import GraphModule


def declare_custom_ops(module: GraphModule) -> None:
    """Each is called as it is, with the layouts that its tags ask for, which is what Inductor would settle on."""
    for target in {node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}:
        if config.implicit_fallbacks and not is_builtin(target) and target not in lowering.lowerings:
            constraint = lowering.tag_to_layout_constraint(get_layout_constraint_tag(target, with_default=True))
            lowering.make_fallback(target, constraint, warn=False, override_decomp=True)
