"""A worker's end of its connection: commands in, replies out, and leases on the device."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import msgspec
import torch

from kernelopt.dispatch.internals import synchronize
from kernelopt.verify.protocol import Command, Hold, LeaseMode, Reply, Tick


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._stream = connection.makefile("rwb")
        self._held = Hold("none", "")

    def receive(self) -> Command | None:
        header = self._stream.read(8)
        return msgspec.msgpack.decode(self._stream.read(int.from_bytes(header)), type=Command) if header else None

    def send(self, message: Reply | Hold | Tick) -> None:
        payload = msgspec.msgpack.encode(message)
        self._stream.write(len(payload).to_bytes(8) + payload)
        self._stream.flush()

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
        self._exchange(Hold(mode, purpose))
        try:
            yield
        finally:
            self._exchange(before)

    def _exchange(self, wanted: Hold) -> None:
        try:
            if self._held.mode != "none" and not _recording_graph():
                synchronize()  # queued work must not run on into another's lease
        finally:
            self._held = wanted
            self._ask(wanted)

    def _ask(self, message: Hold | Tick) -> None:
        self.send(message)
        self._stream.read(1)


def _recording_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
