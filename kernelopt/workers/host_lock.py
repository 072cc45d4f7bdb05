"""A lock that holds leases across processes, so that two commands on one GPU do not disturb each other's timings."""

import asyncio
import contextlib
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

_POLL_SECONDS = 0.002


@contextlib.asynccontextmanager
async def holding(gpu: str | None, exclusive: bool) -> AsyncIterator[None]:
    """Everyone queues at a door first, so that a stream of shared holders cannot starve an exclusive one.

    Shared holders wait at it together, and so go in together.
    """
    how = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    async with contextlib.AsyncExitStack() as held:
        if gpu:
            async with _locked(f"{gpu}.door", how):
                await held.enter_async_context(_locked(f"{gpu}.lease", how))
        yield


@contextlib.contextmanager
def alone_on(gpu: str | None) -> Iterator[None]:
    """An exclusive hold, for a caller that has no event loop and so may block."""
    with contextlib.ExitStack() as held:
        if gpu:
            with _opened(f"{gpu}.door") as door:
                fcntl.flock(door, fcntl.LOCK_EX)
                fcntl.flock(held.enter_context(_opened(f"{gpu}.lease")), fcntl.LOCK_EX)
        yield


@contextlib.asynccontextmanager
async def _locked(name: str, how: int) -> AsyncIterator[None]:
    with _opened(name) as descriptor:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, how | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_POLL_SECONDS)
        yield


@contextlib.contextmanager
def _opened(name: str) -> Iterator[int]:
    path = Path(tempfile.gettempdir(), f"kernelopt-{os.getuid()}-{name}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
