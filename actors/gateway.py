"""The Gateway actor, through which the agents make every call to a language model."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from actors.mailbox import Actor, ask
from actors.messages import CheckLlm, Complete, Request
from kernelopt.llm import gateway
from kernelopt.llm.accounts import dollars_spent
from kernelopt.llm.budget import Budget
from kernelopt.llm.exchange import Ask, Prompt, Reply
from kernelopt.record import Record
from kernelopt.settings import Settings

_PROVIDERS = ("ANTHROPIC_", "AWS_", "GOOGLE_", "CLOUD_ML_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_")
_CODING_AGENTS = ("CLAUDE_", "CODEX_", "OPENAI_", "NODE_EXTRA_CA_CERTS", "PATH")


class GatewayRequest(Record, frozen=True):
    settings: Settings
    variables: dict[str, str]
    total_budget_usd: float | None
    spent_usd: float  # on other problems than `runs`
    runs: tuple[str, ...]


def provider_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.upper().startswith(_PROVIDERS + _CODING_AGENTS)}


class Gateway(Actor):
    accepts = CheckLlm | Complete

    def __init__(self, request_file: str) -> None:
        super().__init__()
        request = msgspec.json.decode(Path(request_file).read_bytes(), type=GatewayRequest)
        os.environ.update(request.variables)  # in a joined cluster, an actor has the node's environment
        stored = (dollars_spent(Path(run)) for run in request.runs if request.total_budget_usd)
        self._gateway = gateway.Gateway(
            request.settings, Budget(request.total_budget_usd, request.spent_usd + sum(stored))
        )

    async def serve(self, request: CheckLlm | Complete) -> Reply | None:
        if isinstance(request, Complete):
            return await self._gateway.ask(Path(request.directory), request.prompt)
        await self._gateway.check()
        return None


def llm_for(request: Request) -> Ask:
    async def complete(prompt: Prompt) -> Reply:
        return await ask("Gateway", Complete(prompt, run=request.run, directory=request.directory), Reply)

    return complete
