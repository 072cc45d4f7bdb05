"""The commands."""

import typer
from rich.console import Console

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.cli.relay import relay
from kernelopt.cli.verify import verify
from kernelopt.config import resolve
from kernelopt.isolation import our_packages
from kernelopt.report import terminal
from kernelopt.report.progress import Progress
from kernelopt.settings import Settings
from kernelopt.store.run import RunDirectory, unused_directory
from kernelopt.workload.source import read_workload
from kernelopt.workload.spec import Workload

with our_packages():
    from kernelopt import runs

app = typer.Typer(
    help="Verified drop-in speedups for PyTorch models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def optimize(
    file: o.ModelFile,
    out: o.Out = None,
    resume: o.Resume = False,
    device: o.Device = None,
    effort: o.Effort = None,
    llm: o.Llm = None,
    llm_model: o.LlmModel = None,
    llm_base_url: o.LlmBaseUrl = None,
    relay_wait: o.RelayWait = None,
    no_rules: o.NoRules = False,
    vendor: o.Vendor = None,
    precision: o.Precision = None,
    budget_minutes: o.BudgetMinutes = None,
    budget_usd: o.BudgetUsd = None,
    memory: o.Memory = None,
    seed: o.Seed = None,
    cache_dir: o.CacheDir = None,
    config: o.Config = None,
    json: o.Json = False,
) -> None:
    """Search for a faster module, verify it, and write it as an artifact."""
    advice: list[str] = []
    with reported(json, advice):
        settings = resolve(
            config,
            device=device,
            effort=effort,
            llm=llm,
            llm_model=llm_model,
            llm_base_url=llm_base_url,
            relay_wait=relay_wait,
            rules=False if no_rules else None,
            vendor=vendor,
            precision=precision,
            budget_minutes=budget_minutes,
            budget_usd=budget_usd,
            memory=memory,
            seed=seed,
            cache_dir=cache_dir,
        )
        workload = read_workload(file)
        run = RunDirectory(out.absolute() if out else unused_directory(file.stem))
        advice.append(f"To go on: kernelopt resume {run.path}")
        _search(run, workload, settings, resume, json)


@app.command("resume")
def resume_run(
    run: o.Run,
    budget_minutes: o.BudgetMinutes = None,
    budget_usd: o.BudgetUsd = None,
    relay_wait: o.RelayWait = None,
    cache_dir: o.CacheDir = None,
    json: o.Json = False,
) -> None:
    """Go on with a run. No finished measurement or LLM reply is repeated."""
    with reported(json, [f"To go on: kernelopt resume {run}"]):
        directory = RunDirectory(run.absolute())
        changes = {"budget_minutes": budget_minutes, "budget_usd": budget_usd, "relay_wait": relay_wait}
        settings = resolve(None, directory.read_order().settings, cache_dir=cache_dir, **changes)
        _search(directory, runs.stored_workload(directory), settings, True, json)


def _search(run: RunDirectory, workload: Workload, settings: Settings, resume: bool, json: bool) -> None:
    with Progress() as progress:
        result = runs.optimize(run, workload, settings, resume, progress)
    terminal.show_result(Console(stderr=json, highlight=False), result, run.path)
    if json:
        print_json(result)


app.command()(verify)
app.command()(relay)


@app.command()
def profile(
    file: o.ModelFile,
    device: o.Device = None,
    precision: o.Precision = None,
    cache_dir: o.CacheDir = None,
    config: o.Config = None,
    json: o.Json = False,
) -> None:
    """Show where the compiled model's time goes, and how much there is to gain. No search."""
    with reported(json):
        settings = resolve(config, device=device, precision=precision, cache_dir=cache_dir)
        workload = read_workload(file)
        with Progress() as progress:
            diagnosis = runs.profile(workload, settings, progress)
        if json:
            print_json(diagnosis)
        else:
            terminal.show_diagnosis(Console(highlight=False), diagnosis)


def main() -> None:
    app(prog_name="kernelopt")
