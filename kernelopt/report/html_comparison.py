"""Several runs or campaigns side by side, as an ablation needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelopt.report.html_subjects import Problem, Subject
from kernelopt.report.summary import Summary, summarize


@dataclass(frozen=True)
class Comparison:
    """The settings and results of several runs or campaigns. Every list has one item for each of them, in order."""

    differences: dict[str, list[str]]  # by setting
    problems: dict[str, list[Problem | None]]
    shared: int  # problems that every subject has
    summaries: list[Summary]  # over the shared problems, or over each subject's own if there are none
    changed_sources: list[str]  # problems with one name and several sources


def compare(subjects: Sequence[Subject]) -> Comparison:
    conditions = [subject.conditions for subject in subjects]
    settings = {name: [own.get(name, "-") for own in conditions] for name in _names(conditions)}
    # A run is named after its file, and a campaign's problem after the file's stem.
    named = [{problem.listing.name.removesuffix(".py"): problem for problem in own.problems} for own in subjects]
    problems = {name: [own.get(name) for own in named] for name in _names(named)}
    shared = [name for name, row in problems.items() if all(row)]
    return Comparison(
        differences={name: values for name, values in settings.items() if len(set(values)) > 1},
        problems=problems,
        shared=len(shared),
        summaries=[summarize([own[name] for name in shared or own], 0).summary["all"] for own in named],
        changed_sources=[
            name
            for name, row in problems.items()
            if len({problem.result.source_hash for problem in row if problem and problem.result}) > 1
        ],
    )


def _names(tables: Sequence[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(name for table in tables for name in table))
