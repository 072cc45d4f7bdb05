"""A cumulative sum or product in one pass over memory, with the work round it taken in.

A *line* is the elements that one scan runs along. A program walks a few lines block by block, and carries
their running totals. So there must be enough lines to fill the device.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import math

import torch
import triton
import triton.language as tl

# Elements a program holds at once: 16 a thread at 4 warps.
_TILE = 2048
# Where neighbouring lines are adjacent in memory, this many make one 128-byte access.
_ADJACENT_LINES = 32


@triton.jit
def _positions(
    start: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr, BY_FOURS: tl.constexpr
) -> tl.tensor:
    if BY_FOURS:
        # Addresses rise within each four, which makes them one vector access. `_flip_fours` restores the order.
        index = tl.arange(0, BLOCK)
        position = tl.max_contiguous(tl.multiple_of(LENGTH - 4 - start - index // 4 * 4 + index % 4, 4), 4)
    elif BACKWARD:
        position = LENGTH - 1 - start - tl.arange(0, BLOCK)
    else:
        position = start + tl.arange(0, BLOCK)
    return position


@triton.jit
def _flip_fours(x: tl.tensor, LINES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, (LINES, BLOCK // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return tl.reshape(tl.join(tl.join(fourth, second), tl.join(third, first)), (LINES, BLOCK))


@triton.jit
def _pointers(
    base: tl.tensor, group: tl.tensor, line: tl.tensor, position: tl.tensor, STRIDES: tl.constexpr
) -> tl.tensor:
    return base + group * STRIDES[0] + line[:, None] * STRIDES[1] + position.to(tl.int64)[None, :] * STRIDES[2]


@triton.jit
def _scan_kernel(
    source: tl.tensor, factor: tl.tensor, out: tl.tensor,
    SOURCE: tl.constexpr, FACTOR: tl.constexpr, OUT: tl.constexpr,
    COUNT: tl.constexpr, LENGTH: tl.constexpr, LEAD: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
    PRODUCT: tl.constexpr, FLIP_INPUT: tl.constexpr, FLIP_OUTPUT: tl.constexpr, FOURS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [groups, COUNT, LENGTH] with the given strides, but `out` has LEAD more steps in front."""
    identity: tl.constexpr = 1.0 if PRODUCT else 0.0
    blocks: tl.constexpr = (COUNT + LINES - 1) // LINES
    group = (tl.program_id(0) // blocks).to(tl.int64)
    line = (tl.program_id(0) % blocks).to(tl.int64) * LINES + tl.arange(0, LINES)
    exists = (line < COUNT)[:, None]
    is_last = (tl.arange(0, BLOCK) == BLOCK - 1)[None, :]
    carry = tl.full((LINES,), identity, tl.float32)
    for block in range((LEAD + LENGTH + BLOCK - 1) // BLOCK):
        start = block * BLOCK
        # It is the reads that shift by LEAD: the cache absorbs their misalignment better than that of writes.
        step = start - LEAD + tl.arange(0, BLOCK)
        wanted = exists & ((step >= 0) & (step < LENGTH))[None, :]
        position = _positions(start - LEAD, LENGTH, BLOCK, FLIP_INPUT, FLIP_INPUT and FOURS)
        x = tl.load(_pointers(source, group, line, position, SOURCE), mask=wanted, other=identity).to(tl.float32)
        if factor is not None:
            x *= tl.load(_pointers(factor, group, line, position, FACTOR), mask=wanted, other=1).to(tl.float32)
        if FLIP_INPUT and FOURS:
            x = _flip_fours(x, LINES, BLOCK)

        totals = tl.cumprod(x, 1) * carry[:, None] if PRODUCT else tl.cumsum(x, 1) + carry[:, None]
        carry = tl.sum(tl.where(is_last, totals, 0.0), 1)

        if FLIP_OUTPUT and FOURS:
            totals = _flip_fours(totals, LINES, BLOCK)
        position = _positions(start, LEAD + LENGTH, BLOCK, FLIP_OUTPUT, FLIP_OUTPUT and FOURS)
        wanted = exists & (start + tl.arange(0, BLOCK) < LEAD + LENGTH)[None, :]
        tl.store(_pointers(out, group, line, position, OUT), totals, mask=wanted)


def _as_lines(x: torch.Tensor, dim: int) -> torch.Tensor:
    """As [groups, lines, length], which is a view unless the strides are unusual."""
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    return x.reshape(1, outer, -1) if inner == 1 else x.reshape(outer, -1, inner).mT


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def scan(
    x: torch.Tensor,
    *others: torch.Tensor,
    dim: int,
    product: bool = False,
    scaled: bool = False,
    flip_input: bool = False,
    flip_output: bool = False,
) -> torch.Tensor:
    """Return `cat([head, flip(cumsum(flip(x * factor)))])` along `dim`, each step but the scan being optional.

    `x` is float32 or 16-bit. `others` is the factor, if `scaled`, and then the head, if there is one.
    """
    dim %= x.ndim
    factor = others[0].expand(x.shape) if scaled else None
    head = others[-1] if len(others) > scaled else None
    if head is not None and flip_output:
        raise ValueError("a head cannot be combined with flip_output")
    length, lead = x.shape[dim], 0 if head is None else head.shape[dim]
    out = x.new_empty((*x.shape[:dim], lead + length, *x.shape[dim + 1 :]))
    if x.numel():
        source, results = _as_lines(x, dim), _as_lines(out, dim)
        factor = None if factor is None else _as_lines(factor, dim)
        groups, count, _ = source.shape
        along_memory = results.stride(2) == 1
        fewest_lines = 1 if along_memory else min(_ADJACENT_LINES, _power_of_two(count))
        block = min(_power_of_two(lead + length), _TILE // fewest_lines)
        lines = min(_power_of_two(count), _TILE // block)
        with torch.cuda.device_of(x):
            _scan_kernel[(groups * -(-count // lines),)](
                source,
                factor,
                results,
                source.stride(),
                None if factor is None else factor.stride(),
                results.stride(),
                count,
                length,
                lead,
                lines,
                block,
                product,
                flip_input,
                flip_output,
                along_memory and length % 4 == 0 and lead == 0,
                num_warps=max(lines * block // 512, 1),
                num_stages=1,
            )
    if head is not None:
        out.narrow(dim, 0, lead).copy_(head.detach())
    return out
