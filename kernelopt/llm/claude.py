"""The client for Claude: it sends one request through the anthropic SDK, and classifies each way that it can fail."""

import importlib.util
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import anthropic

from kernelopt.credentials import MASK, secrets_in
from kernelopt.errors import InputError, describe
from kernelopt.llm.exchange import Failure, Prompt, Reply, Usage
from kernelopt.settings import Llm

CACHE_WRITE, CACHE_READ = 1.25, 0.1  # times the price of an input token
CHARACTERS_PER_TOKEN = 2  # fewer than in any real prompt, so that estimates err on the dear side
_CACHED = {"cache_control": {"type": "ephemeral"}}
_STOPS: dict[str | None, tuple[Failure | None, str]] = {
    "refusal": ("refusal", "the model refused"),
    "max_tokens": ("cut_off", "the reply reached the length limit"),
    "model_context_window_exceeded": ("rejected", "the conversation outgrew the context window"),
    "schema_enforcement_failed": ("unavailable", "the service could not hold the reply to its schema"),
    None: ("unavailable", "the stream ended early"),
}
_FIXES = {
    "anthropic": "Set ANTHROPIC_API_KEY to a valid key.",
    "vertex": "It needs the vertex extra, CLOUD_ML_REGION, ANTHROPIC_VERTEX_PROJECT_ID and Google credentials.",
    "bedrock": "It needs the bedrock extra, AWS_REGION and AWS credentials.",
}


@dataclass(frozen=True)
class Try:
    """The outcome of one attempt at a request."""

    reply: Reply
    usage: Usage
    retry_after: float = 0.0


