"""The geometry of an implicit-GEMM convolution: its axes, the blocks of its product, and the tiles that suit it.

This file is copied whole into artifacts, so it imports only Triton.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

_MAX_UNROLLED = 16384  # elements of weights that an unrolled tile may keep in shared memory
_MAX_PLAIN_STEP = tl.constexpr(48)  # channels times a line's taps, whose multiplications `fma` unrolls
_OTHER_REGISTERS = 32  # the least that a thread needs beside its accumulators
# Tensor cores truncate as they accumulate. Over more of the depth than this, that outweighs fp32's rounding.
_MAX_CHAINED = tl.constexpr(128)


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
    if layer.arithmetic == "fma":  # the more rows a thread has, the fewer times it loads each weight
        sizes = [(512, 4), (1024, 4), (256, 4), (256, 2)]
        fitting = [(rows, warps) for rows, warps in sizes if rows * layer.block_n * live_tiles <= 128 * 32 * warps]
        return [triton.Config({"BLOCK": rows}, num_warps=warps, num_stages=1) for rows, warps in fitting]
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


def _layer_and_tiles(
    shape: tuple[int, ...], filters: tuple[int, ...], settings: tuple[tuple[int, ...], ...], transposed: bool,
    groups: int, reduction: str, over_channels: bool, itemsize: int, arithmetic: str,
) -> tuple[_Layer, list[_Axis], list[triton.Config]]:  # fmt: skip
    axes = [_axis(1, 1, 1, 0, 1, 0, 1, False, False)] * (5 - len(shape))
    for dim, (size, kernel, stride, padding, dilation, extra, window) in enumerate(
        zip(shape[2:], filters[2:], *settings, strict=True), start=3
    ):
        axes.append(_axis(size, kernel, stride, padding, dilation, extra, window, transposed, dim == len(shape)))
    inputs, outputs = shape[1] // groups, filters[1] if transposed else filters[0] // groups
    pair, taps = axes[2].split, math.prod(axis.taps for axis in axes)
    live_tiles = pair + any(axis.window > 1 for axis in axes)
    is_plain = arithmetic == "fma"
    block_n = max(4 if is_plain else 16, triton.next_power_of_2(outputs))
    if is_plain and (block_n > 16 or inputs > _MAX_PLAIN_STEP.value):
        raise ValueError(f"fma needs at most 16 output channels, and {_MAX_PLAIN_STEP.value} input channels.")
    if over_channels and (groups > 1 or block_n > 128 or live_tiles > pair):
        raise ValueError("A reduction over channels needs one group, at most 128 channels and no window.")
    # Two terms need an accumulator for the cross products, and unless shallow, one for a part of the leading one.
    shallow = inputs * taps <= _MAX_CHAINED.value
    spare = 2 - shallow if arithmetic == "three_tf32" else 0
    widest = 128 // triton.next_power_of_2(live_tiles + (spare > 0))
    block_n = block_n if over_channels else min(block_n, widest)
    unrolled = inputs < 16 and inputs * taps * max(block_n, 32) <= _MAX_UNROLLED // (1 + (arithmetic == "three_tf32"))
    run = inputs * taps if unrolled else inputs
    block_k = next(k for k in (128 // itemsize, 32, 16) if _padded(run, k) <= 1.125 * _padded(run, 16))
    block_k = 1 if is_plain else block_k
    pitch = inputs if unrolled else _padded(inputs, block_k)
    layer = _Layer(
        shape[0], groups, inputs, outputs, pitch, _padded(pitch * taps, block_k), block_k, block_n,
        -(-outputs // block_n), unrolled, pair, reduction, over_channels, arithmetic, shallow,
    )  # fmt: skip
    return layer, axes, _tiles(layer, (1 if over_channels else live_tiles) + spare)
