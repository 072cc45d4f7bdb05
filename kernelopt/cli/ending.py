"""Turning a command's errors and signals into an exit status and a message, without a traceback."""

import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator

import msgspec
import typer

from kernelopt.errors import KernelOptError, KernelOptWarning, describe
from kernelopt.record import FORMAT_VERSION


class _Signalled(BaseException):
    pass


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _show_warning(message: Warning | str, category: type[Warning], *_where: object, **_more: object) -> None:
    print(f"{'warning' if category is KernelOptWarning else category.__name__}: {message}", file=sys.stderr)


@contextlib.contextmanager
def reported(as_json: bool) -> Iterator[list[str]]:
    """What is added to the yielded list is told to a user whose command a signal stopped."""
    advice: list[str] = []

    def stop(number: int, _frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process, and again
        raise _Signalled(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield advice
        return
    except _Signalled as signalled:
        status, message = 128 + signalled.args[0], " ".join(["Stopped.", *advice])
    except KernelOptError as error:
        status, message = error.exit_status, str(error)
    except typer.Exit:
        raise
    except Exception as error:
        status, message = KernelOptError.exit_status, describe(error)
    label = {2: "error: ", 4: "internal error: "}.get(status, "")
    print(label + message, file=sys.stderr)
    if as_json:
        print_json({"format_version": FORMAT_VERSION, "error": message, "exit_status": status})
    raise typer.Exit(status)
