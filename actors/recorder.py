"""The Recorder actor, which collects the events of every actor, on any node, in one file beside the run."""

import contextlib
from pathlib import Path
from typing import Any

import ray
import structlog

NAME = "recorder"


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def write(self, line: str) -> None:
        # On a full disk it is the snapshot that stops the run, with a message.
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def flush(self) -> None:
        """Returns once the caller's earlier events are written."""


class _Sink:
    def __init__(self) -> None:
        self.recorder: Any = None

    def send(self, line: str) -> None:
        self.recorder = self.recorder or ray.get_actor(NAME)
        self.recorder.write.remote(line)

    debug = info = warning = error = send


_SINK = _Sink()


def connect(actor: str) -> None:
    """Send this process's structlog events to the recorder."""
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _logger, _level, event: {"actor": actor, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(key="time"),
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: _SINK,
    )


async def flush() -> None:
    if _SINK.recorder:
        with contextlib.suppress(ray.exceptions.RayActorError):
            await _SINK.recorder.flush.remote()
