"""Attention by the kernel that suits its type, mask and sizes, with what the graph proves of its mask as arguments.

Our tiled kernel takes fp32 as two fp16 terms, and skips hidden keys. In 16 bits, PyTorch's own kernels are offered
too, with a causal flag and grouped heads. fp32 heads too wide for a tile become two-term products.
"""

from collections.abc import Callable, Iterator

from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import has_fixed_strides
from kernelopt.rules.matching.attention import Attention, attentions
from kernelopt.rules.matching.savings import KERNEL_MS, Match, arithmetic_ms, measured_ms, offer, pass_ms
from kernelopt.rules.matching.views import FLOAT_WIDTHS, is_real
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

_WIDEST_TILED_HEAD, _WIDEST_FLASH_HEAD = 128, 256
_HEAD_ALIGNMENT = 8  # elements; flash attention refuses other sizes, and over a range ours would compile again
_TILE = 64
_TILE_START = 96  # what starting and ending a tile of queries costs, in keys
_FEW_ROWS = 4  # as in the kernel
_SHORTEST_PART, _MOST_PARTS = 128, 64
_PROGRAMS = 8  # for each multiprocessor, to keep enough loads in flight
_DEEP_STAGES_BYTES = 192 << 10  # the shared memory that the two-term matmul's usual tile needs
_SCORES_SHARE = 1 / 16  # of the device's memory, which scores that are written out may take
# Shares of the device's ceilings.
_TILED_SHARE, _PRODUCT_SHARE, _STREAM_SHARE = 0.4, 0.65, 0.8
_VENDOR_SHARE, _FLASH_SHARE, _BIASED_VENDOR_SHARE = 0.5, 0.35, 0.25


def propose(context: RuleContext) -> Iterator[Proposal]:
    if not has_tensor_cores(context):
        return
    found = [each for graph in context.dispatch.graphs for each in attentions(graph) if is_usable(each)]

    def matches(kernel: Callable[[RuleContext, Attention], Match | None]) -> list[Match]:
        return [match for each in found if (match := kernel(context, each)) and match[1] > 0]

    evidence = "attention runs without tensor cores, over hidden keys, or on a kernel that is planned for each shape"
    yield from offer(context, "tiled attention", "tiled_attention.attention", "tensor_cores", evidence, matches(_tiled))
    evidence = "attention is given a written-out mask or repeated heads, or is planned for each shape"
    yield from offer(
        context, "attention's own arguments", "vendor_attention.vendor_attention", "fusion", evidence, matches(_vendor)
    )
    if wide := matches(_wide):
        source = whole_source("wide_attention")
        edit = context.edit("two-term attention", source, "wide_attention", [site for site, _ in wide])
        evidence = f"fp32 attention with wide heads runs without tensor cores (sites: {len(wide)})"
        yield Proposal(edit, "tensor_cores", evidence, sum(saving for _, saving in wide))


def has_tensor_cores(context: RuleContext) -> bool:
    return (context.hardware.capability or (0, 0)) >= (8, 0) and "half" in context.hardware.flops_per_ms


def fits_a_tile(found: Attention) -> bool:
    return max(found.sizes[4:]) <= _WIDEST_TILED_HEAD


def is_usable(found: Attention) -> bool:
    query = found.operands[0].source.tensor
    is_aligned = not any(size % _HEAD_ALIGNMENT for size in found.sizes[4:])
    return query.device == "cuda" and query.dtype != "float64" and (is_aligned or not is_varying(found))


def is_varying(found: Attention) -> bool:
    inputs = (*(each.source for each in found.operands), *found.tables)
    return varies(*found.sizes) or not all(has_fixed_strides(found.graph, op) for op in inputs)


def _width(found: Attention) -> int:
    return FLOAT_WIDTHS[found.operands[0].source.tensor.dtype]


def _site(found: Attention, **constants: object) -> Site:
    return found.site(varying=is_varying(found), **constants)


def _cache_ms(context: RuleContext, found: Attention) -> float:
    """To read the keys and the values once."""
    samples, _, _, count, size, value_size = map(int, found.sizes)
    elements = samples * int(found.operands[1].shape[1]) * count * (size + value_size)
    return context.hardware.memory_ms(elements * _width(found))


def tiled_ms(context: RuleContext, found: Attention) -> float:
    samples, heads, rows, count, size, value_size = map(int, found.sizes)
    hardware, is_split, cache_ms = context.hardware, _width(found) == 4, _cache_ms(context, found)
    padded = sum(max(16, 1 << (n - 1).bit_length()) for n in (size, value_size))
    keys = (count + _TILE) / 2 if found.causal else _rounded(count, _TILE)
    flops = 2 * samples * heads * _rounded(rows, _TILE) * (keys + _TILE_START) * padded * (3 if is_split else 1)
    ms = max(flops / (hardware.flops_per_ms["half"] * _TILED_SHARE), cache_ms + 2 * pass_ms(context, found.region[-1]))
    return float(ms + (2 * cache_ms + 2 * KERNEL_MS if is_split else KERNEL_MS))


