"""Starting a campaign, or going on with one."""

from collections.abc import Sequence

from cluster.job import Job
from cluster.launch import Listener, launch
from kernelopt.agents.llm.accounts import usage_of
from kernelopt.errors import InputError
from kernelopt.report.html import write_report
from kernelopt.report.summary import CampaignResult, Row, as_csv, summarize
from kernelopt.result import Result
from kernelopt.runs import (
    check_same_settings,
    check_unchanged,
    claim,
    discarded_if_refused,
    on_same_device,
    stored_workload,
)
from kernelopt.settings import Settings
from kernelopt.store.campaign import CampaignDirectory, Programme
from kernelopt.store.files import write_bytes, write_json
from kernelopt.store.run import Failure, Order, RunDirectory, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.workload.discovery import Listing
from kernelopt.workload.source import read_workload
from kernelopt.workload.spec import Workload


def bench(
    campaign: CampaignDirectory, programme: Programme, resume: bool, ray_address: str | None, listener: Listener
) -> CampaignResult:
    with locked(campaign.path) as lock:
        if not (fresh := claim(campaign.path, campaign.programme, resume)):
            before = campaign.read_programme()
            _check_same_problems(campaign, before.problems, programme.problems)
            check_same_settings(campaign, before.settings, programme.settings)
        campaign.write_programme(programme)
        runs = {listing: campaign.run_of(listing) for listing in programme.problems}
        settings = on_same_device(list(runs.values()), programme.settings)
        orders = {listing: _order(listing, run, settings) for listing, run in runs.items()}
        pending = {}
        for listing, workload in orders.items():
            if workload:
                runs[listing].clear_failure()  # it was about an earlier try
                runs[listing].write_order(Order(workload, settings))
                pending[listing.name] = str(runs[listing].path)
        del orders
        if pending:
            spent = sum(
                usage_of(run.path, settings.llm).dollars or 0
                for listing, run in runs.items()
                if listing.name not in pending
            )
            job = Job("bench", str(campaign.path), pending, settings, ray_address, programme.total_budget_usd, spent)
            with discarded_if_refused(campaign, fresh):
                launch(job, lock, listener)
        result = summarize(
            [_row(listing, run) for listing, run in runs.items()], Snapshot(campaign.snapshot).saved_seconds
        )
        write_bytes(campaign.table, as_csv(result).encode())
        write_json(campaign.result, result)
        write_report([campaign.path], campaign.report)
    return result


def _may_go_further(result: Result, settings: Settings) -> bool:
    """Going through a finished search again costs nothing where its budgets still stop it."""
    changed = any(result.settings[name] != getattr(settings, name) for name in ("budget_minutes", "budget_usd"))
    return changed or "budget" in result.llm.failures


def _check_same_problems(campaign: CampaignDirectory, before: Sequence[Listing], now: Sequence[Listing]) -> None:
    if odd := sorted({listing.name for listing in before} ^ {listing.name for listing in now}):
        raise InputError(
            f"{campaign.path} was started on other problems ({', '.join(odd[:3])}). Use those, or start a new campaign."
        )


def _order(listing: Listing, run: RunDirectory, settings: Settings) -> Workload | None:
    """The problem's workload, if there is work to do on it."""
    if run.result.exists():
        workload = stored_workload(run, listing.path)
        check_unchanged(run, workload)
        return workload if _may_go_further(run.read_result(), settings) else None
    try:
        workload = stored_workload(run, listing.path) if run.order.exists() else read_workload(listing.path)
    except InputError as error:
        if run.has_begun():
            raise
        run.write_failure(Failure(str(error)))
        return None
    if run.has_begun():  # a file that never ran may be mended
        check_unchanged(run, workload)
    return workload


def _row(listing: Listing, run: RunDirectory) -> Row:
    if run.result.exists():
        return Row(listing, run.read_result())
    failure = run.read_failure()
    return Row(listing, None, failure.error if failure else "It has not run yet.")
