"""`kernelopt export`, which writes a run as a file that works without KernelOpt. It starts no Ray."""

import functools
import typing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.errors import InputError
from kernelopt.exporting import stored_runs
from kernelopt.exporting.records import ExportedFile, Format, Skipped
from kernelopt.report.terminal import show_fields


def export(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A run's directory; for kernelbench, a campaign's too.", show_default=False),
    ],
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="aoti|kernelbench",
            help="An AOTInductor package, or a ModelNew file for KernelBench's harness.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The file to write; for a campaign, a folder.", show_default=False),
    ] = None,
    cache_dir: o.CacheDir = None,
    json: o.Json = False,
) -> None:
    """Write a run as a file that works without KernelOpt, and check it against the model."""
    with reported(json):
        if form not in typing.get_args(Format):
            raise InputError(f"--format takes aoti or kernelbench{f', not {form!r}' if form else ''}. Give one.")
        if out is None:
            raise InputError("Say where to write with --out.")
        exported = stored_runs.export(
            run.expanduser().absolute(),
            typing.cast(Format, form),
            out.expanduser().absolute(),
            str(cache_dir.expanduser().absolute()) if cache_dir else None,
            functools.partial(_show, Console(stderr=json, highlight=False)),
        )
        if json:
            print_json(exported)


def _show(console: Console, ending: ExportedFile | Skipped) -> None:
    if isinstance(ending, Skipped):
        console.print(Text(f"{ending.problem}: skipped. {ending.reason}"), soft_wrap=True)
        return
    difference = ending.largest_difference
    show_fields(
        console,
        Text(f"{ending.problem}: wrote {ending.path}"),
        [
            ("Edits", ", ".join(ending.edits) or "none"),
            *(("Left out", f"{each.edit}: {each.reason}") for each in ending.left_out),
            ("Checked", "against the model" + ("" if difference is None else f"; they differ by {difference:.2g}")),
            ("Speedup", f"{ending.speedup:.2f}x over the stock model's package" if ending.speedup else None),
            *(("Note", note) for note in ending.notes),
        ],
    )
