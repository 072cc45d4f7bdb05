"""Finding the problems of a campaign in files, folders or a KernelBench checkout."""

import contextlib
import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelopt.errors import InputError
from kernelopt.record import Record
from kernelopt.workload.source import read_source

MAX_PROBLEMS = 5000


class Listing(Record, frozen=True):
    name: str  # "2/14" for a KernelBench problem
    level: str | None
    path: str


def discover(paths: Sequence[Path], select: str | None = None) -> list[Listing]:
    files: dict[Path, Path] = {}  # by where each really is, so that two ways to one file give one problem
    for file in (file for path in paths for file in _files(path.expanduser().absolute())):
        files.setdefault(file.resolve(), file)
    if len(files) > MAX_PROBLEMS:
        raise InputError(f"There are {len(files)} files, and a campaign holds at most {MAX_PROBLEMS}. Name fewer.")
    listings, seen = [], Counter[str]()
    for file in files.values():
        level, number = re.fullmatch(r"level(\d+)", file.parent.name), re.match(r"(\d+)_", file.name)
        name = f"{level[1]}/{number[1]}" if level and number else file.stem
        seen[name] += 1
        listings.append(Listing(name if seen[name] == 1 else f"{name} ({seen[name]})", level and level[1], str(file)))
    chosen = _selected(listings, select) if select is not None else listings
    if not chosen:
        raise InputError(f"There is no model file in {', '.join(map(str, paths))}.")
    return chosen


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    levels = [folder for root in (path, path / "KernelBench") for folder in root.glob("level[0-9]*") if folder.is_dir()]
    found = [
        file
        for folder in levels or [path]
        for file in folder.rglob("*.py")
        if not _is_aside(file.relative_to(folder), folder)
    ]
    imported = set(_imported(found[:MAX_PROBLEMS]))
    return sorted((file for file in found if file not in imported), key=_natural)


def _is_aside(file: Path, folder: Path) -> bool:
    """Hidden, private, or in the directory of an earlier run."""
    return any(part.startswith((".", "_")) for part in file.parts) or any(
        (folder / parent / "events.jsonl").exists() for parent in file.parents[:-1]
    )


def _imported(files: Iterable[Path]) -> Iterable[Path]:
    """A file that others import, and that has no sample inputs of its own, is a part of them."""
    for file in files:
        with contextlib.suppress(InputError):
            source = read_source(file)
            yield from (
                source.root / name
                for name, text in source.texts.items()
                if name != source.name and "get_inputs" not in text and "get_cases" not in text
            )


def _natural(file: Path) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]


def _selected(listings: list[Listing], select: str) -> list[Listing]:
    chosen: set[Listing] = set()
    for item in (item.strip() for item in select.split(",")):
        matches = [listing for listing in listings if _matches(listing, item)]
        if not matches:
            raise InputError(
                f"--select '{item}' matches no problem. It takes names without .py, levels, ids, ranges and patterns: "
                "net,1,2/14,3/1-10,1/*4."
            )
        chosen.update(matches)
    return [listing for listing in listings if listing in chosen]


def _matches(listing: Listing, item: str) -> bool:
    if (span := re.fullmatch(r"(\d+)/(\d+)-(\d+)", item)) and (own := re.fullmatch(r"(\d+)/(\d+)", listing.name)):
        return own[1] == span[1] and int(span[2]) <= int(own[2]) <= int(span[3])
    return item == listing.level or fnmatch.fnmatchcase(listing.name, item)
