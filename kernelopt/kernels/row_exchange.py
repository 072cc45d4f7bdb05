"""Reductions over a row whose chunks sit in the registers of different programs.

Each program reduces its own chunk, posts the result on the row's board (one 64-bit word a chunk) and
waits until the board is full. All of them then combine the same words in the same order, so they agree
bit for bit and runs repeat exactly. A word is both the data and the flag, so no fence is needed.

This text is the head of every rewritten kernel's module, so it imports nothing from the project.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

# As two floats this is a pair of NaNs, so a partial that collides with it can become another NaN.
# Words are stored inverted, so that a workspace starts as zeros.
EMPTY = tl.constexpr(-1)
# In words. Keeps the ticket counter off the cache lines that are polled.
FIRST_BOARD = tl.constexpr(16)
# Registers a thread, by the elements it holds. Left alone, ptxas takes more and fewer programs are resident.
REGISTER_CAPS = {32: 48, 64: 80, 128: 168}
_chosen_caps: dict[tuple[Any, int, int], int | None] = {}


@triton.jit
def claim_chunk(workspace: tl.tensor, CHUNKS: tl.constexpr, EXCHANGES: tl.constexpr) -> tuple:
    """This program's row, its chunk, and the first of the row's boards.

    CUDA does not promise to start programs in the order of their ids. With tickets only the newest row
    can lack programs, and every older row finishes and makes room for them.
    """
    ticket = tl.atomic_add(workspace, 1, sem="relaxed").to(tl.int32)
    # With a 64-bit row, a thread's addresses are constant offsets from one register pair.
    row = (ticket // CHUNKS).to(tl.int64)
    return row, ticket % CHUNKS, workspace + FIRST_BOARD + row * (EXCHANGES * CHUNKS)


@triton.jit
def _post(first: tl.tensor, second: tl.tensor, place: tl.tensor) -> None:
    low = first.to(tl.uint32, bitcast=True).to(tl.int64)
    word = (second.to(tl.uint32, bitcast=True).to(tl.int64) << 32) | low
    tl.atomic_xchg(place, ~tl.where(word == EMPTY, word - 1, word), sem="relaxed")


@triton.jit
def _collect(board: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> tuple:
    """Wait for every chunk's two floats and return them, with zeros in the lanes past the last chunk.

    LANES is at least the number of threads. A shorter tensor is replicated across warps, and a replica
    could leave the loop with a stale word on the strength of what another one saw.
    """
    lane = tl.arange(0, LANES)
    words = ~tl.load(board + lane, lane < CHUNKS, other=-1, volatile=True)
    while tl.max((words == EMPTY).to(tl.int32), 0) != 0:
        words = ~tl.load(board + lane, lane < CHUNKS, other=-1, volatile=True)
    firsts = words.to(tl.int32).to(tl.float32, bitcast=True)
    return firsts, (words >> 32).to(tl.int32).to(tl.float32, bitcast=True), lane < CHUNKS


@triton.jit
def _exchange(
    first: tl.tensor, second: tl.tensor, board: tl.tensor, chunk: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr
) -> tuple:
    _post(first, second, board + chunk)
    return _collect(board, CHUNKS, LANES)


@triton.jit
def _flatten(values: tl.tensor, chunk: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The chunk as a vector, and which of its elements lie inside the row."""
    inside = (chunk * BLOCK + tl.arange(0, BLOCK) < LENGTH) | (LENGTH % BLOCK == 0)
    return tl.reshape(tl.broadcast_to(values, [1, BLOCK]), [BLOCK]).to(tl.float32), inside


