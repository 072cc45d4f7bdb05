"""The real Device actor and DeviceScheduler, with simulated workers."""

from actors.device import Device
from benchmarks.simulation.worker import SimulatedForkServer
from kernelopt.settings import DeviceKind
from kernelopt.workers.scheduler import DeviceScheduler

_CORES = 16  # of the simulated host, for each device


class SimulatedScheduler(DeviceScheduler):
    def __init__(self, name: str, kind: DeviceKind) -> None:
        super().__init__(name, kind, {}, None, _CORES)
        self._gpu = None  # on a host with a real GPU, every simulated one would queue for its lock

    def start_fork_server(self) -> SimulatedForkServer:
        return SimulatedForkServer()


class SimulatedDevice(Device):
    def make_scheduler(self, name: str, kind: DeviceKind, cache_dir: str | None) -> DeviceScheduler:
        return SimulatedScheduler(name, kind)
