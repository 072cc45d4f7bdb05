"""Collecting hardware counters. ncu must start the process that it watches, so a worker starts a second under it."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelopt.measure import ncu
from kernelopt.workers import protocol as p
from kernelopt.workers.link import Link


def count(link: Link, commands: Sequence[p.Command]) -> p.Counted:
    """Have a worker under ncu carry out the commands, with this worker's leases."""
    if (executable := ncu.executable()) is None:
        return p.Counted((), "ncu is not installed, or not on PATH")
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, report = f"{folder}/link", Path(folder, "report.csv")
        listener.bind(address)
        listener.listen()
        listener.settimeout(0.1)
        process = subprocess.Popen(
            [*ncu.command(executable, report), sys.executable, "-P", "-m", "kernelopt.workers", address]
        )
        failure = None
        while process.poll() is None:
            with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                failure = link.delegate(connection, commands)
                break
        process.wait()
        text = report.read_text(errors="replace") if report.exists() else ""
    if counters := ncu.distill(text):
        return p.Counted(counters, None)
    return p.Counted((), failure.reason if failure and "==ERROR==" not in text else ncu.why_empty(text))
