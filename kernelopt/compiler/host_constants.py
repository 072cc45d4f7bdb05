"""Writing the scalars that a model makes on the host into its ATen graph, as numbers.

A trace keeps each as a buffer, which Inductor takes for an input. It then cannot fold the value into a kernel, as it
does for stock `torch.compile`, and no CUDA graph can hold the call.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule


def write_out_scalars(module: GraphModule, captured: GraphModule) -> None:
    """A tensor that Dynamo's graph holds may be the model's own, and change. Its `torch.tensor` calls are not held."""
    if any(not each.ndim for each in captured.buffers()):
        return
    for node in module.graph.find_nodes(op="get_attr"):
        value: Any = getattr(module, node.target, None)
        if type(value) is not torch.Tensor or value.ndim or value.device.type != "cpu" or value.is_complex():
            continue
        with unset_fake_temporarily():
            number = value.item()
        with module.graph.inserting_before(node):  # Inductor folds `full` as a vector, which no GPU op takes
            options = {"dtype": value.dtype, "device": value.device}
            written = module.graph.call_function(torch.ops.aten.scalar_tensor.default, (number,), options)
        for own in (*(user for user in node.users if user.target is torch.ops.aten.lift_fresh_copy.default), node):
            own.replace_all_uses_with(written)
            module.graph.erase_node(own)
        written.meta = node.meta
        if not module.graph.find_nodes(op="get_attr", target=node.target):
            delattr(module, node.target)
    module.recompile()
