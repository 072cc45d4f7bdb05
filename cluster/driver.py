"""The process that starts Ray, places the actors and sees a job through. `launch` starts it."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import recorder
from actors.agents import AGENTS
from actors.coordinator import Coordinator
from actors.device import Device
from actors.gateway import Gateway
from actors.mailbox import ask
from actors.messages import Solve
from cluster import loopback
from cluster.job import Ending, Job
from kernelopt.errors import KernelOptError, describe
from kernelopt.settings import DeviceKind
from kernelopt.store.run import RunDirectory
from kernelopt.verify import devices
from kernelopt.verify.process import usable_cores

_OBJECT_STORE_BYTES = 2**27  # only text travels
_CONCURRENT_REQUESTS = 10_000


def start_ray(scratch: Path, kind: DeviceKind) -> None:
    if not loopback.is_set(os.environ):
        raise KernelOptError("The driver was started without the settings that keep Ray on loopback.")
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address=loopback.ADDRESS,
        _temp_dir=str(scratch),
        num_cpus=min(usable_cores(), 8),  # actors claim none; this sets how many processes start at once
        num_gpus=1 if kind == "cuda" else 0,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
    )


def place(actor: type, name: str, *arguments: Any, **options: Any) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "scheduling_strategy": here, **options}
    return ray.remote(actor).options(name=name, **options).remote(*arguments)


async def solve(job: Job, kind: DeviceKind) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)  # type: ignore[union-attr]
    concurrent = {"max_concurrency": _CONCURRENT_REQUESTS}
    held = [  # an actor lives as long as its handle
        place(recorder.Recorder, recorder.NAME, str(RunDirectory(Path(job.directory)).events)),
        place(Device, "device-0", "device-0", kind, job.settings.cache_dir, num_gpus=int(kind == "cuda"), **concurrent),
        place(Coordinator, "Coordinator"),
        *(place(agent, agent.__name__, **concurrent) for agent in AGENTS),
    ]
    if job.settings.llm.is_on:
        held.append(place(Gateway, "Gateway", msgspec.msgpack.encode(job.settings), **concurrent))
    request = Solve(
        job.task, job.workload, job.settings, directory=job.directory, run=job.workload.name, device="device-0"
    )
    await ask("Coordinator", request, type(None))
    del held


def _end_with_parent() -> None:
    """Standard input closes when the front door ends, however it ends."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(scratch: Path) -> None:
    job = msgspec.json.decode((scratch / "job.json").read_bytes(), type=Job)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        kind = devices.choose(job.settings.device)
        start_ray(scratch, kind)
        asyncio.run(solve(job, kind))
        ending = Ending(0)
    except KernelOptError as error:
        ending = Ending(error.exit_status, str(error))
    except (asyncio.CancelledError, SystemExit):
        ending = Ending(128 + signal.SIGTERM, "The driver was stopped by a signal.")
    except Exception as error:
        traceback.print_exc()
        ending = Ending(KernelOptError.exit_status, describe(error))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ray.shutdown()
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(ending) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
