"""A convolution, plain or transposed, in 1 to 3 dimensions, as a product on tensor cores.

Rows are output positions, columns are output channels, and the depth runs over taps and input channels. Rows are
gathered from the input as it lies, so no layout is copied.

Along each axis an output position is `cell * period + member`. A tile holds many cells and one member, so all
its rows use the same taps. The members of a cell are a pool's window, or the phases of a transposed convolution.

fp32 operands are multiplied in one of three arithmetics:

- `tf32` rounds them to the nearest TF32.
- `three_tf32` is as accurate as fp32. Each element becomes two TF32 terms, and three products are added.
- `fma` is plain fp32, without tensor cores. It is for a few channels, where gathering rows for those costs more.

Artifacts get this file whole, after those that it imports from.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernelopt.kernels.implicit_gemm_tiles import _MAX_CHAINED, _MAX_PLAIN_STEP, _Axis, _Layer, _layer_and_tiles
from kernelopt.kernels.tile_reductions import _across_channels

_LEAST_TUNED = 2**16  # elements of input; under it the launch is most of the time
_SHIFT, _COUNT, _FIRST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Lift the low term, so that it does not underflow before the high one. More would let it overflow.
_TF32_GAIN = tl.constexpr(2.0**10)
_MOST_INT32_CELLS = 2**29  # leaves room for a pair of phases, and for the last tile's tail

Arithmetic = Literal["tf32", "three_tf32", "fma"]


@triton.jit
def _unchanged(y: tl.tensor, channel: tl.tensor, operands: tl.tuple) -> tl.tensor:
    return y


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate fp32. Half a unit is added as a float, since an integer add can turn NaN into zero."""
    if x.dtype == tl.float32:
        binade = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        x = ((x + binade * 2.0**-11).to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _truncated(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _awaited(total: tl.tensor) -> tl.tensor:
    """A dot's result, with which a loop's pass ends. It costs no instruction, but Triton then waits for the dot.

    On Hopper, before Triton 3.9, the next pass could overwrite a left operand in registers that is still being read.
    """
    minus_zero = tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True)
    return tl.fma(total, 1.0, minus_zero)


@triton.jit
def _of_phase(A: tl.constexpr, column: tl.constexpr, member: tl.tensor) -> tl.tensor:
    value = tl.full((), A.table[0][column], tl.int32)
    for phase in tl.static_range(1, tl.constexpr(A.phases)):
        value = tl.where(member % A.phases == phase, A.table[phase][column], value)
    return value


@triton.jit
def _filter_tap(A: tl.constexpr, phase: tl.tensor, tap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    element = _of_phase(A, _FIRST, phase) + tap % A.taps * A.skip
    return element, tap % A.taps < _of_phase(A, _COUNT, phase)


@triton.jit
def _filter_block(
    weight: tl.tensor, index: tl.tensor, S: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of this program's filter. `index` runs over [phase, tap, input channel], padded with zeros."""
    column, group = tl.program_id(0) % (L.blocks_n * L.block_n), tl.program_id(0) // (L.blocks_n * L.block_n)
    phase, channel, tap = index // L.depth, index % L.depth % L.pitch, index % L.depth // L.pitch
    d, has_d = _filter_tap(D, phase // (H.phases * W.phases), tap // (H.taps * W.taps))
    h, has_h = _filter_tap(H, phase // W.phases, tap // W.taps)
    w, has_w = _filter_tap(W, phase, tap)
    live = has_d & has_h & has_w & (tap < D.taps * H.taps * W.taps) & (channel < L.inputs) & (column < L.outputs)
    return tl.load(weight + group * S[0] + column * S[1] + channel * S[2] + d * S[3] + h * S[4] + w * S[5], live, 0.0)


@triton.jit
def _pack_kernel(
    weight: tl.tensor, packed: tl.tensor, S: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To [term, phase, group, output channel, tap, input channel], padded with zeros to whole blocks.

    For `fma`, a block's output channels come last.
    """
    size: tl.constexpr = D.phases * H.phases * W.phases * L.depth
    columns: tl.constexpr = L.groups * L.blocks_n * L.block_n
    for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        value = _filter_block(weight, index, S, L, D, H, W)
        at = (index // L.depth * columns + tl.program_id(0)).to(tl.int64) * L.depth + index % L.depth
        if L.arithmetic == "fma":
            within = tl.program_id(0) % L.block_n
            at, high = at + index % L.depth * (L.block_n - 1) - within * (L.depth - 1), value
        elif L.arithmetic == "three_tf32":
            high = tl.where(tl.abs(value) >= 2.0**127, _truncated(value), _rounded(value))  # rounding could overflow
            low = _rounded((value - high) * _TF32_GAIN)
        else:
            high = _rounded(value)
        tl.store(packed + at, high, index < size)
        if L.arithmetic == "three_tf32":
            tl.store(packed + at + size * columns, low, index < size)


@triton.jit
def _start(A: tl.constexpr, cell: tl.tensor, member: tl.tensor) -> tl.tensor:
    return cell * A.pace + (member // A.phases * A.lead + _of_phase(A, _SHIFT, member))


@triton.jit
def _reach(
    A: tl.constexpr, stride: tl.constexpr, start: tl.tensor, member: tl.tensor, tap: tl.tensor,
    offset: tl.tensor, live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add one axis to a tap's offset, which is the same for every row unless the input is spread."""
    position = start + tap * A.hop
    if A.masked:
        live &= position.to(tl.uint32) < A.size * A.spread
    if A.phases > 1:
        live &= tap < _of_phase(A, _COUNT, member)
    if A.spread > 1:
        live &= position % A.spread == 0
    return offset + (position // A.spread if A.spread > 1 else tap * A.hop).to(tl.int64) * stride, live


@triton.jit
def _accumulate(
    rows: tl.tensor, columns: tl.tensor, total: tl.tensor, cross: tl.tensor, LOW: tl.constexpr, L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add one block of the depth. `columns` points at the weights' high terms, and the low ones lie `LOW` further."""
    weights = tl.load(columns)
    if L.arithmetic == "tf32":
        total = tl.dot(_rounded(rows), weights, total, input_precision="tf32")
    else:
        high = _truncated(rows)
        low = _truncated((rows - high) * _TF32_GAIN)
        cross = tl.dot(high, tl.load(columns + LOW), cross, input_precision="tf32")
        cross = tl.dot(low, weights, cross, input_precision="tf32")
        if L.unrolled or L.shallow:
            total = tl.dot(high, weights, total, input_precision="tf32")
        else:  # Triton would fold a plain `+` back into the dot
            total = tl.fma(tl.dot(high, weights, input_precision="tf32"), 1.0, total)
    return total, cross


@triton.jit
def _product(
    x: tl.tensor, packed: tl.tensor, cell: tl.tuple, member: tl.tuple, S: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows come first, because Triton lays a warp along the first dimension when it sees no better one."""
    low: tl.constexpr = D.phases * H.phases * W.phases * L.groups * L.blocks_n * L.block_n * L.depth
    phase = (member[0] % D.phases * H.phases + member[1] % H.phases) * W.phases + member[2] % W.phases
    packed += phase.to(tl.int64) * (L.groups * L.blocks_n * L.block_n * L.depth)
    k = tl.arange(0, L.block_k)[None, :]
    total = tl.zeros((x.shape[0], tl.constexpr(L.block_n)), tl.float32)
    cross = tl.zeros_like(total)
    start = (_start(D, cell[0], member[0]), _start(H, cell[1], member[1]), _start(W, cell[2], member[2]))
    x += start[0].to(tl.int64) * (S[2] * (D.spread == 1)) + start[1].to(tl.int64) * (S[3] * (H.spread == 1))
    x += start[2].to(tl.int64) * (S[4] * (W.spread == 1))
    if L.arithmetic == "fma":
        deep, high = _of_phase(D, _COUNT, member[0]), _of_phase(H, _COUNT, member[1])
        takes_line: tl.constexpr = W.phases == 1 and L.inputs * W.taps <= _MAX_PLAIN_STEP
        inner: tl.constexpr = W.taps if takes_line else 1  # taps that one step takes
        wide = _of_phase(W, _COUNT, member[2]) // inner
        for step in range(deep * high * wide):
            h, d = step // wide % high, step // wide // high
            line, inside = _reach(D, S[2], start[0], member[0], d, 0, tl.full((1, 1), True, tl.int1))
            line, inside = _reach(H, S[3], start[1], member[1], h, line, inside)
            for tap in tl.static_range(inner):
                w = step % wide + tap
                at, live = _reach(W, S[4], start[2], member[2], w, line, inside)
                filters = packed + ((d * H.taps + h) * W.taps + w) * (L.inputs * L.block_n)
                for channel in tl.static_range(tl.constexpr(L.inputs)):
                    rows = tl.load(x + at + tl.cast(channel, tl.int64) * S[1], live, 0)
                    total = tl.fma(rows, tl.load(filters + channel * L.block_n), total)
    elif L.unrolled:
        earlier = tl.zeros_like(total)
        for block in tl.static_range(L.depth // L.block_k):
            if L.arithmetic != "tf32" and block > 0 and block * L.block_k % _MAX_CHAINED.value == 0:
                earlier = total if block * L.block_k == _MAX_CHAINED else tl.fma(total, 1.0, earlier)
                total = tl.zeros_like(total)
            tap, at = (block * L.block_k + k) // L.pitch, ((block * L.block_k + k) % L.pitch).to(tl.int64) * S[1]
            d = tap // (H.taps * W.taps)
            at, live = _reach(D, S[2], start[0], member[0], d, at, d < D.taps)
            at, live = _reach(H, S[3], start[1], member[1], tap // W.taps % H.taps, at, live)
            at, live = _reach(W, S[4], start[2], member[2], tap % W.taps, at, live)
            total, cross = _accumulate(tl.load(x + at, live, 0), packed + block * L.block_k, total, cross, low, L)
        if L.arithmetic != "tf32" and L.depth > _MAX_CHAINED:
            total = tl.fma(total, 1.0, earlier)
    else:
        deep, high = _of_phase(D, _COUNT, member[0]), _of_phase(H, _COUNT, member[1])
        wide = _of_phase(W, _COUNT, member[2])
        # Taps are innermost, so that neighbouring steps find the same lines in the L1 cache.
        for step in range(deep * high * wide * (L.pitch // L.block_k)):
            w, h, d = step % wide, step // wide % high, step // wide // high % deep
            first = step // wide // high // deep * L.block_k
            live = k < L.inputs - first if L.inputs < L.pitch else tl.full(k.shape, True, tl.int1)
            at, live = _reach(D, S[2], start[0], member[0], d, tl.cast(first, tl.int64) * S[1], live)
            at, live = _reach(H, S[3], start[1], member[1], h, at, live)
            at, live = _reach(W, S[4], start[2], member[2], w, at, live)
            rows = tl.load(x + at + k.to(tl.int64) * S[1], live, 0)
            columns = packed + (((d * H.taps + h) * W.taps + w) * L.pitch + first)
            total, cross = _accumulate(rows, columns, total, cross, low, L)
            if rows.dtype == tl.float32:
                total = _awaited(total)
    if L.arithmetic == "three_tf32":  # an infinity's low term is NaN, and the leading product has the answer
        total += tl.where(tl.abs(cross) < math.inf, cross, 0.0) * (1 / _TF32_GAIN)
    return total


@triton.jit
def _pooled(
    x: tl.tensor, packed: tl.tensor, bias: tl.tensor, operands: tl.tuple, channel: tl.tensor,
    cell: tl.tuple, first: tl.tuple, epilogue: tl.constexpr, S: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, channels] of results. A minimum is taken as the maximum of the negated values."""
    members: tl.constexpr = D.window * H.window * W.window
    adds: tl.constexpr = L.reduction == "sum" or L.reduction == "mean"
    is_negated: tl.constexpr = L.reduction == "min" and not L.over_channels
    result = tl.full((x.shape[0], tl.constexpr(L.block_n)), 0.0 if adds else -math.inf, tl.float32)
    for index in range(members):
        d, h, w = index // (H.window * W.window), index // W.window % H.window, index % W.window
        member = (first[0] + d, first[1] + h, first[2] + w)
        y = _product(x, packed, cell, member, S, L, D, H, W)
        if bias is not None:
            y += tl.load(bias + channel).to(tl.float32)
        y = epilogue(y, channel, operands)
        y = -y if is_negated else y
        if members > 1:
            y = result + y if adds else tl.maximum(result, y, propagate_nan=tl.PropagateNan.ALL)
        result = y
    if L.over_channels:
        exists = tl.arange(0, L.block_n)[None, :] < L.outputs
        result = _across_channels(result, exists, tl.constexpr(L.reduction), L.outputs)
    elif L.reduction == "mean":
        result /= members
    return -result if is_negated else result


@triton.jit(do_not_specialize=["batch"])
def _convolution_kernel(
    x: tl.tensor, packed: tl.tensor, bias: tl.tensor, operands: tl.tuple, out: tl.tensor, batch: tl.tensor,
    epilogue: tl.constexpr, S: tl.constexpr, T: tl.constexpr, WIDE: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`S` and `T` are the strides of `x` and of the output. A `batch` that varies overrides the layer's."""
    # Programs that read the same input are neighbours, and so share it in the L2 cache.
    program = tl.program_id(0)
    block, program = program % L.blocks_n, program // L.blocks_n
    phase_h, program = program % H.split, program // H.split
    phase_d, program = program % D.split, program // D.split
    group, tile = program % L.groups, program // L.groups
    volume: tl.constexpr = D.cells * H.cells * W.cells
    images = L.batch if batch is None else batch
    if WIDE or (L.batch * volume + BLOCK) * L.pair >= 2**31:
        tile, images = tile.to(tl.int64), tl.cast(images, tl.int64)
    # Rows and channels past the end repeat the last one, which saves a mask on every load.
    row = tl.minimum(tile * BLOCK + tl.arange(0, BLOCK), images * volume - 1)[:, None]
    within = (row % volume).to(tl.int32)
    cell = (within // (H.cells * W.cells), within // W.cells % H.cells, within % W.cells)
    image, first = (row // volume).to(tl.int64), group.to(tl.int64) * L.inputs
    x += image * S[0] + first * S[1]
    column = block * L.block_n + tl.arange(0, L.block_n)
    channel = group * L.outputs + tl.minimum(column, L.outputs - 1)[None, :]
    own = group * (L.blocks_n * L.block_n) + column[None, :]
    if L.arithmetic == "fma":
        packed += (group * L.blocks_n + block) * (L.block_n * L.depth) + tl.arange(0, L.block_n)[None, :]
    else:
        packed += own * L.depth + tl.arange(0, L.block_k)[:, None]
    member = (phase_d, phase_h, 0)
    y = _pooled(x, packed, bias, operands, channel, cell, member, epilogue, S, L, D, H, W)
    if L.pair == 2:
        member = (phase_d, phase_h, 1)
        odd = _pooled(x, packed, bias, operands, channel, cell, member, epilogue, S, L, D, H, W)
        y = tl.trans(tl.interleave(tl.trans(y), tl.trans(odd)))

    place = (tile * (BLOCK * L.pair) + tl.arange(0, BLOCK * L.pair))[:, None]
    w, line = place % (W.cells * L.pair), place // (W.cells * L.pair)
    h, d = line % H.cells * H.split + phase_h, line // H.cells % D.cells * D.split + phase_d
    n = line // (H.cells * D.cells)
    live = (n < images) & (d < D.outputs) & (h < H.outputs) & (w < W.outputs)
    out += n.to(tl.int64) * T[0] + d.to(tl.int64) * T[2] + h.to(tl.int64) * T[3] + w.to(tl.int64) * T[4]
    if not L.over_channels or y.shape[1] > 1:
        out += (group * L.outputs + column[None, :]).to(tl.int64) * T[1]
        live &= column[None, :] < L.outputs
    # A store of the gathers' shape would lend them its layout, in which their offsets are not constants.
    tl.store(out[:, :, None], y[:, :, None], live[:, :, None])


@functools.cache
def _plan(*arguments: Any, tuned: bool) -> tuple[_Layer, list[_Axis], Any]:
    layer, axes, configs = _layer_and_tiles(*arguments)
    tune = triton.autotune(configs if tuned else configs[:1], key=["batch", "epilogue", "S", "T"])
    return layer, axes, tune(_convolution_kernel)


def _in_3d(strides: Sequence[int]) -> tuple[int, ...]:
    return (*strides[:2], *[0] * (5 - len(strides)), *strides[2:])


def _new_images(x: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    if channels_last:
        return x.new_empty((x.shape[0], *shape[1:], shape[0])).movedim(-1, 1)
    return x.new_empty((x.shape[0], *shape))


def convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int = 1,
    transposed: bool = False, output_padding: Sequence[int] = (), channels_last: bool = False,
    epilogue: Any = _unchanged, operands: Sequence[torch.Tensor] = (),
    reduction: str = "sum", window: Sequence[int] = (), over_channels: bool = False,
    arithmetic: Arithmetic = "three_tf32", typical: Sequence[int | None] = (), out: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """`epilogue(y, channel, operands)` maps fp32 results. Then the `reduction` (sum, mean, max or min) is taken
    over each whole `window`, or over the channels, where it may be a logsumexp, softmax or log_softmax too. With a
    `typical` batch, followed by None for each other dimension, one compiled kernel serves every batch. A given `out`
    may have any strides."""
    if any(typical[1:]):
        raise ValueError("Only the batch may vary.")
    batch, shape = x.shape[0], (typical[0] or x.shape[0], *x.shape[1:]) if typical else x.shape
    rank, tuned = x.ndim - 2, x.is_cuda and math.prod(shape) >= _LEAST_TUNED
    settings = tuple(map(tuple, (stride, padding, dilation, output_padding or [0] * rank, window or [1] * rank)))
    arithmetic = arithmetic if x.dtype == torch.float32 else "tf32"
    layer, axes, kernel = _plan(
        shape, weight.shape, settings, transposed, groups, reduction, over_channels, x.element_size(), arithmetic,
        tuned=tuned,
    )  # fmt: skip
    channels = 1 if over_channels and "softmax" not in reduction else groups * layer.outputs
    sizes = [axis.outputs for axis in axes[-rank:]]
    if out is None:
        out = _new_images(x, [channels, *sizes], channels_last)
    first, second, *taps = _in_3d(weight.stride())
    steps = (layer.inputs * first, second, first) if transposed else (layer.outputs * first, first, second)
    columns, phases = groups * layer.blocks_n * layer.block_n, math.prod(axis.phases for axis in axes)
    cells = batch * math.prod(axis.cells for axis in axes)
    wide = bool(typical) and not statically_known_true(cells <= _MOST_INT32_CELLS)
    programs = groups * layer.blocks_n * axes[0].split * axes[1].split
    parts = -(-phases * layer.depth // 512)
    packed = x.new_empty((1 + (arithmetic == "three_tf32"), phases, columns, layer.depth))
    with torch.cuda.device_of(x):
        _pack_kernel[columns, parts](weight, packed, (*steps, *taps), layer, *axes, 512)
        kernel[lambda meta: ((cells + meta["BLOCK"] - 1) // meta["BLOCK"] * programs,)](
            x, packed, bias if bias is None else bias.contiguous(), tuple(operands) or (x,), out,
            batch if typical else None, epilogue, _in_3d(x.stride()), _in_3d(out.stride()), wide, layer, *axes,
        )  # fmt: skip
    return out