@triton.jit
def _per_row(value: tl.tensor) -> tl.tensor:
    """The shape that Inductor's own reductions return when XBLOCK is 1."""
    return tl.full([1], value, tl.float32)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _largest(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.reduce(tl.where(inside, values, float("-inf")), 0, _larger)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple:
    return a + c, b + d


@triton.jit
def _moments(means: tl.tensor, m2s: tl.tensor, counts: tl.tensor, total: tl.tensor) -> tuple:
    """Mean and sum of squared deviations of groups. Empty groups must have a finite mean.

    The second pass also measures the first one's rounding error, which matters for data far from zero.
    """
    share = 1.0 / total
    guess = tl.sum(means * (counts * share), 0)
    deviation = means - guess
    weighted = deviation * counts
    drift, m2 = tl.reduce((weighted, weighted * deviation + m2s), 0, _add_pairs)
    correction = drift * share
    m2 = tl.where(m2 == float("inf"), m2, m2 - drift * correction)
    return guess + correction, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def row_sum(
    values: tl.tensor,
    board: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    flat, inside = _flatten(values, chunk, LENGTH, BLOCK)
    total = tl.sum(tl.where(inside, flat, 0.0), 0)
    totals, _unused, _posted = _exchange(total, total, board, chunk, (LENGTH + BLOCK - 1) // BLOCK, LANES)
    return _per_row(tl.sum(totals, 0))


@triton.jit
def row_max(
    values: tl.tensor,
    board: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    flat, inside = _flatten(values, chunk, LENGTH, BLOCK)
    top = _largest(flat, inside)
    tops, _unused, posted = _exchange(top, top, board, chunk, (LENGTH + BLOCK - 1) // BLOCK, LANES)
    return _per_row(_largest(tops, posted))


@triton.jit
def row_min(
    values: tl.tensor,
    board: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    # Triton negates by subtracting from zero, which loses the sign of a zero.
    return row_max(values * -1.0, board, chunk, LENGTH, BLOCK, LANES) * -1.0


@triton.jit
def row_softmax(
    values: tl.tensor,
    board: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """The row's maximum and its sum of exp(value - maximum)."""
    flat, inside = _flatten(values, chunk, LENGTH, BLOCK)
    top = _largest(flat, inside)
    # tl.exp loses digits only far below zero, where a term adds nothing to the sum.
    shifted = flat - tl.where(top == float("-inf"), 0.0, top)
    total = tl.sum(tl.exp(tl.where(inside, shifted, float("-inf"))), 0)
    tops, totals, posted = _exchange(top, total, board, chunk, (LENGTH + BLOCK - 1) // BLOCK, LANES)
    top = _largest(tops, posted)
    total = tl.sum(totals * tl.exp(tl.where(posted, tops - top, float("-inf"))), 0)
    # Inductor counts each element of a row of -inf as 1.
    return _per_row(top), _per_row(tl.where(top == float("-inf"), LENGTH * 1.0, total))


@triton.jit
def _post_moments(
    values: tl.tensor, board: tl.tensor, chunk: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    flat, inside = _flatten(values, chunk, LENGTH, BLOCK)
    count = tl.minimum(LENGTH - chunk * BLOCK, BLOCK).to(tl.float32)
    mean, m2 = _moments(tl.where(inside, flat, 0.0), 0.0, inside.to(tl.float32), count)
    _post(mean, m2, board + chunk)


@triton.jit
def _collect_moments(board: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr) -> tuple:
    means, m2s, posted = _collect(board, (LENGTH + BLOCK - 1) // BLOCK, LANES)
    counts = tl.where(posted, tl.minimum(LENGTH - tl.arange(0, LANES) * BLOCK, BLOCK), 0)
    return _moments(means, m2s, counts.to(tl.float32), LENGTH * 1.0)


@triton.jit
def row_moments(
    values: tl.tensor,
    board: tl.tensor,
    chunk: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """The row's mean, sum of squared deviations and count, as Welford's method returns them."""
    _post_moments(values, board, chunk, LENGTH, BLOCK)
    mean, m2 = _collect_moments(board, LENGTH, BLOCK, LANES)
    return _per_row(mean), _per_row(m2), _per_row(LENGTH * 1.0)


def _register_cap(kernel: Any, args: Sequence[Any], options: dict[str, Any]) -> int | None:
    """The cap for this tile, unless the kernel would spill under it."""
    block, num_warps = options["R0_BLOCK"], options["num_warps"]
    key = kernel, block, num_warps
    if key not in _chosen_caps:
        cap = REGISTER_CAPS.get(block // (32 * num_warps))
        compiled = kernel.warmup(*args, grid=(1,), maxnreg=cap, **options)
        compiled._init_handles()
        _chosen_caps[key] = None if compiled.n_spills else cap
    return _chosen_caps[key]


def launch_chunks(
    kernel: Any, args: Sequence[Any], block: int, num_warps: int, *, exchanges: int, masked: bool, fp_fusion: bool
) -> None:
    """Run one program for each `block` elements of each row. `args` are those of Inductor's `run`."""
    *tensors, rows, row_length = args
    device = tensors[0].device
    chunks = -(-row_length // block)
    if row_length % block and not masked:
        raise ValueError(f"this kernel has no tail mask: choose a block that divides {row_length}")
    # One program on each multiprocessor is all that is sure to be resident, whatever its registers.
    if device.type == "cuda" and chunks > torch.cuda.get_device_properties(device).multi_processor_count:
        raise ValueError(f"{chunks} chunks a row could deadlock on this GPU: choose a block above {block}")
    words = FIRST_BOARD.value + rows * exchanges * chunks
    workspace = torch.zeros(words, dtype=torch.int64, device=device)
    options: dict[str, Any] = {
        "XBLOCK": 1,
        "R0_BLOCK": block,
        "CHUNKS": chunks,
        "LANES": max(32 * num_warps, triton.next_power_of_2(chunks)),
        "num_warps": num_warps,
        "enable_fp_fusion": fp_fusion,
    }
    if device.type == "cuda":
        options["maxnreg"] = _register_cap(kernel, [*tensors, workspace], options)
    kernel[(rows * chunks,)](*tensors, workspace, **options)
