"""The gateway for every LLM call: stored replies first, then the budget, the concurrency limit and retries."""

import asyncio
import functools
import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog

from kernelopt.errors import AwaitingRelay, InputError
from kernelopt.llm import relay
from kernelopt.llm.accounts import dollars_spent
from kernelopt.llm.budget import Budget
from kernelopt.llm.claude_code import ClaudeCode
from kernelopt.llm.codex import Codex
from kernelopt.llm.exchange import FINAL, Prompt, Reply, Role, Usage
from kernelopt.llm.provider import CACHE_WRITE, CHARACTERS_PER_TOKEN, Allowance, Provider, Try, preflight, unusable
from kernelopt.llm.transcript import Entry, Transcript
from kernelopt.settings import DEFAULT_MODEL, Llm, Settings

log = structlog.get_logger()
ROLES: tuple[Role, ...] = ("planner", "executor", "summarizer")
_LEAST_TOKENS = 1000  # no useful reply is shorter
_LONGEST_WAIT = 60.0
_CODING_AGENTS: dict[str, Callable[[Llm], Provider]] = {"claude-code": ClaudeCode, "codex": Codex}


class Gateway:
    """Answers prompts from the transcript, the relay or the provider.

    Every problem of a run shares one, and with it the limit on concurrent calls.
    """

    def __init__(self, settings: Settings, total: Budget | None = None) -> None:
        self.settings, self.llm = settings, settings.llm
        self._total = total or Budget(None)
        self._budgets: dict[Path, Budget] = {}
        self._slots = asyncio.Semaphore(self.llm.concurrency)
        self._cached: dict[Role, asyncio.Event] = {}
        self._flying: dict[tuple[Path, str], asyncio.Task[Reply]] = {}
        self._checked: asyncio.Task[None] | None = None
        self._spend_limit: Reply | None = None
        self._is_budgeted = bool(settings.budget_usd) or self._total.limit < math.inf
        self._preflight_dollars = 0.0

    @functools.cached_property
    def _provider(self) -> Provider:
        if agent := _CODING_AGENTS.get(self.llm.provider):
            return agent(self.llm)
        from kernelopt.llm.claude import Claude  # the SDK takes a second to import

        return Claude(self.llm)

    async def check(self) -> None:
        """Raise InputError if no call could succeed, or be held to the budget."""
        if self.llm.provider not in ("builtin", "relay"):
            self._checked = self._checked or asyncio.create_task(self._check())
            await asyncio.shield(self._checked)

    async def _check(self) -> None:
        for model, role in {self.llm.model_for(role): role for role in ROLES}.items():
            await self._probe(preflight(role))  # first, since a server's price depends on the model that answers
            if self._is_budgeted and self._provider.price(model) is None:
                which = (
                    "a model that --llm-model names"
                    if (self.llm.provider, model) == ("codex", DEFAULT_MODEL)
                    else model
                )
                raise InputError(f"A dollar budget needs the price of {which}. Give it under [llm.prices] in --config.")

    async def _probe(self, prompt: Prompt) -> None:
        """It belongs to no problem, so every problem's budget allows for it."""
        for attempt in range(1, self.llm.tries + 1):
            tried = await self._provider.probe(prompt, Allowance(self.llm.max_tokens))
            self._preflight_dollars += tried.usage.dollars
            self._total.spent += tried.usage.dollars
            if tried.reply.failure in FINAL:
                return
            if tried.fix or attempt == self.llm.tries:
                raise unusable(self.llm.provider, tried.reply.detail, tried.fix or "Try again when it answers.")
            await self._back_off(attempt, tried)

    async def _back_off(self, attempt: int, tried: Try) -> None:
        backoff = self.llm.retry_seconds * 2 ** (attempt - 1) * random.uniform(0.5, 1)
        await asyncio.sleep(min(max(backoff, tried.retry_after), _LONGEST_WAIT))

    async def ask(self, run: Path, prompt: Prompt) -> Reply:
        """A call goes on even if its asker is cancelled or dies, since it is paid for."""
        key = (run, prompt.id)
        if key not in self._flying:
            self._flying[key] = asyncio.create_task(self._answer(run, prompt))
            self._flying[key].add_done_callback(lambda _: self._flying.pop(key))
        return await asyncio.shield(self._flying[key])

    async def _answer(self, run: Path, prompt: Prompt) -> Reply:
        transcript = Transcript(run)
        entry = transcript.get(prompt.id) or Entry(prompt)
        if entry.reply and entry.reply.failure in FINAL:
            return entry.reply
        if self.llm.provider == "relay":
            return await self._relay(run, entry)
        if reply := await self._written_answer(run, entry):  # from before the run changed its provider
            return reply
        if run not in self._budgets:
            self._budgets[run] = Budget(self.settings.budget_usd, dollars_spent(run) + self._preflight_dollars)
        for attempt in range(1, self.llm.tries + 1):
            tried = await self._try(self._budgets[run], prompt)
            entry = Entry(prompt, tried.reply, entry.usage + tried.usage)
            transcript.put(entry)
            log.info(
                "llm",
                id=prompt.id,
                role=prompt.role,
                failure=tried.reply.failure,
                detail=tried.reply.detail,
                dollars=tried.usage.dollars,
                fix=tried.fix,
            )
            if tried.reply.failure != "unavailable" or attempt == self.llm.tries:
                break
            await self._back_off(attempt, tried)
        return tried.reply

    async def _try(self, budget: Budget, prompt: Prompt) -> Try:
        prices = self._provider.price(self.llm.model_for(prompt.role)) or (0, 0)
        price_in, price_out = (price / 1e6 for price in prices)
        reading = len(msgspec.json.encode(prompt)) / CHARACTERS_PER_TOKEN * CACHE_WRITE * price_in
        worst = reading + self.llm.max_tokens * price_out
        async with budget.reserve(worst) as own, self._total.reserve(own) as granted:
            max_tokens = self.llm.max_tokens if granted == worst else int((granted - reading) / (price_out or 1))
            if max_tokens < min(_LEAST_TOKENS, self.llm.max_tokens):
                return Try(Reply(failure="budget", detail="the dollar budget is spent"), Usage())
            # Parallel first requests would all miss the prompt cache, which is written as a reply begins.
            if prompt.role in self._cached:
                await self._cached[prompt.role].wait()
            cached = self._cached.setdefault(prompt.role, asyncio.Event())
            try:
                async with self._slots:
                    if self._spend_limit:
                        return Try(self._spend_limit, Usage())
                    allowance = Allowance(max_tokens, granted if self._is_budgeted else None)
                    tried = await self._provider.send(prompt, allowance, cached.set)
            finally:
                cached.set()
            budget.spent += tried.usage.dollars
            self._total.spent += tried.usage.dollars
        if tried.reply.failure == "spend_limit":
            self._spend_limit = tried.reply
        if tried.reply.failure == "cut_off" and max_tokens < self.llm.max_tokens:
            return Try(Reply(failure="budget", detail="the dollar budget cut the reply off"), tried.usage)
        return tried

    async def _written_answer(self, run: Path, entry: Entry) -> Reply | None:
        if not relay.answer_path(run, entry.prompt).exists():
            return None
        if reply := await asyncio.to_thread(relay.read_answer, run, entry.prompt):
            Transcript(run).put(Entry(entry.prompt, reply, entry.usage + Usage(calls=1)))
        return reply

    async def _relay(self, run: Path, entry: Entry) -> Reply:
        transcript, prompt = Transcript(run), entry.prompt
        if not relay.request_path(run, prompt).exists():
            transcript.put(entry)
            relay.write_request(run, prompt)
            log.info("relay_request", path=str(relay.request_path(run, prompt)))
        deadline = time.monotonic() + self.llm.relay_wait * 60
        while True:
            entry = transcript.get(prompt.id) or entry  # `kernelopt relay` stores its replies here
            if entry.reply and entry.reply.failure in FINAL:
                return entry.reply
            if reply := await self._written_answer(run, entry):
                return reply
            if time.monotonic() >= deadline:
                raise AwaitingRelay.in_folder(run / "relay")
            await asyncio.sleep(1)
