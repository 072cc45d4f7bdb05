"""Running one step of an export in a fresh process, which may import torch and may die."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kernelopt.credentials import redacted
from kernelopt.errors import InputError, KernelOptError, StorageError
from kernelopt.record import Record

T = TypeVar("T")


class Died(KernelOptError):
    """The process crashed, or ran out of time."""


class Reply(Record, frozen=True):
    value: Any = None
    error: str = ""  # the name of its class
    exit_status: int = 0
    message: str = ""


def in_fresh_process(
    module: str, job: Record, kind: type[T], environment: Mapping[str, str], seconds: float | None = None
) -> T:
    """What `perform(job)` of that module returns or raises there. The module is named, since it imports torch."""
    with tempfile.TemporaryDirectory(prefix="kernelopt-export-") as scratch:
        request, answer, log = (Path(scratch, name) for name in ("job.json", "reply.json", "log"))
        request.write_bytes(msgspec.json.encode(job))
        command = [sys.executable, "-P", "-m", __package__, module, str(request), str(answer), str(os.getpid())]
        environment = {**environment, "TMPDIR": scratch}  # so that one which is killed leaves nothing behind
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=seconds
                ).returncode
            except subprocess.TimeoutExpired:
                raise Died(f"The export's process gave no answer within {seconds:.0f} s.") from None
        if not answer.exists():
            last = redacted(log.read_text(errors="replace")).strip()[-1000:]
            raise Died(f"The export's process ended with status {status}. {last}".strip())
        reply = msgspec.json.decode(answer.read_bytes(), type=Reply)
    if reply.error == StorageError.__name__:
        raise StorageError(reply.message)
    if reply.exit_status:
        raise (InputError if reply.exit_status == InputError.exit_status else KernelOptError)(reply.message)
    return msgspec.convert(reply.value, kind)
