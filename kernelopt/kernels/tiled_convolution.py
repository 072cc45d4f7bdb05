"""A 2D convolution as one tensor-core product for each tap, made for channels-last data.

A tile's rows are output pixels, and its columns are output channels. The rows come in one of two ways:

- *Gathered* from the input as it lies, for any stride. On channels-last data each load takes 16 bytes.
- *Shifted*, for stride 1. The tile is a box of images, lines and pixels, so a tap's rows are the same box a little
  further on. TMA loads that with no index arithmetic, and gives zeros for the padding.

Shifted rows are 16-bit and channels-last, and any other input is copied to that form. fp32 becomes one fp16 term,
which keeps TF32's 10 bits at twice its rate, or two, which are as accurate as fp32. For fp16's narrow range each
filter is scaled by a power of two, and so is the input, going by a sample of it. A tile whose sums show that the
range did not do is gathered again from the fp32 input. Nothing is read back by the host.

Artifacts get this file whole, after those that it imports from.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.kernels.implicit_gemm import _TF32_GAIN, _padded, _rounded, _truncated

_FP16_GAIN = tl.constexpr(2.0**11)  # lifts the low term to the range of the high one
_FILTER_PEAK = tl.constexpr(14)  # the exponent of a filter's largest weight, once scaled
_SAMPLE_PEAK = tl.constexpr(8)  # that of the sample's largest, so that the input may hold 128 times as much
_SAMPLES = tl.constexpr(4096)
# A sum under this times its filter's norm is what inputs at the foot of fp16's normal range would give.
_FAINT = tl.constexpr(2.0**-13)
# Input channels of a pointwise fp32 layer. With so few there is no pipeline, so both operands are rounded in registers.
_MOST_SHALLOW = 64
_LEAST_TUNED_FLOPS = 2.5e10  # about 50 microseconds, which a better tile cannot shorten by much


class Window(NamedTuple):
    """Along one axis, tap `j` of output `i` reads input `origin + i * stride + j * hop`."""

    size: int
    outputs: int
    taps: int
    stride: int
    origin: int
    hop: int
    masked: bool


class _Product(NamedTuple):
    inputs: int
    outputs: int
    pitch: int  # `inputs`, padded to whole blocks
    block_n: int
    block_k: int
    terms: int  # of each operand
    shifted: bool
    scaled: bool  # shifted rows that were fp32
    flipped: bool  # the filters are the left operand, so a thread has few channels to load and to reduce for
    packed: bool
    statistic: str


class _Tile(NamedTuple):
    rows: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


@triton.jit
def _finite_peak(x: tl.tensor) -> tl.tensor:
    """The bits of the largest finite magnitude."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(tl.where(bits < 0x7F800000, bits, 0))


