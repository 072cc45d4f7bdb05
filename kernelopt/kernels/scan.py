"""A cumulative sum or product in one pass over memory, with the work round it taken in.

A *line* is the elements that one scan runs along. A program walks a few lines block by block, and carries
their running totals. So there must be enough lines to fill the device.

This file is copied whole into artifacts, so it imports only torch and Triton.
"""

import math
from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Elements a program holds at once: 16 a thread at 4 warps.
_TILE = 2048
# Where neighbouring lines are adjacent in memory, this many make one 128-byte access.
_ADJACENT_LINES = 32
# Positions along a line are int32.
_MAX_LENGTH = 2**30


@triton.jit
def _either(FIXED: tl.constexpr, coded: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """A constant of the code, unless `_coded` gave this number at run time."""
    return FIXED if coded is None else tl.where(coded[INDEX] == 1, FIXED, coded[INDEX] >> 1)


@triton.jit
def _positions(
    start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, BACKWARD: tl.constexpr, BY_FOURS: tl.constexpr
) -> tl.tensor:
    if BY_FOURS:
        # Addresses rise within each four, which makes them one vector access. `_flip_fours` restores the order.
        index = tl.arange(0, BLOCK)
        position = tl.max_contiguous(tl.multiple_of(length - 4 - start - index // 4 * 4 + index % 4, 4), 4)
    elif BACKWARD:
        position = length - 1 - start - tl.arange(0, BLOCK)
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
    base: tl.tensor, group: tl.tensor, line: tl.tensor, position: tl.tensor,
    STRIDES: tl.constexpr, coded: tl.tuple, FIRST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lines = base + group * _either(STRIDES[0], coded, FIRST) + line[:, None] * _either(STRIDES[1], coded, FIRST + 1)
    return lines + position.to(tl.int64)[None, :] * _either(STRIDES[2], coded, FIRST + 2)


@triton.jit
def _scan_kernel(
    source: tl.tensor, factor: tl.tensor, out: tl.tensor, coded: tl.tuple,
    SOURCE: tl.constexpr, FACTOR: tl.constexpr, OUT: tl.constexpr,
    COUNT: tl.constexpr, LENGTH: tl.constexpr, LEAD: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
    PRODUCT: tl.constexpr, FLIP_INPUT: tl.constexpr, FLIP_OUTPUT: tl.constexpr, FOURS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [groups, COUNT, LENGTH] with the given strides, but `out` has LEAD more steps in front.

    `coded` has the count, the length, and the strides of the source, the factor and the output.
    """
    count, length = _either(COUNT, coded, 0), _either(LENGTH, coded, 1)
    identity: tl.constexpr = 1.0 if PRODUCT else 0.0
    blocks = (count - 1) // LINES + 1
    group = (tl.program_id(0) // blocks).to(tl.int64)
    line = (tl.program_id(0) % blocks).to(tl.int64) * LINES + tl.arange(0, LINES)
    exists = (line < count)[:, None]
    is_last = (tl.arange(0, BLOCK) == BLOCK - 1)[None, :]
    carry = tl.full((LINES,), identity, tl.float32)
    for block in range((LEAD + length + BLOCK - 1) // BLOCK):
        start = block * BLOCK
        # It is the reads that shift by LEAD: the cache absorbs their misalignment better than that of writes.
        step = start - LEAD + tl.arange(0, BLOCK)
        wanted = exists & ((step >= 0) & (step < length))[None, :]
        position = _positions(start - LEAD, length, BLOCK, FLIP_INPUT, FLIP_INPUT and FOURS)
        x = tl.load(_pointers(source, group, line, position, SOURCE, coded, 2), wanted, identity).to(tl.float32)
        if factor is not None:
            x *= tl.load(_pointers(factor, group, line, position, FACTOR, coded, 5), wanted, 1).to(tl.float32)
        if FLIP_INPUT and FOURS:
            x = _flip_fours(x, LINES, BLOCK)

        totals = tl.cumprod(x, 1) * carry[:, None] if PRODUCT else tl.cumsum(x, 1) + carry[:, None]
        carry = tl.sum(tl.where(is_last, totals, 0.0), 1)

        if FLIP_OUTPUT and FOURS:
            totals = _flip_fours(totals, LINES, BLOCK)
        position = _positions(start, LEAD + length, BLOCK, FLIP_OUTPUT, FLIP_OUTPUT and FOURS)
        wanted = exists & (start + tl.arange(0, BLOCK) < LEAD + length)[None, :]
        tl.store(_pointers(out, group, line, position, OUT, coded, 8), totals, mask=wanted)


def _as_lines(x: torch.Tensor, dim: int, is_last: bool) -> torch.Tensor:
    """As [groups, lines, length], which is a view unless the strides are unusual."""
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    return x.reshape(1, outer, -1) if is_last else x.reshape(outer, -1, inner).mT


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _coded(numbers: Iterable[int | None]) -> tuple[int, ...]:
    """As odd numbers, since Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16.

    None, for a number that is fixed, becomes 1, and so a constant.
    """
    return tuple(1 if number is None else 2 * number + 1 for number in numbers)


def scan(
    x: torch.Tensor,
    *others: torch.Tensor,
    dim: int,
    product: bool = False,
    scaled: bool = False,
    flip_input: bool = False,
    flip_output: bool = False,
    typical: Sequence[int | None] = (),
) -> torch.Tensor:
    """Return `cat([head, flip(cumsum(flip(x * factor)))])` along `dim`, each step but the scan being optional.

    `x` is float32 or 16-bit. `others` is the factor, if `scaled`, and then the head, if there is one.
    `typical` has a size for each dimension that varies, and None for the others. One compiled kernel then serves
    all sizes, provided that the strides are fixed where only the first varies.
    """
    dim %= x.ndim
    factor = others[0].expand(x.shape) if scaled else None
    head = others[-1] if len(others) > scaled else None
    if head is not None and flip_output:
        raise ValueError("a head cannot be combined with flip_output")
    length, lead = x.shape[dim], 0 if head is None else head.shape[dim]
    out = x.new_empty((*x.shape[:dim], lead + length, *x.shape[dim + 1 :]))
    if lead + length > _MAX_LENGTH:
        raise ValueError(f"cannot scan {list(x.shape)}: over {_MAX_LENGTH} steps")
    if x.numel() > 0:
        typical = typical or [None] * x.ndim
        shape = [usual or size for usual, size in zip(typical, x.shape, strict=True)]
        is_last = math.prod(shape[dim + 1 :]) == 1
        across = slice(dim) if is_last else slice(dim + 1, None)
        source, results = _as_lines(x, dim, is_last), _as_lines(out, dim, is_last)
        factor = None if factor is None else _as_lines(factor, dim, is_last)
        (groups, count, _), usual_count = source.shape, math.prod(shape[across])
        along_memory = statically_known_true(results.stride(2) == 1)
        fewest_lines = 1 if along_memory else min(_ADJACENT_LINES, _power_of_two(usual_count))
        block = min(_power_of_two(lead + shape[dim]), _TILE // fewest_lines)
        lines = min(_power_of_two(usual_count), _TILE // block)
        strides, coded = [*source.stride(), *(source if factor is None else factor).stride(), *results.stride()], None
        if any(typical):
            if is_last or dim == 0:  # there is one group, whose stride is the whole tensor's size
                strides[::3] = 0, 0, 0
            live = [each if any(typical[1:]) and not statically_known_true(each <= 1) else None for each in strides]
            strides = [stride if given is None else 0 for stride, given in zip(strides, live, strict=True)]
            coded = _coded([count if any(typical[across]) else None, typical[dim] and length, *live])
        with torch.cuda.device_of(x):
            _scan_kernel[(groups * ((count + lines - 1) // lines),)](
                source,
                factor,
                results,
                coded,
                tuple(strides[:3]),
                tuple(strides[3:6]),
                tuple(strides[6:]),
                usual_count,
                shape[dim],
                lead,
                lines,
                block,
                product,
                flip_input,
                flip_output,
                along_memory and not typical[dim] and length % 4 == 0 and lead == 0,
                num_warps=max(lines * block // 512, 1),
                num_stages=1,
            )
    if head is not None:
        out.narrow(dim, 0, lead).copy_(head.detach())
    return out
