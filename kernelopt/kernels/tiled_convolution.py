"""A 2D or 3D convolution, plain or transposed, and what follows it, as one kernel made for channels-last data.

A tile's rows are output pixels, and its columns are output channels. A transposed convolution with a stride runs as
one convolution for each phase of its output, so no product is spent on the zeros between its inputs. Nothing is read
back by the host.

Artifacts get this file whole, after those that it imports from.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.kernels.convolution_operands import _filters_kernel, _folded_rows_kernel, _rows_kernel
from kernelopt.kernels.convolution_sums import _at_part, _multiplied, _sums
from kernelopt.kernels.convolution_tiles import (
    Window,
    _box,
    _count,
    _Product,
    _product_and_tiles,
    _remainder,
    _run_length,
    _Tile,
    _with_runs,
    window,
)
from kernelopt.kernels.implicit_gemm import _in_3d
from kernelopt.kernels.tile_reductions import _across_channels, _merged, _normed_lines

_LEAST_TUNED_FLOPS = 2.5e10  # about 50 microseconds, which a better tile cannot shorten by much
_FOLDED_BLOCK = 256  # pixels
_FLAT = window(1, 1, 1, 1, 0, 1)  # the depth of an image

Steps = tuple[Any, tuple[torch.Tensor, ...]]  # an epilogue and its operands


@triton.jit
def _in_box(
    corner: tl.tuple, IMAGES: tl.constexpr, DEEP: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """The image, depth, line and pixel of each of a box's rows."""
    row = tl.arange(0, IMAGES * DEEP * HIGH * WIDE)
    image, d = corner[0] + row // (DEEP * HIGH * WIDE), corner[1] + row // (HIGH * WIDE) % DEEP
    return image, d, corner[2] + row // WIDE % HIGH, corner[3] + row % WIDE


