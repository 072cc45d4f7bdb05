"""The program of the process that `process.py` starts."""

import ctypes
import importlib
import os
import signal
import sys
import typing
from pathlib import Path

import msgspec

from kernelopt.errors import InputError, KernelOptError, describe
from kernelopt.exporting.process import Reply
from kernelopt.store.files import write_bytes
from kernelopt.workers import compile_cache

_PR_SET_PDEATHSIG = 1


def _reply(module: str, request: Path) -> Reply:
    try:
        with compile_cache.in_use(os.environ):
            perform = importlib.import_module(module).perform
        return Reply(perform(msgspec.json.decode(request.read_bytes(), type=typing.get_type_hints(perform)["job"])))
    except KernelOptError as error:
        return Reply(None, type(error).__name__, error.exit_status, str(error))
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":
            return Reply(None, "", InputError.exit_status, "The GPU ran out of memory. Free it, and export again.")
        return Reply(None, type(error).__name__, KernelOptError.exit_status, describe(error))


def main(module: str, request: str, answer: str, parent: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):
        write_bytes(Path(answer), msgspec.json.encode(_reply(module, Path(request))))


if __name__ == "__main__":
    main(*sys.argv[1:])
