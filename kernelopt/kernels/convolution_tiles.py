"""The geometry of a tiled convolution: its axes, the form of its product, and the tiles that suit it.

Artifacts get this file whole, after those that it imports from.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelopt.kernels.implicit_gemm_tiles import _padded, _phase_table

# Input channels of a pointwise fp32 layer. With so few there is no pipeline, so both operands are rounded in registers.
_MOST_SHALLOW = 64
_SECTOR = 8  # fp32 elements
# Elements that could be stored in the time that a run's ends take, where lines start on sectors and where they do not.
_ALIGNED_ENDS, _RAGGED_ENDS = 2, 8


class Window(NamedTuple):
    """Along one axis, tap `j` of cell `i` reads input `shift + i * stride + j * hop`.

    A cell is one output, or in a transposed convolution with a stride, one of each phase. Each phase has its own taps.
    """

    size: int
    outputs: int
    taps: int  # of the whole filter
    stride: int
    hop: int
    masked: bool
    cells: int
    phases: int
    table: tuple[tuple[int, int, int], ...]  # for each phase: its shift, its count of taps, and its first
    skip: int  # a phase's tap `j` is element `first + j * skip` of the filter
    pool: int  # neighbouring outputs that are pooled into one


class _Product(NamedTuple):
    inputs: int
    outputs: int
    pitch: int  # `inputs`, padded to whole blocks
    block_n: int
    block_k: int
    terms: int  # of each operand
    shifted: bool
    folded: int  # where one block holds a line's taps, the elements of a pixel: its channels, of each term, padded
    run: int  # the pixels of a folded row: a line's taps, and one more where that makes whole loads of 16 bytes
    depth: int  # of a packed filter, for one term
    scaled: bool  # 16-bit rows that were fp32
    flipped: bool  # the filters are the left operand, so a thread has few channels to load and to reduce for
    packed: bool
    volume: bool  # three spatial dimensions
    boxed: bool  # a tile is a box of images and cells, and not a run of them
    pair: int  # 2 where one program interleaves both phases of the last axis, to store whole sectors
    parts: int  # programs that share a tile's depth
    pooling: str
    across: str
    statistic: str
    line_eps: float | None  # of a layer norm along the last axis, for which a box has whole lines
    # Where a shifted tile is a run of cells that goes on from line to line: the lines and pixels of the padded copy.
    high: int = 0
    wide: int = 0


class _Tile(NamedTuple):
    rows: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


@triton.jit
def _remainder(start: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Of a multiple of `STEP`, a power of two. It is written so that Triton sees its alignment, and vectorises."""
    unit: tl.constexpr = (SIZE | STEP) & -(SIZE | STEP)
    return (start % SIZE // unit).to(tl.int32) * unit


def window(
    size: int, outputs: int, taps: int, stride: int, origin: int, hop: int, phases: int = 1, pool: int = 1
) -> Window:
    """The axis on which output `i` reads `(origin + i * stride + tap * hop) / phases`, where that is whole.

    With phases, the stride and the pool are 1. A pool drops the outputs that do not fill a window.
    """
    outputs, shared = outputs - outputs % pool, math.gcd(phases, hop)
    table, cells, hop = _phase_table(taps, phases, origin, hop), _count(outputs, phases), hop // shared
    firsts = (shift + tap * hop for shift, count, _ in table for tap in range(count))
    masked = any(first < 0 or first + (cells - 1) * stride >= size for first in firsts)
    return Window(size, outputs, taps, stride, hop, masked, cells, phases, table, phases // shared, pool)


def _count(size: int, block: int) -> int:
    return (size + block - 1) // block


def _product_and_tiles(
    batch: int, inputs: int, outputs: int, windows: Sequence[Window], itemsize: int, terms: int, kind: str,
    reads_last: bool, multiprocessors: int, *, parts: int, pooling: str, across: str, statistic: str,
    line_eps: float | None,
) -> tuple[_Product, list[_Tile]]:  # fmt: skip
    """The form of the product, and its likeliest tiles first."""
    taps, phases = math.prod(axis.taps for axis in windows), math.prod(axis.phases for axis in windows)
    shifted, folds, copied = kind == "shifted", kind == "folded", kind != "gathered"
    pair = 2 if windows[-1].phases == 2 else 1
    rows = batch * math.prod(axis.cells for axis in windows) * phases // pair
    widths = (128, 64, 32, 16) if terms == 1 or (shifted and pair == 1) else (64, 32, 16)
    # Each block of columns loads the rows again, which costs as much as 32 more columns.
    block_n = min(widths, key=lambda width: _count(outputs, width) * (width + 32))
    is_small = _count(rows, 128) * _count(outputs, block_n) < multiprocessors
    if across:
        block_n = max(16, triton.next_power_of_2(outputs))
    elif 2 * _count(rows, 64) * _count(outputs, block_n) <= multiprocessors:  # half of them would idle
        block_n = min(block_n, 64)
    depths = (64, 32, 16) if shifted or itemsize == 2 else (32, 16)
    if shifted:  # each step costs as much as 24 more channels
        block_k = min(depths, key=lambda k: _count(inputs, k) * (k + 24))
    else:
        block_k = next(k for k in depths if _padded(inputs, k) <= 1.125 * _padded(inputs, 16))
    pitch, folded, run = _padded(inputs, block_k), 0, 0
    if folds:
        # Rows start on 16 bytes. An infinity in a pixel too many would meet a zero, which only scaled rows repair.
        folded = _padded(inputs * terms, 4 if itemsize == 4 and windows[-1].stride % 2 == 0 else 8)
        run = _padded(windows[-1].taps, 2 if folded % 8 else 1)
        block_k = max(16, triton.next_power_of_2(run * folded))
    depth = taps // windows[-1].taps * block_k if folds else taps * pitch
    is_shallow, volume = taps == terms == 1 and inputs <= _MOST_SHALLOW and reads_last, len(windows) == 3
    product = _Product(
        inputs, outputs, pitch, block_n, block_k, terms, shifted, folded, run, depth,
        scaled=copied and itemsize == 4,
        flipped=block_n >= 64 and (copied or itemsize == 2 or is_shallow) and not across,
        packed=copied or taps > 1 or (itemsize == 4 and not is_shallow), volume=volume,
        boxed=shifted or volume or phases > 1 or bool(pooling) or line_eps is not None, pair=pair, parts=parts,
        pooling=pooling, across=across, statistic=statistic, line_eps=line_eps,
    )  # fmt: skip
    return product, _candidate_tiles(product, is_small or parts > 1)


def _candidate_tiles(product: _Product, is_small: bool) -> list[_Tile]:
    """Where it can, a tile leaves room for a second program, which hides its epilogue."""
    if is_small:
        return [_Tile(64, 4, 4)]
    if product.pair == 2:
        return _paired_tiles(product)
    if product.folded and product.block_n * product.terms <= 64:
        return [_Tile(128, 4, 3, 128), _Tile(256, 4, 3), _Tile(256, 8, 3, 128)]
    if product.folded and product.terms == 2:  # under the limit, a long epilogue spills
        return [_Tile(128, 4, 3), _Tile(128, 8, 3, 128), _Tile(128, 8, 3)]
    if product.folded:
        return [_Tile(128, 8, 3, 128), _Tile(256, 8, 3)]  # the second is often faster, but does not fit every GPU
    if not product.shifted:
        is_wide = product.block_n * product.terms >= 128
        return [_Tile(128, 8, 3, 128), _Tile(128, 8, 2, 128)] if is_wide else [_Tile(128, 4, 3)]
    if product.terms == 2:
        return [_Tile(128, 8, 3), _Tile(64, 4, 3)] if product.block_n > 64 else [_Tile(128, 4, 2), _Tile(128, 8, 4)]
    if product.block_n > 64:
        pair = [_Tile(128, 4, 3), _Tile(128, 8, 3, 128)]  # more warps suit the longer epilogue of scaled sums
        return [*(reversed(pair) if product.scaled else pair), _Tile(256, 8, 3)]
    return [_Tile(128, 4, 3), _Tile(256, 4, 2), _Tile(256, 4, 3)]


def _paired_tiles(product: _Product) -> list[_Tile]:
    """Each row has two results. A phase has few taps, so other programs must hide its first loads too."""
    if product.block_n * product.terms < 64:
        return [_Tile(128, 4, 3), _Tile(64, 4, 3)]
    if product.block_n * product.terms == 64:
        return [_Tile(64, 4, 3), _Tile(128, 8, 3, 128), _Tile(128, 4, 3)]
    return [_Tile(64, 8, 3, 128), _Tile(64, 4, 3), _Tile(128, 8, 3)] if product.flipped else [_Tile(64, 4, 3)]


def _store_cost(cells: int, line: Window, run: float) -> float:
    """A channels-first result is stored in runs of these cells, at `run` elements a cell. That is 0 for any other."""
    ends = _RAGGED_ENDS if line.outputs // line.pool % _SECTOR else _ALIGNED_ENDS
    return 1 + ends / (run * cells) if run else 1


def _box_cost(box: tuple[int, ...], images: int, windows: Sequence[Window], run: float) -> float:
    covered = math.prod(map(_padded, (images, *(axis.cells for axis in windows)), box))
    return covered * _store_cost(box[-1], windows[2], run)


def _box(product: _Product, rows: int, images: int, windows: Sequence[Window], run: float) -> tuple[int, ...]:
    """The images and cells, in whole windows of the pool, that waste the fewest rows and store the longest runs."""
    pools = (1, *(axis.pool for axis in windows))
    sides = ([1 << power for power in range(rows.bit_length()) if 1 << power >= pool] for pool in pools)
    boxes = (box for box in itertools.product(*sides) if math.prod(box) == rows)
    boxes = (box for box in boxes if product.line_eps is None or box[-1] == windows[2].cells)
    return min(boxes, key=lambda box: (_box_cost(box, images, windows, run), box[0], -box[-1], box[1]))


def _pitch(axis: Window) -> int:
    """The least at which what a cell reads past either end of its line is a zero between two lines."""
    reads = [shift + tap * axis.hop for shift, count, _ in axis.table for tap in range(count)]
    return max(axis.size - min(0, *reads), axis.cells + max(0, *reads))


def _with_runs(product: _Product, rows: int, images: int, windows: Sequence[Window], run: float) -> _Product:
    """Runs take the place of boxes where those fit the lines badly. They need a copy, and hold no pool or norm."""
    needs_boxes = product.pooling or product.parts > 1 or product.line_eps is not None
    if needs_boxes or not (product.scaled and product.shifted and run):
        return product
    lined = product._replace(high=_pitch(windows[1]) if product.volume else windows[1].size, wide=_pitch(windows[2]))
    cost = (
        images * _padded(_run_length(lined, windows), rows) * _store_cost(min(rows, windows[2].cells), windows[2], run)
    )
    return lined if cost < _box_cost(_box(product, rows, images, windows, run), images, windows, run) else product


def _run_length(product: _Product, windows: Sequence[Window]) -> int:
    """From an image's first cell to its last."""
    return ((windows[0].cells - 1) * product.high + windows[1].cells - 1) * product.wide + windows[2].cells
