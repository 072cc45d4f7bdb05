"""What the gateway asks of a provider's client, and the request that tries one out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kernelopt.errors import InputError
from kernelopt.llm.exchange import Prompt, Reply, Role, Usage, schema_of
from kernelopt.record import Record

CACHE_WRITE, CACHE_READ = 1.25, 0.1  # times the price of an input token
CHARACTERS_PER_TOKEN = 2  # fewer than in any real prompt, so that estimates err on the dear side
PREFLIGHT = "This only tests the connection. Answer at once, with ready set to true."
Price = tuple[float, float]  # dollars for a million tokens in, and out
_SPEND_LIMITS = ("spend limit", "usage limit", "credit balance")


@dataclass(frozen=True)
class Allowance:
    """The most that one call may use."""

    tokens: int  # of its reply
    dollars: float | None = None  # None with no budget


@dataclass(frozen=True)
class Try:
    """The outcome of one attempt at a request."""

    reply: Reply
    usage: Usage
    retry_after: float = 0.0
    fix: str = ""  # what the user can change, where the failure points to a setting and not to a busy service


class Provider(Protocol):
    """Makes single attempts. Retries, the budget and the transcript are the gateway's."""

    def price(self, model: str) -> Price | None: ...

    async def send(self, prompt: Prompt, allowance: Allowance, on_begin: Callable[[], None]) -> Try:
        """`on_begin` is called once other requests with this system prompt may follow."""

    async def probe(self, prompt: Prompt, allowance: Allowance) -> Try:
        """Send as `send` does, but pay for no more of the reply than shows that the request is taken."""


class _Ready(Record, frozen=True):
    ready: bool


def preflight(role: Role) -> Prompt:
    return Prompt("preflight", role, "Be brief.", PREFLIGHT, schema_of(_Ready))


def unusable(provider: str, why: str, fix: str) -> InputError:
    return InputError(f"--llm {provider} cannot be used: {why.rstrip('. ')}. {fix}")


def is_spend_limit(message: str) -> bool:
    return any(words in message.lower().replace("_", " ") for words in _SPEND_LIMITS)


def billed(price: Price | None, fresh: int, output: int, written: int = 0, read: int = 0) -> Usage:
    """One call's tokens, with what they cost."""
    price_in, price_out = price or (0.0, 0.0)
    dollars = (price_in * (fresh + CACHE_WRITE * written + CACHE_READ * read) + price_out * output) / 1e6
    return Usage(1, fresh, output, written, read, dollars, free_calls=int(price == (0, 0)))
