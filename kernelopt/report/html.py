"""Writing report.html, one file that needs no script and no network. The wording and layout are in templates/."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from kernelopt.agents.profiler import mappable
from kernelopt.errors import InputError, StorageError
from kernelopt.report import html_charts, html_comparison, html_search
from kernelopt.report.html_subjects import read_subjects
from kernelopt.report.terminal import (
    DEGENERATE,
    by_size,
    generation_lines,
    missing_text,
    range_text,
    remembered_lines,
    small_calls_text,
)
from kernelopt.report.time_spent import duration, time_spent
from kernelopt.store.files import write_bytes
from kernelopt.verify.gates import GATE_NAMES


def write_report(directories: Sequence[Path], target: Path) -> None:
    """Report on a finished run or campaign, or compare several."""
    if not directories:
        raise InputError("Name a run or a campaign to report on.")
    subjects = read_subjects(directories)
    extent = html_search.extent_for(sum(len(subject.problems) for subject in subjects))
    page = _templates().get_template("page.html").render(subjects=subjects, extent=extent)
    try:
        write_bytes(target, page.encode(errors="replace"))  # a folder's name need not be valid Unicode
    except StorageError as error:
        why = error.__context__.strerror if isinstance(error.__context__, OSError) else "the write failed"
        raise StorageError(
            f"Cannot write {target}: {why}. Choose another file with `kernelopt report --out`."
        ) from None


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelopt.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "times": _times,
        "figure": _figure,
        "percent": _percent,
        "duration": duration,
        "dollars": _dollars,
        "thousands": "{:,}".format,
        "missing": missing_text,
        "generation_lines": generation_lines,
        "remembered_lines": remembered_lines,
        "shape_range": range_text,
        "small_calls": small_calls_text,
        "by_size": by_size,
        "numbered": lambda items: list(enumerate(items, start=1)),
        "mappable": mappable,
    }
    templates.globals |= {
        "charts": html_charts,
        "compare": html_comparison.compare,
        "search_of": html_search.search_of,
        "time_spent": time_spent,
        "DEGENERATE": DEGENERATE,
        "GATE_NAMES": GATE_NAMES,
    }
    return templates


def _times(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}\N{MULTIPLICATION SIGN}"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _dollars(dollars: float | None) -> str:
    return "price unknown" if dollars is None else "under $0.01" if 0 < dollars < 0.005 else f"${dollars:,.2f}"
