"""`kernelopt relay`, which answers a run's relayed LLM requests. It needs no device, and so no Ray."""

import asyncio
from typing import Annotated

import typer

from kernelopt.cli import options as o
from kernelopt.cli.ending import print_json, reported
from kernelopt.config import resolve
from kernelopt.errors import AwaitingRelay, InputError
from kernelopt.llm.accounts import dollars_spent
from kernelopt.llm.budget import Budget
from kernelopt.llm.gateway import Gateway
from kernelopt.record import FORMAT_VERSION
from kernelopt.report.progress import send_events_to
from kernelopt.search.relaying import answer_requests
from kernelopt.store.campaign import CampaignDirectory
from kernelopt.store.run import RunDirectory

_PROVIDER = (
    f"Who answers: {o.PROVIDERS}. With relay, nobody is called: "
    "answers that you wrote are read, and lead to the next requests."
)


def relay(
    run: o.Run,
    llm: Annotated[str, typer.Option(metavar="PROVIDER", help=_PROVIDER)] = "anthropic",
    llm_model: o.LlmModel = None,
    llm_base_url: o.LlmBaseUrl = None,
    budget_usd: o.BudgetUsd = None,
    config: o.Config = None,
    json: o.Json = False,
) -> None:
    """Answer the requests of a run made with --llm relay, from a machine that has a network."""
    with reported(json):
        campaign, total = CampaignDirectory(run.absolute()), None
        if campaign.campaign_request.exists():
            request = campaign.read_campaign()
            started, total = request.settings, request.total_budget_usd
            directories = [
                directory for directory in map(campaign.run_of, request.problems) if directory.request.exists()
            ]
        else:
            directories = [RunDirectory(campaign.path)]
            started = directories[0].read_request().settings
        if started.llm.provider != "relay":
            raise InputError(
                f"{run} has no requests, since it last ran with --llm {started.llm.provider}. "
                f"To have them written: kernelopt resume {run} --llm relay"
            )
        if llm == "builtin":
            raise InputError("Only an LLM can answer the requests. Choose another --llm.")
        settings = resolve(
            config, started, llm=llm, llm_model=llm_model, llm_base_url=llm_base_url, budget_usd=budget_usd
        )
        send_events_to(lambda event: None)
        spent = sum(dollars_spent(directory.path) for directory in directories)
        relayed = asyncio.run(answer_requests(directories, Gateway(settings, Budget(total, spent))))
        waiting = [str(path) for path in relayed.waiting]
        lines = [f"Answered {relayed.answered} requests."] if llm != "relay" else []
        lines += [f"No more could be answered: {relayed.why}."] if relayed.why else []
        lines += (
            ["These wait for an answer:", *waiting]
            if waiting
            else [f"No request waits. If the run has not ended, go on, on the device's machine: kernelopt resume {run}"]
        )
        typer.echo("\n".join(lines), err=json)
        if json:
            print_json({"format_version": FORMAT_VERSION, "answered": relayed.answered, "waiting": waiting})
        raise typer.Exit(AwaitingRelay.exit_status if waiting else 0)