def _tiled(context: RuleContext, found: Attention) -> Match | None:
    if not fits_a_tile(found):
        return None
    (samples, heads, rows, count), key_heads = map(int, found.sizes[:4]), int(found.operands[1].shape[1])
    hardware, ms = context.hardware, tiled_ms(context, found)
    parts, readers = 0, -(-(heads // key_heads * rows) // _FEW_ROWS)
    streamed = readers * _cache_ms(context, found) / _STREAM_SHARE + KERNEL_MS
    if not varies(found.sizes[2]) and not found.gain and streamed < ms:
        wanted = min(
            _PROGRAMS * hardware.multiprocessors // (samples * key_heads * readers),
            count // _SHORTEST_PART,
            _MOST_PARTS,
        )
        ms, parts = streamed, 1 << max(wanted - 1, 0).bit_length()
    return _site(found, parts=parts, ignores_hidden=found.has_causal_flag), stock_ms(context, found) - ms


def _vendor(context: RuleContext, found: Attention) -> Match | None:
    if not found.is_fused or _width(found) != 2 or found.biases:
        return None
    if found.causal and not found.fill_is_final:
        return None  # a score could make up for the fill, which a causal flag cannot tell
    varying, (size, value_size), core = is_varying(found), found.sizes[4:], found.core
    is_grouped = found.operands[1].shape[1] != found.operands[0].shape[1]
    if found.mask:  # only cuDNN takes one beside grouped heads
        if found.causal or found.mask_by_query or varying or (is_grouped and "cudnn" not in core.kind):
            return None
    elif size != value_size or size > _WIDEST_FLASH_HEAD or (varying and found.causal and not found.is_square):
        return None
    bias = found.graph.operand(core, "attn_bias") or found.graph.operand(core, "attn_mask")
    drops_bias = bias and (not found.mask or (bias.tensor.shape[-2] > 1 and bias.tensor.strides[-2] > 0))
    drops_repeats = found.operands[1].shape[1] != found.graph.by_name[core.args["key"]["ref"]].tensor.shape[1]
    if not (drops_bias or drops_repeats or _is_planned(found)):
        return None
    share = _BIASED_VENDOR_SHARE if found.mask else _FLASH_SHARE if varying else _VENDOR_SHARE
    ms = _flops(found) * (0.6 if found.causal else 1) / (context.hardware.flops_per_ms["half"] * share)
    ms += 2 * KERNEL_MS if found.causal and not found.has_causal_flag else 0  # to look for what is not finite
    return _site(found), stock_ms(context, found) - ms


def _wide(context: RuleContext, found: Attention) -> Match | None:
    samples, heads, rows, count, size, value_size = map(int, found.sizes)
    hardware, scores = context.hardware, 4 * samples * heads * rows * count
    if not found.is_fused or _width(found) != 4 or fits_a_tile(found):
        return None
    if scores > _SCORES_SHARE * hardware.memory_bytes:
        return None
    if found.has_causal_flag:
        return None  # the second product would spread a hidden NaN to every row
    operands = 4 * samples * (heads * rows * size + int(found.operands[1].shape[1]) * count * (size + value_size))
    passes = 14 if found.tables or found.causal else 5
    ms = 3 * _flops(found) / (hardware.flops_per_ms["half"] * _PRODUCT_SHARE) + 9 * KERNEL_MS
    ms += hardware.memory_ms(2 * operands + passes * scores)
    block_k = 64 if (hardware.shared_memory_bytes or 0) >= _DEEP_STAGES_BYTES else 32
    return _site(found, block_k=block_k, tma=(hardware.capability or (0,))[0] == 9), stock_ms(context, found) - ms


def _flops(found: Attention) -> int:
    samples, heads, rows, count, size, value_size = map(int, found.sizes)
    return 2 * samples * heads * rows * count * (size + value_size)


def _is_planned(found: Attention) -> bool:
    """Whether cuDNN builds a plan at each new size, which takes far longer than the call."""
    return "cudnn" in found.core.kind and varies(*found.sizes)


def stock_ms(context: RuleContext, found: Attention) -> float:
    """The region's time now: as measured, or else from the ceilings."""
    graph, core, ceilings = found.graph, found.core, context.hardware.flops_per_ms
    ceiling = ceilings["float32" if _width(found) == 4 else "half"]
    ms = 2 * pass_ms(context, *(op for op in found.region if op.kind == "clone" and is_real(op)))
    if not found.is_fused:
        # The vendor's products of small matrices are far from the ceilings.
        products = (op for op in found.region if op.is_vendor)
        measured = sum(measured_ms(context, *map(graph.by_name.__getitem__, op.operands)) for op in products)
        least = arithmetic_ms(context, core, _flops(found)) + 2 * pass_ms(context, core)
        return float(ms + max(measured, least) + 2 * pass_ms(context, core))
    share = _BIASED_VENDOR_SHARE if _width(found) == 2 and len(core.operands) > 3 else _VENDOR_SHARE
    estimate = _flops(found) * (0.6 if core.args["is_causal"] else 1) / (ceiling * share)
    own = measured_ms(context, *(graph.by_name[name] for name in core.operands[:3])) or estimate
    return float(ms + (max(own, estimate) * 2 if _is_planned(found) else own))


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
