"""Files with no name, for handing weights and credentials to other processes of this user on this machine."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def unnamed_file() -> Iterator[Path]:
    """A path that works while this process lives. No folder lists the file, so not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as file:
        yield Path("/proc/self").resolve() / "fd" / str(file.fileno())
