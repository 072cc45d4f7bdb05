"""Keeping the compilers' caches within a size, by removing the entries that were least recently used.

A folder that KernelOpt has placed holds a lock file. Those who compile there share it, and pruning needs it alone.
"""

import contextlib
import fcntl
import math
import os
import random
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelopt.settings import cache_root

FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
# These tell the fork server the limit, and which of the variables above KernelOpt chose.
LIMIT, PLACED = "KERNELOPT_CACHE_GB", "KERNELOPT_PLACED_CACHES"
_LOCK, _TRASH = ".kernelopt-lock", ".kernelopt-trash"
_PRUNE_SECONDS = 3.0  # less than the imports beside which it runs
_LEAST_SAMPLE = 200  # entries; fewer would say too little of the whole
# Both compilers name an entry by a hash in base 32. Its files differ only in their suffixes.
_ENTRY = re.compile(r"([a-z2-7]{51,52}|[A-Z2-7]{52})(\..*)?")
# Where entries lie: Triton's at the top, and Inductor's below.
_SHELVES = ("??", "fxgraph/??", "aotautograd", "locks", "precompiled_headers")


@dataclass
class _Entry:
    cache: Path
    paths: list[Path]
    bytes: int
    used: float


@contextlib.contextmanager
def in_use(environment: Mapping[str, str]) -> Iterator[None]:
    """Prunes in a child process while the block runs, which must not compile. From its end, nobody prunes
    these caches for as long as this process or a fork of it lives.
    """
    folders = {name: Path(environment[name]) for name in FOLDERS if name in environment}
    placed = [folder for name, folder in folders.items() if name in environment.get(PLACED, "").split(",")]
    for folder in placed:
        _claim(folder)
    if not (pruner := os.fork()):
        try:
            if LIMIT in environment:
                prune(placed, float(environment[LIMIT]) * 2**30)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.waitpid(pruner, 0)
    for folder in folders.values():
        with contextlib.suppress(OSError):  # without a lock file, or without locks, it is never pruned
            fcntl.flock(os.open(folder / _LOCK, os.O_RDONLY), fcntl.LOCK_SH)


def _claim(folder: Path) -> None:
    """Under a `cache_dir` of the user's, a folder that already holds something may be theirs."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        is_default = folder.parent == cache_root(None) and not folder.is_symlink()
        if is_default or not any(folder.iterdir()):
            (folder / _LOCK).touch()


def prune(folders: Collection[Path], limit_bytes: float, seconds: float = _PRUNE_SECONDS) -> None:
    """Does nothing while any of the folders is in use. What there is no time for is left to the next call."""
    folders = [folder for folder in folders if (folder / _LOCK).exists()]
    with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
        for folder in folders:
            fcntl.flock(locks.enter_context((folder / _LOCK).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder / _TRASH, ignore_errors=True)
        sample, share = _sample(folders, deadline=time.monotonic() + seconds / 2)
        deadline = time.monotonic() + seconds / 2
        excess = sum(entry.bytes for entry in sample) - limit_bytes * share
        for entry in sorted(sample, key=lambda entry: entry.used):
            if excess <= 0 or time.monotonic() > deadline:
                break
            _remove(entry)
            excess -= entry.bytes


def _sample(folders: Collection[Path], deadline: float) -> tuple[list[_Entry], float]:
    """All entries, or a random part of a cache too large to measure in time, and the share that they are of all."""
    listed = [(folder, paths) for folder in folders for paths in _entries(folder)]
    random.shuffle(listed)
    sample: list[_Entry] = []
    for folder, paths in listed:
        sample.append(_measure(folder, [Path(path) for path in paths]))
        if len(sample) >= _LEAST_SAMPLE and time.monotonic() > deadline:
            break
    return sample, len(sample) / max(len(listed), 1)


def _entries(folder: Path) -> Iterable[list[str]]:
    by_hash, inside = defaultdict(list), folder.resolve()
    for shelf in (folder, *(shelf for pattern in _SHELVES for shelf in folder.glob(pattern))):
        if shelf.is_dir() and shelf.resolve().is_relative_to(inside):
            for item in os.scandir(shelf):
                if found := _ENTRY.fullmatch(item.name):
                    by_hash[found[1]].append(item.path)
    return by_hash.values()


def _measure(cache: Path, paths: list[Path]) -> _Entry:
    """Only files tell the time of use, since listing a folder counts as reading it."""
    below = [Path(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names]
    files = [path.lstat() for path in (*paths, *below) if not path.is_dir()]
    used = max((max(file.st_atime, file.st_mtime) for file in files), default=-math.inf)
    return _Entry(cache, paths, sum(file.st_size for file in files), used)


def _remove(entry: _Entry) -> None:
    """A folder is moved away first, since Triton would trust half of one. Inductor remakes any file that is missing."""
    for path in entry.paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(entry.cache / _TRASH))
        else:
            path.unlink()
