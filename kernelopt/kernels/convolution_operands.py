"""The operands of a tiled convolution, in the form that its product reads: packed filters, and 16-bit rows.

fp32 becomes one fp16 term, which keeps TF32's 10 bits at twice its rate, or two, which are as accurate as fp32. For
fp16's narrow range each filter is scaled by a power of two, and so is the input, going by a sample of it.

Artifacts get this file whole, after those that it imports from.
"""

import triton
import triton.language as tl

from kernelopt.kernels.implicit_gemm import _TF32_GAIN, _rounded, _truncated

_FP16_GAIN = tl.constexpr(2.0**11)  # lifts the low term to the range of the high one
_FILTER_PEAK = tl.constexpr(14)  # the exponent of a filter's largest weight, once scaled
_SAMPLE_PEAK = tl.constexpr(8)  # that of the sample's largest, so that the input may hold 128 times as much
_SAMPLES = tl.constexpr(4096)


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
def _fp16_terms(x: tl.tensor, scale: tl.tensor, TERMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The high and the low one. No value becomes zero in all of its `TERMS`, or its loss would leave no trace."""
    least: tl.constexpr = 2.0**-35 if TERMS == 2 else 2.0**-24
    scaled = x * scale
    scaled = tl.where((tl.abs(scaled) < least) & (x != 0), least, scaled)
    high = scaled.to(tl.float16)
    return high, ((scaled - high.to(tl.float32)) * _FP16_GAIN).to(tl.float16)


@triton.jit
def _tf32_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = tl.where(tl.abs(x) >= 2.0**127, _truncated(x), _rounded(x))  # rounding could overflow
    return high, _rounded((x - high) * _TF32_GAIN)


@triton.jit
def _offset(index: tl.tensor, S: tl.constexpr, DEEP: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """Of an element of a grid, by its row-major `index`. `S` has the strides of two other dimensions first."""
    line = index // WIDE
    return (line // HIGH * S[2] + line % HIGH * S[3] if DEEP > 1 else line * S[3]) + index % WIDE * S[4]


@triton.jit
def _own_weights(
    weight: tl.tensor, index: tl.tensor, F: tl.constexpr,
    P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of this program's filter. `index` runs over [tap, input channel], padded with zeros.

    Folded, each line of taps fills a block, and a tap has its channels once for each term of the rows.
    """
    if P.folded:
        across, channel = index % P.block_k // P.folded, index % P.block_k % (P.folded // P.terms)
        tap, live = index // P.block_k * W.taps + across, (across < W.taps) & (index < P.depth)
    else:
        tap, channel, live = index // P.pitch, index % P.pitch, index < P.depth
    at = tl.program_id(0) * F[0] + channel * F[1] + _offset(tap, F, D.taps, H.taps, W.taps)
    return tl.load(weight + at, live & (channel < P.inputs), 0.0)


@triton.jit(do_not_specialize=["batch"])
def _filters_kernel(
    weight: tl.tensor, packed: tl.tensor, x: tl.tensor, scales: tl.tensor, batch: tl.tensor,
    F: tl.constexpr, S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To [output channel, term, tap, input channel]. For scaled rows, one more program samples the input.

    `scales` gets a pair for each filter, of its inverse scale and scaled norm, and then the input's inverse and scale.
    """
    depth: tl.constexpr = P.depth
    column = tl.program_id(0)
    if column < P.outputs:
        packed += column * (P.terms * depth)
        if P.scaled:
            peak = 0
            for start in range(0, depth, BLOCK):
                peak = tl.maximum(peak, _finite_peak(_own_weights(weight, start + tl.arange(0, BLOCK), F, P, D, H, W)))
            scale, inverse = _scales(peak, _FILTER_PEAK)
            squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, depth, BLOCK):
            index = start + tl.arange(0, BLOCK)
            value = _own_weights(weight, index, F, P, D, H, W)
            if P.scaled:
                high, low = _fp16_terms(value, scale, P.terms)
                if P.folded and P.terms == 2:  # so one product gives the leading sum, and one both cross sums
                    meets_low = index % P.block_k % P.folded >= P.folded // 2
                    high, low = tl.where(meets_low, tl.zeros_like(high), high), tl.where(meets_low, high, low)
                    value = tl.where(meets_low, 0.0, value)
                tl.store(packed + index, high, index < depth)
                if P.terms == 2:
                    tl.store(packed + index + depth, low, index < depth)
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
        pixel, image = number * 262139 % (D.size * H.size * W.size), number * 131071 // 64 % batch
        at = image.to(tl.int64) * S[0] + number % P.inputs * S[1] + _offset(pixel, S, D.size, H.size, W.size)
        scale, inverse = _scales(_finite_peak(tl.load(x + at)), _SAMPLE_PEAK)
        tl.store(scales + 2 * column, inverse)
        tl.store(scales + 2 * column + 1, scale)


@triton.jit
def _rows_kernel(
    x: tl.tensor, rows: tl.tensor, scales: tl.tensor,
    S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To 16-bit [image, pixel, term, channel], padded with zeros to whole blocks, and for runs after each line."""
    high: tl.constexpr = P.high if P.wide else H.size
    wide: tl.constexpr = P.wide if P.wide else W.size
    area: tl.constexpr = D.size * high * wide
    blocks: tl.constexpr = P.pitch // P.block_k
    tiles: tl.constexpr = (area + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    channel = (program % blocks * P.block_k + tl.arange(0, P.block_k))[None, :]
    pixel = (program // blocks % tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    image = (program // (blocks * tiles)).to(tl.int64)
    is_dense: tl.constexpr = S[3] == wide * S[4] and (D.size == 1 or S[2] == high * S[3])
    at, live = pixel * S[4] if is_dense else _offset(pixel, S, D.size, high, wide), pixel < area
    if high * wide > H.size * W.size:
        live &= (pixel % wide < W.size) & (pixel // wide % high < H.size)
    value = tl.load(x + image * S[0] + (at + channel * S[1]), live & (channel < P.inputs), 0.0)
    rows += (image * area + pixel) * (P.terms * P.pitch) + channel
    if P.scaled:
        value, low = _fp16_terms(value, tl.load(scales + 2 * P.outputs + 1), P.terms)
        if P.terms == 2:
            tl.store(rows + P.pitch, low, pixel < area)
    tl.store(rows, value, pixel < area)


@triton.jit
def _folded_rows_kernel(
    x: tl.tensor, rows: tl.tensor, scales: tl.tensor,
    S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """To 16-bit [image, line, pixel, term, channel]. A line has just the pixels that are read, its padding too."""
    wide: tl.constexpr = (W.cells - 1) * W.stride + P.run
    slots: tl.constexpr = P.folded & -P.folded  # a whole pixel where it can be, or the stores would cut sectors
    area: tl.constexpr = D.size * H.size * wide
    tiles: tl.constexpr = (area + BLOCK - 1) // BLOCK
    half: tl.constexpr = P.folded // P.terms
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = (tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    slot = tl.program_id(1) * slots + tl.arange(0, slots)[None, :]
    line, w = pixel // wide, pixel % wide + W.table[0][0]
    at = line // H.size * S[2] + line % H.size * S[3] + w * S[4] + slot % half * S[1]
    value = tl.load(x + image * S[0] + at, (pixel < area) & (w >= 0) & (w < W.size) & (slot % half < P.inputs), 0.0)
    if P.scaled:
        value, low = _fp16_terms(value, tl.load(scales + 2 * P.outputs + 1), P.terms)
        value = tl.where(slot < half, value, low)
    tl.store(rows + (image * area + pixel) * P.folded + slot, value, pixel < area)
