"""PyTorch's one op for a transformer's encoder layer, as the ops that it runs.

It is plain torch, so it is traced into the graph, where other rules find its products, attention and norms.

This file is copied whole into artifacts, so it imports only torch.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

_HEAD_ALIGNMENT = 8  # elements; with other head sizes the op stores its scores
_PADDING = 1  # the type of a mask that has one row for each sample


def encoder_layer(
    x: torch.Tensor, *tensors: torch.Tensor, heads: int, mask_type: int | None, gelu: bool, norm_first: bool, eps: float
) -> torch.Tensor:
    """The tensors come in the op's own order: six pairs of a weight and a bias, and then any mask."""
    packed, out, first_norm, second_norm, up, down = (tensors[place : place + 2] for place in range(0, 12, 2))
    hidden = _hidden(tensors[12], mask_type) if tensors[12:] else None

    def attend(rows: torch.Tensor) -> torch.Tensor:
        parts = F.linear(rows, *packed).unflatten(2, (3, heads, -1))
        query, key, value = (parts.select(2, part).transpose(1, 2) for part in range(3))
        return F.linear(_attention(query, key, value, hidden).transpose(1, 2).flatten(2), *out)

    def feed_forward(rows: torch.Tensor) -> torch.Tensor:
        wide = F.linear(rows, *up)
        # On a GPU the op computes GELU's tanh form in every type, although the layer names the exact one.
        return F.linear(F.gelu(wide, approximate="tanh" if x.is_cuda else "none") if gelu else wide.relu(), *down)

    def normed(rows: torch.Tensor, norm: Sequence[torch.Tensor]) -> torch.Tensor:
        return F.layer_norm(rows, rows.shape[-1:], norm[0], norm[1], eps)

    x = x.contiguous()
    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        x = block(normed(x, norm)) + x if norm_first else normed(block(x) + x, norm)
    return x


def _hidden(mask: torch.Tensor, mask_type: int | None) -> torch.Tensor:
    """Where a key is hidden, in a shape that broadcasts to the scores'. The op adds no mask: any value but 0 hides."""
    if mask_type == _PADDING:
        mask = mask[:, None, None]
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())] != 0


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, hidden: torch.Tensor | None
) -> torch.Tensor:
    """Fused just where the op's is, since a fused kernel gives zeros for a row that sees no key, and the op NaN."""
    size = query.shape[-1]
    if hidden is None and query.is_cuda and query.dtype != torch.float64 and size % _HEAD_ALIGNMENT == 0:
        return F.scaled_dot_product_attention(query, key, value)
    # Rules take a factor of the scores into their kernels, but in fp16 the unscaled scores could overflow.
    scores = (query * size**-0.5) @ key.mT if query.dtype == torch.float16 else query @ key.mT * size**-0.5
    return (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1) @ value
