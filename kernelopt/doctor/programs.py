"""Running a program that may be absent, crash or hang."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ran:
    output: str  # both streams, as far as it got
    failure: str | None

    def line_with(self, word: str) -> str | None:
        return next((line.strip()[:300] for line in self.output.splitlines() if word in line), None)


def run(command: Sequence[str], seconds: float) -> Ran:
    # A file, because a pipe would stay open for as long as any descendant lives.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        except OSError as error:
            return Ran("", f"cannot be started ({error.strerror})")
        try:
            status = process.wait(seconds)
            ending = f"crashed with signal {-status}" if status < 0 else f"exited with status {status}"
            failure = ending if status else None
        except subprocess.TimeoutExpired:
            failure = f"gave no answer in {seconds:g} s"
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)  # one that is stuck in a driver cannot be ended
        output.seek(0)
        return Ran(output.read().decode(errors="replace"), failure)
