"""Reading the finished runs and campaigns that a report is about."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.errors import InputError
from kernelopt.report.summary import CampaignResult, Row, Summary, summarize
from kernelopt.result import LlmUsage, Result, RoleUsage
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.store.files import read_json
from kernelopt.store.run import RunDirectory
from kernelopt.workload.discovery import Listing


@dataclass(frozen=True, kw_only=True)
class Problem(Row):
    run: RunDirectory

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "error"

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of what is delivered. Where that is a stock mode, the result's interval is a rejected candidate's."""
        return self.result.speedup_interval if self.result and self.result.edits else None


@dataclass(frozen=True)
class Subject:
    """One finished run or campaign. A single run has one problem."""

    label: str
    is_campaign: bool
    problems: tuple[Problem, ...]
    summary: dict[str, Summary]
    wall_seconds: float

    @property
    def results(self) -> list[Result]:
        return [problem.result for problem in self.problems if problem.result]

    @property
    def llm(self) -> LlmUsage:
        usages = [result.llm for result in self.results]
        roles = dict.fromkeys(role for usage in usages for role in usage.by_role)
        by_role = {role: _total([usage.by_role.get(role, RoleUsage()) for usage in usages]) for role in roles}
        kinds = dict.fromkeys(kind for usage in usages for kind in usage.failures)
        failures = {kind: sum(usage.failures.get(kind, 0) for usage in usages) for kind in kinds}
        total = _total(usages)
        return LlmUsage(total.calls, total.tokens, total.dollars, by_role, failures)

    @property
    def conditions(self) -> dict[str, str]:
        """Hardware, versions and settings. Where a campaign's problems differ in one, each value is listed."""
        found: dict[str, dict[str, None]] = {}
        for result in self.results:
            shapes = {"shape range": result.dimensions} if result.dimensions else {}
            for name, value in _flat(
                {"hardware": result.device, **result.versions, **result.settings, **shapes}
            ).items():
                found.setdefault(name, {})[value] = None
        return {name: "; ".join(values) for name, values in found.items()}


def _total(usages: Sequence[RoleUsage]) -> RoleUsage:
    dollars = [usage.dollars for usage in usages]
    return RoleUsage(
        sum(usage.calls for usage in usages),
        sum(usage.tokens for usage in usages),
        None if None in dollars else sum(filter(None, dollars)),
    )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            flat[prefix + name] = ", ".join(map(str, value))
        else:
            flat[prefix + name] = str(value).lower() if value is None or isinstance(value, bool) else str(value)
    return flat


def read_subjects(directories: Sequence[Path]) -> list[Subject]:
    paths = list(dict.fromkeys(Path(os.path.realpath(directory)) for directory in directories))
    return [_read(path, label) for path, label in zip(paths, _labels(paths), strict=True)]


def _labels(paths: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        labels = [str(Path(*path.parts[-count:])) for path in paths]
        if len(set(labels)) == len(labels):
            break
    return labels


def _read(path: Path, label: str) -> Subject:
    directory = CampaignDirectory(path)
    is_campaign = os.path.exists(directory.campaign_request)  # noqa: PTH110 (pathlib raises in a forbidden folder)
    if not is_campaign:
        directory.read_request()
    if not directory.result.exists():
        if failure := directory.read_failure():
            raise InputError(f"{path} has no result, because it failed: {failure.error}")
        raise InputError(f"{path} has not finished, so there is nothing to report. Go on: kernelopt resume {path}")
    if is_campaign:
        return _campaign(directory, label)
    result = _checked(directory.read_result(), directory.result)
    problem = Problem(Listing(result.problem, None, ""), result, run=directory)
    return Subject(label, False, (problem,), summarize([problem], 0).summary, result.wall_seconds)


def _campaign(directory: CampaignDirectory, label: str) -> Subject:
    listings = directory.read_campaign().problems
    campaign = read_json(directory.result, CampaignResult, "result")
    if not listings or [listing.name for listing in listings] != [row.get("problem") for row in campaign.problems]:
        raise damaged(directory.result, "its problems are not those of campaign.json")
    problems = []
    for listing, row in zip(listings, campaign.problems, strict=True):
        try:
            result = None if "error" in row else _checked(msgspec.convert(row, Result), directory.result)
        except msgspec.ValidationError as error:
            raise damaged(directory.result, f"{listing.name}: {error}") from None
        problems.append(Problem(listing, result, None if result else str(row["error"]), run=directory.run_of(listing)))
    return Subject(label, True, tuple(problems), summarize(problems, 0).summary, campaign.wall_seconds)


def _checked(result: Result, path: Path) -> Result:
    if min(result.speedup, *result.speedup_vs.values(), result.optimized_ms) <= 0:
        raise damaged(path, "a time or a speedup is not above 0")
    return result


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged ({why}). Restore it from a copy, or start a new run.")
