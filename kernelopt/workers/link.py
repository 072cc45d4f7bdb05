"""A worker's end of its connection: commands in, replies out, and leases on the device."""

import contextlib
import io
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import torch

from kernelopt.compiler.internals import synchronize
from kernelopt.workers.protocol import Command, Failed, LeaseMode, LeaseRequest, Reply, Tick


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._stream = connection.makefile("rwb")
        self._held = LeaseRequest("none", "")

    def receive(self) -> Command | None:
        command: Command | None = _read(self._stream, Command)
        return command

    def send(self, message: Reply | LeaseRequest | Tick) -> None:
        _write(self._stream, message)

    def delegate(self, connection: socket.socket, commands: Sequence[Command]) -> Failed | None:
        """Play the host to another worker, and pass its requests for leases on as our own."""
        with connection.makefile("rwb") as stream:
            try:
                for command in commands:
                    _write(stream, command)
                    while isinstance(message := _read(stream, Reply | LeaseRequest), LeaseRequest):
                        self._exchange(message)
                        stream.write(b"\0")
                        stream.flush()
                    if message is None or isinstance(message, Failed):
                        return message or Failed("lost", "the profiled process ended early")
            finally:
                self._exchange(LeaseRequest("none", ""))
        return None

    def tick(self) -> None:
        synchronize()
        self._ask(Tick())

    @contextlib.contextmanager
    def lease(self, mode: LeaseMode, purpose: str) -> Iterator[None]:
        """Hold this lease inside, and the former one after. Compiler threads run under the main thread's."""
        before = self._held
        if mode == before.mode or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._exchange(LeaseRequest(mode, purpose))
        try:
            yield
        finally:
            self._exchange(before)

    def _exchange(self, wanted: LeaseRequest) -> None:
        try:
            if self._held.mode != "none" and not _recording_graph():
                synchronize()  # queued work must not run on into another's lease
        finally:
            self._held = wanted
            self._ask(wanted)

    def _ask(self, message: LeaseRequest | Tick) -> None:
        self.send(message)
        self._stream.read(1)


def _recording_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _read(stream: io.BufferedRWPair, kind: Any) -> Any:
    header = stream.read(8)
    return msgspec.msgpack.decode(stream.read(int.from_bytes(header)), type=kind) if header else None


def _write(stream: io.BufferedRWPair, message: object) -> None:
    payload = msgspec.msgpack.encode(message)
    stream.write(len(payload).to_bytes(8) + payload)
    stream.flush()
