"""The GPU's fused attention ops by their definition.

None of them takes float64, and only one takes float32, so a region that holds one has no other way to its truth.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_aten = torch.ops.aten
_FLASH = _aten._scaled_dot_product_flash_attention.default
FUSED_OPS = frozenset(
    {_FLASH, _aten._scaled_dot_product_efficient_attention.default, _aten._scaled_dot_product_cudnn_attention.default}
)
_CHUNK = 2**25  # scores at a time, to keep within the memory that a check has booked


def attention(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The op's result, laid out as the op leaves it, and the logarithm of each row's total. The rest are empty."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    if given.get("dropout_p"):
        return op(*args, **kwargs)
    query, key, value, bias = given["query"], given["key"], given["value"], given.get("attn_bias")
    (samples, heads, rows, size), count = query.shape, key.shape[2]
    scale = size**-0.5 if given.get("scale") is None else given["scale"]
    is_by_query = "efficient" in op.name() or query.stride(1) < query.stride(2)
    out = query.new_empty(samples, *((rows, heads) if is_by_query else (heads, rows)), value.shape[3])
    out, totals = out.transpose(1, 2) if is_by_query else out, query.new_empty(samples, heads, rows)
    # Flash attention aligns its triangle with the last key, and the others with the first.
    last_seen = torch.arange(rows, device=query.device)[:, None] + (count - rows if op is _FLASH else 0)
    columns, step = torch.arange(count, device=query.device), max(_CHUNK // max(heads * count, 1), 1)
    for sample in range(samples):
        keys, values = (each[sample].repeat_interleave(heads // each.shape[1], 0) for each in (key, value))
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            scores = query[sample, :, part] @ keys.mT * scale
            if bias is not None:
                scores += bias.expand(samples, heads, rows, count)[sample, :, part]
            if given.get("is_causal"):
                scores.masked_fill_(columns > last_seen[part], -math.inf)
            out[sample, :, part], totals[sample, :, part] = (
                torch._safe_softmax(scores, -1) @ values,
                scores.logsumexp(-1),
            )
    return out, totals, *(None if "Tensor" in str(each.type) else 0 for each in op._schema.returns[2:])
