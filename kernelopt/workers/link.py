"""A worker's end of its connection: commands in, replies out, and leases on the device."""

import contextlib
import io
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from kernelopt.compiler.internals import is_capturing, synchronize
from kernelopt.workers.protocol import QUANTUM_SECONDS, Command, Failed, LeaseMode, LeaseRequest, Reply, Tick

_AUTOTUNING = LeaseRequest("exclusive", "autotune")


class Link:
    """An autotuner takes hundreds of short exclusive leases, with shared work between them. So that such a run
    queues once, an autotuning lease also covers the shared work and the autotuning that begin within its quantum.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._stream = connection.makefile("rwb")
        self._needed = self._held = LeaseRequest("none", "")  # they differ only while an autotuning lease is kept
        self._granted = 0.0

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
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = self._needed
        is_new = mode != before.mode
        self._need(LeaseRequest(mode, purpose) if is_new else before)
        try:
            yield
        finally:
            self._need(before if is_new else self._needed)

    def _need(self, wanted: LeaseRequest) -> None:
        if wanted == self._needed == self._held:
            return
        if self._covers(wanted):
            try:
                self._drain()  # as an exchange would, so that earlier work is not timed with the next
            except BaseException:
                self._request(wanted)
                raise
            if self._covers(wanted):  # draining may have outlasted the quantum
                self._needed = wanted
                return
        self._exchange(wanted)

    def _covers(self, wanted: LeaseRequest) -> bool:
        in_quantum = self._held == _AUTOTUNING and time.monotonic() - self._granted < QUANTUM_SECONDS
        return in_quantum and (wanted.mode == "shared" or wanted == _AUTOTUNING)

    def _exchange(self, wanted: LeaseRequest) -> None:
        try:
            self._drain()  # queued work must not run on into another's lease
        finally:
            self._request(wanted)

    def _drain(self) -> None:
        if self._held.mode != "none" and not is_capturing():
            synchronize()

    def _request(self, wanted: LeaseRequest) -> None:
        self._needed = self._held = wanted
        self._ask(wanted)
        self._granted = time.monotonic()

    def _ask(self, message: LeaseRequest | Tick) -> None:
        self.send(message)
        self._stream.read(1)


def _read(stream: io.BufferedRWPair, kind: Any) -> Any:
    header = stream.read(8)
    return msgspec.msgpack.decode(stream.read(int.from_bytes(header)), type=kind) if header else None


def _write(stream: io.BufferedRWPair, message: object) -> None:
    payload = msgspec.msgpack.encode(message)
    stream.write(len(payload).to_bytes(8) + payload)
    stream.flush()
