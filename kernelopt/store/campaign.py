"""A campaign's directory: its list of problems, and a run directory for each."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelopt.record import FORMAT_VERSION, Record, digest
from kernelopt.settings import Settings
from kernelopt.store.files import check_replaceable, read_json, write_json
from kernelopt.store.run import CAMPAIGN, PROBLEMS, RunDirectory
from kernelopt.workload.discovery import Listing

_TABLE_HEADER = b"problem,level,outcome,"  # how it begins


class CampaignRequest(Record, frozen=True):
    problems: tuple[Listing, ...]
    settings: Settings
    total_budget_usd: float | None = None
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class CampaignDirectory(RunDirectory):
    @property
    def campaign_request(self) -> Path:
        return self.path / CAMPAIGN

    @property
    def table(self) -> Path:
        return self.path / "results.csv"

    def check_outputs(self) -> None:
        super().check_outputs()
        check_replaceable(self.table, lambda content: content.startswith(_TABLE_HEADER))

    def read_campaign(self) -> CampaignRequest:
        return read_json(self.campaign_request, CampaignRequest, "campaign")

    def write_campaign(self, request: CampaignRequest) -> None:
        write_json(self.campaign_request, msgspec.structs.replace(request, settings=request.settings.storable()))

    def has_begun(self) -> bool:
        return any(self.run_of(problem).has_begun() for problem in self.read_campaign().problems)

    def discard(self) -> None:
        """For a campaign none of whose problems began."""
        for run in map(self.run_of, self.read_campaign().problems):
            run.clear_failure()
            run.discard()
        self.campaign_request.unlink()
        with contextlib.suppress(OSError):
            (self.path / PROBLEMS).rmdir()
        super().discard()

    def run_of(self, problem: Listing) -> RunDirectory:
        if re.fullmatch(r"\d+/\d+|[a-z][a-z0-9_]*", problem.name):
            return RunDirectory(self.path / PROBLEMS / problem.name.replace("/", "_"))
        plain = re.sub(r"[^A-Za-z0-9]+", "_", problem.name)[:80]
        return RunDirectory(self.path / PROBLEMS / f"{plain}-{digest(problem.name)[:6]}")
