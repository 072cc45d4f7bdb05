"""`kernelopt memory`, which lists, shows and removes what earlier runs have kept. It needs no device and no Ray."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.config import resolve
from kernelopt.errors import InputError
from kernelopt.record import FORMAT_VERSION
from kernelopt.report.memory import Entry, as_data, details, listing
from kernelopt.store import experience, kept_edits
from kernelopt.store.memory_files import memory_folder

_USAGE = "kernelopt memory [list | show ID... | remove ID... | remove --all]"
_FORMS = {("list", False, False), ("show", True, False), ("remove", True, False), ("remove", False, True)}  # ids, --all


def memory(
    action: Annotated[str, typer.Argument(metavar="[list|show|remove]")] = "list",
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="As listed, or their starts.", show_default=False)
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every edit and lesson.")] = False,
    folder: Annotated[
        str | None, typer.Option("--memory", metavar="DIR", help="The memory's folder.", show_default="in the cache")
    ] = None,
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The cache that holds it.", show_default="~/.cache/kernelopt")
    ] = None,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """List, show or remove the LLM's edits and lessons that earlier runs have kept."""
    with reported(as_json):
        if (action, bool(ids), everything) not in _FORMS:
            raise InputError(f"The command is: {_USAGE}.")
        place = _folder(config, folder, cache_dir)
        entries: dict[Path, Entry] = {**kept_edits.read(place, _warn), **experience.read(place, _warn)}
        if ids:
            entries = {path: entries[path] for path in (_named(each, list(entries), place) for each in ids)}
        if action == "remove":
            for path in entries:
                _remove(path)
        if as_json:
            about = {"format_version": FORMAT_VERSION, "action": action, "folder": str(place)}
            print_json(about | as_data(entries, action == "show"))
        elif action == "remove":
            typer.echo(f"Removed from {place}: {', '.join(path.stem for path in entries) or 'nothing'}.")
        else:
            typer.echo(details(entries) if action == "show" else listing(entries, place))


def _folder(config: Path | None, folder: str | None, cache_dir: Path | None) -> Path:
    settings = resolve(config, memory=folder, cache_dir=cache_dir and str(cache_dir))
    if (place := memory_folder(settings)) is None:
        raise InputError(f"With memory = {settings.memory!r} nothing is kept. Name a folder with --memory DIR.")
    if not place.is_dir() and (settings.memory or place.exists()):
        raise InputError(f"{place} is not a folder. Give --memory the one that the runs were given.")
    return place


def _named(start: str, paths: list[Path], place: Path) -> Path:
    found = [path for path in paths if start and path.stem.startswith(start)]
    if not found:
        raise InputError(f"Nothing in {place} has the id {start!r}. `kernelopt memory` lists what is there.")
    if len(found) > 1:
        raise InputError(
            f"Several ids start with {start!r}: {', '.join(path.stem for path in found)}. Give more of it."
        )
    return found[0]


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot remove {path}: {error.strerror}. Check who may write to its folder.") from None


def _warn(why: str) -> None:
    print(f"warning: {why}", file=sys.stderr)
