"""Splitting an fp32 operand of a product into two fp16 terms, with the statistics that tell what that lost.

A *line* is a row of the left operand or a column of the right. Each line is scaled by a power of two so that its
largest magnitude lies in [2^14, 2^15), and each element becomes two fp16 terms, `x = hi + lo / 2^11`. Elements under
about 2^-28 of their line's largest fall below fp16's normal range and keep only an absolute accuracy; a line that
holds one is *lossy*.

An edit gets this file's text in place of the import that names it.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

# Lifts `lo` to the range of `hi`, so that it does not underflow first.
_LO_GAIN = tl.constexpr(2.0**11)
_FP16_MIN_NORMAL = tl.constexpr(2.0**-14)
# Scaled. Low enough that nearly all of a normal line is "large", high enough that a few products of two
# large elements outweigh the loss.
_LARGE = tl.constexpr(8.0)
_NON_FINITE = tl.constexpr(255)

# Rows of the statistics table. They are integers so that atomic sums do not depend on their order.
_EXPONENT = tl.constexpr(0)  # biased fp32 exponent of the line's largest magnitude
_LOSSY = tl.constexpr(1)  # nonzero if the line is lossy or not finite
_ENERGY = tl.constexpr(2)  # sum of the scaled squares in units of `_energy_unit`, rounded up
_LARGE_COUNT = tl.constexpr(3)
_STATISTICS = 4

# The most elements that one program splits: 32 a thread at 16 warps.
_MAX_SPLIT_TILE = 16384
# The lines that a program splits together, where K is the slow axis: a 32-byte sector of whole ones, or else four.
_NEIGHBOURS = 8, 32
# The most of a line that one program splits, where lines may be of any length.
_VARYING_CHUNK = 256
# For each thing that may vary between calls, the kernels' arguments that vary with it.
_FOLLOWERS = {
    "batches": ("batches", "all_lines", "a_lines", "b_lines"),
    "m": ("m", "a_lines", "a_batch_lines"),
    "n": ("n", "b_lines", "b_batch_lines"),
    "k": ("depth",),
    "a": ("a", "a_stride_batch", "a_stride_m", "a_stride_k"),
    "b": ("b", "b_stride_batch", "b_stride_k", "b_stride_n"),
    "bias": ("bias", "bias_stride_batch", "bias_stride_m"),
    # Of the one operand that is being split.
    "lines": ("lines", "all_lines"),
    "line strides": ("source", "stride_batch", "stride_line"),
    "k strides": ("source", "stride_batch", "stride_k"),
}


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Exact for exponents from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale_exponent(peak_exponent: tl.tensor) -> tl.tensor:
    # The cap keeps the scale finite. It still lifts the smallest denormal into fp16's range.
    return tl.minimum(127 + 14 - peak_exponent, 127)


@triton.jit
def _peak_exponent(x: tl.tensor) -> tl.tensor:
    # On the bits, because a floating-point max drops NaNs.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1) >> 23


@triton.jit
def _energy_unit(depth: tl.tensor) -> tl.tensor:
    # A scaled square is under 2^30, so this keeps a line's sum within int32 at any K.
    return tl.cast(tl.cdiv(depth, 2**20), tl.float32) * 2.0**20


@triton.jit
def _load_chunk(
    source: tl.tensor, lines: tl.tensor, depth: tl.tensor,
    stride_batch: tl.tensor, stride_line: tl.tensor, stride_k: tl.tensor,
    LINES: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's elements, their line numbers across batches, which lines exist, and their k."""
    chunks = tl.cdiv(depth, CHUNK)
    blocks = tl.cdiv(lines, LINES)
    block = tl.program_id(0) // chunks
    batch = (block // blocks).to(tl.int64)
    line = (block % blocks).to(tl.int64) * LINES + tl.arange(0, LINES)
    k = (tl.program_id(0) % chunks).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    exists = line < lines
    pointers = source + batch * stride_batch + line[:, None] * stride_line + k[None, :] * stride_k
    x = tl.load(pointers, mask=exists[:, None] & (k < depth)[None, :], other=0.0)
    return x, batch * lines + line, exists, k


@triton.jit
def _peak_kernel(
    source: tl.tensor, statistics: tl.tensor, lines: tl.tensor, depth: tl.tensor,
    stride_batch: tl.tensor, stride_line: tl.tensor, stride_k: tl.tensor,
    LINES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    x, line, exists, _ = _load_chunk(source, lines, depth, stride_batch, stride_line, stride_k, LINES, CHUNK)
    tl.atomic_max(statistics + line, _peak_exponent(x), mask=exists, sem="relaxed")


@triton.jit
def _split_kernel(
    source: tl.tensor, statistics: tl.tensor, lines: tl.tensor, depth: tl.tensor,
    stride_batch: tl.tensor, stride_line: tl.tensor, stride_k: tl.tensor,
    terms: tl.tensor, all_lines: tl.tensor,
    LINES: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, WHOLE_LINES: tl.constexpr,
) -> None:  # fmt: skip
    x, line, exists, k = _load_chunk(source, lines, depth, stride_batch, stride_line, stride_k, LINES, CHUNK)
    _store_split(x, line, exists, k, statistics, depth, terms, all_lines, BLOCK_K, WHOLE_LINES)


@triton.jit
def _store_split(
    x: tl.tensor, line: tl.tensor, exists: tl.tensor, k: tl.tensor, statistics: tl.tensor, depth: tl.tensor,
    terms: tl.tensor, all_lines: tl.tensor, BLOCK_K: tl.constexpr, WHOLE_LINES: tl.constexpr,
) -> None:  # fmt: skip
    table = statistics + line
    pitch = tl.cast(all_lines, tl.int64)
    peak = _peak_exponent(x) if WHOLE_LINES else tl.load(table, mask=exists, other=0)
    scaled = x * _power_of_two(_scale_exponent(peak))[:, None]
    hi = scaled.to(tl.float16)
    lo = ((scaled - hi.to(tl.float32)) * _LO_GAIN).to(tl.float16)

    padded = tl.cdiv(depth, BLOCK_K) * BLOCK_K
    pointers = terms + line[:, None] * padded * 2 + (k + k // BLOCK_K * BLOCK_K)[None, :]
    mask = exists[:, None] & (k < padded)[None, :]
    tl.store(pointers, hi, mask=mask)
    tl.store(pointers + BLOCK_K, lo, mask=mask)

    # Zero is tested before scaling, which can itself underflow.
    tiny = (tl.abs(scaled) < _FP16_MIN_NORMAL) & (x != 0.0)
    lossy = tl.max(tiny.to(tl.int32), axis=1) | (peak == _NON_FINITE).to(tl.int32)
    squares = tl.where(peak == _NON_FINITE, 0.0, tl.sum(scaled * scaled, axis=1))
    energy = tl.ceil(squares / _energy_unit(depth)).to(tl.int32)
    large = tl.sum((tl.abs(scaled) >= _LARGE).to(tl.int32), axis=1)
    if WHOLE_LINES:
        tl.store(table, peak, mask=exists)
        tl.store(table + pitch * _LOSSY, lossy, mask=exists)
        tl.store(table + pitch * _ENERGY, energy, mask=exists)
        tl.store(table + pitch * _LARGE_COUNT, large, mask=exists)
    else:
        tl.atomic_max(table + pitch * _LOSSY, lossy, mask=exists & (lossy != 0), sem="relaxed")
        tl.atomic_add(table + pitch * _ENERGY, energy, mask=exists, sem="relaxed")
        tl.atomic_add(table + pitch * _LARGE_COUNT, large, mask=exists, sem="relaxed")


class _Split(NamedTuple):
    terms: torch.Tensor  # fp16, a row for each line: block_k of hi, block_k of lo, and so on, padded with 0
    statistics: torch.Tensor
    all_lines: int
    batch_lines: int  # from one batch's first line to the next's; 0 where all share one matrix


def _cdiv(a: int, b: int) -> int:
    # triton.cdiv goes through a wrapper that costs microseconds on the host.
    return (a + b - 1) // b


def _serving(kernel: Any, varying: tuple[str, ...]) -> Any:
    """Triton compiles anew when an integer becomes 1 or a multiple of 16. This kernel does not, for what varies."""
    return _unspecialized(kernel.fn, varying) if varying else kernel


@functools.cache
def _unspecialized(function: Any, varying: tuple[str, ...]) -> Any:
    return triton.jit(function, do_not_specialize=[name for each in varying for name in _FOLLOWERS[each]])


def _split(source: torch.Tensor, block_k: int, varying: tuple[str, ...], name: str, lines_name: str) -> _Split:
    """Split a [batches, lines, K] view into fp16 terms. The names are what `varying` calls it and its lines."""
    batches, lines, depth = source.shape
    strides = source.stride()
    shared = strides[0] == 0 or ("batches" not in varying and batches == 1)
    if shared:
        batches = 1
    all_lines = batches * lines
    padded = _cdiv(depth, block_k) * block_k

    # Where K is the slow axis, a program needs neighbouring lines for its reads to coalesce.
    k_major = strides[2] <= strides[1] or strides[1] == 0 or (lines_name not in varying and lines == 1)
    fewest_whole, fewest_cut = (1, 1) if k_major else _NEIGHBOURS
    if "k" in varying:
        whole_lines, chunk = False, max(block_k, min(_VARYING_CHUNK, 4096 // fewest_cut))
    else:
        chunk = 1 << (padded - 1).bit_length()
        whole_lines = chunk * fewest_whole <= _MAX_SPLIT_TILE
        chunk = chunk if whole_lines else max(block_k, 4096 // fewest_cut)
    tile_lines = max(fewest_whole if whole_lines else fewest_cut, 4096 // chunk)
    if whole_lines and not k_major:  # two sectors where they fit, which are read a quarter faster
        tile_lines = max(tile_lines, min(2 * fewest_whole, _MAX_SPLIT_TILE // chunk))
    grid = (batches * _cdiv(lines, tile_lines) * _cdiv(depth, chunk),)
    warps = tile_lines * chunk // 1024

    terms = source.new_empty((all_lines, 2 * padded), dtype=torch.float16)
    allocate = source.new_empty if whole_lines else source.new_zeros
    statistics = allocate((_STATISTICS, all_lines), dtype=torch.int32)
    operand = (source, statistics, lines, depth, *strides)
    if varying:
        own = {"batches": "batches", "k": "k", lines_name: "lines", name: "line strides" if k_major else "k strides"}
        varying = tuple(own[each] for each in varying if each in own)
    if not whole_lines:
        _serving(_peak_kernel, varying)[grid](*operand, tile_lines, chunk, num_warps=warps)
    split = _serving(_split_kernel, varying)
    split[grid](*operand, terms, all_lines, tile_lines, chunk, block_k, whole_lines, num_warps=warps)
    return _Split(terms, statistics, all_lines, 0 if shared else lines)
