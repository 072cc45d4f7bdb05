"""The Device actor: the one owner of a GPU, or of a node's CPU."""

import os

from actors.mailbox import Actor, ask
from actors.messages import Request, UseDevice
from kernelopt.settings import DeviceKind
from kernelopt.verify.bench import Answer, Bench, Operation
from kernelopt.verify.client import Client


class Device(Actor):
    accepts = UseDevice

    def __init__(self, name: str, kind: DeviceKind, cache_dir: str | None) -> None:
        super().__init__()
        self._bench = Bench(name, kind, os.environ, cache_dir)

    async def serve(self, request: UseDevice) -> Answer:
        return await self._bench.perform(request.operation)


def client_for(request: Request) -> Client:
    """Access to the device that a request names."""

    async def perform(operation: Operation) -> Answer:
        return await ask(request.device, UseDevice(operation, run=request.run, device=request.device), Answer)

    return Client(perform, request.run)
