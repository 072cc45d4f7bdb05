"""The driver process: it starts or joins Ray, places the actors and runs a job. `launch` starts it."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import msgspec
import ray

from actors import recorder
from actors.agents import AGENTS
from actors.device import Device
from actors.gateway import Gateway, GatewayRequest, provider_variables
from actors.mailbox import ask
from actors.messages import CheckLlm
from cluster import loopback
from cluster.campaign import Campaign
from cluster.job import Ending, Handover, Job
from cluster.launch import HANDOVER, STOP_SECONDS
from cluster.placement import CONCURRENT, Devices, gpus, place
from kernelopt.errors import InputError, KernelOptError, describe
from kernelopt.settings import DeviceKind
from kernelopt.store.run import RunDirectory
from kernelopt.unnamed import unnamed_file
from kernelopt.workers import devices
from kernelopt.workers.environment import usable_cores

_OBJECT_STORE_BYTES = 2**28  # only text travels


def start_ray(job: Job, scratch: Path) -> DeviceKind:
    if not loopback.is_set(os.environ):
        raise KernelOptError("The driver was started without the settings that keep Ray on loopback.")
    kind = devices.choose(job.settings.device)
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address=loopback.ADDRESS,
        _temp_dir=str(scratch),
        num_cpus=min(usable_cores(), 8),  # actors claim none; this sets how many processes start at once
        num_gpus=devices.gpu_count() if kind == "cuda" else 0,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
    )
    return kind


def join_ray(job: Job) -> DeviceKind:
    try:
        ray.init(address=job.ray_address, log_to_driver=False)
    except Exception as error:
        why = describe(error, 300).splitlines()[0]
        raise InputError(
            f"Cannot join Ray at {job.ray_address}: {why}. Run this on one of the cluster's nodes."
        ) from None
    return job.settings.device or ("cuda" if gpus() else "cpu")


async def drive(handover: Handover, kind: DeviceKind, gateway_file: Path, device_actor: type) -> None:
    job = handover.job
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)  # type: ignore[union-attr]
    lasting: dict[str, Any] = {"max_restarts": -1}
    held = [place(recorder.Recorder, recorder.NAME, str(RunDirectory(Path(job.directory)).events), **lasting)]
    recorder.connect("driver")
    if job.settings.llm.is_on:
        # Credentials go by a file with no name, since the arguments of an actor are kept in Ray's own store.
        gateway_request = GatewayRequest(
            job.settings, provider_variables(os.environ), job.total_budget_usd, job.spent_usd, tuple(job.runs.values())
        )
        gateway_file.write_bytes(msgspec.json.encode(gateway_request))
        held.append(place(Gateway, "Gateway", str(gateway_file), **lasting, **CONCURRENT))
        await ask("Gateway", CheckLlm(run=""), type(None))  # before any time on a device is spent
    users = {os.fsdecode(name): os.fsdecode(value) for name, value in handover.variables.items()}
    variables = ray.put(users)  # by reference, to stay out of the actors' stored arguments
    pool = Devices(device_actor, kind, job.settings, len(job.runs), variables, joined=bool(job.ray_address))
    tasks = [asyncio.create_task(pool.maintain())]
    await asyncio.sleep(0)  # devices take longest to start, so they go first
    held += [place(agent, agent.__name__, **lasting, **CONCURRENT) for agent in AGENTS]
    tasks.append(asyncio.create_task(Campaign(job, pool).run()))
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await recorder.flush()


def _end_with_parent(folders: list[Path], dismissed: threading.Event) -> None:
    """Standard input closes when the front door ends, however it ends."""
    os.read(0, 1)
    dismissed.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)  # a driver that hung would hold the run's lock for ever
    _leave_nothing(folders)


def _leave_nothing(folders: list[Path]) -> None:
    """A killed front door cannot tidy up."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.killpg(os.getpid(), signal.SIGKILL)  # `launch` made this process a session of its own


def main(scratch: Path, device_actor: type = Device) -> None:
    try:
        handover = msgspec.msgpack.decode((scratch / HANDOVER).read_bytes(), type=Handover)
    except FileNotFoundError:  # the front door has ended already
        _leave_nothing([scratch])
        raise
    job = handover.job
    folders = [scratch, Path(job.directory)] if job.temporary else [scratch]
    dismissed = threading.Event()
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        threading.Thread(target=_end_with_parent, args=(folders, dismissed), daemon=True).start()
        kind = join_ray(job) if job.ray_address else start_ray(job, scratch)
        with unnamed_file() as gateway_file:
            asyncio.run(drive(handover, kind, gateway_file, device_actor))
        ending = Ending(0)
    except KernelOptError as error:
        ending = Ending(error.exit_status, str(error), type(error).__name__)
    except (asyncio.CancelledError, SystemExit):
        ending = Ending(128 + signal.SIGTERM, "The driver was stopped by a signal.")
    except Exception as error:
        traceback.print_exc()
        ending = Ending(KernelOptError.exit_status, describe(error))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ray.shutdown()
        if dismissed.is_set():
            _leave_nothing(folders)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(ending) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
