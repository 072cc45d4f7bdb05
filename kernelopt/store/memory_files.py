"""The memory folder: where it is, and reading and adding its files, which other runs may be doing too."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kernelopt.errors import InputError, StorageError
from kernelopt.settings import Settings, cache_root
from kernelopt.store.files import read_json, write_json

T = TypeVar("T")
_FIX = "It is passed over: restore it from a copy, or delete it."


def memory_folder(settings: Settings) -> Path | None:
    """None where nothing is to outlast a run."""
    if settings.memory in ("off", "run"):
        return None
    return Path(settings.memory or cache_root(settings.cache_dir) / "memory")


def read_all(
    folder: Path, kind: type[T], name_of: Callable[[T], str] | None, passed_over: Callable[[str], None]
) -> dict[Path, T]:
    """A file that cannot be used is left as it is. With `name_of`, a file's name is the check on its content."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        passed_over(f"Cannot read {folder}: {error.strerror}. Mend that, or choose another folder with --memory.")
        return {}
    found = {}
    for path in paths:
        try:
            found[path] = _read(path, kind, name_of)
        except InputError as error:
            if os.path.lexists(path):  # or else someone has just removed it
                passed_over(str(error))
    return found


def write_new(folder: Path, value: T, name_of: Callable[[T], str]) -> None:
    """Raises InputError if it cannot be written, or if a damaged file has its name."""
    path = folder / f"{name_of(value)}.json"
    if os.path.lexists(path):
        _read(path, type(value), name_of)
        return
    try:
        write_json(path, value)
    except StorageError:
        raise InputError(
            f"Cannot write to {folder}, so this run adds nothing there. Mend that, or choose another with --memory."
        ) from None


def _read(path: Path, kind: type[T], name_of: Callable[[T], str] | None) -> T:
    value = read_json(path, kind, "memory file", _FIX)
    if name_of and name_of(value) != path.stem:
        raise InputError(f"The memory file {path} has been changed or renamed since it was written. {_FIX}")
    return value
