"""The commands that run actors: optimize, bench, resume and profile."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from kernelopt.cli import BEGAN
from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.config import resolve
from kernelopt.errors import InputError
from kernelopt.isolation import our_packages
from kernelopt.report import terminal
from kernelopt.report.campaign import CampaignProgress, show_campaign
from kernelopt.report.progress import Progress
from kernelopt.settings import Settings
from kernelopt.store.campaign import CampaignDirectory, CampaignRequest
from kernelopt.store.run import RunDirectory, unused_directory
from kernelopt.workload.discovery import discover
from kernelopt.workload.source import read_workload
from kernelopt.workload.spec import Workload

with our_packages():
    from kernelopt import campaigns, runs


def _resumed_settings(context: typer.Context, stored: Settings) -> Settings:
    """One provider's credentials must not go to another's address. The relay keeps the address for whoever answers."""
    settings = o.settings_of(context, stored)
    if len({stored.llm.provider, settings.llm.provider} - {"builtin", "relay"}) < 2:
        return settings
    return o.settings_of(context, msgspec.structs.replace(stored, llm=stored.llm.without_endpoint()))


def optimize(
    context: typer.Context,
    file: o.ModelFile,
    out: o.Out = None,
    resume: o.Resume = False,
    device: o.Device = None,
    effort: o.Effort = None,
    llm: o.Llm = None,
    llm_model: o.LlmModel = None,
    llm_base_url: o.LlmBaseUrl = None,
    relay_wait: o.RelayWait = None,
    no_rules: o.NoRules = False,
    vendor: o.Vendor = None,
    precision: o.Precision = None,
    autocast: o.Autocast = None,
    freeze_weights: o.FreezeWeights = False,
    budget_minutes: o.BudgetMinutes = None,
    budget_usd: o.BudgetUsd = None,
    memory: o.Memory = None,
    seed: o.Seed = None,
    cache_dir: o.CacheDir = None,
    cache_gb: o.CacheGb = None,
    pass_env: o.PassEnv = None,
    config: o.Config = None,
    ray_address: o.RayAddress = None,
    json: o.Json = False,
) -> None:
    """Search for a faster module, verify it, and write it as an artifact."""
    with reported(json) as advice:
        settings, workload = o.settings_of(context), read_workload(file)
        run = RunDirectory(_directory(out, file.stem, resume, advice))
        _search(run, workload, settings, resume, ray_address, json)


def bench(
    context: typer.Context,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Model files, folders, or a KernelBench checkout.", show_default=False),
    ],
    select: Annotated[
        str | None, typer.Option(metavar="1,2/14", help="Levels, ids, ranges (3/1-10) and patterns (1/*4).")
    ] = None,
    out: o.Out = None,
    resume: o.Resume = False,
    device: o.Device = None,
    effort: o.Effort = None,
    llm: o.Llm = None,
    llm_model: o.LlmModel = None,
    llm_base_url: o.LlmBaseUrl = None,
    relay_wait: o.RelayWait = None,
    no_rules: o.NoRules = False,
    vendor: o.Vendor = None,
    precision: o.Precision = None,
    autocast: o.Autocast = None,
    freeze_weights: o.FreezeWeights = False,
    budget_minutes: o.BudgetMinutes = None,
    budget_usd: o.BudgetUsd = None,
    total_budget_usd: o.TotalBudgetUsd = None,
    memory: o.Memory = None,
    seed: o.Seed = None,
    cache_dir: o.CacheDir = None,
    cache_gb: o.CacheGb = None,
    pass_env: o.PassEnv = None,
    config: o.Config = None,
    ray_address: o.RayAddress = None,
    json: o.Json = False,
) -> None:
    """Optimize many problems, on every GPU there is, and sum the results up."""
    with reported(json) as advice:
        request = CampaignRequest(tuple(discover(paths, select)), o.settings_of(context), _checked(total_budget_usd))
        _campaign(CampaignDirectory(_directory(out, "bench", resume, advice)), request, resume, ray_address, json)


def resume(
    context: typer.Context,
    run: o.Run,
    budget_minutes: o.BudgetMinutes = None,
    budget_usd: o.BudgetUsd = None,
    total_budget_usd: o.TotalBudgetUsd = None,
    llm: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help=f"Go on with another: builtin, {o.PROVIDERS}.", show_default="the run's"),
    ] = None,
    llm_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For every role.", show_default="the run's")
    ] = None,
    llm_base_url: o.LlmBaseUrl = None,
    relay_wait: o.RelayWait = None,
    cache_dir: o.CacheDir = None,
    cache_gb: o.CacheGb = None,
    pass_env: o.PassEnv = None,
    config: o.Config = None,
    ray_address: o.RayAddress = None,
    json: o.Json = False,
) -> None:
    """Go on with a run or a campaign. No measurement or LLM reply is repeated, and failed requests are made again."""
    with reported(json) as advice:
        path = _directory(run, "", True, advice)
        if (campaign := CampaignDirectory(path)).campaign_request.exists():
            before = campaign.read_campaign()
            total = _checked(total_budget_usd) or before.total_budget_usd
            request = msgspec.structs.replace(
                before, settings=_resumed_settings(context, before.settings), total_budget_usd=total
            )
            _campaign(campaign, request, True, ray_address, json)
        elif total_budget_usd:
            raise InputError(f"{run} is not a campaign. Use --budget-usd.")
        else:
            single = RunDirectory(path)
            _search(
                single,
                runs.stored_workload(single),
                _resumed_settings(context, single.read_request().settings),
                True,
                ray_address,
                json,
            )


def profile(
    context: typer.Context,
    file: o.ModelFile,
    device: o.Device = None,
    precision: o.Precision = None,
    autocast: o.Autocast = None,
    cache_dir: o.CacheDir = None,
    cache_gb: o.CacheGb = None,
    pass_env: o.PassEnv = None,
    config: o.Config = None,
    json: o.Json = False,
) -> None:
    """Show where the compiled model's time goes, and how much there is to gain. No search."""
    with reported(json):
        settings, workload = o.settings_of(context), read_workload(file)
        with Progress() as progress:
            diagnosis = runs.profile(workload, resolve(None, settings, llm="builtin", rules=False), progress)
        if json:
            print_json(diagnosis)
        else:
            terminal.show_diagnosis(Console(highlight=False), diagnosis)


def _checked(dollars: float | None) -> float | None:
    if dollars is not None and not 0 < dollars < 1e9:
        raise InputError("--total-budget-usd must be above 0.")
    return dollars


def _directory(out: Path | None, name: str, resume: bool, advice: list[str]) -> Path:
    if resume and out is None:
        raise InputError("--resume needs --out, to know which run is to go on.")
    path = out.absolute() if out else unused_directory(name)
    advice.append(f"To go on: kernelopt resume {path}")
    return path


def _search(
    run: RunDirectory, workload: Workload, settings: Settings, resume: bool, ray_address: str | None, json: bool
) -> None:
    with Progress() as progress:
        result = runs.optimize(run, workload, settings, resume, progress, ray_address, began=BEGAN)
    terminal.show_result(Console(stderr=json, highlight=False), result, run.path)
    if json:
        print_json(result)


def _campaign(
    campaign: CampaignDirectory, request: CampaignRequest, resume: bool, ray_address: str | None, json: bool
) -> None:
    with CampaignProgress() as progress:
        result = campaigns.bench(campaign, request, resume, ray_address, progress, BEGAN)
    show_campaign(Console(stderr=json, highlight=False), result, campaign.path)
    if json:
        print_json(result)
