"""A convolution, plain or transposed, in 1 to 3 dimensions, as a product on tensor cores.

Rows are output positions, columns are output channels, and the depth runs over taps and input channels. Rows are
gathered from the input as it lies, so no layout is copied.

Along each axis an output position is `cell * period + member`. A tile holds many cells and one member, so all
its rows use the same taps. The members of a cell are a pool's window, or the phases of a transposed convolution.

fp32 operands are multiplied in one of two arithmetics:

- `tf32` rounds them to the nearest TF32.
- `three_tf32` is as accurate as fp32. Each element becomes two TF32 terms, and three products are added.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import statically_known_true

_MAX_UNROLLED = 16384  # elements of weights that an unrolled tile may keep in shared memory
_LEAST_TUNED = 2**16  # elements of input; under it the launch is most of the time
_SHIFT, _COUNT, _FIRST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_OTHER_REGISTERS = 32  # the least that a thread needs beside its accumulators
# Lift the low term, so that it does not underflow before the high one. More would let it overflow.
_TF32_GAIN = tl.constexpr(2.0**10)
# Tensor cores truncate as they accumulate. Over more of the depth than this, that outweighs fp32's rounding.
_MAX_CHAINED = tl.constexpr(128)
_MOST_INT32_CELLS = 2**29  # leaves room for a pair of phases, and for the last tile's tail

Arithmetic = Literal["tf32", "three_tf32"]


class _Axis(NamedTuple):
    """Tap `j` reads input `(cell * pace + member // phases * lead + shift + j * hop) / spread`."""

    size: int
    pace: int
    lead: int
    hop: int
    spread: int  # above 1, the input is read as if zeros lay between its elements
    phases: int
    table: tuple[tuple[int, int, int], ...]  # for each phase: its shift, its count of taps, and its first
    skip: int  # tap `j` is element `first + j * skip` of the filter
    taps: int  # the largest count
    masked: bool
    cells: int
    window: int  # members that are pooled into one output
    split: int  # members that are stored apart
    outputs: int


class _Layer(NamedTuple):
    batch: int
    groups: int
    inputs: int  # channels of one group
    outputs: int
    pitch: int  # `inputs`, padded as in the packed weights
    depth: int
    block_k: int
    block_n: int
    blocks_n: int
    unrolled: bool  # a block of the depth then spans taps, and its offsets are constants in the code
    pair: int  # 2 where one program interleaves both phases of the last axis, to store whole sectors
    reduction: str
    over_channels: bool
    arithmetic: str  # "tf32" also stands for 16-bit operands, which are multiplied as they are
    shallow: bool  # the tensor cores may sum the whole depth, which saves an accumulator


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
    """To [term, phase, group, output channel, tap, input channel], padded with zeros to whole blocks."""
    size: tl.constexpr = D.phases * H.phases * W.phases * L.depth
    columns: tl.constexpr = L.groups * L.blocks_n * L.block_n
    for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        value = _filter_block(weight, index, S, L, D, H, W)
        at = (index // L.depth * columns + tl.program_id(0)).to(tl.int64) * L.depth + index % L.depth
        if L.arithmetic == "three_tf32":
            high = tl.where(tl.abs(value) >= 2.0**127, _truncated(value), _rounded(value))  # rounding could overflow
            low = _rounded((value - high) * _TF32_GAIN)
        else:
            high = _rounded(value)
        tl.store(packed + at, high, index < size)
        if L.arithmetic != "tf32":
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
    if L.unrolled:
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
def _row_maxima(y: tl.tensor) -> tl.tensor:
    """As a column. `tl.max` alone would drop NaNs."""
    nans = tl.sum(tl.where(y == y, 0.0, y), 1, keep_dims=True)
    return tl.max(y, 1, keep_dims=True) + nans


@triton.jit
def _pooled(
    x: tl.tensor, packed: tl.tensor, bias: tl.tensor, operands: tl.tuple, channel: tl.tensor,
    cell: tl.tuple, first: tl.tuple, epilogue: tl.constexpr, S: tl.constexpr,
    L: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, channels] of results. A minimum is taken as the maximum of the negated values."""
    members: tl.constexpr = D.window * H.window * W.window
    adds: tl.constexpr = L.reduction == "sum" or L.reduction == "mean"
    result = tl.full((x.shape[0], tl.constexpr(L.block_n)), 0.0 if adds else -math.inf, tl.float32)
    for index in range(members):
        d, h, w = index // (H.window * W.window), index // W.window % H.window, index % W.window
        member = (first[0] + d, first[1] + h, first[2] + w)
        y = _product(x, packed, cell, member, S, L, D, H, W)
        if bias is not None:
            y += tl.load(bias + channel).to(tl.float32)
        y = epilogue(y, channel, operands)
        y = -y if L.reduction == "min" else y
        if members > 1:
            y = result + y if adds else tl.maximum(result, y, propagate_nan=tl.PropagateNan.ALL)
        result = y
    if L.over_channels:
        if adds:
            result = tl.sum(tl.where(tl.arange(0, L.block_n)[None, :] < L.outputs, result, 0.0), 1, keep_dims=True)
        else:
            result = _row_maxima(tl.where(tl.arange(0, L.block_n)[None, :] < L.outputs, result, -math.inf))
    if L.reduction == "mean":
        result /= members * (L.outputs if L.over_channels else 1)
    return -result if L.reduction == "min" else result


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
    if not L.over_channels:
        out += (group * L.outputs + column[None, :]).to(tl.int64) * T[1]
        live &= column[None, :] < L.outputs
    # A store of the gathers' shape would lend them its layout, in which their offsets are not constants.
    tl.store(out[:, :, None], y[:, :, None], live[:, :, None])


