"""Reading results of any structure and size: leaves, distances, checksums and poisoned memory."""

import contextlib
import ctypes
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from kernelopt.workers.protocol import Error

CHUNK = 2**25  # elements: 256 MiB in float64
_M_PERTURB = -6
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rejected(Exception):
    """The candidate failed a check. The text is for whoever wrote it."""

    def __init__(self, reason: str, error_ratio: float | None = None) -> None:
        super().__init__(reason)
        self.error_ratio = error_ratio


@contextlib.contextmanager
def prefixed(text: str) -> Iterator[None]:
    """Say where a rejection inside happened."""
    try:
        yield
    except Rejected as rejection:
        raise Rejected(f"{text}{rejection}", rejection.error_ratio) from None


def leaves(value: Any, path: str = "output", depth: int = 0) -> dict[str, Any]:
    """Every part of a result by its path. A container stands as the name of its type."""
    items: Iterable[tuple[str, Any]]
    if isinstance(value, torch.Tensor | bool | int | float | complex | str | None):
        return {path: value}
    if isinstance(value, Mapping):
        items = ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        items = ((f"[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value):
        items = ((f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value))
    elif hasattr(value, "__array__"):
        items = [("[...]", torch.as_tensor(value.__array__()))]
    elif hasattr(value, "__dict__") and not callable(value) and depth < 16:
        items = ((f".{name}", item) for name, item in vars(value).items())
    else:
        return {path: f"<{type(value).__name__}>" if callable(value) else repr(value)}
    found = {path: f"<{type(value).__name__}>"}
    for step, item in items:
        found |= leaves(item, path + step, depth + 1)
    return found


def is_real(part: Any) -> bool:
    """Whether a part of a result is held to the error rule, and not compared exactly."""
    return isinstance(part, float | complex) or (
        torch.is_tensor(part) and (part.is_floating_point() or part.is_complex())
    )


def dense(part: Any) -> torch.Tensor:
    return part.detach().to_dense() if torch.is_tensor(part) else torch.tensor(part, dtype=torch.complex128)


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, none over CHUNK elements."""
    first = tensors[0]
    if first.numel() <= CHUNK:
        yield tensors
    elif len(first) == 1:
        yield from chunks(*(tensor[0] for tensor in tensors))
    else:
        rows = max(CHUNK // first[0].numel(), 1)
        for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from chunks(*parts)


def distance(actual: torch.Tensor, truth: torch.Tensor, ceiling: float = math.inf) -> tuple[Error, int]:
    """The error where the truth is under `ceiling` in size, and how many positions differ in being NaN or infinite."""
    error, misplaced = Error(), 0
    for part, true in chunks(actual, truth) if truth.numel() else ():
        true = true.to(part.device)
        difference, count = true - part, part.numel()
        largest, length = _norms(difference)
        if ceiling < math.inf or not math.isfinite(length):
            finite = true.isfinite() & part.isfinite()
            misplaced += int((~finite & (true != part) & ~(true.isnan() & part.isnan())).sum())
            compared = finite & (true.abs() < ceiling)
            (largest, length), count = _norms(torch.where(compared, difference, 0)), int(compared.sum())
        error += Error(largest, length * length, count)
    return error, misplaced


def _norms(values: torch.Tensor) -> list[float]:
    wide = values.to(torch.promote_types(values.dtype, torch.float64))
    return list(torch.stack([torch.linalg.vector_norm(wide, order) for order in (math.inf, 2)]).tolist())


def magnitude(truth: torch.Tensor) -> tuple[float, bool]:
    """The largest finite magnitude, and whether every value is finite."""
    largest, finite = 0.0, True
    for (part,) in chunks(truth) if truth.numel() else ():
        size = float(torch.linalg.vector_norm(part, math.inf))
        if not math.isfinite(size):
            finite, size = False, float(part.abs().nan_to_num(0, 0, 0).max())
        largest = max(largest, size)
    return largest, finite


@functools.cache
def _weights(device: torch.device, count: int) -> torch.Tensor:
    return torch.arange(1, 2 * count, 2, device=device)


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A hash of the bits and their positions, queued on the current stream and not waited for."""
    sums, tensor = [], tensor.detach().to_dense()
    for (part,) in chunks(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor):
        bits = part.reshape(-1).view(_BITS[part.element_size()])
        weights = _weights(part.device, 1 << max(len(bits) - 1, 0).bit_length())
        sums.append((bits * weights[: len(bits)]).sum())
    return functools.reduce(lambda total, own: total * 1_000_003 + own, sums)


def address(tensor: torch.Tensor) -> int | None:
    """Which storage a tensor lives in, where it has one. To a frozen module, `data_ptr()` would look like a write."""
    return int(torch._C._data_address(tensor)) if tensor.layout == torch.strided and tensor.numel() else None


@contextlib.contextmanager
def poisoned(device: torch.device, sizes: Iterable[int]) -> Iterator[None]:
    """Inside, new memory reads as NaN or -1, and never as an answer that was just freed."""
    sizes = list(sizes)
    if device.type == "cuda":
        _fill(device, sizes)
        segments = (segment for segment in torch.cuda.memory_snapshot() if not any(segment["segment_pool_id"]))
        ours = (segment for segment in segments if segment["stream"] == torch.cuda.current_stream().cuda_stream)
        _fill(
            device, [block["size"] for segment in ours for block in segment["blocks"] if block["state"] == "inactive"]
        )
        yield
        return
    _fill(device, sizes)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)  # glibc only
    mallopt(_M_PERTURB, 0x100)  # fills each allocation with the complement of the low byte
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def _fill(device: torch.device, sizes: list[int]) -> None:
    held = []
    for size in sorted(sizes, reverse=True):
        with contextlib.suppress(torch.OutOfMemoryError):
            held.append(torch.full((size,), 255, dtype=torch.uint8, device=device))
