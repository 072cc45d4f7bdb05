"""The Device actor, which runs the scheduler of one GPU, or of a node's CPU."""

import os

import ray

from actors.mailbox import Actor, ask
from actors.messages import Request, UseDevice
from actors.variables import on_node
from kernelopt.settings import DeviceKind
from kernelopt.workers.client import Client
from kernelopt.workers.environment import usable_cores
from kernelopt.workers.scheduler import Answer, DeviceScheduler, Operation


class Device(Actor):
    accepts = UseDevice

    def __init__(
        self, name: str, kind: DeviceKind, cache_dir: str | None, variables: dict[str, str], joined: bool
    ) -> None:
        super().__init__()
        self._environment = on_node(variables, os.environ, joined)
        self._scheduler = self.make_scheduler(name, kind, cache_dir)

    def make_scheduler(self, name: str, kind: DeviceKind, cache_dir: str | None) -> DeviceScheduler:
        """The GPUs of a node share its cores."""
        here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        sharers = max(int(here["Resources"].get("GPU", 1)), 1) if kind == "cuda" else 1
        return DeviceScheduler(name, kind, self._environment, cache_dir, cores=usable_cores() // sharers)

    async def serve(self, request: UseDevice) -> Answer:
        return await self._scheduler.perform(request.operation)

    async def waiting_for_memory(self) -> int:
        return self._scheduler.waiting_for_memory()


def client_for(request: Request) -> Client:
    """Access to the device that a request names."""

    async def perform(operation: Operation) -> Answer:
        return await ask(request.device, UseDevice(operation, run=request.run, device=request.device), Answer)

    return Client(perform, request.run, keeps_workers=True)
