"""The command's entry point."""

import importlib.metadata
from typing import Annotated

import typer

from kernelopt.cli import doctor, export, memory, relay, report, search, verify

app = typer.Typer(
    help="Verified drop-in speedups for PyTorch models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    search.optimize,
    verify.verify,
    search.profile,
    search.bench,
    search.resume,
    report.report,
    export.export,
    relay.relay,
    memory.memory,
    doctor.doctor,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kernelopt {importlib.metadata.version('kernelopt')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="kernelopt")
