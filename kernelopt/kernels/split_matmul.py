"""An fp32 matmul at fp32 accuracy on fp16 tensor cores.

Both operands become two fp16 terms, by `split_terms`. Then

    a @ b = hi_a @ hi_b + (lo_a @ hi_b + hi_a @ lo_b) / 2^11

to within 2^-21 of each product, but for the smallest elements of a lossy line. That rarely matters, so each
output tile checks whether it could have. Tiles where it could, and tiles that touch an infinity or a NaN,
are computed again in IEEE fp32. Nothing is read back by the host.

Artifacts get this file whole, after those that it imports from.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import statically_known_true
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.kernels.split_terms import (
    _ENERGY,
    _EXPONENT,
    _LARGE,
    _LARGE_COUNT,
    _LO_GAIN,
    _LOSSY,
    _cdiv,
    _energy_unit,
    _power_of_two,
    _scale_exponent,
    _serving,
    _Split,
    _split,
)

# What an element of a lossy line can lose (2^-36 once scaled), over fp32's unit roundoff (2^-24).
_LOSS_IN_ROUNDOFFS = tl.constexpr(2.0**-12)
# Smaller than a product tile, so that one bad tile is shared among several multiprocessors.
_REPAIR_BLOCK = 64
# Enough to fill a GPU. Starting a program costs far more than reading one more tile's verdict.
_MOST_REPAIR_PROGRAMS = 1024
_VERDICTS = tl.constexpr(128)
# Elements. Triton vectorises loads only where it sees that sizes and strides are multiples of this.
_PART_ALIGNMENT = 16
_ADDED = 256  # elements of a program that adds up parts; few, since K is split only where the result is small


@triton.jit
def _statistic(table: tl.tensor, all_lines: tl.tensor, exists: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(table + tl.cast(all_lines, tl.int64) * ROW, mask=exists, other=0)


@triton.jit
def _needs_repair(
    product: tl.tensor, depth: tl.tensor,
    a_table: tl.tensor, a_lines: tl.tensor, a_exists: tl.tensor,
    b_table: tl.tensor, b_lines: tl.tensor, b_exists: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Nonzero if the split may have cost an element of this scaled tile more than fp32 rounding would.

    An fp32 dot errs by some roundoffs of `S = sum |a| |b|`. Underflow in one line errs like a random sum
    weighted by the other line, so by its 2-norm times the loss (at worst sqrt(K) times that). `S` is at
    least `|product|`. As that can cancel, a second bound counts the large elements that must meet.
    """
    a_lossy = _statistic(a_table, a_lines, a_exists, _LOSSY).to(tl.float32)
    b_lossy = _statistic(b_table, b_lines, b_exists, _LOSSY).to(tl.float32)
    verdict = tl.zeros((), tl.int32)
    if tl.max(a_lossy) + tl.max(b_lossy) > 0:
        a_norm = tl.sqrt(_statistic(a_table, a_lines, a_exists, _ENERGY).to(tl.float32) * _energy_unit(depth))
        b_norm = tl.sqrt(_statistic(b_table, b_lines, b_exists, _ENERGY).to(tl.float32) * _energy_unit(depth))
        a_large = _statistic(a_table, a_lines, a_exists, _LARGE_COUNT)
        b_small = depth - _statistic(b_table, b_lines, b_exists, _LARGE_COUNT)
        loss = (a_lossy[:, None] * b_norm[None, :] + a_norm[:, None] * b_lossy[None, :]) * _LOSS_IN_ROUNDOFFS
        overlap = (a_large[:, None] - b_small[None, :]).to(tl.float32) * (_LARGE * _LARGE)
        # An infinity's `lo` is NaN, so a line that is not finite makes NaNs of all its products.
        doubtful = ((tl.abs(product) < loss) & (overlap < loss)) | (product != product)
        verdict = tl.max(tl.max(doubtful.to(tl.int32), axis=1))
    return verdict


