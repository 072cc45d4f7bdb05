"""`kernelopt doctor`, which checks the machine and prints what to fix."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.doctor.checkup import Checkup, examine
from kernelopt.errors import InputError

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


def doctor(cache_dir: o.CacheDir = None, json: o.Json = False) -> None:
    """Check what KernelOpt needs on this machine, and say how to mend it. Exits with 2 if no run can work."""
    with reported(json):
        checkup = examine(str(cache_dir.expanduser().absolute()) if cache_dir else None)
        _show(Console(stderr=json, highlight=False), checkup)
        if json:
            print_json(checkup)
        raise typer.Exit(0 if checkup.can_run else InputError.exit_status)


def _show(console: Console, checkup: Checkup) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check in checkup.checks:
        fix = f"\nFix: {check.fix}" if check.fix else ""
        table.add_row(Text(check.status, _STYLES[check.status]), check.name, Text.assemble(check.found, (fix, "dim")))
    console.print(table)
    blocking = ", ".join(check.name for check in checkup.checks if check.blocks_runs)
    ready = f"Ready to run on {'the GPU' if checkup.device == 'cuda' else 'the CPU'}."
    console.print(Text(f"\nNo run can work until this is mended: {blocking}." if blocking else f"\n{ready}", "bold"))
