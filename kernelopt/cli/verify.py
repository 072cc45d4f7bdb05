"""`kernelopt verify`, which puts one candidate through the gates. It needs no search, so it starts no Ray."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.errors import InputError
from kernelopt.report import terminal
from kernelopt.report.progress import Progress, send_events_to
from kernelopt.verify import standalone
from kernelopt.workers import devices
from kernelopt.workers.client import Client
from kernelopt.workers.environment import make_caches, run_environment
from kernelopt.workers.scheduler import DeviceScheduler
from kernelopt.workload.source import may_define, read_source, read_workload


def verify(
    context: typer.Context,
    reference: Annotated[Path, typer.Argument(help="Defines Model and get_inputs().", show_default=False)],
    candidate: Annotated[Path | None, typer.Argument(help="Defines ModelNew.", show_default="REFERENCE")] = None,
    device: o.Device = None,
    effort: o.Effort = None,
    precision: o.Precision = None,
    autocast: o.Autocast = None,
    seed: o.Seed = None,
    cache_dir: o.CacheDir = None,
    cache_gb: o.CacheGb = None,
    pass_env: o.PassEnv = None,
    config: o.Config = None,
    json: o.Json = False,
) -> None:
    """Run the four gates on anyone's ModelNew. Exits with 1 if it is incorrect, or cannot be verified."""
    with reported(json):
        settings = o.settings_of(context)
        workload = read_workload(reference)
        source = read_source(candidate) if candidate else workload.source
        if workload.language != "torch":
            if not candidate or not may_define(source, "run"):
                raise InputError("Name a second file, whose `run` is the candidate for this kernel file.")
        elif not may_define(source, "ModelNew"):
            hint = "" if candidate else " Define it there, or name the candidate's file after the reference's."
            raise InputError(f"{source.name} does not define `ModelNew`.{hint}")

        async def run(client: Client) -> standalone.Verification:
            setup = await standalone.set_up(client, workload, settings)
            return await standalone.verify(
                client, setup, None if source == workload.source and workload.language == "torch" else source
            )

        make_caches(settings.cache_dir)
        scheduler = DeviceScheduler(
            "device",
            devices.choose(settings.device),
            run_environment(os.environ, settings),
            settings.cache_dir,
        )
        try:
            with Progress() as progress:
                send_events_to(progress)
                verification = asyncio.run(run(Client(scheduler.perform, workload.name)))
        finally:
            scheduler.close()
        terminal.show_verification(Console(stderr=json, highlight=False), verification)
        if json:
            print_json(verification)
        raise typer.Exit(0 if verification.correct else 1)