@triton.jit
def _in_run(corner: tl.tuple, ROWS: tl.constexpr, EACH: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The same for a run that starts so far into its image, with `EACH` rows for a cell."""
    row = corner[3] * EACH + tl.arange(0, ROWS * EACH)
    line, zero = row // (P.wide * EACH), tl.zeros_like(row)
    d, h = (line // P.high, line % P.high) if P.volume else (zero, line)
    return corner[0] + zero, d, h, row % (P.wide * EACH)


@triton.jit
def _is_within(
    place: tl.tuple, batch: tl.tensor, DEEP: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    return (place[0] < batch) & (place[1] < DEEP) & (place[2] < HIGH) & (place[3] < WIDE)


@triton.jit
def _at_pixels(pointer: tl.tensor, place: tl.tuple, column: tl.tensor, T: tl.constexpr) -> tl.tensor:
    pixels = place[0].to(tl.int64) * T[0] + (place[1] * T[2] + place[2] * T[3] + place[3] * T[4])
    return pointer + pixels[:, None] + column[None, :] * T[1]


@triton.jit
def _biased(y: tl.tensor, bias: tl.tensor, channel: tl.tensor, epilogue: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + channel).to(tl.float32)[None, :]
    return epilogue(y, channel[None, :], operands)


@triton.jit(do_not_specialize=["batch"])
def _tiled_kernel(
    x: tl.tensor, weight: tl.tensor, packed: tl.tensor, boxes: tl.tensor, large_boxes: tl.tensor,
    scales: tl.tensor, parts: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    gain: tl.tensor, shift: tl.tensor, moments: tl.tensor, counts: tl.tensor, batch: tl.tensor,
    epilogue: tl.constexpr, operands: tl.tuple, last: tl.constexpr, last_operands: tl.tuple,
    pooled: tl.constexpr, pooled_operands: tl.tuple, normalized: tl.constexpr, normalized_operands: tl.tuple,
    S: tl.constexpr, F: tl.constexpr, R: tl.constexpr, T: tl.constexpr,
    P: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BOXES: tl.constexpr,
    ONLY_PARTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`S`, `F`, `R` and `T` are the strides of `x`, `weight`, `residual` and `out`.

    `BOXES` has the images and cells of `boxes` and of `large_boxes`, and the one of `ROWS` rows is used.
    With folded rows, both are the copy of `x` that has them.
    Where programs share the depth, a launch for `ONLY_PARTS` writes their `parts`, and the next one reads them.
    """
    # Programs that read the same rows are neighbours, and so share them in the L2 cache.
    blocks: tl.constexpr = (P.outputs + P.block_n - 1) // P.block_n
    tile, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * P.block_n
    column = first + tl.arange(0, P.block_n)
    # Channels past the end repeat the last one, which saves a mask on their loads.
    channel = column if P.outputs % P.block_n == 0 else tl.minimum(column, P.outputs - 1)
    exists = column < P.outputs
    apart: tl.constexpr = W.phases // P.pair  # of the last axis, the phases that have programs of their own
    phase = (tile // (H.phases * apart) % D.phases, tile // apart % H.phases, tile % apart)
    is_small: tl.constexpr = BOXES[0][0] * BOXES[0][1] * BOXES[0][2] * BOXES[0][3] == ROWS
    box: tl.constexpr = BOXES[0] if is_small else BOXES[1]
    phases: tl.constexpr = D.phases * H.phases * apart
    if P.wide:
        runs: tl.constexpr = (((D.cells - 1) * P.high + H.cells - 1) * P.wide + W.cells + ROWS - 1) // ROWS
        tiles: tl.constexpr = runs * phases
        corner = (tile // tiles, 0, 0, tile % tiles // phases * ROWS)
        place = _in_run(corner, ROWS, 1, P)
        live = _is_within(place, batch, D.cells, H.cells, W.cells)
        count = tl.sum(live.to(tl.int32))
    elif P.boxed:
        across: tl.constexpr = (W.cells + box[3] - 1) // box[3]
        plane: tl.constexpr = (H.cells + box[2] - 1) // box[2] * across
        stack: tl.constexpr = (D.cells + box[1] - 1) // box[1] * plane
        tiles: tl.constexpr = stack * phases  # type: ignore[no-redef]
        own = tile // phases
        depth = own % stack // plane * box[1] if P.volume else 0
        corner = (own // stack * box[0], depth, own % plane // across * box[2], own % across * box[3])
        place = _in_box(corner, box[0], box[1], box[2], box[3])
        live = _is_within(place, batch, D.cells, H.cells, W.cells)
        count = tl.minimum(batch - corner[0], box[0]) * tl.minimum(-corner[1] + D.cells, box[1])
        count *= tl.minimum(-corner[2] + H.cells, box[2]) * tl.minimum(-corner[3] + W.cells, box[3])
    else:
        tiles: tl.constexpr = (H.outputs * W.outputs + ROWS - 1) // ROWS  # type: ignore[no-redef]
        area: tl.constexpr = tiles * ROWS if P.statistic != "" else H.outputs * W.outputs
        start = tile.to(tl.int64) * ROWS
        pixel = _remainder(start, area, ROWS) + tl.arange(0, ROWS)
        # Triton sees runs of neighbouring pixels only in the first quotient or remainder that is taken of `pixel`.
        line = pixel // W.outputs if P.statistic != "" else pixel // W.outputs % H.outputs
        place = ((start // area).to(tl.int32) + pixel // area, tl.zeros_like(pixel), line, pixel % W.outputs)
        corner, live = place, (place[0] < batch) & (pixel % area < H.outputs * W.outputs)
        count = tl.minimum(-(start % area) + H.outputs * W.outputs, ROWS)  # of live rows, if they are of one image

    rows = boxes if is_small else large_boxes
    if ONLY_PARTS:
        part = _multiplied(x, packed, rows, corner, place, phase, live, first, channel, S, F, P, D, H, W)
        tl.store(_at_part(parts, tl.program_id(1), part, P), part)
        return
    y = _sums(x, weight, packed, rows, scales, parts, corner, place, phase, live, first, channel, S, F, P, D, H, W)
    # Once two phases are interleaved, a pixel's channels are spread over many threads.
    across_kind: tl.constexpr = P.across
    by_phase: tl.constexpr = P.pair == 2 and P.across != "" and residual is None
    if by_phase:
        y = _across_channels(_biased(y, bias, channel, epilogue, operands), exists[None, :], across_kind, P.outputs)
    if P.pair == 2:
        odd = (phase[0], phase[1], 1)
        z = _sums(x, weight, packed, rows, scales, None, corner, place, odd, live, first, channel, S, F, P, D, H, W)
        if by_phase:
            z = _across_channels(_biased(z, bias, channel, epilogue, operands), exists[None, :], across_kind, P.outputs)
        y = tl.interleave(y.T, z.T).T
    if D.phases * H.phases * W.phases > 1:
        if P.wide:
            cell = _in_run(corner, ROWS, P.pair, P)
        else:
            start_at = (corner[0], corner[1], corner[2], corner[3] * P.pair)
            cell = _in_box(start_at, box[0], box[1], box[2], box[3] * P.pair)
        place = (cell[0], cell[1] * D.phases + phase[0], cell[2] * H.phases + phase[1], cell[3] * apart + phase[2])
        live = _is_within(place, batch, D.outputs, H.outputs, W.outputs)
        count = tl.sum(live.to(tl.int32))

    if not by_phase:
        y = _biased(y, bias, channel, epilogue, operands)
    if residual is not None:
        y += tl.load(_at_pixels(residual, place, column, R), live[:, None] & exists[None, :]).to(tl.float32)
        y = last(y, channel[None, :], last_operands)
    if P.pooling != "":
        pooling: tl.constexpr = P.pooling
        y = _merged(_merged(y, box[2] * box[3], D.pool, pooling), box[3], H.pool, pooling)
        y = pooled(_merged(y, 1, W.pool, pooling), channel[None, :], pooled_operands)
        corner = (corner[0], corner[1] // D.pool, corner[2] // H.pool, corner[3] // W.pool)
        place = _in_box(corner, box[0], box[1] // D.pool, box[2] // H.pool, box[3] // W.pool)
        live = _is_within(place, batch, D.outputs // D.pool, H.outputs // H.pool, W.outputs // W.pool)
        count //= D.pool * H.pool * W.pool
    if P.across != "":  # the tile then has all the channels
        if not by_phase:
            y = _across_channels(y, exists[None, :], across_kind, P.outputs)
        if y.shape[1] == 1:
            column = tl.arange(0, 1)
            exists = column < 1
        else:
            y = normalized(y, channel[None, :], normalized_operands)
    if P.line_eps is not None:
        y = _normed_lines(y, gain, shift, tl.constexpr(W.outputs), tl.constexpr(P.line_eps))
        y = normalized(y, channel[None, :], normalized_operands)
    if P.statistic != "mean":
        if not P.boxed and T[3] == W.outputs * T[4]:  # so Triton sees runs that go on into the next line
            place = (place[0], place[1], place[1], pixel % area)
        tl.store(_at_pixels(out, place, column, T), y, live[:, None] & exists[None, :])
    if P.statistic != "":  # the tile then lies in one image
        total, size = tl.sum(tl.where(live[:, None], y, 0.0), 0), count.to(tl.float32)
        moments += (((tile // tiles).to(tl.int64) * P.outputs + column) * tiles + tile % tiles) * 2
        tl.store(moments, total, exists)
        if P.statistic == "variance":
            spread = tl.where(live[:, None], y - (total / size)[None, :], 0.0)
            tl.store(moments + 1, tl.sum(spread * spread, 0), exists)
            tl.store(counts + tile, size, (tile < tiles) & (first == 0))


@functools.cache
def _layout(
    batch: int, inputs: int, outputs: int, windows: tuple[Window, ...], itemsize: int, terms: int, kind: str,
    reads_last: bool, writes_last: bool, multiprocessors: int, may_tune: bool, **form: Any,
) -> tuple[_Product, tuple[tuple[int, ...], ...], list[_Tile], Any]:  # fmt: skip
    product, tiles = _product_and_tiles(
        batch, inputs, outputs, windows, itemsize, terms, kind, reads_last, multiprocessors, **form
    )
    # Padding counts: a narrow layer costs as much as the blocks that hold it.
    flops = 2 * batch * max(inputs, 16) * max(outputs, 64) * math.prod(axis.cells * axis.taps for axis in windows)
    if not may_tune or flops < _LEAST_TUNED_FLOPS:
        tiles = tiles[:1]
    if product.statistic:  # its table has an entry for each tile, and is allocated first
        tiles, batch = [tile for tile in tiles if tile.rows == tiles[0].rows], 1
    run, axes = 0 if writes_last else product.pair / windows[-1].pool, (_FLAT, *windows)[-3:]
    sizes = [pick(tile.rows for tile in tiles) for pick in (min, max)]
    product = _with_runs(product, tiles[0].rows, batch, axes, run)
    boxes = tuple((1, 1, 1, rows) if product.wide else _box(product, rows, batch, axes, run) for rows in sizes)
    configs = [triton.Config({"ROWS": tile.rows}, **tile.options) for tile in tiles]
    key = ["epilogue", "last", "pooled", "normalized", "S", "R", "T"]
    return product, boxes, tiles, triton.autotune(configs, key=key)(_tiled_kernel) if tiles[1:] else None


def _is_ready_for_tma(x: torch.Tensor) -> bool:
    steps = (x.storage_offset(), x.stride(0), *x.stride()[2:])
    return x.element_size() == 2 and x.stride(1) == 1 and all(step % 8 == 0 for step in steps) and 0 not in x.stride()


def _prepared(
    x: torch.Tensor, weight: torch.Tensor, product: _Product, axes: tuple[Window, ...],
    boxes: tuple[tuple[int, ...], ...],
) -> tuple[list[Any], tuple[int, ...]]:  # fmt: skip
    """The kernel's `packed`, `boxes`, `large_boxes` and `scales`, and the strides of the filters that it gathers."""
    packed, steps, strides = weight, _in_3d(weight.stride()), _in_3d(x.stride())
    narrow, outputs = torch.float16 if product.scaled else x.dtype, product.outputs
    scales = x.new_empty((outputs + 1, 2)) if product.scaled else None
    if product.packed:
        line, depth = axes[2].taps * product.pitch, product.depth
        packed = x.new_empty((outputs, product.terms * depth), dtype=narrow)
        _filters_kernel[(outputs + product.scaled,)](
            weight, packed, x, scales, x.shape[0], steps, strides, product, *axes,
            min(2048, triton.next_power_of_2(depth)), num_warps=8 if depth > 512 or product.scaled else 2,
        )  # fmt: skip
        steps = (
            steps
            if product.shifted or product.folded
            else (product.terms * depth, 1, axes[1].taps * line, line, product.pitch)
        )
    sources: list[Any] = [packed, None, None, scales]
    if product.folded:
        area = axes[0].size * axes[1].size * ((axes[2].cells - 1) * axes[2].stride + product.run)
        sources[1] = sources[2] = lines = x.new_empty((x.shape[0], area, product.folded), dtype=narrow)
        grid = x.shape[0] * _count(area, _FOLDED_BLOCK), product.folded // (product.folded & -product.folded)
        _folded_rows_kernel[grid](x, lines, scales, strides, product, *axes, _FOLDED_BLOCK, num_warps=4)
    elif product.shifted:
        rows = x.movedim(1, -1)
        if not _is_ready_for_tma(x):
            pixels = [axes[0].size * product.high * product.wide] if product.wide else x.shape[2:]
            rows = x.new_empty((x.shape[0], *pixels, product.terms * product.pitch), dtype=narrow)
            block, area = 4096 // product.block_k, math.prod(pixels)
            programs = x.shape[0] * _count(area, block) * (product.pitch // product.block_k)
            _rows_kernel[(programs,)](x, rows, scales, strides, product, *axes, block, num_warps=4)
        sources[0] = TensorDescriptor.from_tensor(packed, [product.block_n, product.block_k])
        for place, box in enumerate(dict.fromkeys(boxes), start=1):
            sources[place] = TensorDescriptor.from_tensor(rows, [box[0], *box[2 - rows.ndim :], product.block_k])
    return sources, steps


def tiled_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None,
    windows: tuple[Window, ...], steps: Mapping[str, Steps], *, residual: torch.Tensor | None, exact: bool,
    kind: str, parts: int, pooling: str, across: str, statistic: str, multiprocessors: int,
    typical: int | None, line_norm: tuple[Any, Any, float | None] = (None, None, None),
) -> tuple[Any, Any]:  # fmt: skip
    """Writes `x * weight + bias` to `out`, after these stages, each with the pointwise `steps` that it names:

    1. Always "epilogue".
    2. Adding a `residual`, and "last".
    3. A `pooling`, "max" or "mean", over the windows' pools, and "pooled".
    4. A reduction `across` at most 128 channels, or a softmax and "normalized". Or else a `line_norm`, with its
       gain, shift and eps, of lines whose cells are a power of two up to 64, and "normalized".

    Its rows are of the `kind` "gathered", "shifted" or "folded". Shifted rows need a stride of 1. Folded ones need no
    phases, and a line's taps to be neighbours.

    An `exact` fp32 product is as accurate as fp32, and any other as TF32. With a `typical` batch, one compiled kernel
    serves every batch. One image of any tensor must span under 2^31 elements. A layer with few tiles and no
    phases may have each tile's depth cut into `parts`.

    For the `statistic` "variance", it gives [image, channel, tile, 2] of sums and of squared distances from the
    tile's mean, and each tile's count. For "mean" only the sums are set, and there is no `out`.
    """
    batch, (outputs, inputs), axes = x.shape[0], weight.shape[:2], (_FLAT, *windows)[-3:]
    product, boxes, tiles, tuner = _layout(
        typical or batch, inputs, outputs, windows, x.element_size(), 1 + (exact and x.dtype == torch.float32),
        kind, x.stride(1) == 1, out is None or (out.stride(1) == 1 and out.shape[1] == outputs),
        multiprocessors, x.is_cuda and not typical, parts=parts, pooling=pooling, across=across,
        statistic=statistic, line_eps=line_norm[2],
    )  # fmt: skip
    sources, filter_strides = _prepared(x, weight, product, axes, boxes)

    def row_tiles(images: int, size: int) -> int:
        if product.wide:
            return images * _count(_run_length(product, axes), size) * math.prod(a.phases for a in axes) // product.pair
        if product.boxed:
            first, *sides = boxes[size != math.prod(boxes[0])]
            each = math.prod(_count(axis.cells, side) * axis.phases for axis, side in zip(axes, sides, strict=True))
            return _count(images, first) * (each // product.pair)
        area = math.prod(axis.outputs for axis in axes)
        return images * _count(area, size) if statistic else _count(images * area, size)

    moments = counts = None
    if statistic:
        moments = x.new_empty((batch, outputs, row_tiles(1, tiles[0].rows), 2), dtype=torch.float32)
        counts = moments.new_empty(moments.shape[2]) if statistic == "variance" else None
    blocks, fixed = _count(outputs, product.block_n), {} if tuner else {"ROWS": tiles[0].rows} | tiles[0].options
    partial = None
    if parts > 1:
        shape = (row_tiles(batch, tiles[0].rows) * blocks, parts, tiles[0].rows * product.block_n)
        partial = x.new_empty(shape, dtype=torch.float32)
    written = None if out is None else _in_3d(out.stride())
    strides = (_in_3d(x.stride()), filter_strides, _broadcast_strides(residual), written)
    for count in dict.fromkeys((parts, 1)):
        (tuner or _tiled_kernel)[lambda meta, count=count: (row_tiles(batch, meta["ROWS"]) * blocks, count)](
            x, weight, *sources, partial, bias, residual, out, *line_norm[:2], moments, counts, batch,
            *steps["epilogue"], *steps["last"], *steps["pooled"], *steps["normalized"],
            *strides, product, *axes, boxes, count > 1, **fixed,
        )  # fmt: skip
    return moments, counts


def _broadcast_strides(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    """The batch is never broadcast, so a batch of one needs no kernel of its own."""
    if tensor is None:
        return None
    steps = (step * (size > 1) for size, step in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    return _in_3d((tensor.stride(0), *steps))
