"""Starting or resuming a campaign."""

import contextlib
from collections.abc import Sequence

import msgspec

from cluster.job import Job
from cluster.launch import Listener, launch
from kernelopt.errors import InputError
from kernelopt.llm.accounts import dollars_spent
from kernelopt.llm.exchange import FINAL
from kernelopt.report.html import write_report
from kernelopt.report.summary import CampaignResult, Row, as_csv, summarize
from kernelopt.result import Result
from kernelopt.runs import (
    check_same_settings,
    check_unchanged,
    check_usable,
    claim,
    on_same_device,
    stored_requests,
    stored_workload,
    undone_if_refused,
    warn_of_no_memory,
    warn_of_withheld,
)
from kernelopt.settings import Search, Settings
from kernelopt.store.campaign import CampaignDirectory, CampaignRequest
from kernelopt.store.files import write_bytes, write_json
from kernelopt.store.run import Failure, RunDirectory, RunRequest, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.discovery import Listing
from kernelopt.workload.source import read_workload
from kernelopt.workload.spec import FileWorkload, Workload


def bench(
    campaign: CampaignDirectory,
    request: CampaignRequest,
    resume: bool,
    ray_address: str | None,
    listener: Listener,
    began: float | None = None,
) -> CampaignResult:
    check_usable(campaign.path, campaign.campaign_request)
    with locked(campaign.path) as lock:
        if not (fresh := claim(campaign.path, campaign.campaign_request, resume)):
            before = campaign.read_campaign()
            _check_same_problems(campaign, before.problems, request.problems)
            check_same_settings(campaign, before.settings, request.settings)
            _check_clock(campaign)
            campaign.check_outputs()
        runs = {listing: campaign.run_of(listing) for listing in request.problems}
        earlier = stored_requests(campaign.campaign_request, *(run.request for run in runs.values()))
        campaign.write_campaign(request)
        warn_of_no_memory(request.settings)
        settings = on_same_device(list(runs.values()), request.settings)
        work_by_listing = {listing: _pending_work(listing, run, settings) for listing, run in runs.items()}
        pending = {}
        for listing, work in sorted(work_by_listing.items(), key=lambda item: _place(*item)):
            run = runs[listing]
            if isinstance(work, Failure):
                run.write_failure(work)
                kept = run.has_result()
                listener({"event": "problem_failed", "run": listing.name, "error": work.error, "kept": kept})
            elif work:
                run.clear_failure()  # it was about an earlier try
                run.write_request(RunRequest(work, settings))
                warn_of_withheld(work, settings)
                pending[listing.name] = str(run.path)
        del work_by_listing
        if pending:
            listener({"event": "campaign_started", "problems": len(runs), "pending": len(pending)})
            spent = sum(dollars_spent(run.path) for listing, run in runs.items() if listing.name not in pending)
            job = Job(
                "bench",
                str(campaign.path),
                pending,
                settings,
                ray_address,
                request.total_budget_usd,
                spent,
                began=began,
            )
            with undone_if_refused(campaign, fresh, earlier):
                launch(job, lock, listener)
        result = summarize(
            [_row(listing, run) for listing, run in runs.items()], Snapshot(campaign.snapshot).saved_seconds
        )
        campaign.check_outputs()
        write_bytes(campaign.table, as_csv(result).encode())
        write_json(campaign.result, result)
        write_report([campaign.path], campaign.report)
    return result


def _place(listing: Listing, work: Workload | Failure | None) -> tuple[int, int]:
    """In the order of starting: by level, so that a campaign which is cut short has whole ones, and then by length.

    A long file tends to hold a deep model, whose compiles should overlap the other problems, and not follow them.
    """
    length = sum(map(len, work.source.texts.values())) if isinstance(work, FileWorkload) else 0
    return int(listing.level or 0), -length


def _may_go_further(result: Result, settings: Settings) -> bool:
    """Going through a finished search again costs nothing where its budgets still stop it."""
    changed = any(result.settings[name] != getattr(settings, name) for name in ("budget_minutes", "budget_usd"))
    changed |= msgspec.convert(result.settings["search"], Search) != settings.search
    unasked = result.settings["llm"]["provider"] == "builtin" or any(kind not in FINAL for kind in result.llm.failures)
    return changed or (settings.llm.is_on and unasked)


def _check_same_problems(campaign: CampaignDirectory, before: Sequence[Listing], now: Sequence[Listing]) -> None:
    old, new = ({listing.name for listing in listings} for listings in (before, now))
    for odd, how in ((new - old, "without"), (old - new, "with")):
        if odd:
            raise InputError(
                f"{campaign.path} was started {how} {', '.join(sorted(odd)[:3])}. "
                "Go on with its own problems by `kernelopt resume`, or start a new campaign."
            )


def _check_clock(campaign: CampaignDirectory) -> None:
    try:
        Snapshot(campaign.snapshot)
    except InputError as error:
        raise InputError(f"{error} It holds only the wall time: delete it, and resume, if you have no copy.") from None


def _pending_work(listing: Listing, run: RunDirectory, settings: Settings) -> Workload | Failure | None:
    """The problem's workload if there is work to do on it, or why it cannot begin."""
    try:
        result = run.read_result() if run.result.exists() else None
    except InputError as error:
        return Failure(f"{error} If you delete it and resume, it is written again from the snapshot.")
    begun = result is not None or run.has_begun()
    try:
        if begun or run.request.exists():
            run.read_request()
    except InputError as error:
        return Failure(str(error))
    try:
        workload = stored_workload(run, listing.path) if run.request.exists() else read_workload(listing.path)
    except InputError as error:
        if begun:
            raise
        return Failure(str(error))
    if begun:  # a file that never ran may be mended
        check_unchanged(run, workload)
    return workload if result is None or _may_go_further(result, settings) else None


def _row(listing: Listing, run: RunDirectory) -> Row:
    with contextlib.suppress(InputError):  # `_pending_work` has recorded a damaged result as a failure
        return Row(listing, run.read_result())
    failure = run.read_failure()
    return Row(listing, None, failure.error if failure else "It has not run yet.")
