"""`kernelopt report`, which writes the HTML report of finished runs. It needs no device and no Ray."""

from pathlib import Path
from typing import Annotated

import typer

from kernelopt.cli.ending import reported
from kernelopt.errors import InputError
from kernelopt.report.html import write_report
from kernelopt.store.files import check_replaceable
from kernelopt.store.run import RunDirectory, is_report


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="The directories of runs or campaigns.", show_default=False)
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write.", show_default="RUN/report.html; for several, report.html"),
    ] = None,
) -> None:
    """Write one self-contained HTML page on a run or a campaign, or compare several."""
    with reported(False):
        target = (out or RunDirectory(runs[0] if len(runs) == 1 else Path()).report).absolute()
        if target.is_dir():
            raise InputError(f"{target} is a folder. Give --out the name of a file, such as report.html.")
        if out is None:
            check_replaceable(target, is_report, "Name the file to write with --out.")
        write_report(runs, target)
        typer.echo(target)