@triton.jit
def _store_tile(
    tile: tl.tensor, out: tl.tensor,
    bias: tl.tensor, bias_stride_batch: tl.tensor, bias_stride_m: tl.tensor, bias_stride_n: tl.tensor,
    batch: tl.tensor, row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor,
    epilogue: tl.constexpr, operands: tl.tuple, TRIU: tl.constexpr, TRIL: tl.constexpr,
) -> None:  # fmt: skip
    mask = (row < m)[:, None] & (column < n)[None, :]
    if bias is not None:
        offsets = batch * bias_stride_batch + row[:, None] * bias_stride_m + column[None, :] * bias_stride_n
        tile += tl.load(bias + offsets, mask=mask, other=0.0)
    if epilogue is not None:
        tile = epilogue(tile, tl.minimum(column, n - 1)[None, :], operands)
    if TRIU is not None:
        tile = tl.where(column[None, :] - row[:, None] >= TRIU, tile, 0.0)
    if TRIL is not None:
        tile = tl.where(column[None, :] - row[:, None] <= TRIL, tile, 0.0)
    tl.store(out + (batch * m + row)[:, None] * n + column[None, :], tile, mask=mask)


@triton.jit
def _product_kernel(
    a_terms: tl.tensor, a_statistics: tl.tensor, a_lines: tl.tensor, a_batch_lines: tl.tensor,
    b_terms: tl.tensor, b_statistics: tl.tensor, b_lines: tl.tensor, b_batch_lines: tl.tensor,
    repairs: tl.tensor, out: tl.tensor,
    bias: tl.tensor, bias_stride_batch: tl.tensor, bias_stride_m: tl.tensor, bias_stride_n: tl.tensor,
    m: tl.tensor, n: tl.tensor, depth: tl.tensor, epilogue: tl.constexpr, operands: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRIU: tl.constexpr, TRIL: tl.constexpr,
    BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles run down GROUP_M rows before moving right, so that those in flight share operands in L2.
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)
    batch = (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64)
    tile = tl.program_id(0) % (tiles_m * tiles_n)
    group_start = tile // (GROUP_M * tiles_n) * GROUP_M
    group_height = tl.minimum(tiles_m - group_start, GROUP_M)
    in_group = tile % (GROUP_M * tiles_n)
    tile_m = (group_start + in_group % group_height).to(tl.int64)
    tile_n = (in_group // group_height).to(tl.int64)
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    a_first = batch * a_batch_lines
    b_first = batch * b_batch_lines

    steps = tl.cdiv(depth, BLOCK_K)
    if TMA:
        a_start = (a_first + tile_m * BLOCK_M).to(tl.int32)
        b_start = (b_first + tile_n * BLOCK_N).to(tl.int32)
    else:
        # Lines past the edge repeat the last one, which spares the loop a mask.
        k = tl.arange(0, BLOCK_K)[None, :]
        a_pointers = a_terms + (a_first + tl.minimum(row, m - 1))[:, None] * steps * (2 * BLOCK_K) + k
        b_pointers = b_terms + (b_first + tl.minimum(column, n - 1))[:, None] * steps * (2 * BLOCK_K) + k

    # A tile that lies wholly outside the triangle takes no steps.
    if TRIU is not None:
        steps = tl.where((tile_n + 1) * BLOCK_N - 1 - tile_m * BLOCK_M >= TRIU, steps, 0)
    if TRIL is not None:
        steps = tl.where(tile_n * BLOCK_N - (tile_m + 1) * BLOCK_M + 1 <= TRIL, steps, 0)

    leading = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    cross = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        offset = step * (2 * BLOCK_K)
        if TMA:
            a_hi = a_terms.load([a_start, offset])
            b_hi = b_terms.load([b_start, offset])
            a_lo = a_terms.load([a_start, offset + BLOCK_K])
            b_lo = b_terms.load([b_start, offset + BLOCK_K])
        else:
            a_hi = tl.load(a_pointers + offset)
            b_hi = tl.load(b_pointers + offset)
            a_lo = tl.load(a_pointers + offset + BLOCK_K)
            b_lo = tl.load(b_pointers + offset + BLOCK_K)
        # Tensor cores truncate as they accumulate. That is harmless in the cross terms, which weigh 2^-11,
        # but the leading term must be summed outside. Triton would fold a plain `+` back into the dot.
        partial = tl.dot(a_hi, b_hi.T)
        cross = tl.dot(a_lo, b_hi.T, cross)
        cross = tl.dot(a_hi, b_lo.T, cross)
        leading = tl.fma(partial, 1.0, leading)
    product = leading + cross * (1.0 / _LO_GAIN)

    a_table = a_statistics + a_first + row
    b_table = b_statistics + b_first + column
    verdict = _needs_repair(product, depth, a_table, a_lines, row < m, b_table, b_lines, column < n)
    if TRIU is not None or TRIL is not None:
        verdict = tl.where(steps > 0, verdict, 0)
    tl.store(repairs + (batch * tiles_m + tile_m) * tiles_n + tile_n, verdict)

    # The two scales together can exceed fp32's range, and either alone can overflow a result that the other
    # would bring back. Two halves of their sum move the same way. Below -252 the result is zero anyway.
    a_scale = _scale_exponent(_statistic(a_table, a_lines, row < m, _EXPONENT))
    b_scale = _scale_exponent(_statistic(b_table, b_lines, column < n, _EXPONENT))
    undo = tl.maximum(-a_scale[:, None] - b_scale[None, :], -252)
    half = undo >> 1
    product = product * _power_of_two(half) * _power_of_two(undo - half)
    _store_tile(
        product, out, bias, bias_stride_batch, bias_stride_m, bias_stride_n, batch, row, column, m, n,
        epilogue, operands, TRIU, TRIL,
    )  # fmt: skip


@triton.jit
def _plain_product(
    a_rows: tl.tensor, a_exists: tl.tensor, a_stride_k: tl.tensor,
    b_columns: tl.tensor, b_exists: tl.tensor, b_stride_k: tl.tensor, depth: tl.tensor, SIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile in IEEE fp32."""
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, 16):
        k = (start + tl.arange(0, 16)).to(tl.int64)
        a_block = tl.load(a_rows + k[None, :] * a_stride_k, mask=a_exists[:, None] & (k < depth)[None, :], other=0.0)
        b_block = tl.load(b_columns + k[:, None] * b_stride_k, mask=(k < depth)[:, None] & b_exists[None, :], other=0.0)
        # Summed by blocks, as one chain of K additions errs more than a vendor's split-K does.
        total = tl.fma(tl.dot(a_block, b_block, input_precision="ieee"), 1.0, total)
    return total


@triton.jit
def _part_place(
    part: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A square's batch, first row and first column, and the product's tile that it lies in."""
    parts_m, parts_n = tl.cdiv(m, SIDE), tl.cdiv(n, SIDE)
    batch = tl.cast(part // (parts_m * parts_n), tl.int64)
    top, left = tl.cast(part // parts_n % parts_m, tl.int64) * SIDE, tl.cast(part % parts_n, tl.int64) * SIDE
    return batch, top, left, (batch * tl.cdiv(m, BLOCK_M) + top // BLOCK_M) * tl.cdiv(n, BLOCK_N) + left // BLOCK_N


@triton.jit
def _repair_kernel(
    a: tl.tensor, a_stride_batch: tl.tensor, a_stride_m: tl.tensor, a_stride_k: tl.tensor,
    b: tl.tensor, b_stride_batch: tl.tensor, b_stride_k: tl.tensor, b_stride_n: tl.tensor, batches: tl.tensor,
    repairs: tl.tensor, out: tl.tensor,
    bias: tl.tensor, bias_stride_batch: tl.tensor, bias_stride_m: tl.tensor, bias_stride_n: tl.tensor,
    m: tl.tensor, n: tl.tensor, depth: tl.tensor, epilogue: tl.constexpr, operands: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRIU: tl.constexpr, TRIL: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    parts, step = batches * tl.cdiv(m, SIDE) * tl.cdiv(n, SIDE), tl.num_programs(0)
    # Nearly always nothing needs repair, which a program learns soonest by reading many verdicts at once.
    verdicts = tl.zeros((_VERDICTS,), tl.int32)
    for first in range(tl.program_id(0), parts, step * _VERDICTS):
        own = tl.minimum(first + step * tl.arange(0, _VERDICTS), parts - 1)
        verdicts |= tl.load(repairs + _part_place(own, m, n, BLOCK_M, BLOCK_N, SIDE)[3])
    for part in range(tl.program_id(0), tl.where(tl.max(verdicts) != 0, parts, 0), step):
        batch, top, left, tile = _part_place(part, m, n, BLOCK_M, BLOCK_N, SIDE)
        if tl.load(repairs + tile) != 0:
            row = top + tl.arange(0, SIDE)
            column = left + tl.arange(0, SIDE)
            a_rows = a + batch * a_stride_batch + row[:, None] * a_stride_m
            b_columns = b + batch * b_stride_batch + column[None, :] * b_stride_n
            total = _plain_product(a_rows, row < m, a_stride_k, b_columns, column < n, b_stride_k, depth, SIDE)
            _store_tile(
                total, out, bias, bias_stride_batch, bias_stride_m, bias_stride_n, batch, row, column, m, n,
                epilogue, operands, TRIU, TRIL,
            )  # fmt: skip


@triton.jit
def _parts_kernel(
    sums: tl.tensor, bias: tl.tensor, bias_stride_m: tl.tensor, bias_stride_n: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the parts of a split K. With a torch op in its place, the edit could not run from a launch tape."""
    at, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.cast(m, tl.int64) * n
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=4):
        total += tl.load(sums + count * part + at, at < count)
    if bias is not None:
        total += tl.load(bias + at // n * bias_stride_m + at % n * bias_stride_n, at < count)
    tl.store(out + at, total, at < count)


def _check_operands(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> None:
    if a.ndim not in (2, 3) or b.ndim != a.ndim or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"expected [M, K] @ [K, N] or [B, M, K] @ [B, K, N], got {list(a.shape)} @ {list(b.shape)}")
    for name, tensor in (("a", a), ("b", b), ("bias", bias)):
        if tensor is not None and (tensor.dtype != torch.float32 or tensor.device != a.device):
            raise ValueError(f"{name} must be float32 on {a.device}, got {tensor.dtype} on {tensor.device}")


def _cut(out: torch.Tensor, triu: int | None, tril: int | None) -> torch.Tensor:
    out = out if triu is None else out.triu_(triu)
    return out if tril is None else out.tril_(tril)


def _is_worth_parts(
    a: torch.Tensor, b: torch.Tensor, parts: int, most_tiles: int | None, tile: tuple[int, int]
) -> bool:
    """Symbolic sizes get no guard: they are split only if all that they stand for would be."""
    if a.ndim != 2 or not statically_known_true(a.shape[1] >= parts * _PART_ALIGNMENT):
        return False
    tiles = _cdiv(a.shape[0], tile[0]) * _cdiv(b.shape[1], tile[1])
    return most_tiles is None or statically_known_true(tiles <= most_tiles)


def _by_parts(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, parts: int, **tiles: Any) -> torch.Tensor:
    """Equal ranges of K as one batch. Their sum uses no atomics, so every call gives the same bits."""
    length = a.shape[1] // (parts * _PART_ALIGNMENT) * _PART_ALIGNMENT
    end = parts * length
    left, right = a[:, :end].unflatten(1, (parts, length)), b[:end].unflatten(0, (parts, length))
    sums, out = matmul(left.transpose(0, 1), right, **tiles), a.new_empty((a.shape[0], b.shape[1]))
    if end < a.shape[1]:
        bias = matmul(a[:, end:], b[end:], bias, **tiles)
    strides = (0, 0) if bias is None else bias.expand(out.shape).stride()
    with torch.cuda.device_of(a):
        _serving(_parts_kernel, tiles["varying"])[(_cdiv(out.numel(), _ADDED),)](
            sums, bias, *strides, out, *out.shape, parts, _ADDED
        )
    return out


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    epilogue: Any = None,
    operands: Sequence[torch.Tensor] = (),
    triu: int | None = None,
    tril: int | None = None,
    shape: list[int] | None = None,
    split_k: int = 1,
    most_split_tiles: int | None = None,
    varying: Sequence[str] = (),
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 64,
    group_m: int = 8,
    num_warps: int = 8,
    num_stages: int = 3,
    tma: bool = False,
    left: _Split | None = None,
) -> torch.Tensor:
    """Return `a @ b + bias` as a new contiguous tensor, without gradients.

    The operands are fp32 with any strides: [M, K] @ [K, N] or [B, M, K] @ [B, K, N]. `bias` broadcasts to
    the result. Scratch memory is about the size of the operands. `epilogue(y, column, operands)` maps results
    before they are stored. `triu` and `tril` are diagonals, as in torch, beyond which the result is then zero.
    The result is viewed as `shape`. `split_k` shares the K of an unbatched product among that many programs for
    each tile, unless there are over `most_split_tiles` tiles.

    Calls that differ only in what `varying` names share their compiled kernels. It takes the sizes "batches", "m",
    "n" and "k", and "a", "b" or "bias" for a tensor whose strides are multiples of 16 at only some of them.

    The defaults suit an H100. A thread holds three accumulators, so `block_m * block_n` above
    `2048 * num_warps` spills. Shared memory is `4 * (block_m + block_n) * block_k * num_stages` bytes.
    `tma` loads through the tensor memory accelerator of compute capability 9.0 and later. `left` is `a`'s
    terms, if the kernel that made `a` has stored them too.
    """
    _check_operands(a, b, bias)
    if group_m < 1 or any(size not in (16, 32, 64, 128, 256) for size in (block_m, block_n, block_k)):
        raise ValueError("block sizes must be powers of two from 16 to 256, and group_m at least 1")
    if epilogue is not None and (split_k > 1 or a.shape[-1] == 0):
        raise ValueError("an epilogue needs a K that is neither split nor empty")
    varying = tuple(varying)
    if split_k > 1 and _is_worth_parts(a, b, split_k, most_split_tiles, (block_m, block_n)):
        blocks = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "group_m": group_m}
        options = {"num_warps": num_warps, "num_stages": num_stages, "tma": tma, "varying": varying}
        out = _by_parts(a, b, bias, split_k, **blocks, **options)
        return _cut(out, triu, tril).view(shape or out.shape)
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    if bias is not None:
        bias = bias.expand(out.shape)
    if out.numel() == 0 or a.shape[-1] == 0:
        return _cut(out.zero_() if bias is None else out.copy_(bias.detach()), triu, tril).view(shape or out.shape)

    if a.ndim == 2:
        a, b = a.unsqueeze(0), b.unsqueeze(0)
    batches, m, depth = a.shape
    n = b.shape[2]
    bias_strides = (0, 0, 0) if bias is None else (0, *bias.stride())[-3:]
    tiles = batches * _cdiv(m, block_m) * _cdiv(n, block_n)
    repairs = a.new_empty(tiles, dtype=torch.int32)
    result = (
        repairs,
        out,
        bias,
        *bias_strides,
        m,
        n,
        depth,
        epilogue,
        tuple(operands) or None,
        block_m,
        block_n,
        triu,
        tril,
    )
    side = min(_REPAIR_BLOCK, block_m, block_n)

    # Triton launches on the current device, whichever one holds the arguments.
    with torch.cuda.device_of(a):
        # `b` is usually the larger: it keeps the GPU busy while the host launches the rest.
        right = _split(b.mT, block_k, varying, "b", "n")
        left = left or _split(a, block_k, varying, "a", "m")
        _serving(_product_kernel, varying)[(tiles,)](
            TensorDescriptor.from_tensor(left.terms, [block_m, block_k]) if tma else left.terms,
            *left[1:],
            TensorDescriptor.from_tensor(right.terms, [block_n, block_k]) if tma else right.terms,
            *right[1:],
            *result,
            block_k,
            group_m,
            tma,
            num_warps=num_warps,
            num_stages=num_stages,
        )
        programs = torch.sym_min(batches * _cdiv(m, side) * _cdiv(n, side), _MOST_REPAIR_PROGRAMS)
        repair = _serving(_repair_kernel, varying)[(programs,)]
        repair(a, *a.stride(), b, *b.stride(), batches, *result, side, num_warps=4)
    return out.view(shape) if shape else out