@triton.jit
def _scales(peak: tl.tensor, GOAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that gives the peak this exponent, and its inverse, which cannot make a sum overflow."""
    lift = tl.where(peak == 0, 0, tl.minimum(tl.maximum(127 - (peak >> 23) + GOAL, -64), 126))
    return ((127 + lift) << 23).to(tl.float32, bitcast=True), ((127 - lift) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store_fp16(at: tl.tensor, x: tl.tensor, scale: tl.tensor, live: tl.tensor, LOW: tl.constexpr) -> None:
    """The low term goes `LOW` further, if that is not 0. No value becomes zero, or its loss would leave no trace."""
    least: tl.constexpr = 2.0**-35 if LOW else 2.0**-24
    scaled = x * scale
    scaled = tl.where((tl.abs(scaled) < least) & (x != 0), least, scaled)
    high = scaled.to(tl.float16)
    tl.store(at, high, live)
    if LOW:
        tl.store(at + LOW, ((scaled - high.to(tl.float32)) * _FP16_GAIN).to(tl.float16), live)


@triton.jit
def _tf32_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = tl.where(tl.abs(x) >= 2.0**127, _truncated(x), _rounded(x))  # rounding could overflow
    return high, _rounded((x - high) * _TF32_GAIN)


@triton.jit
def _own_weights(
    weight: tl.tensor, index: tl.tensor, F: tl.constexpr, P: tl.constexpr, H: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Of this program's filter. `index` runs over [tap, input channel], padded with zeros."""
    tap, channel = index // P.pitch, index % P.pitch
    at = tl.program_id(0) * F[0] + channel * F[1] + tap // W.taps * F[2] + tap % W.taps * F[3]
    return tl.load(weight + at, (tap < H.taps * W.taps) & (channel < P.inputs), 0.0)


@triton.jit(do_not_specialize=["batch"])
def _filters_kernel(
    weight: tl.tensor, packed: tl.tensor, x: tl.tensor, scales: tl.tensor, batch: tl.tensor,
    F: tl.constexpr, S: tl.constexpr, P: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To [output channel, term, tap, input channel]. For scaled rows, one more program samples the input.

    `scales` gets a pair for each filter, of its inverse scale and scaled norm, and then the input's inverse and scale.
    """
    depth: tl.constexpr = H.taps * W.taps * P.pitch
    column = tl.program_id(0)
    if column < P.outputs:
        packed += column * (P.terms * depth)
        if P.scaled:
            peak = 0
            for start in range(0, depth, BLOCK):
                peak = tl.maximum(peak, _finite_peak(_own_weights(weight, start + tl.arange(0, BLOCK), F, P, H, W)))
            scale, inverse = _scales(peak, _FILTER_PEAK)
            squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, depth, BLOCK):
            index = start + tl.arange(0, BLOCK)
            value = _own_weights(weight, index, F, P, H, W)
            if P.scaled:
                _store_fp16(packed + index, value, scale, index < depth, (P.terms - 1) * depth)
                squares += (value * scale) * (value * scale)
            elif P.terms == 2:
                high, low = _tf32_terms(value)
                tl.store(packed + index, high, index < depth)
                tl.store(packed + index + depth, low, index < depth)
            else:
                tl.store(packed + index, _rounded(value), index < depth)
        if P.scaled:
            tl.store(scales + 2 * column, inverse)
            tl.store(scales + 2 * column + 1, tl.sqrt(tl.sum(squares)))
    elif P.scaled:
        # Large primes scatter the sample, and each channel has its turn.
        number = tl.arange(0, _SAMPLES)
        pixel, image = number * 262139 % (H.size * W.size), number * 131071 // 64 % batch
        at = image.to(tl.int64) * S[0] + number % P.inputs * S[1] + pixel // W.size * S[2] + pixel % W.size * S[3]
        scale, inverse = _scales(_finite_peak(tl.load(x + at)), _SAMPLE_PEAK)
        tl.store(scales + 2 * column, inverse)
        tl.store(scales + 2 * column + 1, scale)


@triton.jit
def _rows_kernel(
    x: tl.tensor, rows: tl.tensor, scales: tl.tensor,
    S: tl.constexpr, P: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To 16-bit [image, line, pixel, term, channel], padded with zeros to whole blocks."""
    area: tl.constexpr = H.size * W.size
    blocks: tl.constexpr = P.pitch // P.block_k
    tiles: tl.constexpr = (area + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    channel = (program % blocks * P.block_k + tl.arange(0, P.block_k))[None, :]
    pixel = (program // blocks % tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    image = (program // (blocks * tiles)).to(tl.int64)
    at = pixel * S[3] if S[2] == W.size * S[3] else pixel // W.size * S[2] + pixel % W.size * S[3]
    value = tl.load(x + image * S[0] + (at + channel * S[1]), (pixel < area) & (channel < P.inputs), 0.0)
    rows += (image * area + pixel) * (P.terms * P.pitch) + channel
    if P.scaled:
        _store_fp16(rows, value, tl.load(scales + 2 * P.outputs + 1), pixel < area, (P.terms - 1) * P.pitch)
    else:
        tl.store(rows, value, pixel < area)


@triton.jit
def _no_sums(ROWS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = P.block_n
    return tl.zeros((columns, ROWS) if P.flipped else (ROWS, columns), tl.float32)


@triton.jit
def _times(rows: tl.tensor, filters: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.flipped:
        total = tl.dot(filters, rows.T, total, input_precision="tf32")
    else:
        total = tl.dot(rows, filters.T, total, input_precision="tf32")
    return total


@triton.jit
def _gathered(
    x: tl.tensor, weight: tl.tensor, place: tl.tuple, live: tl.tensor, channel: tl.tensor,
    S: tl.constexpr, F: tl.constexpr, P: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    BLOCK_K: tl.constexpr, PACKED: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile's sums. fp32 is multiplied as one TF32 term or two, and `weight` holds those if it is `PACKED`."""
    blocks: tl.constexpr = P.pitch // BLOCK_K
    h, w = place[1] * H.stride + H.origin, place[2] * W.stride + W.origin
    x += (place[0].to(tl.int64) * S[0] + (h * S[2] + w * S[3]))[:, None]
    weight += channel[:, None] * F[0]
    total = _no_sums(live.shape[0], P)
    for step in tl.range(H.taps * W.taps * blocks, num_stages=STAGES):
        # A plain 0 tells Triton that the strides of a lone tap do not spoil the alignment.
        down = step // (blocks * W.taps) if H.taps > 1 else 0
        across = step // blocks % W.taps if W.taps > 1 else 0
        k = (step % blocks * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        exists = k < P.inputs if P.inputs < P.pitch else tl.full(k.shape, True, tl.int1)
        inside = live
        if H.masked:
            inside &= (h + down * H.hop).to(tl.uint32) < H.size
        if W.masked:
            inside &= (w + across * W.hop).to(tl.uint32) < W.size
        rows = tl.load(x + (down * (H.hop * S[2]) + across * (W.hop * S[3]) + k * S[1]), inside[:, None] & exists, 0.0)
        at = weight + (down * F[2] + across * F[3] + k * F[1])
        filters = tl.load(at) if PACKED else tl.load(at, exists, 0.0)
        if P.terms == 1:
            total = _times(_rounded(rows), filters if PACKED else _rounded(filters), total, P)
        else:
            if PACKED:
                low_filters = tl.load(at + H.taps * F[2])
            else:
                filters, low_filters = _tf32_terms(filters)
            high = _truncated(rows)
            cross = _times(high, low_filters, tl.zeros_like(total), P)
            cross = _times(_truncated((rows - high) * _TF32_GAIN), filters, cross, P)
            # An infinity's low term is NaN, and the leading product has the answer.
            cross = tl.where(tl.abs(cross) < math.inf, cross * (1 / _TF32_GAIN), 0.0)
            # Tensor cores truncate as they accumulate. Triton would fold a plain `+` back into the dot.
            total = tl.fma(_times(high, filters, cross, P), 1.0, total)
    return total


@triton.jit
def _shifted(
    boxes: tl.tensor, packed: tl.tensor, corner: tl.tuple, first: tl.tensor,
    P: tl.constexpr, H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    blocks: tl.constexpr = P.pitch // P.block_k
    block_k: tl.constexpr = P.block_k
    total, cross = _no_sums(ROWS, P), _no_sums(ROWS, P)
    for step in range(H.taps * W.taps * blocks):
        h = corner[1] + H.origin + step // (blocks * W.taps) * H.hop
        w, k = corner[2] + W.origin + step // blocks % W.taps * W.hop, step % blocks * block_k
        rows, filters = boxes.load([corner[0], h, w, k]).reshape(ROWS, block_k), packed.load([first, step * block_k])
        if P.terms == 1:
            total = _times(rows, filters, total, P)
        else:
            low_rows = boxes.load([corner[0], h, w, k + P.pitch]).reshape(ROWS, block_k)
            low_filters = packed.load([first, step * block_k + H.taps * W.taps * P.pitch])
            leading = _times(rows, filters, tl.zeros_like(total), P)
            cross = _times(rows, low_filters, _times(low_rows, filters, cross, P), P)
            total = tl.fma(leading, 1.0, total)
    return total if P.terms == 1 else total + cross * (1 / _FP16_GAIN)


@triton.jit
def _is_doubtful(sums: tl.tensor, norms: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Whether a scaled tile has a sum that is not finite, or as many faint ones as half of its shortest `line`.

    A few are faint by chance, where terms cancel.
    """
    faint = (tl.abs(sums) < norms * _FAINT) & (sums != 0)
    return ~(2 * tl.sum(tl.where(faint, 1.0, sums * 0.0)) < line)


@triton.jit
def _remainder(start: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Of a multiple of `STEP`, a power of two. It is written so that Triton sees its alignment, and vectorises."""
    unit: tl.constexpr = (SIZE | STEP) & -(SIZE | STEP)
    return (start % SIZE // unit).to(tl.int32) * unit


@triton.jit
def _at_pixels(pointer: tl.tensor, place: tl.tuple, column: tl.tensor, T: tl.constexpr) -> tl.tensor:
    pixels = place[0].to(tl.int64) * T[0] + (place[1] * T[2] + place[2] * T[3])
    return pointer + pixels[:, None] + column[None, :] * T[1]


@triton.jit(do_not_specialize=["batch"])
def _tiled_kernel(
    x: tl.tensor, weight: tl.tensor, packed: tl.tensor, boxes: tl.tensor, large_boxes: tl.tensor,
    scales: tl.tensor, bias: tl.tensor, operands: tl.tuple,
    residual: tl.tensor, last_operands: tl.tuple, out: tl.tensor, moments: tl.tensor, counts: tl.tensor,
    batch: tl.tensor, epilogue: tl.constexpr, last: tl.constexpr,
    S: tl.constexpr, F: tl.constexpr, R: tl.constexpr, T: tl.constexpr,
    P: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BOXES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`S`, `F`, `R` and `T` are the strides of `x`, `weight`, `residual` and `out`.

    `BOXES` has the images, lines and pixels of `boxes` and of `large_boxes`, and the one of `ROWS` rows is used.
    """
    # Programs that read the same rows are neighbours, and so share them in the L2 cache.
    blocks: tl.constexpr = (P.outputs + P.block_n - 1) // P.block_n
    tile, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * P.block_n
    row, column = tl.arange(0, ROWS), first + tl.arange(0, P.block_n)
    # Channels past the end repeat the last one, which saves a mask on their loads.
    channel = column if P.outputs % P.block_n == 0 else tl.minimum(column, P.outputs - 1)
    exists = column < P.outputs
    if P.shifted:
        is_small: tl.constexpr = BOXES[0][0] * BOXES[0][1] * BOXES[0][2] == ROWS
        box: tl.constexpr = BOXES[0] if is_small else BOXES[1]
        across: tl.constexpr = (W.outputs + box[2] - 1) // box[2]
        tiles: tl.constexpr = (H.outputs + box[1] - 1) // box[1] * across
        corner = (tile // tiles * box[0], tile % tiles // across * box[1], tile % across * box[2])
        place = (corner[0] + row // (box[1] * box[2]), corner[1] + row // box[2] % box[1], corner[2] + row % box[2])
        live = (place[0] < batch) & (place[1] < H.outputs) & (place[2] < W.outputs)
        count = tl.minimum(batch - corner[0], box[0]) * tl.minimum(-corner[1] + H.outputs, box[1])
        count *= tl.minimum(-corner[2] + W.outputs, box[2])
        y = _shifted(boxes if is_small else large_boxes, packed, corner, first, P, H, W, ROWS)
        if P.scaled:
            own = scales + 2 * (channel[:, None] if P.flipped else channel[None, :])
            if _is_doubtful(y, tl.load(own + 1), tl.minimum(count, tl.minimum(-first + P.outputs, P.block_n))):
                y = _gathered(x, weight, place, live, channel, S, F, P, H, W, 16, False, 1)
            else:
                y = y * tl.load(own) * tl.load(scales + 2 * P.outputs)
    else:
        tiles: tl.constexpr = (H.outputs * W.outputs + ROWS - 1) // ROWS  # type: ignore[no-redef]
        area: tl.constexpr = tiles * ROWS if P.statistic != "" else H.outputs * W.outputs
        start = tile.to(tl.int64) * ROWS
        pixel = _remainder(start, area, ROWS) + row
        # Triton sees runs of neighbouring pixels only in the first quotient or remainder that is taken of `pixel`.
        line = pixel // W.outputs if P.statistic != "" else pixel // W.outputs % H.outputs
        place = ((start // area).to(tl.int32) + pixel // area, line, pixel % W.outputs)
        live = (place[0] < batch) & (place[1] < H.outputs)
        count = tl.minimum(-(start % area) + H.outputs * W.outputs, ROWS)  # of live rows, if they are of one image
        y = _gathered(x, packed, place, live, channel, S, F, P, H, W, P.block_k, P.packed, None)

    y, mask = y.T if P.flipped else y, live[:, None] & exists[None, :]
    if bias is not None:
        y += tl.load(bias + channel).to(tl.float32)[None, :]
    y = epilogue(y, channel[None, :], operands)
    if residual is not None:
        y += tl.load(_at_pixels(residual, place, column, R), mask).to(tl.float32)
        y = last(y, channel[None, :], last_operands)
    if P.statistic != "mean":
        tl.store(_at_pixels(out, place, column, T), y, mask)
    if P.statistic != "":  # the tile then lies in one image
        total, size = tl.sum(tl.where(live[:, None], y, 0.0), 0), count.to(tl.float32)
        moments += (((tile // tiles).to(tl.int64) * P.outputs + column) * tiles + tile % tiles) * 2
        tl.store(moments, total, exists)
        if P.statistic == "variance":
            spread = tl.where(live[:, None], y - (total / size)[None, :], 0.0)
            tl.store(moments + 1, tl.sum(spread * spread, 0), exists)
            tl.store(counts + tile, size, (tile < tiles) & (first == 0))


def window(size: int, outputs: int, taps: int, stride: int, origin: int, hop: int) -> Window:
    ends = [origin + output * stride + tap * hop for output in (0, outputs - 1) for tap in (0, taps - 1)]
    return Window(size, outputs, taps, stride, origin, hop, min(ends) < 0 or max(ends) >= size)


def _count(size: int, block: int) -> int:
    return (size + block - 1) // block


def _box(rows: int, sizes: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """The one that wastes the fewest rows. A channels-first result is stored in runs as long as the box is wide."""

    def cost(box: tuple[int, ...]) -> tuple[float, int, int]:
        covered = math.prod(map(_padded, sizes, box))
        return covered * (1 if channels_last else 1 + 2 / box[2]), box[0], -box[2]

    powers = [1 << power for power in range(rows.bit_length())]
    return min((box for box in itertools.product(powers, repeat=3) if math.prod(box) == rows), key=cost)


def _candidate_tiles(product: _Product, is_small: bool) -> list[_Tile]:
    """The likeliest first. Where it can, a tile leaves room for a second program, which hides its epilogue."""
    if is_small:
        return [_Tile(64, 4, 4)]
    if not product.shifted:
        return [_Tile(128, 8, 3, 128) if product.block_n * product.terms >= 128 else _Tile(128, 4, 3)]
    if product.terms == 2:
        return [_Tile(128, 8, 3), _Tile(64, 4, 3)] if product.block_n > 64 else [_Tile(128, 4, 2), _Tile(128, 8, 4)]
    if product.block_n > 64:
        pair = [_Tile(128, 4, 3), _Tile(128, 8, 3, 128)]  # more warps suit the longer epilogue of scaled sums
        return [*(reversed(pair) if product.scaled else pair), _Tile(256, 8, 3)]
    return [_Tile(128, 4, 3), _Tile(256, 4, 2), _Tile(256, 4, 3)]


@functools.cache
def _layout(
    batch: int, inputs: int, outputs: int, windows: tuple[Window, Window], itemsize: int, terms: int, shifted: bool,
    statistic: str, reads_last: bool, writes_last: bool, multiprocessors: int, may_tune: bool,
) -> tuple[_Product, tuple[tuple[int, ...], ...], list[_Tile], Any]:  # fmt: skip
    sizes, taps = (batch, windows[0].outputs, windows[1].outputs), windows[0].taps * windows[1].taps
    widths = (128, 64, 32, 16) if shifted or terms == 1 else (64, 32, 16)
    # Each block of columns loads the rows again, which costs as much as 32 more columns.
    block_n = min(widths, key=lambda width: _count(outputs, width) * (width + 32))
    is_small = _count(math.prod(sizes), 128) * _count(outputs, block_n) < multiprocessors
    if 2 * _count(math.prod(sizes), 64) * _count(outputs, block_n) <= multiprocessors:  # half of them would idle
        block_n = min(block_n, 64)
    depths = (64, 32, 16) if shifted or itemsize == 2 else (32, 16)
    block_k = next(k for k in depths if _padded(inputs, k) <= 1.125 * _padded(inputs, 16))
    is_shallow = taps == terms == 1 and inputs <= _MOST_SHALLOW and reads_last
    product = _Product(
        inputs, outputs, _padded(inputs, block_k), block_n, block_k, terms, shifted, scaled=shifted and itemsize == 4,
        flipped=block_n >= 64 and (shifted or itemsize == 2 or is_shallow), statistic=statistic,
        packed=shifted or taps > 1 or (itemsize == 4 and not is_shallow),
    )  # fmt: skip
    tiles = _candidate_tiles(product, is_small)
    if not may_tune or 2 * math.prod(sizes) * inputs * outputs * taps < _LEAST_TUNED_FLOPS:
        tiles = tiles[:1]
    if statistic:  # its table has an entry for each tile, and is allocated first
        tiles, sizes = [tile for tile in tiles if tile.rows == tiles[0].rows], (1, *sizes[1:])
    boxes = tuple(_box(pick(tile.rows for tile in tiles), sizes, writes_last) for pick in (min, max))
    if statistic:
        boxes = tuple((1, box[0] * box[1], box[2]) for box in boxes)
    configs = [triton.Config({"ROWS": tile.rows}, **tile.options) for tile in tiles]
    tuner = triton.autotune(configs, key=["epilogue", "last", "S", "R", "T"])(_tiled_kernel) if tiles[1:] else None
    return product, boxes, tiles, tuner


def _is_ready_for_tma(x: torch.Tensor) -> bool:
    steps = (x.storage_offset(), x.stride(0), *x.stride()[2:])
    return x.element_size() == 2 and x.stride(1) == 1 and all(step % 8 == 0 for step in steps) and 0 not in x.stride()


def tiled_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None,
    windows: tuple[Window, Window], *, epilogue: Any, operands: tuple[torch.Tensor, ...],
    residual: torch.Tensor | None, last: Any, last_operands: tuple[torch.Tensor, ...],
    exact: bool, shifted: bool, statistic: str = "", multiprocessors: int = 1, typical: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """Writes `last(epilogue(x * weight + bias) + residual)` to `out`, or without a residual, the inner epilogue.

    An `exact` fp32 product is as accurate as fp32, and any other as TF32. With a `typical` batch, one compiled kernel
    serves every batch. One image of any tensor must span under 2^31 elements.

    For the `statistic` "variance", it gives [image, channel, tile, 2] of sums and of squared distances from the
    tile's mean, and each tile's count. For "mean" only the sums are set, and there is no `out`.
    """
    batch, (outputs, inputs) = x.shape[0], weight.shape[:2]
    product, boxes, tiles, tuner = _layout(
        typical or batch, inputs, outputs, windows, x.element_size(), 1 + (exact and x.dtype == torch.float32),
        shifted, statistic, x.stride(1) == 1, out is None or out.stride(1) == 1, multiprocessors,
        x.is_cuda and not typical,
    )  # fmt: skip
    high, wide = windows
    packed, steps, moments, counts = weight, weight.stride(), None, None
    narrow = torch.float16 if product.scaled else x.dtype
    scales = x.new_empty((outputs + 1, 2)) if product.scaled else None
    if product.packed:
        depth = high.taps * wide.taps * product.pitch
        packed = x.new_empty((outputs, product.terms * depth), dtype=narrow)
        _filters_kernel[(outputs + product.scaled,)](
            weight, packed, x, scales, batch, steps, x.stride(), product, *windows,
            min(2048, triton.next_power_of_2(depth)), num_warps=8 if depth > 512 or product.scaled else 2,
        )  # fmt: skip
        steps = steps if shifted else (product.terms * depth, 1, wide.taps * product.pitch, product.pitch)
    sources: list[Any] = [packed, None, None]
    if shifted:
        rows = x.permute(0, 2, 3, 1)
        if not _is_ready_for_tma(x):
            rows = x.new_empty((*rows.shape[:3], product.terms * product.pitch), dtype=narrow)
            block = 4096 // product.block_k
            programs = batch * _count(high.size * wide.size, block) * (product.pitch // product.block_k)
            _rows_kernel[(programs,)](x, rows, scales, x.stride(), product, *windows, block, num_warps=4)
        sources[0] = TensorDescriptor.from_tensor(packed, [product.block_n, product.block_k])
        for place, box in enumerate(dict.fromkeys(boxes), start=1):
            sources[place] = TensorDescriptor.from_tensor(rows, [*box, product.block_k])

    def row_tiles(images: int, size: int) -> int:
        if shifted:
            box = boxes[size != math.prod(boxes[0])]
            return _count(images, box[0]) * _count(high.outputs, box[1]) * _count(wide.outputs, box[2])
        area = high.outputs * wide.outputs
        return images * _count(area, size) if statistic else _count(images * area, size)

    if statistic:
        moments = x.new_empty((batch, outputs, row_tiles(1, tiles[0].rows), 2), dtype=torch.float32)
        counts = moments.new_empty(moments.shape[2]) if statistic == "variance" else None
    fixed = {} if tuner else {"ROWS": tiles[0].rows} | tiles[0].options
    (tuner or _tiled_kernel)[lambda meta: (row_tiles(batch, meta["ROWS"]) * _count(outputs, product.block_n),)](
        x, weight, *sources, scales, bias, operands, residual, last_operands, out, moments, counts, batch,
        epilogue, last, x.stride(), steps, _broadcast_strides(residual), None if out is None else out.stride(),
        product, *windows, boxes, **fixed,
    )  # fmt: skip
    return moments, counts


def _broadcast_strides(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    """The batch is never broadcast, so a batch of one needs no kernel of its own."""
    if tensor is None:
        return None
    return tensor.stride(0), *(
        step * (size > 1) for size, step in zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    )
