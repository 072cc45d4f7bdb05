"""ATen forms of the ops that our edits define in Python, for a package that runs where those are not registered."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

_EVERYWHERE = ("aten", "prims")


def _checked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, filled: torch.Tensor,
    safe: torch.Tensor, scale: float,
) -> torch.Tensor:  # fmt: skip
    """If any row is in doubt, all are written out, and those in doubt are taken from there."""

    def repaired(fused: Any, doubtful: Any, query: Any, key: Any, value: Any, bias: Any, filled: Any) -> Any:
        written = torch.where(filled, bias, query @ key.mT * scale + bias).softmax(-1) @ value
        return (torch.where(doubtful[..., None], written.transpose(1, 2), fused).contiguous(),)

    def kept(fused: Any, *others: Any) -> Any:
        return (fused.clone(),)

    fused = F.scaled_dot_product_attention(query, key, value, bias, scale=scale).transpose(1, 2).contiguous()
    doubtful = ~(safe.transpose(1, 2) & fused.sum(-1).isfinite())
    # A branch's operands may not share memory.
    operands = (fused, doubtful, *(each.clone() for each in (query, key, value)), bias, filled)
    return torch.ops.higher_order.cond(doubtful.any(), repaired, kept, operands)[0].transpose(1, 2)


PLAIN_FORMS: dict[str, Callable[..., Any]] = {"checked.attention.default": _checked_attention}


def python_ops(module: GraphModule) -> set[Any]:
    """The graph's ops that torch itself does not have."""
    targets = {node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    return {target for target in targets if target.namespace not in _EVERYWHERE}