def _axis(
    size: int, kernel: int, stride: int, padding: int, dilation: int, extra: int, window: int,
    transposed: bool, last: bool,
) -> _Axis:  # fmt: skip
    span = dilation * (kernel - 1) + 1
    full = (size - 1) * stride - 2 * padding + span + extra if transposed else (size + 2 * padding - span) // stride + 1
    outputs = full // window
    plain = _Axis(
        size=size, pace=window * stride, lead=stride, hop=dilation, spread=1, phases=1, table=((-padding, kernel, 0),),
        skip=1, taps=kernel, masked=padding > 0, cells=outputs, window=window, split=1, outputs=outputs,
    )  # fmt: skip
    if not transposed:
        return plain
    flipped = plain._replace(pace=window, lead=1, hop=-dilation, table=((padding, kernel, 0),), masked=True)
    # Phases would scatter the stores of the last axis, and a window must hold each of them equally often.
    if stride == 1 or (last and stride > 2 if window == 1 else window % stride and outputs > 1):
        return flipped._replace(spread=stride)
    table, split = _phase_table(kernel, stride, padding, -dilation), stride if window == 1 else 1
    shared = math.gcd(stride, dilation)
    return flipped._replace(
        pace=window * split // stride, hop=-dilation // shared, phases=stride, skip=stride // shared, table=table,
        taps=max(count for _, count, _ in table), cells=-(-outputs // split), split=split,
    )  # fmt: skip


def _phase_table(taps: int, phases: int, origin: int, hop: int) -> tuple[tuple[int, int, int], ...]:
    """Each phase's shift, count of taps and first tap, where output `i` reads `(i + origin + tap * hop) / phases`."""
    own = [[tap for tap in range(taps) if (phase + origin + tap * hop) % phases == 0] for phase in range(phases)]
    firsts = [min(some, default=0) for some in own]
    shifts = [(phase + origin + first * hop) // phases for phase, first in enumerate(firsts)]
    return tuple(zip(shifts, map(len, own), firsts, strict=True))


def _padded(size: int, block: int) -> int:
    return -(-size // block) * block


def _tiles(layer: _Layer, live_tiles: int) -> list[triton.Config]:
    """At most 128 accumulators a thread. An unrolled tile is best with a thread for each row, or its offsets vary."""
    shapes: list[tuple[int, int, int, int | None]]  # rows, warps, stages, and a limit on registers
    if layer.arithmetic == "tf32" and layer.unrolled:
        shapes = [(128, 4, 1, None), (256, 8, 1, None), (256, 4, 1, None), (64, 2, 1, None)]
    elif layer.arithmetic == "tf32":
        shapes = [(128, 4, 3, None), (128, 4, 1, None), (256, 8, 3, None), (128, 8, 3, None), (256, 4, 2, None)]
    elif layer.unrolled:  # a limit of 168 or 128 registers lets three or four programs share a multiprocessor
        shapes = [(128, 4, 1, None), (128, 4, 1, 168), (128, 4, 1, 128), (64, 2, 1, None), (64, 4, 1, None)]
    else:
        shapes = [(128, 4, 3, None), (128, 4, 1, 168), (128, 8, 3, None), (128, 8, 3, 128), (64, 4, 3, 168)]
    configs = []
    for rows, warps, stages, registers in shapes:
        held = rows * layer.block_n * live_tiles // (32 * warps)
        if held <= min(64 if rows > 32 * warps else 128, (registers or 255) - _OTHER_REGISTERS):
            configs.append(triton.Config({"BLOCK": rows}, num_warps=warps, num_stages=stages, maxnreg=registers))
    return configs or [triton.Config({"BLOCK": 64}, num_warps=8, num_stages=1)]


@functools.cache
def _plan(
    shape: tuple[int, ...], filters: tuple[int, ...], settings: tuple[tuple[int, ...], ...], transposed: bool,
    groups: int, reduction: str, over_channels: bool, itemsize: int, arithmetic: str, tuned: bool,
) -> tuple[_Layer, list[_Axis], Any]:  # fmt: skip
    axes = [_axis(1, 1, 1, 0, 1, 0, 1, False, False)] * (5 - len(shape))
    for dim, (size, kernel, stride, padding, dilation, extra, window) in enumerate(
        zip(shape[2:], filters[2:], *settings, strict=True), start=3
    ):
        axes.append(_axis(size, kernel, stride, padding, dilation, extra, window, transposed, dim == len(shape)))
    inputs, outputs = shape[1] // groups, filters[1] if transposed else filters[0] // groups
    pair, taps = axes[2].split, math.prod(axis.taps for axis in axes)
    live_tiles = pair + any(axis.window > 1 for axis in axes)
    block_n = max(16, triton.next_power_of_2(outputs))
    if over_channels and (groups > 1 or block_n > 128 or live_tiles > pair):
        raise ValueError("A reduction over channels needs one group, at most 128 channels and no window.")
    # Two terms need an accumulator for the cross products, and unless shallow, one for a part of the leading one.
    shallow = inputs * taps <= _MAX_CHAINED.value
    spare = 0 if arithmetic == "tf32" else 2 - shallow
    widest = 128 // triton.next_power_of_2(live_tiles + (spare > 0))
    block_n = block_n if over_channels else min(block_n, widest)
    unrolled = inputs < 16 and inputs * taps * max(block_n, 32) <= _MAX_UNROLLED // (1 + (arithmetic == "three_tf32"))
    run = inputs * taps if unrolled else inputs
    block_k = next(k for k in (128 // itemsize, 32, 16) if _padded(run, k) <= 1.125 * _padded(run, 16))
    pitch = inputs if unrolled else _padded(inputs, block_k)
    layer = _Layer(
        shape[0], groups, inputs, outputs, pitch, _padded(pitch * taps, block_k), block_k, block_n,
        -(-outputs // block_n), unrolled, pair, reduction, over_channels, arithmetic, shallow,
    )  # fmt: skip
    configs = _tiles(layer, (1 if over_channels else live_tiles) + spare)
    tune = triton.autotune(configs if tuned else configs[:1], key=["batch", "epilogue", "S", "T"])
    return layer, axes, tune(_convolution_kernel)


def _in_3d(strides: Sequence[int]) -> tuple[int, ...]:
    return (*strides[:2], *[0] * (5 - len(strides)), *strides[2:])


def convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int = 1,
    transposed: bool = False, output_padding: Sequence[int] = (), channels_last: bool = False,
    epilogue: Any = _unchanged, operands: Sequence[torch.Tensor] = (),
    reduction: str = "sum", window: Sequence[int] = (), over_channels: bool = False,
    arithmetic: Arithmetic = "three_tf32", typical: Sequence[int | None] = (), out: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """`epilogue(y, channel, operands)` maps fp32 results. Then the `reduction` (sum, mean, max or min) is taken
    over each whole `window`, or over the channels. With a `typical` batch, followed by None for each other
    dimension, one compiled kernel serves every batch. A given `out` may have any strides."""
    if any(typical[1:]):
        raise ValueError("Only the batch may vary.")
    batch, shape = x.shape[0], (typical[0] or x.shape[0], *x.shape[1:]) if typical else x.shape
    rank, tuned = x.ndim - 2, x.is_cuda and math.prod(shape) >= _LEAST_TUNED
    settings = tuple(map(tuple, (stride, padding, dilation, output_padding or [0] * rank, window or [1] * rank)))
    arithmetic = arithmetic if x.dtype == torch.float32 else "tf32"
    layer, axes, kernel = _plan(
        shape, weight.shape, settings, transposed, groups, reduction, over_channels, x.element_size(), arithmetic,
        tuned,
    )  # fmt: skip
    channels, sizes = 1 if over_channels else groups * layer.outputs, [axis.outputs for axis in axes[-rank:]]
    if out is None and channels_last:
        out = x.new_empty((batch, *sizes, channels)).movedim(-1, 1)
    elif out is None:
        out = x.new_empty((batch, channels, *sizes))
    first, second, *taps = _in_3d(weight.stride())
    steps = (layer.inputs * first, second, first) if transposed else (layer.outputs * first, first, second)
    columns, phases = groups * layer.blocks_n * layer.block_n, math.prod(axis.phases for axis in axes)
    cells = batch * math.prod(axis.cells for axis in axes)
    wide = bool(typical) and not statically_known_true(cells <= _MOST_INT32_CELLS)
    programs = groups * layer.blocks_n * axes[0].split * axes[1].split
    parts = -(-phases * layer.depth // 512)
    packed = x.new_empty((1 if arithmetic == "tf32" else 2, phases, columns, layer.depth))
    with torch.cuda.device_of(x):
        _pack_kernel[columns, parts](weight, packed, (*steps, *taps), layer, *axes, 512)
        kernel[lambda meta: ((cells + meta["BLOCK"] - 1) // meta["BLOCK"] * programs,)](
            x, packed, bias if bias is None else bias.contiguous(), tuple(operands) or (x,), out,
            batch if typical else None, epilogue, _in_3d(x.stride()), _in_3d(out.stride()), wide, layer, *axes,
        )  # fmt: skip
    return out