class Claude:
    def __init__(self, settings: Llm) -> None:
        self.settings = settings
        # The SDK retries nothing once a stream has begun, and obeys any retry-after: the gateway retries instead.
        options: dict[str, Any] = {"max_retries": 0, "timeout": settings.timeout_seconds}
        self._secrets = secrets_in(settings.base_url or "")
        if settings.base_url:
            address = urlsplit(settings.base_url)
            if MASK in (address.username, address.query):
                why = f"the password or token in {settings.base_url} is not stored with a run"
                raise self._unusable(why, "Give the whole address again with --llm-base-url.")
            # The SDK would put each request's path after the query.
            options["base_url"] = address._replace(query="", fragment="").geturl()
            options["default_query"] = dict(parse_qsl(address.query, keep_blank_values=True))
        keyed = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
        if settings.provider == "anthropic" and settings.base_url and not keyed:
            options["api_key"] = "none"  # a local server wants none, and must not get one from a profile on disk
        if settings.provider == "bedrock" and not importlib.util.find_spec("botocore"):
            raise self._unusable("botocore is missing")  # with a bearer token, only a paid stream would show it
        kinds = {"vertex": anthropic.AsyncAnthropicVertex, "bedrock": anthropic.AsyncAnthropicBedrock}
        try:
            self._client: Any = kinds.get(settings.provider, anthropic.AsyncAnthropic)(**options)
        except Exception as error:
            raise self._unusable(describe(error, 200, self._secrets)) from None

    def _unusable(self, why: str, fix: str | None = None) -> InputError:
        return InputError(
            f"--llm {self.settings.provider} cannot be used: {why}. {fix or _FIXES[self.settings.provider]}"
        )

    async def check(self, model: str) -> None:
        """Raise InputError unless the service takes our credentials. Token counts are free, where served."""
        request = {"model": model, "messages": [{"role": "user", "content": "."}]}
        try:
            try:
                await self._client.messages.count_tokens(**request)
            except (anthropic.AuthenticationError, anthropic.APIConnectionError):
                raise
            except Exception:
                await self._client.messages.create(**request, max_tokens=1)
        except (anthropic.AuthenticationError, anthropic.PermissionDeniedError) as error:
            raise self._unusable(f"the service rejected the key (HTTP {error.status_code})") from None
        except anthropic.NotFoundError:
            raise self._unusable(
                f"the service knows no model {model}", "Check --llm-model and --llm-base-url."
            ) from None
        except anthropic.APIConnectionError:
            fix = "Check --llm-base-url, or use --llm relay on a machine with no network."
            raise self._unusable(f"there is no connection to {self._client.base_url.host}", fix) from None
        except (anthropic.APIError, ValueError):
            pass  # busy, or odd about so small a request: the real ones will tell
        except Exception as error:
            missing = isinstance(error, TypeError | anthropic.CredentialsError)
            raise self._unusable(
                "no key or credentials were found" if missing else describe(error, 200, self._secrets)
            ) from None

    async def send(self, prompt: Prompt, max_tokens: int, on_begin: Callable[[], None]) -> Try:
        model, message = self.settings.model_for(prompt.role), None
        try:
            async with self._client.messages.stream(model=model, max_tokens=max_tokens, **self._body(prompt)) as stream:
                async for _ in stream:
                    message = stream.current_message_snapshot
                    on_begin()
        except Exception as error:  # in mid-stream, the transport's own errors come through too
            failure, wait = _classify(error)
            failed = Reply(failure=failure, detail=describe(error, 300, self._secrets), model=model)
            return Try(failed, self._usage(model, message, max_tokens), wait)
        stop, detail = _STOPS.get(message and message.stop_reason, (None, ""))
        content = message.content if message else []
        blocks = [_as_input(block) for block in content if block.type != "text" or block.text.strip()]
        text = "".join(_storable(block.text) for block in content if block.type == "text")
        # A thinking block that was cut off has no signature, and could not be sent back.
        reply = Reply(text, () if stop else tuple(blocks), stop, detail, model)
        return Try(reply, self._usage(model, message, max_tokens))

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": [{"type": "text", "text": prompt.request}]}]
        for correction in prompt.corrections:
            said = correction.reply
            content = (list(said.blocks) or said.text) if said.text.strip() else "..."  # a blank turn is rejected
            messages.append({"role": "assistant", "content": content})
            messages.append({"role": "user", "content": [{"type": "text", "text": correction.feedback}]})
        if prompt.role == "executor":  # its conversation is likely to go on
            messages[-1]["content"][0] |= _CACHED
        output: dict[str, Any] = {
            "format": {"type": "json_schema", "schema": anthropic.transform_schema(prompt.schema)}
        }
        if self.settings.effort:
            output["effort"] = self.settings.effort
        # Some local servers ignore `format`, so the schema is in the text too.
        system = f"{prompt.system}\n\nAnswer with one JSON object that fits this schema:\n{json.dumps(prompt.schema)}"
        return {"system": [{"type": "text", "text": system, **_CACHED}], "messages": messages, "output_config": output}

    def _usage(self, model: str, message: Any, max_tokens: int) -> Usage:
        if message is None or message.usage is None:
            return Usage(calls=1)
        usage = message.usage
        fresh, output = usage.input_tokens or 0, usage.output_tokens or 0
        written, read = usage.cache_creation_input_tokens or 0, usage.cache_read_input_tokens or 0
        if message.stop_reason is None:  # the count comes with the end of the stream
            streamed = sum(
                len(getattr(block, "text", "") or getattr(block, "thinking", "")) for block in message.content
            )
            output = max(output, min(streamed // CHARACTERS_PER_TOKEN, max_tokens))
        price_in, price_out = self.settings.price_of(model) or (0.0, 0.0)
        dollars = (price_in * (fresh + CACHE_WRITE * written + CACHE_READ * read) + price_out * output) / 1e6
        return Usage(1, fresh, output, written, read, dollars)


def _as_input(block: Any) -> dict[str, Any]:
    fields = {"type": "text", "text": block.text} if block.type == "text" else block.model_dump(exclude_none=True)
    return {name: _storable(value) if isinstance(value, str) else value for name, value in fields.items()}


def _storable(text: str) -> str:
    """JSON can carry a surrogate pair in two events, or half of one. UTF-8 can hold neither as it is."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _classify(error: Exception) -> tuple[Failure, float]:
    """What kind of failure it is, and how long the service asks us to wait."""
    if not isinstance(error, anthropic.APIStatusError):
        return "unavailable", 0.0
    body = str(error.body).lower().replace("_", " ")
    if error.status_code == 402 or any(words in body for words in ("spend limit", "usage limit", "credit balance")):
        return "spend_limit", 0.0
    # Status 200 is an error in mid-stream. A key that is refused now may work again on a resume.
    if error.status_code in (400, 413, 422):
        return "rejected", 0.0
    try:
        return "unavailable", float(error.response.headers.get("retry-after", 0))
    except ValueError:
        return "unavailable", 0.0
