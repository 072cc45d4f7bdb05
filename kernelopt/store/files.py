"""Atomic writes, and reads that check a file's format version and shape."""

import codecs
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelopt.errors import InputError, StorageError
from kernelopt.record import FORMAT_VERSION

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int


def write_bytes(path: Path, data: bytes) -> None:
    """After a crash or on a full disk, the file is as it was before."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if os.path.lexists(partial):
            partial.unlink()
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. What was saved is intact: mend that, and resume."
        ) from None


def check_replaceable(path: Path, is_ours: Callable[[bytes], bool], fix: str = "Move or delete it first.") -> None:
    """Raise InputError if something is at `path`, unless it is a plain file whose content KernelOpt wrote."""
    try:
        if not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and is_ours(path.read_bytes())):
            return
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    raise InputError(f"{path} is not a file that KernelOpt wrote, or is damaged, so it is not replaced. {fix}")


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def read_json(path: Path, kind: type[T], what: str, fix: str = "Restore it from a copy, or start a new run.") -> T:
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (version := msgspec.json.decode(data, type=_Versioned).format_version) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, from a newer KernelOpt. Upgrade to read it.")
        return msgspec.json.decode(data, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path.parent} holds no {what}: there is no {path.name}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The {what} {path} is damaged ({error}). {fix}") from None
