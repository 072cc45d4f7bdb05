"""The commands."""

import typer
from rich.console import Console

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.cli.verify import verify
from kernelopt.isolation import our_packages
from kernelopt.report import terminal
from kernelopt.report.progress import Progress
from kernelopt.settings import resolve
from kernelopt.store.run import RunDirectory, unused_directory
from kernelopt.workload.source import read_workload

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
    no_rules: o.NoRules = False,
    vendor: o.Vendor = None,
    precision: o.Precision = None,
    budget_minutes: o.BudgetMinutes = None,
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
            rules=False if no_rules else None,
            vendor=vendor,
            precision=precision,
            budget_minutes=budget_minutes,
            seed=seed,
            cache_dir=cache_dir,
        )
        workload = read_workload(file)
        run = RunDirectory(out.absolute() if out else unused_directory(file.stem))
        advice.append(f"To go on, run the same command with --out {run.path} --resume")
        with Progress() as progress:
            result = runs.optimize(run, workload, settings, resume, progress)
        terminal.show_result(Console(stderr=json, highlight=False), result, run.path)
        if json:
            print_json(result)


app.command()(verify)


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
