"""Importing our top-level packages in a process whose user may have modules of the same names."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = str(Path(__file__).parent.parent)  # the folder that holds our three packages
_PACKAGES = ("actors", "cluster")


def _take() -> dict[str, object]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES}


@contextlib.contextmanager
def our_packages() -> Iterator[None]:
    """Inside, those names mean ours. Afterwards they mean whatever they did before."""
    theirs = _take()
    sys.path.insert(0, ROOT)
    try:
        yield
    finally:
        sys.path.remove(ROOT)
        _take()
        sys.modules.update(theirs)  # type: ignore[arg-type]
