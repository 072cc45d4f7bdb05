"""The command's entry point."""

import typer

from kernelopt.cli import doctor, relay, report, search, verify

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
    relay.relay,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    app(prog_name="kernelopt")
