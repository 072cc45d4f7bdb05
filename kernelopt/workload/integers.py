"""Varying integer and bool tensors within what they evidently are: masks, sorted offsets, lengths or indices.

"shuffled" reorders the sample's own values. "varied" pads a mask on the right or gives it holes, and draws
other integers from the sample's range. "left-padded" pads a mask on the left, and begins other rows with zeros,
the usual padding token. In all three, sorted values stay sorted and keep their ends.
"""

import torch

_FLIPPED = 0.25  # the share of a mask's entries that become holes
_PLANTED = 0.05  # the share of entries that get a special value
_WIDEST_PERMUTATION = 2**22


def vary(tensor: torch.Tensor, how: str, seed: int, generator: torch.Generator) -> None:
    """In place. Values that were distinct stay so, since a scatter to repeated indices has no one result."""
    if how == "given" or not tensor.numel():
        return
    whole = tensor if tensor.dtype in (torch.bool, torch.uint8) or tensor.dtype.is_signed else tensor.long()
    rows = _rows(whole)
    low, high = int(rows.min()), int(rows.max())
    if low >= 0 and high <= 1:
        new = _mask(rows.bool(), how, seed, generator)
    elif low == high:
        new = _between(1, high, rows, generator) if how == "varied" and high > 1 else rows
    elif direction := _sorted_direction(rows.long()):
        new = _sorted(rows.long() * direction, generator) * direction
    elif how == "varied":
        new = _resampled(rows, low, high, generator)
    else:
        new = _shuffled(rows, generator)
        if how == "left-padded" and low > 0:
            _pad_with_zeros(new, generator)
    rows.copy_(new)
    if whole is not tensor:
        tensor.copy_(whole)


def empty_a_row(mask: torch.Tensor, turn: int, generator: torch.Generator) -> None:
    """Either value may mean "keep", so turns 0 and 1 fill a row with each. Turn 2 leaves the rest of a draw in view."""
    if turn < 2:
        rows = _rows(mask)
        rows[random_place(rows, generator)[:-1]] = turn


def plant(tensor: torch.Tensor, value: int, generator: torch.Generator) -> None:
    """Put the value in a few places. Sorted values are left alone, and distinct ones stay distinct."""
    rows = _rows(tensor)
    wide = rows.long()
    if wide.min() != wide.max() and _sorted_direction(wide):
        return
    chosen = torch.zeros_like(wide, dtype=torch.bool)
    if not _is_distinct(wide):
        chosen = torch.rand(wide.shape, generator=generator, device=wide.device) < _PLANTED
    elif (wide == value).any():
        return
    chosen[random_place(wide, generator)] = True
    rows.copy_(wide.masked_fill(chosen, value))


def is_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def random_place(tensor: torch.Tensor, generator: torch.Generator) -> tuple[int, ...]:
    return tuple(int(torch.randint(size, (), generator=generator, device=tensor.device)) for size in tensor.shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose last dimension is the last one along which the values differ, or else could."""
    tensor = torch.atleast_1d(tensor)
    long = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1]
    differing = (dim for dim in reversed(long) if (tensor != tensor.narrow(dim, 0, 1)).any())
    return tensor.movedim(next(differing, long[-1] if long else -1), -1)


def _shuffled(rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return rows[..., torch.randperm(rows.shape[-1], generator=generator, device=rows.device)]


def _between(low: int, high: int, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    end = min(high + 1, torch.iinfo(torch.int64).max)
    return torch.empty_like(like, dtype=torch.int64 if like.dtype == torch.bool else None).random_(
        low, end, generator=generator
    )


def _leading(rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """True on the first few places of each row: at least one, and never all of several."""
    width = rows.shape[-1]
    counts = _between(1, max(width - 1, 1), rows[..., :1].long(), generator)
    return torch.arange(width, device=rows.device) < counts


def _mask(rows: torch.Tensor, how: str, seed: int, generator: torch.Generator) -> torch.Tensor:
    """Either value may mean "keep", so entries are flipped. A varied row keeps its first, as causal attention needs."""
    if how == "shuffled":
        return _shuffled(rows, generator)
    if rows.numel() == 1:
        return ~rows
    if how == "left-padded":
        return rows[..., :1] ^ _leading(rows, generator)
    if seed % 2 == 0 and (rows == rows[..., :1]).all():
        return rows ^ ~_leading(rows, generator)
    holes = torch.rand(rows.shape, generator=generator, device=rows.device) < _FLIPPED
    holes[..., -1] |= ~holes[..., 1:].any()
    holes[..., 0] = False
    return rows ^ holes


def _sorted_direction(rows: torch.Tensor) -> int:
    """1 or -1, and 0 for no order. Consecutive numbers are positions or a permutation, which may be reordered."""
    steps = rows.diff()
    if (steps.abs() == 1).all():
        return 0
    return 1 if (steps >= 0).all() else -1 if (steps <= 0).all() else 0


def _sorted(rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Rows that rose at every step still do: only a sample with an empty segment shows that one is allowed."""
    rise = torch.arange(rows.shape[-1], device=rows.device) * int((rows.diff() > 0).all())
    level = rows - rise
    first, last = level[..., :1], level[..., -1:]
    shares = torch.rand(rows.shape, generator=generator, device=rows.device, dtype=torch.float64).sort().values
    new = first + (shares * (last - first + 1)).long()
    new[..., :1], new[..., -1:] = first, last
    return new + rise


def _is_distinct(rows: torch.Tensor) -> bool:
    return bool((rows.sort().values.diff() != 0).all())


def _resampled(rows: torch.Tensor, low: int, high: int, generator: torch.Generator) -> torch.Tensor:
    new = _shuffled(rows, generator)
    if _is_distinct(rows):
        if low < 0 or high - low >= _WIDEST_PERMUTATION:
            return new
        return torch.randperm(high - low + 1, generator=generator, device=rows.device).add_(low)[(new - low).long()]
    if low < 0 and not ((rows < 0) & (rows != low)).any():  # a lone negative value is a sentinel, as -100 in labels
        return torch.where(new < 0, new, _between(0, high, rows, generator))
    return _between(low, high, rows, generator)


def _pad_with_zeros(rows: torch.Tensor, generator: torch.Generator) -> None:
    if _is_distinct(rows):
        rows[(0,) * rows.ndim] = 0
    else:
        rows.masked_fill_(_leading(rows, generator), 0)
