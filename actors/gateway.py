"""The Gateway actor: the agents' one way to a language model."""

from pathlib import Path

import msgspec

from actors.mailbox import Actor, ask
from actors.messages import CheckLlm, Complete, Request
from kernelopt.agents.llm import gateway
from kernelopt.agents.llm.exchange import Ask, Prompt, Reply
from kernelopt.settings import Settings


class Gateway(Actor):
    accepts = CheckLlm | Complete

    def __init__(self, settings: bytes) -> None:
        super().__init__()
        self._gateway = gateway.Gateway(msgspec.msgpack.decode(settings, type=Settings))

    async def serve(self, request: CheckLlm | Complete) -> Reply | None:
        if isinstance(request, Complete):
            return await self._gateway.ask(Path(request.directory), request.prompt)
        await self._gateway.check()
        return None


def llm_for(request: Request) -> Ask:
    async def complete(prompt: Prompt) -> Reply:
        return await ask("Gateway", Complete(prompt, run=request.run, directory=request.directory), Reply)

    return complete
