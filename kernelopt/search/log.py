"""search.json: everything that a search tried, for the report."""

from kernelopt.agents.analyst import Analysis
from kernelopt.agents.profiler import Profile
from kernelopt.ir.lesson import Lesson
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.verify.gates import Verdict


class Entry(Record, frozen=True):
    """One recipe. A root is a stock mode, and has no parent, plan or verdict."""

    id: str
    parent: str | None
    recipe: Recipe
    speedup: float | None  # over the baseline, as measured in the search; None if it failed a gate
    plan: Plan | None  # None too for a combination of earlier wins, or a finalist as a CUDA graph
    verdict: Verdict | None
    final: Verdict | None
    profile: Profile | None  # only recipes that were built on, or delivered, are profiled
    analysis: Analysis | None


class SearchLog(Record, frozen=True):
    entries: tuple[Entry, ...]  # in the order tried; the first is the stock mode that the search began from
    delivered: str  # a recipe's id
    stop: str
    lessons: tuple[Lesson, ...]
    format_version: int = FORMAT_VERSION
