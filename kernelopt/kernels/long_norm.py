"""A group norm or a layer norm of long rows, and the pointwise ops after it, with each row spread over many programs.

Where a row's programs can all be resident, each keeps its chunk in registers while they trade moments, and the input is
read once. Longer rows take two passes. The second goes through the same chunk of every row in turn, so that a layer
norm's gains, which are as long as a row, are read once.

Artifacts get this file whole, after the one that it imports from.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelopt.kernels.row_exchange import FIRST_BOARD, _collect_moments, _post_moments, claim_chunk


@triton.jit
def _by_channel(
    vector: tl.tensor, channel: tl.tensor, first: tl.tensor, last: tl.tensor, FEW: tl.constexpr
) -> tl.tensor:
    """If they are `FEW`, each is the `first` or the `last`, which spares a load for each element."""
    if FEW:
        values = tl.where(channel == first, tl.load(vector + first), tl.load(vector + last))
    else:
        values = tl.load(vector + channel)
    return values.to(tl.float32)


@triton.jit
def _long_norm_kernel(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, out: tl.tensor, workspace: tl.tensor, operands: tl.tuple,
    epilogue: tl.constexpr, ROWS: tl.constexpr, LENGTH: tl.constexpr, GROUPS: tl.constexpr, AREA: tl.constexpr,
    EPS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, POSTS: tl.constexpr, NORMALIZES: tl.constexpr,
) -> None:  # fmt: skip
    """An image has `GROUPS` rows, and a channel `AREA` elements. In a layer norm both are 1."""
    chunks: tl.constexpr = (LENGTH + BLOCK - 1) // BLOCK
    if POSTS and NORMALIZES:
        row, chunk, _ = claim_chunk(workspace, chunks, 1)
    elif POSTS:
        row, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    else:
        row, chunk = (tl.program_id(0) % ROWS).to(tl.int64), tl.program_id(0) // ROWS
    board, place = workspace + FIRST_BOARD + row * chunks, chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (place < LENGTH) | (LENGTH % BLOCK == 0)
    y = tl.load(x + row * LENGTH + place, inside).to(tl.float32)
    if POSTS:
        _post_moments(y, board, chunk, LENGTH, BLOCK)
    if NORMALIZES:
        mean, m2 = _collect_moments(board, LENGTH, BLOCK, LANES)
        y = (y - mean) * tl.rsqrt(m2 / LENGTH + EPS)
        before = (row % GROUPS).to(tl.int32) * (LENGTH // AREA)
        first = before + chunk * BLOCK // AREA
        last = before + (tl.minimum(chunk * BLOCK + BLOCK, LENGTH) - 1) // AREA
        if AREA % BLOCK == 0:
            channel = first
        elif AREA > BLOCK:
            channel = tl.where(place < (first - before + 1) * AREA, first, last)
        else:
            channel = before + (place if LENGTH % BLOCK == 0 else tl.where(inside, place, 0)) // AREA
        if gain is not None:
            factor = _by_channel(gain, channel, first, last, AREA > BLOCK)
            y *= factor
            if AREA > 1:  # ATen's group norm scales the mean apart, so an infinite gain gives NaN
                y += factor * 0.0
        if shift is not None:
            y += _by_channel(shift, channel, first, last, AREA > BLOCK)
        tl.store(out + row * LENGTH + place, epilogue(y, channel, operands), inside)


def long_norm(
    x: torch.Tensor, *tensors: torch.Tensor, reads: Sequence[str], epilogue: str, length: int, groups: int, area: int,
    eps: float, block: int, passes: int,
) -> torch.Tensor:  # fmt: skip
    """Normalizes each `length` elements. With one of `passes`, the programs of a row wait for each other.

    `tensors` are the "gain" and "shift" that it `reads`, and then the operands of the `epilogue`, a name in this file.
    """
    x, vectors = x.contiguous(), [each.contiguous() for each in tensors]
    named, out = dict(zip(reads, vectors, strict=False)), torch.empty_like(x)
    rows, chunks = x.numel() // length, triton.cdiv(length, block)
    if x.is_cuda and chunks > torch.cuda.get_device_properties(x.device).multi_processor_count:
        passes = 2  # on a smaller GPU than it was made for, a row's programs could wait for ever
    workspace = x.new_zeros(FIRST_BOARD.value + rows * chunks, dtype=torch.int64)
    with torch.cuda.device_of(x):
        for steps in [(True, True)] if passes == 1 else [(True, False), (False, True)]:
            _long_norm_kernel[(rows * chunks,)](
                x, named.get("gain"), named.get("shift"), out, workspace, tuple(vectors[len(reads) :]) or None,
                globals()[epilogue], rows, length, groups, area, eps, block,
                max(128, triton.next_power_of_2(chunks)), *steps, num_warps=4,
            )  # fmt: skip
    return out
